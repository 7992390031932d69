//! Waits that can never end, waits that only look so, and the record of both.

use std::time::Duration;
use std::{env, fs, thread};

use oxccl::raw::Collective::{AllReduce, Broadcast};
use oxccl::raw::{Group, Put, Transfer, Wait};
use oxccl::{Communicator, Config, DataType, Error, ErrorKind, ReduceOp, Result};
use oxccl_recorder::{CallState, Dump};

use crate::case::Case;
use crate::failures::{SMALL, assert_says, in_place};
use crate::platform::{Backend, Platform};
use crate::rank::{Rank, raw};
use crate::scenario::{Scenario, scenario};

/// Ample time for a proof, if there were one.
const LATENESS: Duration = Duration::from_millis(1800);
/// More than any ring holds.
const LARGE: usize = 9 << 20;

pub fn all() -> Vec<Scenario> {
    // Waiting kernels cost the simulator a core each, so it takes one platform for each way of waiting.
    let chosen: fn(&Platform) -> bool = |it| {
        it.backend == Backend::Cuda
            || ["cpu_threads", "cpu_processes", "cpu_hosts", "sim_threads", "sim_processes", "sim_hosts"]
                .contains(&it.name)
    };
    let on_cpu: fn(&Platform) -> bool = |it| ["cpu_threads", "cpu_processes", "cpu_hosts"].contains(&it.name);
    vec![
        scenario!(a_cycle_on_one_communicator_is_a_deadlock, [2], applies: chosen),
        scenario!(a_long_cycle_is_a_deadlock_for_all, [9], applies: on_cpu),
        scenario!(communicators_in_opposite_order_are_a_deadlock, [2], applies: chosen),
        scenario!(a_finished_receive_hides_no_deadlock, [3], applies: on_cpu),
        scenario!(a_split_can_be_part_of_a_deadlock, [3], applies: on_cpu),
        scenario!(a_late_thread_is_no_deadlock, [2], applies: chosen, env: &[("OXCCL_WARN_AFTER", "1.5")],
            mentions: |_| &["a deadlock, unless another thread or a timeout ends it"]),
        scenario!(a_slow_chain_is_no_deadlock, [3], applies: chosen),
        scenario!(the_rank_that_holds_all_up_is_named, [6], applies: on_cpu),
        scenario!(
            a_failure_dumps_the_last_calls, [2],
            applies: chosen,
            mentions: |_| {
                &["were all_reduce #1, send #1 to rank 1, recv #1 from rank 1, all_reduce #2; its record is in"]
            }
        ),
    ]
}

/// Runs `calls` on a new communicator, and returns its failure.
fn failure(rank: &Rank, calls: impl FnOnce(&Communicator, *mut u8) -> Result<()>) -> Error {
    let (comm, buffer) = (rank.join(), rank.buffer(&vec![0; LARGE], 0));
    rank.meet();
    let error = calls(&comm, buffer.as_ptr()).and_then(|()| rank.settle(&comm)).unwrap_err();
    comm.abort();
    rank.meet();
    error
}

fn send(rank: &Rank, comm: &Communicator, data: *mut u8, (bytes, peer): (usize, usize)) -> Result<()> {
    // SAFETY: the buffer has `LARGE` bytes, and outlives the communicator's work.
    unsafe { comm.transfer(&[Transfer::send(data, bytes, DataType::U8, peer).with_stream(rank.raw_stream())]) }
}

fn recv(rank: &Rank, comm: &Communicator, data: *mut u8, (bytes, peer): (usize, usize)) -> Result<()> {
    // SAFETY: as above.
    unsafe { comm.transfer(&[Transfer::recv(data, bytes, DataType::U8, peer).with_stream(rank.raw_stream())]) }
}

fn all_reduce(rank: &Rank, comm: &Communicator, data: *mut u8) -> Result<()> {
    // SAFETY: as above.
    unsafe { comm.submit(&in_place(AllReduce, SMALL)(data).with_stream(rank.raw_stream())) }
}

/// A rank may hear of a peer's failure before it has the proof itself, and then it quotes the peer.
#[track_caller]
fn assert_deadlock(error: &Error, texts: &[&str]) {
    assert_says(error, if error.kind() == ErrorKind::Remote { ErrorKind::Remote } else { ErrorKind::Mismatch }, texts);
    assert!(error.message().contains("deadlock: "), "{error}");
}

