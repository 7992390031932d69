//! Registrations, buffers of several segments, and memory that stands for a GPU's.

use std::fs::File;
use std::os::fd::AsRawFd;

use oxccl_core::{ErrorKind, Region};
use oxccl_transport::{Key, Memory, Transport};
use rustix::mm::MprotectFlags;

use super::spy::{self, Fate, Seen};
use super::support::*;
use crate::lane;
use crate::place::MAX_SEGMENTS;
use crate::verbs::abi::{READ, WRITE, WRITE_WITH_IMMEDIATE};

const OFF: &str = "NCCL_MULTI_SEGMENT_REGISTER=0";

/// Where in `pages` each of these requests went.
fn offsets(requests: &[Seen], pages: &Pages) -> Vec<usize> {
    let offsets = requests.iter().map(|seen| seen.remote_address.wrapping_sub(pages.memory.address));
    offsets.filter(|&offset| offset < pages.memory.len).collect()
}

fn registrations() -> usize {
    spy::with(|spy| std::mem::take(&mut spy.registrations))
}

#[test]
fn a_put_is_cut_at_the_boundaries_of_both_ends() {
    in_guest!();
    let (source, target) = (Pages::device(10_000), Pages::host(10_000));
    let mut pair = Pair::new(ONE_RAIL, [""; 2]);
    registrations();
    let _held =
        [source.register(&pair.transports[0], [1000, 1001, 6000]), target.register(&pair.transports[1], [4096, 6100])];
    assert_eq!(registrations(), 4);
    pair.carry(0, (&source, 100..9000), (&target, 200));
    let writes = spy::take(WRITE);
    assert_eq!(offsets(&writes, &target), [200, 1100, 1101, 4096, 6100]);
    assert_eq!(writes.iter().map(Seen::len).collect::<Vec<_>>(), [900, 1, 2995, 2004, 3000]);
    // A put that ends on a boundary does not touch the next segment.
    pair.carry(0, (&source, 1001..6000), (&target, 1101));
    assert_eq!(offsets(&spy::take(WRITE), &target), [1101, 4096]);
    assert_eq!(registrations(), 0, "nothing needed staging");
}

/// The chain of writes, the offer and the chain of reads are each far longer than a queue.
#[test]
fn the_most_segments_work_and_one_more_is_refused() {
    in_guest!();
    const STEP: usize = 64;
    let len = MAX_SEGMENTS * STEP;
    let (far, near) = (Pages::host(len), Pages::device(len));
    let mut pair = Pair::new(ONE_RAIL, [""; 2]);
    let cuts = |count, shift| (1..count).map(move |index| index * STEP - shift);

    registrations();
    let error = near.try_register(&pair.transports[0], &near.region(cuts(MAX_SEGMENTS + 1, 1))).unwrap_err();
    assert_eq!((error.kind(), registrations()), (ErrorKind::InvalidUsage, 0));
    assert!(error.message().contains("1025 allocations"), "{error}");
    let _held = [
        near.register(&pair.transports[0], cuts(MAX_SEGMENTS, 0)),
        far.register(&pair.transports[1], cuts(MAX_SEGMENTS, 9)),
    ];
    assert_eq!(registrations(), MAX_SEGMENTS);

    pair.carry(1, (&far, 0..len), (&near, 0));
    assert_eq!(offsets(&spy::take(READ), &near), cuts(MAX_SEGMENTS + 1, 1).collect::<Vec<_>>());
    far.scramble();
    pair.offer(1, Key(1, 1), far.memory).unwrap();
    pair.try_events([0, 0]).unwrap();
    pair.ends[0].poll().unwrap();
    // A request keeps its place in the queue until its completion is polled.
    pair.put(0, Key(1, 1), near.memory).unwrap();
    let at_once = spy::take(WRITE).len();
    assert!((1..=lane::DEPTH).contains(&at_once), "{at_once}");
    pair.try_events([1, 1]).unwrap();
    assert_eq!(at_once + spy::take(WRITE).len(), 2 * MAX_SEGMENTS - 1);
    assert!(far.read() == near.read());
}

