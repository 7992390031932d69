//! Splitting and suspending communicators, having many, and using one for long.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use oxccl::raw::Collective::{AllGather, AllReduce, ReduceScatter};
use oxccl::raw::{Algorithm, Call};
use oxccl::{Communicator, Config, ErrorKind, UniqueId};
use oxccl_gpu::Graph;

use crate::case::{Case, Prepared};
use crate::failures::{A_WHILE, LARGE, SMALL, assert_says, die, failure, in_place};
use crate::numerics::DATA_COLLECTIVES;
use crate::platform::{Backend, Platform};
use crate::rank::{Rank, raw};
use crate::scenario::{Scenario, scenario};
use crate::transfers::{Message, complete, round_the_ring};

pub fn all() -> Vec<Scenario> {
    let first = Platform::is_first_of_its_kind;
    vec![
        scenario!(splitting_orders_ranks_by_key, [1, 5]),
        scenario!(a_split_inherits_its_config, [2], applies: |platform| platform.has_gpu() && platform.has_threads()),
        scenario!(a_split_names_a_killed_rank, [3], applies: Platform::has_processes, victim: Some(2)),
        scenario!(different_changes_are_named, [2], applies: first),
        scenario!(a_set_up_can_be_abandoned, [2], applies: first),
        scenario!(all_outlasts_a_suspension, [1, 3], cluster_sizes: &[3, 4]),
        scenario!(
            a_replay_during_a_suspension_is_refused, [2],
            applies: |it| it.has_gpu() && it.is_first_of_its_kind()
        ),
        scenario!(
            suspending_gives_memory_back, [2],
            // A real GPU's free memory also changes with the other tests.
            applies: |platform| platform.has_threads() && platform.backend == Backend::Simulated
        ),
        scenario!(twelve_communicators_run_at_once, [2], cluster_sizes: &[], applies: first, gibibytes: 2),
        // Processes have no gate, so their streams must not share hardware queues.
        scenario!(
            twelve_communicators_run_at_once, [], cluster_sizes: &[2], gibibytes: 2,
            applies: |platform| platform.name == "cuda_hosts",
            env: &[("CUDA_DEVICE_MAX_CONNECTIONS", "32")]
        ),
        scenario!(counters_pass_two_to_the_thirty_second, [3], cluster_sizes: &[3, 4]),
    ]
}

fn splitting_orders_ranks_by_key(rank: &Rank) {
    let (comm, me) = (rank.join(), rank.rank);
    // Ranks 0, 2 and 4 in reverse, rank 1 alone, and rank 3 in none.
    let child = comm.split([Some(7), Some(0), Some(7), None, Some(7)][me], -(me as i64), None).unwrap();
    let expected: &[u32] = if rank.size == 1 { &[0] } else { [&[4, 2, 0][..], &[1], &[4, 2, 0], &[], &[4, 2, 0]][me] };
    assert_eq!(child.is_none(), expected.is_empty());
    // Equal keys keep their order.
    let copy = comm.split(Some(7), 0, None).unwrap().unwrap();
    assert_eq!((copy.rank(), copy.size(), copy.device()), (me, rank.size, rank.device));
    assert_ne!(copy.fingerprint(), comm.fingerprint());
    drop(comm);
    rank.verify(&copy, Case::new(AllReduce, SMALL));
    if let Some(child) = child {
        let mut members = vec![0; child.size()];
        child.all_gather(&[me as u32], &mut members).unwrap();
        assert_eq!(members, expected);
        assert_eq!(child.split(Some(0), 0, None).unwrap().unwrap().rank(), child.rank());
    }
}

fn a_split_inherits_its_config(rank: &Rank) {
    let comm = rank.join_with(Config::new().zero_ctas());
    let route = |config: Option<&Config>| {
        let call = Call::new(AllGather, std::ptr::null(), std::ptr::null_mut(), 8 * LARGE, oxccl::DataType::U8);
        let route = comm.split(Some(0), 0, config).unwrap().unwrap().route(&call).unwrap();
        (route.algorithm, route.blocks)
    };
    assert_eq!(route(None), (Algorithm::CopyEngines, 0));
    assert_eq!(route(Some(&Config::new().max_blocks(2))), (Algorithm::Staged, 2));
}

fn a_split_names_a_killed_rank(rank: &Rank) {
    let comm = rank.join();
    if rank.rank == 2 {
        thread::sleep(A_WHILE);
        die();
    }
    let error = comm.split(Some(0), 0, None).unwrap_err();
    assert_says(&error, ErrorKind::Remote, &["split", "rank 2, whose process has ended"]);
    assert_eq!(comm.check(), Err(error));
}

fn different_changes_are_named(rank: &Rank) {
    let comm = rank.join();
    let outcome = if rank.rank == 0 { comm.split(None, 0, None).map(drop) } else { comm.suspend() };
    assert_says(&outcome.unwrap_err(), ErrorKind::Mismatch, &["rank 0 called split, but rank 1 called suspend"]);
}

