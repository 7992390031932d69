//! Calls that fail, and channels that end. Dropping each toy checks that nothing is left open or registered.

use std::time::{Duration, Instant};

use oxccl_contract::{End, Event, on_both, try_connect, wires};
use oxccl_core::{ErrorKind, Result};
use oxccl_transport::{Key, Memory};

use crate::toy::{NEWEST, PATIENCE, Toy, open};

#[test]
fn a_failure_in_set_up_is_reported_at_both_ends() {
    for (call, allowed) in [("listen", 2), ("connect", 3), ("accept", 5), ("regMr", 1), ("irecv", 20), ("isend", 0)] {
        let (faulty, sound) = (Toy::new(NEWEST).with(call, allowed), Toy::new(NEWEST));
        let (first, second) = (faulty.open(), sound.open());
        let [own, peers] = try_connect(&*first, &*second).map(|outcome| outcome.err().expect("it fails"));
        let cause = format!("{call} was told to fail");
        assert!(own.kind() == ErrorKind::System && own.message().contains(&cause), "{own:?}");
        assert!(peers.message().contains("at the peer") && peers.message().contains(&cause), "{peers:?}");

        faulty.set(call, -1);
        assert!(try_connect(&*first, &*second).iter().all(Result::is_ok));
    }
}

#[test]
fn set_up_ends_at_the_timeout_or_when_the_peer_leaves() {
    let toy = Toy::new(NEWEST).with("deaf", 1);
    let hasty = open(&[("NCCL_NET_PLUGIN", toy.name()), ("OXCCL_TIMEOUT", "0.05")]).unwrap().1;
    let kinds = try_connect(&*hasty, &*toy.open()).map(|outcome| outcome.err().map(|error| error.kind()));
    assert_eq!(kinds, [Some(ErrorKind::Timeout), Some(ErrorKind::Remote)]);

    let [mut wire, _] = wires();
    assert_eq!(toy.open().connect(&mut wire).err().unwrap().kind(), ErrorKind::Remote);
}

#[test]
fn a_failure_later_is_an_error_that_names_the_call() {
    let (source, mut target) = (vec![1; 3 << 20], vec![0; 3 << 20]);
    let memory = [Memory::host(source.as_ptr(), source.len()), Memory::host(target.as_mut_ptr(), target.len())];
    for (call, allowed) in [("isend", 0), ("isend", 4), ("irecv", 0), ("irecv", 4), ("test", 9), ("regMr", 0)] {
        let toy = Toy::new(NEWEST);
        let (_transports, mut ends) = toy.pair();
        toy.set(call, allowed);
        // SAFETY: the memory outlives the channels.
        unsafe { ends[0].channel.put(Key(0, 0), memory[0]).and(ends[1].channel.offer(Key(0, 0), memory[1])) }.unwrap();
        let start = Instant::now();
        let error = loop {
            assert!(start.elapsed() < PATIENCE, "the failure of {call} has gone unreported");
            if let Some(error) = ends.iter_mut().find_map(|end| end.poll_for(Duration::from_millis(1)).err()) {
                break error;
            }
        };
        assert!(error.message().starts_with(call) && error.message().contains("told to fail"), "{error}");
        assert_eq!(ends[1].take(), None);
        // A refused registration breaks no connection.
        assert!(call == "regMr" || ends.iter().any(|end| end.channel.troubles().errors > 0), "{call}");
    }
}

fn greet(ends: &mut [End; 2], notes: u64) {
    on_both(ends, |_, end| {
        (0..notes).for_each(|index| end.channel.note(Key(index, 0), &[&[7; 9000]]).unwrap());
        (0..notes).for_each(|_| assert!(matches!(end.wait(), Event::Note(..))));
    });
}

/// A plugin may take that for an abort.
#[test]
fn no_connection_is_closed_with_a_request_under_way() {
    for (version, notes) in [(6, 0), (6, 45), (NEWEST, 3)] {
        let toy = Toy::new(version).with("balks", 1);
        let ([first_transport, second_transport], mut ends) = toy.pair();
        greet(&mut ends, notes);
        let [first, mut second] = ends;
        drop((first, first_transport));
        // More than the first end has receives for, which it never asked to hear.
        (0..50).for_each(|index| second.channel.note(Key(index, 1), &[&[7; 9000]]).unwrap());
        second.poll_for(Duration::from_millis(notes)).unwrap();
        drop((second_transport, second));
        toy.wait_until_none("open");
        assert_eq!(toy.count("abandoned"), 0);
    }
}

#[test]
fn a_peer_that_has_gone_has_no_more_in_the_end() {
    let toy = Toy::new(NEWEST);
    let (_transports, [mut first, mut second]) = toy.pair();
    first.channel.note(Key(1, 1), &[b"last"]).unwrap();
    first.deliver();
    drop(first);
    for polls in 0.. {
        if !second.channel.has_more() {
            break;
        }
        assert!(polls < 10_000);
        second.poll_for(Duration::from_millis(1)).unwrap();
    }
    assert_eq!(second.take(), Some(Event::Note(Key(1, 1), b"last".to_vec())));
}
