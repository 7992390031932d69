//! The settings that steer the planner: `OXCCL_ORDER`, `NCCL_ALGO`, `NCCL_PROTO`, `NCCL_RINGS` and `RCCL_TREES`.

use oxccl::raw::Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
use oxccl::raw::{Call, Collective};
use oxccl::{Communicator, DataType, ErrorKind, ReduceOp};
use oxccl_reference::{Data, decode};

use crate::case::{Case, Prepared};
use crate::failures::{SMALL, assert_says};
use crate::numerics::DATA_COLLECTIVES;
use crate::platform::Platform;
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

const ANY_ORDER: (&str, &str) = ("OXCCL_ORDER", "any");
const LOG_CHOICES: &[(&str, &str)] = &[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "TUNING")];
/// Only an all-reduce has a bias.
const RING_ALL_REDUCE: &str = "biased: true } takes Choice { algorithm: Ring";
const TREE_ALL_REDUCE: &str = "biased: true } takes Choice { algorithm: DoubleTree";
/// These have several algorithms that `NCCL_ALGO` tells apart.
const STEERED: [Collective; 5] = [AllReduce, ReduceScatter, AllGather, Broadcast, Reduce];

pub fn all() -> Vec<Scenario> {
    let cpu = |platform: &Platform| platform.name == "cpu_hosts";
    vec![
        scenario!(
            every_algorithm_keeps_the_order, [],
            cluster_sizes: &[2, 3, 5, 8],
            applies: cpu,
            env: LOG_CHOICES,
            mentions: |_| &["Exchange {", "Halving {", "HalvingRing {", "algorithm: Ring", "Packets", "Staged"]
        ),
        scenario!(every_algorithm_keeps_the_order, [], cluster_sizes: &[5], applies: Platform::has_two_levels),
        scenario!(
            any_order_gives_all_ranks_equal_bits, [],
            cluster_sizes: &[3, 5, 8],
            applies: cpu,
            env: LOG_CHOICES,
            mentions: |size| if size == 8 { &[] } else { &[RING_ALL_REDUCE, TREE_ALL_REDUCE] }
        ),
        scenario!(
            every_algorithm_takes_many_rounds, [],
            cluster_sizes: &[3],
            applies: cpu,
            env: LOG_CHOICES,
            mentions: |_| &["Halving {", "HalvingRing {", "algorithm: Ring", "DoubleTree {"]
        ),
        scenario!(
            rings_and_trees_route_within_hosts, [],
            cluster_sizes: &[6],
            applies: Platform::has_two_levels,
            env: LOG_CHOICES
        ),
        scenario!(malformed_policies_are_named, [], cluster_sizes: &[2], applies: cpu),
    ]
}

/// Puts every other host in a second network domain. In one domain, the cost model gives the all-reduce of a few hosts
/// neither a ring nor a double tree.
fn join_in_two_domains(rank: &Rank, settings: &[(&str, &str)]) -> Communicator {
    let domain = ["even", "odd"][rank.platform.hosts(0..rank.size)[rank.rank] % 2];
    rank.join_under(&[settings, &[("OXCCL_NETWORK_DOMAIN", domain)]].concat()).unwrap()
}

/// Each collective on `bytes`, in place and not, and with a root that moves.
fn cases(rank: &Rank, collectives: &[Collective], dtype: DataType, bytes: usize) -> Vec<Case> {
    let case = |(nth, (collective, in_place)): (usize, (Collective, bool))| {
        let count = bytes / dtype.size() / if collective.has_parts() { rank.size } else { 1 } + 1;
        Case { dtype, in_place, root: nth % rank.size, misaligned: true, ..Case::new(collective, count) }
    };
    collectives.iter().flat_map(|&collective| [(collective, false), (collective, true)]).enumerate().map(case).collect()
}

/// Integers may take any route, so they reach the reducing rings and trees too.
fn verify_exactly(rank: &Rank, comm: &Communicator, collectives: &[Collective], bytes: usize) {
    for (dtype, op) in [(DataType::F16, ReduceOp::Avg), (DataType::I32, ReduceOp::Avg)] {
        for case in cases(rank, collectives, dtype, bytes) {
            rank.verify(comm, Case { op, ..case });
        }
    }
}