fn a_cycle_on_one_communicator_is_a_deadlock(rank: &Rank) {
    let (peer, stream) = (1 - rank.rank, rank.raw_stream());
    let error = failure(rank, |comm, data| recv(rank, comm, data, (8, peer)).and(send(rank, comm, data, (8, peer))));
    assert_deadlock(&error, &["deadlock: rank 0 waits in recv #1 for rank 1; rank 1 waits in recv #1 for rank 0"]);

    let error =
        failure(rank, |comm, data| send(rank, comm, data, (LARGE, peer)).and(recv(rank, comm, data, (LARGE, peer))));
    assert_deadlock(&error, &["deadlock: rank 0 waits in send #1 for rank 1; rank 1 waits in send #1 for rank 0"]);

    let error = failure(rank, |comm, data| (0..300).try_for_each(|_| send(rank, comm, data, (4096, peer))));
    assert_deadlock(&error, &["rank 0 waits in send #", "rank 1 waits in send #"]);

    let error = failure(rank, |comm, data| match rank.rank {
        0 => recv(rank, comm, data, (8, 1)).and(all_reduce(rank, comm, data)),
        _ => all_reduce(rank, comm, data).and(send(rank, comm, data, (8, 0))),
    });
    assert_deadlock(&error, &["rank 0 waits in recv #1 for rank 1; rank 1 waits in ", "all_reduce"]);

    // SAFETY: neither has a buffer, and the stream outlives them.
    let error = failure(rank, |comm, _| unsafe {
        comm.put(&Put::signal_only(peer).with_stream(stream))?;
        comm.wait(&Wait::new(peer, 2).with_stream(stream)).and(comm.put(&Put::signal_only(peer).with_stream(stream)))
    });
    assert_deadlock(&error, &["rank 0 waits in wait_signal", "rank 1 waits in wait_signal"]);
}

fn a_long_cycle_is_a_deadlock_for_all(rank: &Rank) {
    // The last rank is no part of it.
    let ring = rank.size - 1;
    let error = failure(rank, |comm, data| {
        if rank.rank == ring {
            all_reduce(rank, comm, data)
        } else {
            recv(rank, comm, data, (8, (rank.rank + 1) % ring))
        }
    });
    assert_deadlock(&error, &["rank 0 waits in recv #1 for rank 1; rank 1", "rank 7 waits in recv #1 for rank 0"]);
}

fn communicators_in_opposite_order_are_a_deadlock(rank: &Rank) {
    let attempt = |config: Config, call: &dyn Fn(&Communicator, *mut u8) -> Result<()>| {
        let (mut comms, buffer) = ([(); 2].map(|()| rank.join_with(config.clone())), rank.buffer(&[0; 64], 0));
        let names = comms.each_ref().map(|comm| format!("on communicator {:016x}, rank", comm.fingerprint()));
        comms.rotate_left(rank.rank);
        rank.meet();
        let outcome = comms.iter().try_for_each(|comm| call(comm, buffer.as_ptr()));
        let error = outcome.and_then(|()| rank.settle(&comms[0])).unwrap_err();
        // An abort lets the stream go on, and the peer's call might then end.
        rank.meet();
        comms.iter().for_each(Communicator::abort);
        rank.meet();
        assert_deadlock(&error, &[&names[0], &names[1], "for rank 0, whose", "for rank 1, whose"]);
    };
    attempt(Config::new(), &|comm, data| all_reduce(rank, comm, data));
    if rank.platform.has_gpu() {
        attempt(Config::new().zero_ctas(), &|comm, data| all_reduce(rank, comm, data));
        attempt(Config::new(), &|comm, _| comm.all_reduce_in_place(&mut [1f32], ReduceOp::Sum));
    }
}

/// Rank 1's group has had its message from rank 0, which is stuck in the next.
fn a_finished_receive_hides_no_deadlock(rank: &Rank) {
    let error = failure(rank, |comm, data| match rank.rank {
        0 => send(rank, comm, data, (8, 1)).and(send(rank, comm, data, (LARGE, 1))),
        // SAFETY: the buffer has room for both.
        1 => unsafe { comm.transfer(&[0, 2].map(|peer| Transfer::recv(data.add(8 * peer), 8, DataType::U8, peer))) },
        _ => recv(rank, comm, data, (8, 0)),
    });
    assert_deadlock(&error, &["rank 0 waits in send #2 for rank 1; rank 1 waits in recv #1 for rank 2; rank 2 waits"]);
}

fn a_split_can_be_part_of_a_deadlock(rank: &Rank) {
    let error = failure(rank, |comm, data| match rank.rank {
        1 => recv(rank, comm, data, (8, 0)),
        _ => comm.split(Some(0), 0, None).map(drop),
    });
    assert_deadlock(&error, &["rank 0 waits in split for rank 1; rank 1 waits in recv #1 for rank 0"]);
}