fn a_set_up_can_be_abandoned(rank: &Rank) {
    let (comm, flag) = (rank.join(), Arc::new(AtomicBool::new(false)));
    if rank.rank == 0 {
        let config = Config::new().device(rank.device).abort_flag(flag.clone());
        thread::scope(|scope| {
            let join = scope.spawn(|| Communicator::join(&UniqueId::new()?, 0, 2, &config));
            let split = scope.spawn(|| comm.split(Some(0), 0, None));
            thread::sleep(A_WHILE);
            assert!(!join.is_finished() && !split.is_finished());
            flag.store(true, Ordering::Relaxed);
            comm.abort();
            assert_eq!(join.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
            assert_eq!(split.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
        });
    }
    rank.meet();
}

fn all_outlasts_a_suspension(rank: &Rank) {
    let (comm, stream, (next, previous)) = (rank.join(), rank.stream.as_ref(), rank.neighbours());
    let cases = [(SMALL, false), (LARGE, false), (LARGE, true)];
    let case = |(count, shareable)| Case { shareable, ..Case::new(AllReduce, count) };
    let mut prepared = cases.map(|it| Prepared::new(stream, &comm, case(it)));
    prepared[2].buffers.iter().for_each(|(buffer, _)| _ = buffer.register(&comm));
    let calls = prepared.each_ref().map(|one| one.call.with_stream(raw(stream)));
    // SAFETY: the buffers outlive the communicator's work.
    let queue = || calls.iter().try_for_each(|call| unsafe { comm.submit(call) });
    let graph = stream.map(|stream| Graph::capture(stream, queue).unwrap());
    assert_says(&comm.resume().unwrap_err(), ErrorKind::InvalidUsage, &["not suspended"]);
    for round in 0..2 {
        queue().and_then(|()| rank.settle(&comm)).unwrap();
        let (send, recv) = (
            Message::send(stream, (rank.rank, next), 100, round),
            Message::recv(stream, (previous, rank.rank), 100, round),
        );
        (rank.size > 1).then(|| complete(rank, &comm, &[send]).unwrap());

        comm.suspend().unwrap();
        assert!(comm.memory().unwrap().is_suspended);
        assert_says(&comm.barrier().unwrap_err(), ErrorKind::InvalidUsage, &["suspended"]);
        assert_says(&comm.suspend().unwrap_err(), ErrorKind::InvalidUsage, &["already suspended"]);
        let group = oxccl::Group::new();
        group.with(&comm).barrier().unwrap();
        comm.resume().unwrap();
        group.run().unwrap();

        (rank.size > 1).then(|| complete(rank, &comm, &[recv]).unwrap());
        prepared.iter_mut().for_each(Prepared::reset);
        rank.meet();
        // SAFETY: the buffers and the communicator outlive the wait below.
        graph.as_ref().map_or_else(queue, |graph| unsafe { graph.launch(rank.gpu_stream()) }).unwrap();
        rank.settle(&comm).unwrap();
        prepared.iter().for_each(|one| drop(one.verify()));
    }
    rank.meet();
}

fn a_replay_during_a_suspension_is_refused(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    let graph = Graph::capture(stream, || comm.on(stream).barrier()).unwrap();
    rank.meet();
    comm.suspend().unwrap();
    // SAFETY: dropping the communicator waits for the replay.
    unsafe { graph.launch(stream).unwrap() };
    let error = comm.synchronize(stream).unwrap_err();
    comm.abort();
    assert_says(&error, ErrorKind::InvalidUsage, &["barrier #1", "suspended"]);
}

fn suspending_gives_memory_back(rank: &Rank) {
    let comm = rank.join();
    let (before, stats) = (rank.free_gpu_memory(), comm.memory().unwrap());
    assert!(stats.suspendable > 3 * stats.persistent && stats.persistent > 0, "{stats:?}");
    comm.suspend().unwrap();
    assert_eq!(rank.free_gpu_memory() - before, rank.size * stats.suspendable);
    comm.resume().unwrap();
    assert_eq!(rank.free_gpu_memory(), before);
}

fn twelve_communicators_run_at_once(rank: &Rank) {
    let comms = [(); 12].map(|()| (rank.join(), rank.new_stream()));
    let (all_done, is_cluster) = (&Barrier::new(comms.len()), rank.platform.is_cluster);
    thread::scope(|scope| {
        for (nth, (comm, stream)) in comms.iter().enumerate() {
            scope.spawn(move || {
                // 4 MiB of input, and no two communicators with the same.
                let case = Case::new(ReduceScatter, LARGE / comm.size() + 4 * nth);
                let mut prepared = Prepared::new(stream.as_ref(), comm, case);
                for _ in 0..30 {
                    prepared.reset();
                    // SAFETY: the buffers outlive the flush.
                    unsafe { comm.submit(&prepared.call.with_stream(raw(stream.as_ref()))).unwrap() };
                    comm.flush().unwrap();
                    prepared.verify();
                }
                // A free would keep the other threads from launching what the other process's free waits for.
                is_cluster.then(|| all_done.wait());
            });
        }
    });
}

/// The counters start ten short, and every kind of call is made on both sides of 2^32, on streams that change.
fn counters_pass_two_to_the_thirty_second(rank: &Rank) {
    let (comm, other) = (rank.join_with(Config::new().near_wrap()), rank.new_stream());
    for nth in 0..20 {
        let stream = if nth % 2 == 0 { rank.stream.as_ref() } else { other.as_ref() };
        // Call 9 is the one whose packets have the flag 0. No call before it has written most of them.
        let count = if nth == 9 { 10_000 } else { [SMALL, 400_000, 1][nth % 3] };
        let prepared = Prepared::new(stream, &comm, Case::new(DATA_COLLECTIVES[nth % 8], count));
        if nth == 9 && rank.rank == 1 {
            thread::sleep(A_WHILE / 4);
        }
        // SAFETY: the buffers outlive the flush.
        unsafe { comm.submit(&prepared.call.with_stream(raw(stream))).unwrap() };
        if nth % 4 == 0 {
            complete(rank, &comm, &round_the_ring(rank, rank.stream.as_ref(), 1000, nth)).unwrap();
        }
        comm.flush().unwrap();
        prepared.verify();
    }
    let error = failure(rank, &comm, in_place(AllReduce, 1 + rank.rank));
    assert_says(&error, error.kind(), &["all_reduce #4294967307"]);
}
