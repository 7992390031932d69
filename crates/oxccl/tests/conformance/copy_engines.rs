//! The zero CTA policy.

use std::thread;

use oxccl::raw::Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
use oxccl::raw::{Algorithm, Call};
use oxccl::{Communicator, Config, DataType, ErrorKind, ReduceOp};
use oxccl_gpu::Graph;
use oxccl_reference::Data;

use crate::buffer::Buffer;
use crate::case::{Case, Prepared, Scale};
use crate::failures::{A_WHILE, LARGE, SMALL, assert_says, die, failure, in_place};
use crate::numerics::DATA_COLLECTIVES;
use crate::platform::Platform;
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};
use crate::windows::verify_on_windows;

pub fn all() -> Vec<Scenario> {
    let gpu = Platform::has_gpu;
    let reach = |platform: &Platform| platform.has_gpu() && platform.reaches_peers();
    vec![
        scenario!(copy_engines_run_every_collective, [3], cluster_sizes: &[4], applies: gpu),
        scenario!(copy_engines_take_turns_with_kernels, [2], cluster_sizes: &[], applies: gpu),
        scenario!(copy_engines_fetch_from_windows, [3], cluster_sizes: &[], applies: reach),
        scenario!(copy_engines_share_the_null_stream, [2], applies: gpu),
        scenario!(copy_engines_replay_in_a_graph, [2], applies: gpu),
        scenario!(copy_engines_name_every_disagreement, [2], cluster_sizes: &[], applies: reach),
        scenario!(copy_engines_do_not_believe_an_aborted_rank, [2], applies: gpu),
        scenario!(
            copy_engines_name_a_killed_rank, [2],
            applies: |platform| platform.has_gpu() && platform.has_processes(), victim: Some(1)
        ),
    ]
}

/// One rank's asking is enough.
fn join(rank: &Rank) -> Communicator {
    rank.join_with(if rank.rank == 0 { Config::new().zero_ctas() } else { Config::new() })
}

fn copy_engines_run_every_collective(rank: &Rank) {
    let comm = join(rank);
    for collective in DATA_COLLECTIVES {
        for (count, dtype, in_place) in
            [(1, DataType::F32, false), (70_001, DataType::Bf16, true), (9, DataType::U8, true)]
        {
            let case = Case {
                dtype,
                in_place,
                root: 1,
                misaligned: true,
                data: Data::Hostile,
                ..Case::new(collective, count)
            };
            let launches = rank.count_launches(|| rank.verify(&comm, case));
            let launches = launches.filter(|_| !rank.platform.is_cluster);
            assert!(launches.is_none_or(|launches| launches == u64::from(collective.reduces())), "{case:?}");
        }
    }
    let case = Case { dtype: DataType::F16, ..Case::new(AllReduce, 5003) };
    rank.verify(&comm, Case { scale: Scale::Value, ..case });
    rank.verify(&comm, Case { scale: Scale::InMemory, collective: ReduceScatter, ..case });
    rank.verify(&comm, Case { bias: true, op: ReduceOp::Avg, in_place: true, ..case });
    if rank.platform.is_cluster {
        return rank.complete(&comm, Call::barrier()).unwrap();
    }
    assert_eq!(comm.route(&Call::barrier()).unwrap().algorithm, Algorithm::CopyEngines);
    assert!(rank.count_launches(|| rank.complete(&comm, Call::barrier()).unwrap()).is_none_or(|count| count == 0));
}

/// For single calls the staging buffers are small, so these take many rounds.
fn copy_engines_take_turns_with_kernels(rank: &Rank) {
    let comm = rank.join();
    for collective in DATA_COLLECTIVES {
        let cases = [true, false].map(|zero_ctas| Case { zero_ctas, in_place: true, ..Case::new(collective, 900_001) });
        let prepared = cases.map(|case| Prepared::new(rank.stream.as_ref(), &comm, case));
        // SAFETY: the buffers outlive the wait below.
        prepared.iter().for_each(|one| unsafe { comm.submit(&one.call.with_stream(rank.raw_stream())).unwrap() });
        comm.flush().unwrap();
        prepared.iter().for_each(|one| drop(one.verify()));
    }
}

fn copy_engines_fetch_from_windows(rank: &Rank) {
    let comm = join(rank);
    for collective in DATA_COLLECTIVES {
        for in_place in [false, true] {
            verify_on_windows(rank, &comm, Case { in_place, root: 2, ..Case::new(collective, 10_001) });
        }
    }
}