/// For sums in any order. No input is below 0.5, so one that is lost or repeated is far outside the tolerance.
fn verify_nearly(rank: &Rank, comm: &Communicator, bytes: usize) {
    use {DataType::*, ReduceOp::*};
    for (dtype, op, tolerance) in [(F32, Sum, 1e-4), (F16, Sum, 0.1), (F16, Avg, 0.1 / rank.size as f64)] {
        for case in cases(rank, &[AllReduce, ReduceScatter, Reduce], dtype, bytes) {
            let prepared = Prepared::new(rank.stream.as_ref(), comm, Case { op, ..case });
            rank.complete(comm, prepared.call).unwrap();
            for (buffer, expected) in &prepared.buffers {
                let is_near = |(a, b)| (decode(dtype, a) - decode(dtype, b)).abs() <= tolerance;
                assert!(
                    buffer.read().chunks(dtype.size()).zip(expected.chunks(dtype.size())).all(is_near),
                    "{op}, {case:?}"
                );
            }
            if case.collective == AllReduce {
                rank.assert_all_have(&prepared.buffers[0].0.read(), case);
            }
        }
    }
}

fn every_algorithm_keeps_the_order(rank: &Rank) {
    for (algorithm, protocol) in
        [("Tree", "LL"), ("tree", "Simple"), ("Ring", "LL128,Simple"), ("PAT,Tree;allreduce:^Tree,Ring", "")]
    {
        let comm = rank.join_under(&[("NCCL_ALGO", algorithm), ("NCCL_PROTO", protocol)]).unwrap();
        verify_exactly(rank, &comm, &DATA_COLLECTIVES, 40);
        verify_exactly(rank, &comm, &STEERED, 100_000);
        rank.complete(&comm, Call::barrier()).unwrap();
    }
}

fn any_order_gives_all_ranks_equal_bits(rank: &Rank) {
    for algorithm in ["Ring", "Tree"] {
        let comm = join_in_two_domains(rank, &[ANY_ORDER, ("NCCL_ALGO", algorithm)]);
        for bytes in [40, 300_000] {
            verify_nearly(rank, &comm, bytes);
        }
        let case = Case { dtype: DataType::Bf16, op: ReduceOp::Max, data: Data::Hostile, ..Case::new(AllReduce, 9001) };
        rank.verify(&comm, case);
        rank.verify(&comm, Case { dtype: DataType::I32, op: ReduceOp::Avg, count: 600_011, bias: true, ..case });
    }
}

fn every_algorithm_takes_many_rounds(rank: &Rank) {
    for algorithm in ["Ring", "Tree"] {
        let comm = join_in_two_domains(rank, &[("NCCL_ALGO", algorithm)]);
        let sums = cases(rank, &[AllReduce], DataType::F64, 8 << 20);
        let others = cases(rank, &STEERED, DataType::U64, 8 << 20).into_iter().filter(|case| case.in_place);
        others.chain(sums).for_each(|case| rank.verify(&comm, case));
    }
}

/// Each has a route for hosts of 1, 2 and 3 ranks, and some have two.
fn rings_and_trees_route_within_hosts(rank: &Rank) {
    let rings = ("NCCL_RINGS", "N0 0 2 1 N1|1 0|2 0 1|0");
    let trees = ("RCCL_TREES", "(1(2(0)))|(2(0)(1))|(1(0))|(0(1))|(0)");
    for settings in [[rings, ("NCCL_ALGO", "Ring")], [trees, ("NCCL_ALGO", "Tree")], [rings, trees]] {
        let comm = join_in_two_domains(rank, &settings);
        [40, 300_000]
            .into_iter()
            .for_each(|bytes| verify_exactly(rank, &comm, &[AllReduce, AllGather, Broadcast], bytes));
        verify_nearly(rank, &join_in_two_domains(rank, &[settings[0], settings[1], ANY_ORDER]), 300_000);
    }
}

fn malformed_policies_are_named(rank: &Rank) {
    let (rings, deep) = (vec!["0 1"; 129].join("|"), "(0".repeat(10_000));
    for (name, value) in [
        ("OXCCL_ORDER", "sometimes"),
        ("NCCL_ALGO", "Rign"),
        ("NCCL_ALGO", "allreduse:Ring"),
        ("NCCL_PROTO", "LL64"),
        ("NCCL_RINGS", "0 4294967297"),
        ("NCCL_RINGS", &rings),
        ("RCCL_TREES", "(0(x))"),
        ("RCCL_TREES", &deep),
    ] {
        assert_says(&rank.join_under(&[(name, value)]).unwrap_err(), ErrorKind::InvalidUsage, &[name]);
    }
    // These are well formed, and leave nothing for an all-reduce.
    for (name, value) in [("NCCL_ALGO", "allreduce:NVLS"), ("NCCL_PROTO", "allreduce:^LL,LL128,Simple")] {
        let comm = rank.join_under(&[(name, value)]).unwrap();
        rank.verify(&comm, Case::new(AllGather, SMALL));
        rank.meet();
        let error = comm.all_reduce_in_place(&mut [1f32], ReduceOp::Sum).unwrap_err();
        assert_says(&error, ErrorKind::InvalidUsage, &[name]);
        rank.meet();
    }
}