/// Each rank's first call waits for the other's second, which another thread makes in the end.
fn a_late_thread_is_no_deadlock(rank: &Rank) {
    let mut comms = [(); 2].map(|()| rank.join());
    comms.rotate_left(rank.rank);
    let sum = |comm: &Communicator| {
        let mut value = [1f32];
        comm.all_reduce_in_place(&mut value, ReduceOp::Sum).unwrap();
        assert_eq!(value, [2.0]);
    };
    rank.meet();
    thread::scope(|scope| {
        scope.spawn(|| (thread::sleep(LATENESS), sum(&comms[1])));
        sum(&comms[0]);
    });
    rank.meet();
}

/// Rank 2 is late, and the others wait for it and each other in ways that all end.
fn a_slow_chain_is_no_deadlock(rank: &Rank) {
    let (first, second, other_stream) = (rank.join(), rank.join(), rank.new_stream());
    let buffers = [(); 3].map(|()| rank.buffer(&vec![0; LARGE], 0));
    let [a, b, c] = buffers.each_ref().map(|buffer| buffer.as_ptr());
    let message = |transfer: Transfer| transfer.with_stream(rank.raw_stream());
    rank.meet();
    let mut group = Group::new();
    match rank.rank {
        0 => group.push_transfers(&first, &[message(Transfer::send(a, LARGE, DataType::U8, 1))]).unwrap(),
        1 => {
            recv(rank, &first, a, (8, 2)).unwrap();
            group.push_transfers(&first, &[message(Transfer::recv(b, LARGE, DataType::U8, 0))]).unwrap();
        }
        _ => (thread::sleep(LATENESS), send(rank, &first, a, (8, 1)).unwrap()).1,
    }
    group.push(&second, &in_place(Broadcast, SMALL)(c).with_stream(raw(other_stream.as_ref()))).unwrap();
    // SAFETY: the buffers outlive the waits below.
    unsafe { group.submit() }.unwrap();
    rank.settle(&first).and(second.flush()).unwrap();
    rank.meet();
}

fn the_rank_that_holds_all_up_is_named(rank: &Rank) {
    let (late, timeout) = (rank.size - 1, Config::new().timeout(LATENESS));
    let chain = |comm: &Communicator| comm.recv(&mut [0u8], rank.rank + 1);
    let collective = |comm: &Communicator| comm.all_reduce_in_place(&mut vec![0f32; 1 << 18], ReduceOp::Sum);
    for call in [&chain as &dyn Fn(&Communicator) -> Result<()>, &collective] {
        let comm = rank.join_with(timeout.clone());
        rank.meet();
        if rank.rank != late {
            let error = call(&comm).unwrap_err();
            assert_says(&error, error.kind(), &["past its timeout", &format!("rank {late}")]);
        }
        rank.meet();
    }
}

fn a_failure_dumps_the_last_calls(rank: &Rank) {
    let folder = env::temp_dir().join(format!("oxccl-dumps-{:x}", rank.side.fingerprint()));
    let (comm, peer) = (rank.join_under(&[("OXCCL_DUMP_DIR", folder.to_str().unwrap())]).unwrap(), 1 - rank.rank);
    rank.verify(&comm, Case::new(AllReduce, SMALL));
    let buffer = rank.buffer(&[0; 1024], 0);
    rank.meet();
    send(rank, &comm, buffer.as_ptr(), (100, peer)).and(recv(rank, &comm, buffer.as_ptr(), (100, peer))).unwrap();
    let error = rank.complete(&comm, in_place(AllReduce, 1 + rank.rank)(buffer.as_ptr())).unwrap_err();
    comm.abort();

    let path = folder.join(format!("oxccl-{:016x}-{}.json", comm.fingerprint(), rank.rank));
    // A failure waits only a moment for its dump.
    let read = || fs::read(&path).ok().and_then(|bytes| Dump::from_json(&bytes).ok());
    let dump = (0..2000).find_map(|_| (thread::sleep(Duration::from_millis(10)), read()).1).unwrap();
    let [record] = &dump.ranks[..] else { panic!() };
    rank.meet();
    let _ = fs::remove_dir_all(&folder);
    assert_eq!((record.identity.rank, record.failure.as_deref()), (rank.rank, Some(error.message())));
    let calls = Vec::from_iter(record.calls.iter().map(|call| (&*call.name, call.number, call.bytes)));
    assert_eq!(
        calls,
        [("all_reduce", 1, 64), ("send", 1, 100), ("recv", 1, 100), ("all_reduce", 2, 4 + 4 * rank.rank as u64)]
    );
    assert_eq!(record.calls[0].state, if rank.stream.is_some() { CallState::Queued } else { CallState::Done });
    assert!(record.calls.is_sorted_by_key(|call| call.begin_ns));
}