fn copy_engines_share_the_null_stream(rank: &Rank) {
    let comm = join(rank);
    for collective in [AllReduce, AllToAll] {
        let prepared = Prepared::new(rank.stream.as_ref(), &comm, Case::new(collective, 1000));
        // SAFETY: the buffers outlive the flush.
        unsafe { comm.submit(&prepared.call).unwrap() };
        comm.flush().unwrap();
        prepared.verify();
    }
}

fn copy_engines_replay_in_a_graph(rank: &Rank) {
    let (comm, stream) = (join(rank), rank.gpu_stream());
    let mut prepared =
        [AllReduce, AllGather, Broadcast].map(|it| Prepared::new(Some(stream), &comm, Case::new(it, 5000)));
    // SAFETY: the buffers outlive the replays.
    let queue = |one: &Prepared| unsafe { comm.submit(&one.call.with_stream(stream.as_raw())) };
    let graph = Graph::capture(stream, || prepared.iter().try_for_each(queue)).unwrap();
    for replay in 0..4 {
        prepared.iter_mut().for_each(Prepared::reset);
        rank.meet();
        if rank.rank == replay % 2 {
            thread::sleep(A_WHILE / 8);
        }
        // SAFETY: the buffers and the communicator outlive the wait below.
        unsafe { graph.launch(stream).unwrap() };
        comm.synchronize(stream).unwrap();
        prepared.iter().for_each(|one| drop(one.verify()));
    }
    rank.meet();
}

fn copy_engines_name_every_disagreement(rank: &Rank) {
    let named = |error: oxccl::Error, texts: &[&str]| assert_says(&error, error.kind(), texts);
    let error = failure(rank, &join(rank), in_place(AllGather, [SMALL, LARGE][rank.rank]));
    named(error, &["ranks disagree", "all_gather #1", "count 64 bytes", "count 4194304 bytes"]);

    let error = failure(rank, &rank.join(), |data| {
        let mut call = in_place(AllReduce, SMALL)(data);
        call.zero_ctas = rank.rank == 0;
        call
    });
    named(error, &["rank 0 called all_reduce #1 with the zero CTA policy", "rank 1 with the default"]);

    let (comm, buffer) = (join(rank), Buffer::shareable(rank.stream.as_ref(), &[0; 256], 0));
    buffer.register(&comm);
    named(
        failure(rank, &comm, |_| in_place(Broadcast, SMALL)(buffer.as_ptr().wrapping_add(4 * rank.rank))),
        &["rank 0 called broadcast #1 with offset 256 of window 0, but rank 1 with offset 260 of window 0"],
    );
}

/// Rank 0's stream goes on after the abort, and arrives at every barrier with nothing behind it.
fn copy_engines_do_not_believe_an_aborted_rank(rank: &Rank) {
    let (comm, stream) = (join(rank), rank.gpu_stream());
    let prepared = Prepared::new(Some(stream), &comm, Case::new(AllReduce, 1000));
    // SAFETY: the buffers outlive the replay.
    let graph = Graph::capture(stream, || unsafe { comm.submit(&prepared.call.with_stream(stream.as_raw())) }).unwrap();
    if rank.rank == 0 {
        // SAFETY: the buffers and the communicator outlive the wait below.
        unsafe { graph.launch(stream).unwrap() };
        comm.abort();
        stream.synchronize().unwrap();
    }
    rank.meet();
    if rank.rank == 1 {
        // SAFETY: as above.
        unsafe { graph.launch(stream).unwrap() };
        let error = comm.synchronize(stream).unwrap_err();
        assert!(!stream.is_idle().unwrap());
        comm.abort();
        assert_says(&error, ErrorKind::Remote, &["rank 0, which aborted"]);
    }
    rank.meet();
}

fn copy_engines_name_a_killed_rank(rank: &Rank) {
    let comm = join(rank);
    rank.verify(&comm, Case::new(AllGather, SMALL));
    if rank.rank == 1 {
        thread::sleep(A_WHILE);
        die();
    }
    let error = failure(rank, &comm, in_place(AllGather, SMALL));
    assert_says(&error, ErrorKind::Remote, &["all_gather #2", "rank 1, whose process has ended"]);
}
