//! Calls that fail, and a peer that breaks the protocol.

use std::ffi::c_int;
use std::thread;

use oxccl_contract::{End, wires};
use oxccl_core::{Error, ErrorKind};
use oxccl_transport::{Key, Memory, Sleep, Transport};

use super::failover::exchange;
use super::spy::{self, Fate};
use super::support::*;
use crate::buffer::{SLOT_BYTES, SLOTS};
use crate::place::Directions;
use crate::record::Record;
use crate::verbs::Verbs;
use crate::verbs::abi::{READ, WRITE, WRITE_WITH_IMMEDIATE};

/// Fails the first chain that starts with `opcode` and is longer than the `taken` requests that the device gets.
fn refuse_once(opcode: c_int, taken: usize) {
    let mut is_due = true;
    spy::judge(move |chain| match chain[0].opcode == opcode && chain.len() > taken && std::mem::take(&mut is_due) {
        true => Fate::Refused { taken },
        false => Fate::Posted,
    });
}

/// Writes, flushes and records, refused whole or after a part of their chain.
const REFUSALS: [(c_int, usize); 5] = [(WRITE, 0), (WRITE, 2), (READ, 0), (READ, 2), (WRITE_WITH_IMMEDIATE, 0)];

/// A put from side 0 if `opcode` writes, else to it, over four segments at each end.
fn carry_through(pair: &mut Pair, opcode: c_int) -> Result<(), Error> {
    let pages = [Pages::device(4000), Pages::host(4000)];
    let _held = [0, 1].map(|side| pages[side].register(&pair.transports[side], [1000, 2000, 3000]));
    let side = usize::from(opcode == READ);
    pair.try_carry(side, pages[side].memory, pages[1 - side].memory)?;
    assert!(pages[0].read() == pages[1].read());
    Ok(())
}

#[test]
fn a_failed_post_on_the_only_rail_fails_the_channel_at_once_and_for_good() {
    in_guest!();
    for (opcode, taken) in REFUSALS {
        let mut pair = Pair::new(ONE_RAIL, [""; 2]);
        refuse_once(opcode, taken);
        // Waiting for a tail that was never posted would end in the deadline's error instead.
        let error = carry_through(&mut pair, opcode).unwrap_err();
        assert!(error.kind() == ErrorKind::System && error.message().contains("cannot post"), "{error}");
        let end = &mut pair.ends[0];
        assert_eq!(end.poll(), Err(error.clone()));
        assert!(opcode == WRITE_WITH_IMMEDIATE || end.take().is_none());
        assert_eq!(end.channel.note(Key(0, 0), &[]), Err(error.clone()));
        assert_eq!(end.channel.prepare_sleep(&mut Sleep::default()), Err(error));
    }
}

/// Credit that cannot reach the peer is no error, unless the fault is ours.
#[test]
fn a_failed_post_of_credit_is_an_error_too() {
    in_guest!();
    let mut pair = Pair::new(ONE_RAIL, [""; 2]);
    refuse_once(WRITE_WITH_IMMEDIATE, 0);
    (0..2).for_each(|index| pair.ends[1].channel.note(Key(index, 0), &[&[0; 16_000]]).unwrap());
    assert_eq!(pair.try_events([2, 0]).unwrap_err().kind(), ErrorKind::System);
}

#[test]
fn a_failed_post_with_a_rail_to_spare_loses_nothing() {
    in_guest!();
    for (opcode, taken) in REFUSALS {
        let mut pair = Pair::new(TWO_RAILS, ["NCCL_NET=IB-CAST"; 2]);
        refuse_once(opcode, taken);
        carry_through(&mut pair, opcode).unwrap();
        spy::take(opcode);
        carry_through(&mut pair, opcode).unwrap();
        assert!(spy::take(opcode).iter().all(|seen| seen.lane % 2 == 1), "rail 0 is still in use");
    }
}

/// A staging slot that the failure had leaked would be missing from the eight that a long put fills.
#[test]
fn a_failed_post_leaks_no_slot() {
    in_guest!();
    let (source, target) = (Pages::host(600_000), Pages::host(600_000));
    let mut pair = Pair::new(TWO_RAILS, [""; 2]);
    exchange(&mut pair, |_| refuse_once(WRITE, 1));
    pair.carry(0, (&source, 0..1), (&target, 0));
    pair.offer(1, Key(0, 0), target.memory).unwrap();
    pair.try_events([0, 0]).unwrap();
    pair.turn().unwrap();
    spy::take(WRITE);
    pair.put(0, Key(0, 0), source.memory).unwrap();
    assert_eq!(spy::take(WRITE).len(), usize::from(SLOTS));
    pair.try_events([1, 1]).unwrap();
    assert!(source.read() == target.read());
}

#[test]
fn a_rail_that_cannot_be_connected_is_done_without() {
    in_guest!();
    let own = open(spy::verbs(), TWO_RAILS[0], "").unwrap();
    let peer = open(Verbs::get().unwrap(), TWO_RAILS[1], "").unwrap();
    let connect = || {
        let ([mut own_wire, mut peer_wire], peer) = (wires(), &peer);
        // Up to the second rail's move to ready-to-receive.
        spy::with(|spy| spy.calls_left = Some(12));
        let channels = thread::scope(|scope| {
            let theirs = scope.spawn(move || peer.connect(&mut peer_wire).unwrap());
            [own.connect(&mut own_wire).unwrap(), theirs.join().unwrap()]
        });
        assert_eq!(spy::with(|spy| spy.calls_left.take()), Some(0));
        channels
    };
    oxccl_contract::Suite::of_channels(connect).largest_put(256 << 10).many_puts_go_both_ways_at_once();
}