#[test]
fn each_nic_that_wrote_flushes_each_segment_touched() {
    in_guest!();
    let (source, target) = (Pages::host(40_000), Pages::device(40_000));
    let split = "NCCL_IB_SPLIT_DATA_ON_QPS=1 RCCL_IB_QP_SCHED_SPLIT_DATA_MIN=1000";
    let mut pair = Pair::new(TWO_RAILS, ["", split]);
    let cuts = [10_000, 20_000, 30_000];
    let _held = [target.register(&pair.transports[0], cuts), source.register(&pair.transports[1], [])];
    pair.carry(1, (&source, 0..15_000), (&target, 12_000));
    let reads = spy::take(READ);
    assert_eq!(offsets(&reads, &target), [19_999, 26_999, 19_999, 26_999]);
    assert_eq!(reads.iter().map(|read| read.lane).collect::<Vec<_>>(), [2, 2, 3, 3]);
    pair.carry(1, (&source, 0..100), (&target, 9900));
    assert_eq!(offsets(&spy::take(READ), &target), [9999]);
}

#[test]
fn gpu_memory_lands_only_after_its_flush() {
    in_guest!();
    let (source, target) = (Pages::host(5000), Pages::device(5000));
    for (variables, flushes) in [("NCCL_GDR_FLUSH_DISABLE=1", false), (IMPATIENT, true)] {
        let mut pair = Pair::new(ONE_RAIL, [variables, ""]);
        let _held = target.register(&pair.transports[0], []);
        spy::judge(|chain| if chain[0].opcode == READ { Fate::Dropped } else { Fate::Posted });
        source.scramble();
        assert_eq!(pair.try_carry(1, source.memory, target.memory).is_err(), flushes);
        assert_eq!(pair.ends[0].take(), None);
        assert!(source.read() == target.read());
    }
}

#[test]
fn a_peer_without_segments_is_served_through_staging() {
    in_guest!();
    const LEN: usize = 700_000;
    let plain = Pages::host(LEN);
    for cut in [Pages::host(LEN), Pages::device(LEN)] {
        let mut pair = Pair::new(ONE_RAIL, ["", OFF]);
        let _held = [cut.register(&pair.transports[0], [70_000, 400_000]), plain.register(&pair.transports[1], [])];
        registrations();
        // Only a target that crosses a boundary needs the peer's help.
        pair.carry(0, (&cut, 60_000..80_000), (&plain, 0));
        pair.carry(1, (&plain, 9..1000), (&cut, 70_000));
        assert_eq!(registrations(), 0);
        spy::take(READ);
        pair.carry(1, (&plain, 0..LEN - 5), (&cut, 5));
        assert_eq!(registrations(), 1);
        let flushed: &[_] = if cut.memory.is_on_device { &[69_999, 399_999, LEN - 1] } else { &[] };
        assert_eq!(offsets(&spy::take(READ), &cut), flushed);
    }
}

#[test]
fn the_off_switch_holds_whatever_the_peer_and_the_cache_can_do() {
    in_guest!();
    let (source, target) = (Pages::host(9000), Pages::host(9000));
    let mut pair = Pair::new(ONE_RAIL, [OFF, ""]);
    let capable = open(spy::verbs(), ONE_RAIL[0], "").unwrap();
    let _held = target.register(&capable, [4000]);
    let error = target.try_register(&pair.transports[0], &target.region([4000])).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidUsage && error.message().contains("NCCL_MULTI_SEGMENT_REGISTER"),
        "{error}"
    );
    registrations();
    pair.carry(1, (&source, 0..9000), (&target, 0));
    assert_eq!(registrations(), 1, "it was staged");
}

