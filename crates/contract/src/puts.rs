//! The cases for puts.

use std::collections::HashMap;
use std::time::Duration;

use oxccl_transport::Key;

use crate::notes::expect_note;
use crate::traffic::{Message, Traffic};
use crate::{End, Event, Random, Suite, on_both};

impl Suite<'_> {
    /// One at a time under the same key, so that each step has to wake the other end.
    pub fn a_put_and_its_offer_may_come_in_either_order(&self) {
        const GO: Key = Key(1, 1);
        let large = self.largest_put / 4 + 1;
        for &is_registered in self.registering() {
            let traffic = Traffic::new(&mut Random(self.seed), &[0, 0, 1, 1, 4097, 4097, large, large], |_| Key(7, 7));
            let _registrations =
                is_registered.then(|| [self.register(0, &traffic.sources), self.register(1, &traffic.targets)]);
            let mut ends = self.ends();
            for (turn, message) in traffic.messages.iter().enumerate() {
                on_both(&mut ends, |side, end| {
                    let is_first = turn % 2 == side;
                    if !is_first {
                        expect_note(end, GO, &[]);
                    }
                    [Message::put, Message::offer][side](message, end);
                    if is_first {
                        end.poll_for(Duration::from_millis(2)).unwrap();
                        assert_eq!(end.take(), None, "a message ended before both ends had started it");
                        end.channel.note(GO, &[]).unwrap();
                    }
                    assert_eq!(end.wait(), [Event::Reusable, Event::Landed][side](message.key));
                    [Traffic::reuse, Traffic::check][side](&traffic, message);
                });
            }
            traffic.check_all();
        }
    }

    /// Hundreds, started in another order at each end, among notes and polls. Both directions use the same keys.
    pub fn many_puts_go_both_ways_at_once(&self) {
        // How many halves of each side's memory are registered. One half ends in the middle of a message.
        let rounds = if self.transports.is_some() { &[[0, 0], [2, 2], [2, 0], [1, 1]][..] } else { &[[0, 0]; 2] };
        for (round, halves) in rounds.iter().enumerate() {
            let mut random = Random(self.seed + round as u64);
            let traffic = [(); 2].map(|()| {
                let mut lens = vec![0, 0, 1, 2, 3, 4095, 4096, 4097, self.largest_put / 2 + 1];
                lens.extend((12..self.largest_put.ilog2() - 1).map(|power| (1 << power) - 1 + random.up_to(2)));
                lens.extend((0..300).map(|_| random.size(self.largest_put / 64)));
                random.shuffle(&mut lens);
                lens.insert(lens.len() / 2, self.largest_put);
                Traffic::new(&mut random, &lens, |index| Key(index % 3, u64::MAX - index / 3))
            });
            let register = |side: usize| {
                let both = [&traffic[side].sources, &traffic[1 - side].targets];
                (halves[side] > 0).then(|| both.map(|all| self.register(side, &all[..all.len() * halves[side] / 2])))
            };
            // A registration holds for channels that are made after it, and for those that were made before.
            let _earlier = register(0);
            let mut ends = self.ends();
            let _later = register(1);
            let seed = random.bits();
            on_both(&mut ends, |side, end| {
                exchange(end, &traffic[side], &traffic[1 - side], &mut Random(seed ^ side as u64));
            });
            traffic.iter().for_each(Traffic::check_all);
        }
    }

    /// Each end starts with many that the other starts only after it has seen a later one end.
    pub fn a_put_without_an_offer_holds_up_no_other(&self) {
        const HELD: usize = 100;
        let lens = [self.largest_put / 256; 2 * HELD + 1];
        let traffic = Traffic::new(&mut Random(self.seed), &lens, |index| Key(index, 0));
        let (last, held) = traffic.messages.split_last().unwrap();
        let held = [&held[..HELD], &held[HELD..]];
        let mut ends = self.ends();
        on_both(&mut ends, |side, end| {
            held[side].iter().chain([last]).for_each(|message| [Message::put, Message::offer][side](message, end));
            assert_eq!(end.wait(), [Event::Reusable, Event::Landed][side](last.key));
        });
        on_both(&mut ends, |side, end| {
            held[1 - side].iter().for_each(|message| [Message::put, Message::offer][side](message, end));
            (0..2 * HELD).for_each(|_| drop(end.wait()));
        });
        traffic.check_all();
    }
}

/// Starts one end's puts and offers in any order, and sees each of them end once.
fn exchange(end: &mut End, outgoing: &Traffic, incoming: &Traffic, random: &mut Random) {
    const NOTES: u64 = 50;
    enum Step<'a> {
        Put(&'a Message),
        Offer(&'a Message),
        Note,
        Poll,
    }
    let mut steps: Vec<_> = outgoing.messages.iter().map(Step::Put).collect();
    steps.extend(incoming.messages.iter().map(Step::Offer));
    steps.extend((0..NOTES).flat_map(|_| [Step::Note, Step::Poll]));
    random.shuffle(&mut steps);
    let (mut sent, mut received) = (0, 0);
    for step in steps {
        match step {
            Step::Put(message) => message.put(end),
            Step::Offer(message) => message.offer(end),
            Step::Note => {
                end.channel.note(Key(9, sent), &[&sent.to_le_bytes()]).unwrap();
                sent += 1;
            }
            Step::Poll => drop(end.poll().unwrap()),
        }
    }
    let [mut puts, mut offers] = [outgoing, incoming]
        .map(|traffic| traffic.messages.iter().map(|message| (message.key, message)).collect::<HashMap<_, _>>());
    while !puts.is_empty() || !offers.is_empty() || received < NOTES {
        match end.wait() {
            Event::Reusable(key) => outgoing.reuse(puts.remove(&key).expect("a put ended twice, or was never made")),
            Event::Landed(key) => incoming.check(offers.remove(&key).expect("an offer ended twice, or was never made")),
            note => {
                assert_eq!(note, Event::Note(Key(9, received), received.to_le_bytes().to_vec()));
                received += 1;
            }
        }
    }
}