#[test]
fn a_set_up_that_fails_at_any_call_leaves_nothing_and_tells_the_peer() {
    in_guest!();
    let own = open(spy::verbs(), TWO_RAILS[0], "").unwrap();
    let peer = open(Verbs::get().unwrap(), TWO_RAILS[1], "").unwrap();
    let connects = |calls| {
        spy::with(|spy| (spy.objects, spy.calls_left) = (0, Some(calls)));
        let [mut own_wire, mut peer_wire] = wires();
        let (ours, theirs) = thread::scope(|scope| {
            let theirs = scope.spawn(|| peer.connect(&mut peer_wire).map(drop));
            (own.connect(&mut own_wire).map(drop), theirs.join().unwrap())
        });
        assert_eq!(spy::with(|spy| spy.objects), 0, "after {calls} calls");
        assert_eq!(
            theirs.err().map(|error| error.to_string()),
            ours.clone().err().map(|error| format!("the peer cannot set up RDMA: {error}"))
        );
        ours.is_ok()
    };
    // For each rail a channel, a completion queue, and a queue pair with three moves; and the ring on each port.
    // The second rail's moves may fail, since the first is enough.
    assert_eq!((0..).find(|&calls| connects(calls)), Some(11));

    for (swaps, answer) in [(1, &[0xff; 3][..]), (0, &[])] {
        spy::with(|spy| (spy.objects, spy.calls_left) = (0, None));
        let [mut own_wire, mut peer_wire] = wires();
        let garbler =
            thread::spawn(move || (0..swaps).for_each(|_| _ = oxccl_transport::Wire::swap(&mut peer_wire, answer)));
        assert_eq!(own.connect(&mut own_wire).err().unwrap().kind(), ErrorKind::Remote);
        assert_eq!(spy::with(|spy| spy.objects), 0);
        garbler.join().unwrap();
    }
}

#[test]
fn records_that_break_the_protocol_are_refused() {
    in_guest!();
    const DIRECT: Key = Key(1, 0);
    const STAGED: Key = Key(2, 0);
    const PUT: Key = Key(3, 0);
    let offer = |address, ends: &[u64]| {
        let target = Directions { address, segments: ends.iter().map(|&end| (end, [0; 4])).collect() };
        Record::Offer { key: PUT, len: 100, target: Some(target) }
    };
    let written = |key, len, rails| Record::Written { key, len, rails };
    let staged = |offset, len, slot| Record::Staged { key: STAGED, offset, len, slot };
    let (registered, plain) = (Pages::host(100), Pages::host(2 * SLOT_BYTES));
    let own = open(Verbs::get().unwrap(), ONE_RAIL[0], "NCCL_MULTI_SEGMENT_REGISTER=0").unwrap();
    let peer = open(Verbs::get().unwrap(), ONE_RAIL[1], "").unwrap();
    let (_held, before) = (registered.register(&own, []), plain.read());
    for (record, complaint) in [
        (written(DIRECT, 101, 1), "wrote 101 bytes of 100"),
        (written(DIRECT, 60, 1), "wrote 60 bytes of 100"),
        (written(DIRECT, 100, 2), "rails that do not exist"),
        (written(STAGED, 2 * SLOT_BYTES, 1), "not made"),
        (written(PUT, 100, 1), "not made"),
        (staged(2 * SLOT_BYTES - 9, 10, 0), "do not fit"),
        (staged(usize::MAX, 10, 0), "do not fit"),
        (staged(0, SLOT_BYTES + 1, SLOTS - 1), "do not fit"),
        (staged(0, 10, SLOTS), "do not fit"),
        (Record::Emptied(200), "not in use"),
        (Record::Offer { key: PUT, len: 100, target: None }, "no target"),
        (offer(0, &[]), "do not hold"),
        (offer(10, &[109]), "do not hold"),
        (offer(u64::MAX - 10, &[89]), "do not hold"),
        (offer(0, &[50, 100]), "where 1 were agreed"),
        (offer(4096, &[8192]), "remote access error"),
    ] {
        let [mut own_wire, mut peer_wire] = wires();
        let (channel, (mut rails, _)) = thread::scope(|scope| {
            let rails = scope.spawn(|| crate::connect::connect(&peer, &mut peer_wire).unwrap());
            (own.connect(&mut own_wire).unwrap(), rails.join().unwrap())
        });
        let mut end = End::new(channel, PATIENCE);
        // SAFETY: the pages outlive the channel.
        unsafe {
            end.channel.offer(DIRECT, registered.memory).unwrap();
            end.channel.offer(STAGED, plain.memory).unwrap();
            end.channel.put(PUT, Memory::host(before.as_ptr(), 100)).unwrap();
        }
        rails.stream.push(&record, &[]);
        rails.post_stream();
        let error = end.try_wait().unwrap_err();
        assert!(error.kind() == ErrorKind::Remote && error.message().contains(complaint), "{record:?}: {error}");
        assert!(end.take().is_none() && plain.read() == before);
    }
}
