//! Two streams on a model of a network, whose rails deliver in order but at any time, even after they are given up.

use std::collections::VecDeque;

use oxccl_contract::Random;
use oxccl_transport::Key;

use crate::record::Record;
use crate::stream::{OUTBOX_BYTES, RECEIVES, RING_BYTES, Stream, Write};

const RAILS: usize = 4;

#[derive(Default)]
struct Rail {
    /// Our writes that have yet to arrive.
    travelling: VecDeque<(Write, Vec<u8>, u8)>,
    /// Their ends and losses, once they have.
    acknowledged: VecDeque<(u64, u8)>,
    /// The peer's bells.
    bells: VecDeque<u32>,
}

#[derive(Default)]
struct Side {
    stream: Stream,
    rails: [Rail; RAILS],
    ring: Vec<u8>,
    outbox: Vec<u8>,
    inbox: Vec<u8>,
    sent: u64,
    received: u64,
}

impl Side {
    fn new() -> Self {
        Self { ring: vec![0; RING_BYTES], outbox: vec![0; OUTBOX_BYTES], ..Self::default() }
    }

    fn send(&mut self, len: usize) {
        self.stream.push(&Record::Note(Key(self.sent, len as u64)), &[&vec![self.sent as u8; len]]);
        self.sent += 1;
        self.post();
    }

    fn post(&mut self) {
        let lost = self.stream.lost();
        while let Some((write, new_bytes)) = self.stream.next_write() {
            let slot = &mut self.outbox[write.range.start as usize % OUTBOX_BYTES..][..write.range.clone().count()];
            slot[..new_bytes.len()].copy_from_slice(new_bytes);
            self.rails[lost.trailing_ones() as usize].travelling.push_back((write, slot.to_vec(), lost));
        }
    }

    /// The network moves one write.
    fn deliver(&mut self, rail: usize, peer: &mut Self) {
        let Some((write, bytes, lost)) = self.rails[rail].travelling.pop_front() else { return };
        if peer.stream.lost() & 1 << rail == 0 {
            peer.ring[write.range.start as usize % RING_BYTES..][..bytes.len()].copy_from_slice(&bytes);
            peer.rails[rail].bells.extend(write.bell);
            assert!(peer.rails[rail].bells.len() <= RECEIVES, "a bell has found no receive");
            self.rails[rail].acknowledged.push_back((write.range.end, lost));
        }
    }

    fn collect(&mut self, index: usize) {
        if self.stream.lost() & 1 << index == 0 {
            let (rail, current) = (&mut self.rails[index], self.stream.lost());
            rail.bells.drain(..).for_each(|bell| self.stream.hear(bell).unwrap());
            rail.acknowledged
                .drain(..)
                .filter(|&(_, lost)| lost == current)
                .for_each(|(end, _)| self.stream.complete(end));
        }
    }

    fn poll(&mut self, rail: usize) {
        self.collect(rail);
        while let closing @ 1.. = self.stream.peer_lost() & !self.stream.lost() {
            (0..RAILS).for_each(|rail| self.collect(rail));
            self.stream.lose(closing);
        }
        self.inbox.extend(self.stream.take_arrived().map(|position| self.ring[position as usize % RING_BYTES]));
        let mut rest = &self.inbox[..];
        while let Some((record, bytes)) = Record::read(&mut rest).unwrap() {
            assert_eq!(record, Record::Note(Key(self.received, bytes.len() as u64)));
            assert!(bytes.iter().all(|&byte| byte == self.received as u8), "note {} has changed", self.received);
            self.received += 1;
        }
        self.inbox = rest.to_vec();
        self.post();
    }

    /// A round trip on `rail`, as far as this side can make it alone.
    fn flush(&mut self, rail: usize, peer: &mut Self) {
        while !self.rails[rail].travelling.is_empty() {
            self.deliver(rail, peer);
        }
        self.poll(rail);
    }
}