#[test]
fn an_empty_put_and_a_bare_bell_name_no_memory() {
    in_guest!();
    let target = Pages::device(8192);
    let mut pair = Pair::new(ONE_RAIL, [""; 2]);
    let _held = target.register(&pair.transports[0], [4096]);
    registrations();
    let nowhere = Memory { address: 1, len: 0, is_on_device: true };
    for memory in [nowhere, target.memory.part(4096, 0), target.memory.part(8192, 0)] {
        pair.try_carry(0, memory, nowhere).unwrap();
        pair.try_carry(1, nowhere, memory).unwrap();
    }
    (0..3).for_each(|index| pair.ends[1].channel.note(Key(index, 0), &[&[0; 16_000]]).unwrap());
    pair.try_events([3, 0]).unwrap();
    let requests: Vec<_> = spy::with(|spy| spy.chains.concat());
    assert!(requests.iter().all(|seen| seen.opcode == WRITE_WITH_IMMEDIATE && seen.rkey == requests[0].rkey));
    assert!(requests.iter().any(|seen| seen.local.is_none()), "no credit went by itself");
    assert_eq!(registrations(), 0);
}

#[test]
fn registrations_are_shared_and_counted_and_never_stale() {
    in_guest!();
    let (source, target) = (Pages::host(1 << 16), Pages::host(1 << 16));
    let mut pair = Pair::new(ONE_RAIL, [""; 2]);
    let other = open(spy::verbs(), ONE_RAIL[0], "").unwrap();
    let (objects, address) = (spy::with(|spy| spy.objects), source.memory.address);
    registrations();
    let (first, second) = (source.register(&pair.transports[0], []), source.register(&other, []));
    let head = source.try_register(&other, &Region::host(address..address + 4096)).unwrap();
    assert_eq!(registrations(), 1);

    let mut is_direct = |len| {
        pair.carry(0, (&source, 0..len), (&target, 0));
        spy::take(WRITE)[0].local.unwrap().address == address as u64
    };
    drop(first);
    assert!(is_direct(1 << 16));
    drop(second);
    // Other pages come to lie behind the head, while the NIC still has the old ones.
    // SAFETY: nothing refers to them.
    unsafe { rustix::mm::madvise(source.memory.at(4096).cast(), 60 << 10, rustix::mm::Advice::LinuxDontNeed) }.unwrap();
    assert!(is_direct(4096) && !is_direct(1 << 16));
    drop(head);
    assert!(!is_direct(4096));
    assert_eq!(spy::with(|spy| spy.objects), objects + 1, "only the staging buffer stays");
}

#[test]
fn gpu_memory_goes_by_dma_buf_or_is_refused() {
    in_guest!();
    let pages = Pages::device(8192);
    let mut region = pages.region([4096]);
    region.segments[1].dma_buf = Some((File::open("/dev/null").unwrap().into(), 4096));
    let fd = region.segments[1].dma_buf.as_ref().unwrap().0.as_raw_fd();
    let dma_bufs_used = |variables| {
        spy::with(|spy| spy.dma_bufs = Some(Vec::new()));
        let result = pages.try_register(&open(spy::verbs(), TWO_RAILS[0], variables).unwrap(), &region);
        result.map(|_| spy::with(|spy| spy.dma_bufs.take().unwrap())).map_err(|error| error.kind())
    };
    assert_eq!(dma_bufs_used(""), Ok(vec![(4096, fd); 2]));
    assert_eq!(dma_bufs_used("NCCL_NET_GDR_LEVEL=LOC"), Err(ErrorKind::InvalidUsage));
    assert_eq!(dma_bufs_used("NCCL_DMABUF_ENABLE=0"), Ok(vec![]));

    // Soft-RoCE refuses the dma-buf, and the kernel the addresses of the second segment.
    let rdma = open(spy::verbs(), TWO_RAILS[0], "").unwrap();
    let objects = spy::with(|spy| spy.objects);
    let both = MprotectFlags::READ | MprotectFlags::WRITE;
    // SAFETY: the pages are ours, and outlive any registration.
    let error = unsafe {
        rustix::mm::mprotect(pages.memory.at(0).cast(), 4096, both).unwrap();
        rdma.register(&region).unwrap_err()
    };
    assert!(error.kind() == ErrorKind::InvalidUsage && error.message().contains("as a dma-buf"), "{error}");
    assert_eq!(spy::with(|spy| spy.objects), objects, "the first segment was left registered");
}
