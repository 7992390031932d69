//! Collectives that are made together.

use oxccl::gpu::Stream;
use oxccl::raw::Collective::AllReduce;
use oxccl::raw::{Call, Group};
use oxccl::{Communicator, Config};

use crate::case::{Case, Prepared};
use crate::numerics::DATA_COLLECTIVES;
use crate::platform::Platform;
use crate::rank::{Rank, raw};
use crate::scenario::{Scenario, scenario};
use crate::streams::COUNTS;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(one_thread_drives_every_rank_in_a_group, [1], applies: Platform::has_one_process),
        scenario!(one_thread_queues_for_its_gpus_in_turn, [1], applies: |platform| platform.name == "sim_gpus"),
        scenario!(a_group_takes_communicators_in_any_order, [2]),
        scenario!(small_calls_of_a_group_share_a_launch, [3], cluster_sizes: &[3, 4]),
    ]
}

fn one_thread_drives_every_rank_in_a_group(rank: &Rank) {
    let comms = [(); 2].map(|()| Communicator::local(3, &Config::new()).unwrap());
    let streams = [(); 3].map(|()| rank.new_stream());
    for one_stream in [false, true] {
        let (mut group, mut prepared) = (Group::new(), Vec::new());
        for member in 0..3 {
            let stream = streams[if one_stream { 0 } else { member }].as_ref();
            for (index, collective) in DATA_COLLECTIVES.into_iter().enumerate() {
                let comm = &comms[index % 2][member];
                let one = Prepared::new(stream, comm, Case::new(collective, COUNTS[index / 2 % 2]));
                group.push(comm, &stream.map_or(one.call, |stream| one.call.with_stream(stream.as_raw()))).unwrap();
                prepared.push(one);
            }
        }
        // SAFETY: the buffers live until they have been read, on the streams of their calls.
        unsafe { group.submit().unwrap() };
        prepared.iter().for_each(|one| drop(one.verify()));
    }
}

/// There are more launches than a stream's queue holds.
fn one_thread_queues_for_its_gpus_in_turn(_: &Rank) {
    let comms = Communicator::local(2, &Config::new().zero_ctas()).unwrap();
    let stream = |comm: &Communicator| match comm.device() {
        oxccl::Device::Gpu(gpu) => Stream::new(gpu).unwrap(),
        _ => unreachable!("the platform has GPUs"),
    };
    let (streams, group) = (comms.iter().map(stream).collect::<Vec<_>>(), oxccl::Group::new());
    for (comm, stream) in comms.iter().zip(&streams) {
        (0..500).for_each(|_| group.on(comm, stream).barrier().unwrap());
    }
    group.run().unwrap();
    comms.iter().for_each(|comm| comm.flush().unwrap());
}

fn a_group_takes_communicators_in_any_order(rank: &Rank) {
    let comms = [rank.join(), rank.join()];
    let streams = [(); 2].map(|()| rank.new_stream());
    let prepare =
        |which: usize| Prepared::new(streams[which].as_ref(), &comms[which], Case::new(AllReduce, COUNTS[which]));
    let (prepared, mut group) = ([0, 1].map(prepare), Group::new());
    for which in [rank.rank, 1 - rank.rank] {
        let stream = raw(streams[which].as_ref());
        group.push(&comms[which], &prepared[which].call.with_stream(stream)).unwrap();
    }
    // SAFETY: the buffers live until they have been read, on the streams of their calls.
    unsafe { group.submit().unwrap() };
    prepared.iter().for_each(|one| drop(one.verify()));
}

/// Rank 0 makes them one by one in the second pass, which its peers must not notice.
fn small_calls_of_a_group_share_a_launch(rank: &Rank) {
    let comm = rank.join();
    for all_in_groups in [true, false] {
        let case = |nth: usize| Case { root: nth % 3, ..Case::new(DATA_COLLECTIVES[nth % 8], 1 + nth * 7) };
        let prepared: Vec<_> = (0..20).map(|nth| Prepared::new(rank.stream.as_ref(), &comm, case(nth))).collect();
        let launches = rank.count_launches(|| {
            for some in prepared.chunks(if all_in_groups || rank.rank > 0 { 20 } else { 1 }) {
                let mut group = Group::new();
                some.iter().for_each(|one| group.push(&comm, &one.call.with_stream(rank.raw_stream())).unwrap());
                // SAFETY: the buffers outlive the wait below.
                unsafe { group.submit().unwrap() };
            }
        });
        rank.settle(&comm).unwrap();
        prepared.iter().for_each(|one| drop(one.verify()));
        if let (Some(launches), true) = (launches, all_in_groups && !rank.platform.is_cluster) {
            // Processes that take turns on a GPU need a launch for each step.
            let takes_turns = rank.count_launches(|| rank.complete(&comm, Call::barrier()).unwrap()) == Some(2);
            assert_eq!(launches, if takes_turns { 40 } else { 2 });
        }
    }
}