#[test]
fn records_arrive_once_and_in_order_whichever_rails_are_lost() {
    for seed in 0..60 {
        let (mut random, mut sides) = (Random(seed), [Side::new(), Side::new()]);
        let (longest, spared) = ([8, 3000, 16_000][seed as usize % 3], random.up_to(RAILS - 1));
        for _ in 0..6000 {
            let (rail, own) = (random.up_to(RAILS - 1), random.up_to(1));
            let [side, peer] = sides.get_disjoint_mut([own, 1 - own]).unwrap();
            // What travels on a rail that its sender has given up comes very late.
            let is_held_up = side.stream.lost() & 1 << rail != 0 && random.up_to(20) > 0;
            match random.up_to(1000) {
                0..2 if rail != spared && side.stream.lost() & 1 << rail == 0 => side.stream.lose(1 << rail),
                0..100 => side.send(random.up_to(longest)),
                100..800 if !is_held_up => side.deliver(rail, peer),
                _ if random.up_to(seed as usize % 2 * 30) == 0 => side.poll(rail),
                _ => {}
            }
        }
        let [first, second] = &mut sides;
        for rail in (0..RAILS).cycle().take(2000) {
            first.flush(rail, second);
            second.flush(rail, first);
        }
        assert_eq!((first.received, second.received), (second.sent, first.sent), "seed {seed}");
        assert!(first.stream.is_delivered() && second.stream.is_delivered(), "seed {seed}");
    }
}

/// The first copy of some bytes is read and credited but not confirmed, and the second is held up on another lost rail.
#[test]
fn room_that_a_lost_rail_may_write_is_not_used_again() {
    let (mut sender, mut receiver) = (Side::new(), Side::new());
    (0..30).for_each(|_| sender.send(8000));
    (0..5).for_each(|_| sender.deliver(0, &mut receiver));
    receiver.poll(0);
    let (credit, ..) = receiver.rails[0].travelling.pop_front().unwrap();
    sender.stream.hear(credit.bell.unwrap()).unwrap();
    sender.stream.lose(0b01);
    sender.post();
    sender.stream.lose(0b10);
    (0..8).for_each(|_| sender.flush(2, &mut receiver));

    assert_eq!(sender.rails[1].travelling[0].0.range, 0..OUTBOX_BYTES as u64);
    sender.deliver(1, &mut receiver);
    for _ in 0..20 {
        receiver.flush(2, &mut sender);
        sender.flush(2, &mut receiver);
    }
    assert_eq!(receiver.received, 30);
}

/// Whatever was read without credit before.
#[test]
fn the_promised_notes_need_no_poll_at_the_peer() {
    for (earlier, len) in (0..40).map(|count| (count, 0)).chain((0..20).map(|count| (count, 1000))) {
        let (mut sender, mut receiver) = (Side::new(), Side::new());
        (0..earlier).for_each(|_| sender.send(len));
        for _ in 0..2 {
            sender.flush(0, &mut receiver);
            receiver.flush(0, &mut sender);
        }
        (0..16).for_each(|_| sender.send(4096));
        assert!(!sender.stream.is_delivered());
        (0..5).for_each(|_| sender.flush(0, &mut receiver));
        assert!(sender.stream.is_delivered());
    }
}

/// An immediate value has only the low bits of any count.
#[test]
fn counts_may_outgrow_the_immediate_value() {
    let (mut sender, mut receiver) = (Stream::default(), Stream::default());
    let mut carry = |notes: u32, bytes: &[u8]| {
        let mut end = 0;
        for _ in 0..notes {
            sender.push(&Record::Note(Key(0, 0)), &[bytes]);
            while let Some((write, _)) = sender.next_write() {
                receiver.hear(write.bell.unwrap()).unwrap();
                sender.complete(write.range.end);
                assert_eq!(receiver.take_arrived(), write.range);
                receiver.next_write().into_iter().for_each(|(credit, _)| sender.hear(credit.bell.unwrap()).unwrap());
                end = write.range.end;
            }
        }
        assert!(sender.is_delivered());
        end
    };
    assert_eq!(carry(0x40_0001, &[]), 8 * 0x40_0001);
    assert!(carry(270_000, &[0; 16_000]) > 1 << 32);
}

#[test]
fn a_bell_beyond_its_credit_is_refused() {
    let [written, read] = [(RING_BYTES as u32 / 8) + 1, 1 << 14].map(|bell| Stream::default().hear(bell).unwrap_err());
    assert!(written.message().contains("written more") && read.message().contains("read more"), "{written}; {read}");
}
