//! The cases for notes.

use std::thread;
use std::time::Duration;

use oxccl_transport::{Key, MIN_NOTE_BYTES};

use crate::{End, Event, Random, Suite, on_both};

impl Suite<'_> {
    /// One at a time, so that each has to wake its receiver. They are given in no, one or several parts.
    pub fn notes_of_every_size_come_back(&self) {
        let mut ends = self.ends();
        let limit = ends[0].channel.note_limit();
        assert!(limit >= MIN_NOTE_BYTES, "notes hold only {limit} bytes");
        assert_eq!(limit, ends[1].channel.note_limit());
        let seed = self.seed;
        on_both(&mut ends, |side, end| {
            let mut random = Random(seed);
            let edges = [0, 0, 1, 7, 8, 9, 63, 64, 65, 4095, 4096, MIN_NOTE_BYTES, limit - 1, limit, limit];
            for turn in 0..100 {
                let len = edges.get(turn).copied().unwrap_or_else(|| random.size(limit));
                let key = [Key(0, 0), Key(u64::MAX, u64::MAX), Key(random.bits(), random.bits())][turn % 3];
                let (bytes, cut) = (random.bytes(len), random.up_to(len));
                if side == 0 {
                    let parts = [&bytes[..cut], &[], &bytes[cut..]];
                    end.channel.note(key, if turn == 0 { &[] } else { &parts }).unwrap();
                    expect_note(end, key, &bytes);
                } else {
                    expect_note(end, key, &bytes);
                    if turn % 25 == 0 {
                        // Long enough for the peer to be fast asleep.
                        thread::sleep(Duration::from_millis(3));
                    }
                    end.channel.note(key, &[&bytes]).unwrap();
                }
            }
        });
    }

    /// More than any buffer holds, with no poll in between: one way, the other way, and then both at once.
    pub fn floods_of_notes_arrive_in_order(&self) {
        let mut ends = self.ends();
        let limit = ends[0].channel.note_limit();
        let (seed, volume) = (self.seed, 2 * self.largest_put);
        for senders in [[true, false], [false, true], [true, true]] {
            on_both(&mut ends, |side, end| {
                if senders[side] {
                    flood(seed + side as u64, volume, limit).for_each(|(key, bytes)| {
                        end.channel.note(key, &[&bytes]).unwrap();
                    });
                }
                if senders[1 - side] {
                    // The sender runs out of room meanwhile, and sleeps until there is some.
                    thread::sleep(Duration::from_millis(20));
                    flood(seed + 1 - side as u64, volume, limit).for_each(|(key, bytes)| expect_note(end, key, &bytes));
                    end.channel.note(RECEIPT, &[]).unwrap();
                }
                if senders[side] {
                    expect_note(end, RECEIPT, &[]);
                }
            });
        }
    }
}

const RECEIPT: Key = Key(u64::MAX, 0);

/// Many small notes, and then `volume` bytes in notes of which every other one is full.
fn flood(seed: u64, volume: usize, limit: usize) -> impl Iterator<Item = (Key, Vec<u8>)> {
    let small = (volume / 1024).clamp(300, 3000);
    let mut random = Random(seed);
    (0..small + 2 * volume.div_ceil(limit)).map(move |index| {
        let len = match index {
            _ if index < small => random.size(100),
            _ if index % 2 == 0 => limit,
            _ => random.size(limit),
        };
        (Key(index as u64, seed), random.bytes(len))
    })
}

#[track_caller]
pub(crate) fn expect_note(end: &mut End, key: Key, bytes: &[u8]) {
    match end.wait() {
        Event::Note(found, body) => {
            assert_eq!((found, body.len()), (key, bytes.len()), "another note came");
            assert!(body == bytes, "the {} bytes of note {key:?} have changed", bytes.len());
        }
        other => panic!("{other:?} came in place of note {key:?}"),
    }
}
