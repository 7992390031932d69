//! The cases in which a channel fails, or is dropped.

use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{ErrorKind, Result};
use oxccl_transport::{Key, Memory};

use crate::notes::expect_note;
use crate::traffic::{SPOILED, Traffic, first_difference};
use crate::{End, Event, Random, Suite};

/// How long a channel is given to do what it must not.
const GRACE: Duration = Duration::from_millis(20);

impl Suite<'_> {
    /// One end or the other reports it, nothing lands, and nothing is written past the offer.
    pub fn unequal_lengths_are_an_error(&self) {
        const KEY: Key = Key(1, 2);
        for (put, offered, is_offer_first) in [(1001, 1000, true), (999, 1000, false), (0, 8, true), (8, 0, false)] {
            let (source, mut target) = (vec![1; 2000], vec![2; 2000]);
            let target_memory = Memory::host(target.as_mut_ptr(), offered);
            let mut ends = self.ends();
            // SAFETY: the memory outlives the channels, and is left alone.
            let start = |side: usize, ends: &mut [End; 2]| unsafe {
                match side {
                    0 => ends[0].channel.put(KEY, Memory::host(source.as_ptr(), put)),
                    _ => ends[1].channel.offer(KEY, target_memory),
                }
            };
            let mut attempt = || {
                start(usize::from(is_offer_first), &mut ends)?;
                take_turns(&mut ends, Duration::from_millis(5), || false)?;
                start(usize::from(!is_offer_first), &mut ends)?;
                take_turns(&mut ends, self.patience, || false)
            };
            let error = attempt().expect_err("a put and an offer of unequal lengths must fail");
            assert_eq!(error.kind(), ErrorKind::Remote, "{error}");
            assert_eq!(ends[1].take(), None);
            drop(ends);
            assert!(target[offered..].iter().all(|&byte| byte == 2), "{put} bytes overran an offer of {offered}");
        }
    }

    /// As much as is promised to need no poll at the peer, which first looks when the sender has gone.
    pub fn delivered_notes_outlive_their_sender(&self) {
        for is_read_from in [false, true] {
            let [mut sender, mut receiver] = self.ends();
            if is_read_from {
                // A socket that is closed with this unread resets its connection.
                receiver.channel.note(Key(0, 0), &[b"never read"]).unwrap();
                receiver.deliver();
            }
            let mut random = Random(self.seed);
            let notes: Vec<_> = (0..16).map(|index| (Key(index, 1), random.bytes(4096))).collect();
            notes.iter().for_each(|(key, bytes)| sender.channel.note(*key, &[bytes]).unwrap());
            sender.deliver();
            drop(sender);
            for (key, bytes) in &notes {
                assert!(last_words(&mut receiver) == Event::Note(*key, bytes.clone()), "note {key:?} has changed");
            }
        }
    }

    /// The sender goes as soon as it may, while the receiver is slow.
    pub fn delivered_puts_outlive_their_sender(&self) {
        for &is_registered in self.registering() {
            let traffic = Traffic::new(&mut Random(self.seed), &[self.largest_put / 2, 1], |index| Key(index, 0));
            let _registrations =
                is_registered.then(|| [self.register(0, &traffic.sources), self.register(1, &traffic.targets)]);
            let [mut sender, mut receiver] = self.ends();
            thread::scope(|scope| {
                scope.spawn(|| {
                    expect_note(&mut sender, Key(5, 5), &[]);
                    traffic.messages.iter().for_each(|message| message.put(&mut sender));
                    traffic.messages.iter().for_each(|_| assert!(matches!(sender.wait(), Event::Reusable(_))));
                    traffic.messages.iter().for_each(|message| traffic.reuse(message));
                    sender.deliver();
                    drop(sender);
                });
                traffic.messages.iter().for_each(|message| message.offer(&mut receiver));
                receiver.channel.note(Key(5, 5), &[]).unwrap();
                receiver.deliver();
                thread::sleep(GRACE);
                traffic.messages.iter().for_each(|_| assert!(matches!(last_words(&mut receiver), Event::Landed(_))));
            });
            traffic.check_all();
        }
    }

    /// It is dropped with an offer that the peer has yet to use, and with one that the peer is filling.
    pub fn a_dropped_channel_writes_nothing_more(&self) {
        for (&is_registered, has_begun) in self.registering().iter().flat_map(|each| [(each, false), (each, true)]) {
            let traffic = Traffic::new(&mut Random(self.seed), &[self.largest_put], |_| Key(0, 0));
            let _registrations =
                is_registered.then(|| [self.register(0, &traffic.sources), self.register(1, &traffic.targets)]);
            let (message, mut ends) = (&traffic.messages[0], self.ends());
            if has_begun {
                self.begin(&traffic, &mut ends);
            } else {
                message.offer(&mut ends[1]);
                take_turns(&mut ends, Duration::from_millis(5), || false).unwrap();
            }
            let [mut sender, receiver] = ends;
            drop(receiver);
            let at_drop = traffic.targets.clone();
            // SAFETY: the traffic outlives the channel.
            let started = if has_begun { Ok(()) } else { unsafe { sender.channel.put(message.key, message.source) } };
            // The sender may or may not notice.
            let _ = started.and_then(|()| sender.poll_for(GRACE));
            assert_eq!(first_difference(&traffic.targets, &at_drop), None, "the target changed after the drop");
        }
    }

    /// It is dropped in the middle of a put, whose source is then reused.
    pub fn a_dropped_channel_reads_nothing_more(&self) {
        for &is_registered in self.registering() {
            let traffic = Traffic::new(&mut Random(self.seed), &[self.largest_put], |_| Key(0, 0));
            let _registrations =
                is_registered.then(|| [self.register(0, &traffic.sources), self.register(1, &traffic.targets)]);
            let mut ends = self.ends();
            self.begin(&traffic, &mut ends);
            let [sender, mut receiver] = ends;
            drop(sender);
            traffic.reuse(&traffic.messages[0]);
            let _ = receiver.poll_for(GRACE);
            if receiver.take().is_some() {
                traffic.check_all();
            }
            drop(receiver);
            assert!(!traffic.targets.chunks_exact(16).any(|run| run == [SPOILED; 16]), "the source was read too late");
        }
    }

    /// Starts the first message, and stops polling as soon as any of it has arrived.
    fn begin(&self, traffic: &Traffic, ends: &mut [End; 2]) {
        let message = &traffic.messages[0];
        // SAFETY: the target is longer, and the reads are volatile since a device may be writing it.
        let head = || std::array::from_fn::<_, 16, _>(|index| unsafe { message.target.at(index).read_volatile() });
        let before = head();
        message.offer(&mut ends[1]);
        message.put(&mut ends[0]);
        assert!(take_turns(ends, self.patience, || head() != before).unwrap(), "the put never began");
    }
}

/// Polls both ends on this thread until `is_over`, which it returns, or until `time` has passed.
fn take_turns(ends: &mut [End; 2], time: Duration, is_over: impl Fn() -> bool) -> Result<bool> {
    let deadline = Instant::now() + time;
    while !is_over() && Instant::now() < deadline {
        if !(ends[0].poll()? | ends[1].poll()?) {
            thread::sleep(Duration::from_micros(200));
        }
    }
    Ok(is_over())
}

/// The next event from a peer that may have gone. A poll may report it and then fail.
#[track_caller]
fn last_words(end: &mut End) -> Event {
    end.try_wait().or_else(|error| end.take().ok_or(error)).expect("what was delivered is lost")
}
