//! The fuzzer's entries for what a link carries.

use oxccl_core::Signature;
use oxccl_fuzzing::Input;
use oxccl_net::Socket;
use oxccl_transport::{Key, Memory};

use super::connect::{Answer, Label};
use super::control::{Control, Message};
use super::landing::{Landing, Windows};
use super::ledger::Ledger;
use super::loss::Losses;
use super::mailbox::Mailbox;
use crate::stream::fuzzing::channel_hearing;

pub fn greeting(mut input: Input) {
    input.value::<Label>();
    input.value::<Answer>();
    input.value::<Message>();
}

/// However much news comes, a rank keeps little of it.
pub fn control(input: Input) {
    let [ours, theirs] = Socket::pair().unwrap();
    let _ = rustix::io::write(theirs, input.0);
    let (mut control, mut ledger, mut losses) = (Control::new(ours), Ledger::new(0), Losses::default());
    ledger.begin(Signature::meeting("split"));
    while let Ok(message) = control.receive() {
        match message.expect("the socket has ended") {
            Message::Knock(Some(call)) => {
                assert_eq!(ledger.compare(0, 1, call).is_err(), call.0 == 1 && call.1 != Signature::meeting("split"));
            }
            Message::News(loss) => {
                losses.add(&loss);
                assert!(!losses.add(&loss) && losses.all().len() <= 8);
                loss.error("a call", 0, true);
            }
            _ => {}
        }
    }
}

/// Notes and puts reach no memory but their targets. Window 1 is the host's, and window 2 stands for a GPU's.
pub fn puts(mut input: Input) {
    const GUARD: usize = 8;
    const BYTES: usize = 48;
    let (mut memory, mut expected) = ([0u8; BYTES + 2 * GUARD], [0u8; 8]);
    let on_device = Memory { address: 1 << 60, len: BYTES, is_on_device: true };
    let (windows, mut landing, mut mailbox) = (Windows::default(), Landing::default(), Mailbox::default());
    windows.add(0, Memory::host(memory[GUARD..].as_mut_ptr(), BYTES), Vec::new(), Box::new(()));
    windows.add(1, on_device, Vec::new(), Box::new(()));
    // SAFETY: the target outlives the mailbox.
    unsafe { mailbox.expect(Key(1, 0), Memory::host(expected.as_mut_ptr(), expected.len())) }.unwrap();
    let step = 1 + input.below(64);
    let mut channel = channel_hearing(input.0, step, None);
    while channel.poll(&mut mailbox).is_ok()
        && landing.advance((&mut *channel, &mut mailbox), &windows, |_| false).is_ok()
    {}
    drop(channel);
    assert_eq!((&memory[..GUARD], &memory[GUARD + BYTES..]), (&[0; GUARD][..], &[0; GUARD][..]));
    for parcel in landing.take_parcels(&windows) {
        assert!(
            on_device.address <= parcel.address && parcel.address + parcel.bytes.len() <= on_device.address + BYTES
        );
    }
}
