//! What the cost model chooses, and what it predicts.

use oxccl_core::Collective::{self, *};
use oxccl_core::{DataType, ErrorKind, ReduceOp};
use oxccl_plan::{Algorithm, Exclusion, Links, Phase, Planner, Policy, Protocol, Request, Stage, Topology};

use crate::random::Random;
use crate::support::{plan_by, plans, policy, uniform};

fn chosen(planner: &Planner, collective: Collective, count: usize) -> Algorithm {
    planner.plan(Request::new(collective, count, DataType::F32)).unwrap().choice().algorithm
}

#[test]
fn small_calls_take_few_hops_and_large_ones_few_bytes() {
    let planner = uniform(64, 8, &[]);
    let choice = |count| planner.plan(Request::new(AllReduce, count, DataType::F32)).unwrap().choice();
    assert!(matches!(choice(8).algorithm, Algorithm::Exchange { radix: 8 }) && choice(8).protocol == Protocol::Packets);
    assert!(matches!(choice(1 << 28).algorithm, Algorithm::Halving { .. } | Algorithm::HalvingRing { .. }));
    assert!(choice(1 << 28).protocol == Protocol::Staged && choice(1 << 28).lanes > 1);
}

#[test]
fn small_parts_go_through_hosts_and_large_ones_go_straight() {
    let planner = uniform(64, 8, &[]);
    assert_eq!(chosen(&planner, AllToAll, 4), Algorithm::Relay);
    assert!(matches!(chosen(&planner, Gather, 4), Algorithm::Halving { .. }));
    // The root's one NIC is slower than all of its host's.
    assert!(matches!(chosen(&planner, Scatter, 1 << 20), Algorithm::Halving { .. }));
    assert_eq!(chosen(&planner, AllToAll, 1 << 20), Algorithm::Direct);
}

#[test]
fn only_exact_reductions_leave_the_fixed_order_unasked() {
    let ring = |order, dtype, op| {
        let planner = uniform(6, 2, &[("OXCCL_ORDER", order)]);
        let candidates = planner.candidates(Request { op, ..Request::new(AllReduce, 100, dtype) }).unwrap();
        Vec::from_iter(candidates.iter().filter(|it| !it.0.keeps_order()).map(|it| it.1.err()))
    };
    assert_eq!(ring("fixed", DataType::F32, ReduceOp::Sum), [Some(Exclusion::Order); 2]);
    assert_eq!(ring("fixed", DataType::F64, ReduceOp::Prod), [Some(Exclusion::Order); 2]);
    assert_eq!(ring("fixed", DataType::F32, ReduceOp::Max), [None; 2]);
    assert_eq!(ring("fixed", DataType::I8, ReduceOp::Avg), [None; 2]);
    assert_eq!(ring("any", DataType::F32, ReduceOp::Sum), [None; 2]);
}

#[test]
fn sums_of_several_hosts_are_counted_wide() {
    let planner = uniform(4, 1, &[]);
    let bytes = |op| {
        let request = Request { op, ..Request::new(AllReduce, 4000, DataType::Bf16) };
        Vec::from_iter(
            plan_by(&planner, request, Algorithm::Halving { radix: 2 }).prediction().stages.iter().map(|it| it.bytes),
        )
    };
    assert_eq!(bytes(ReduceOp::Sum), [2000 * 2 + 1000 * 4, 3000 * 2]);
    assert_eq!(bytes(ReduceOp::Max), [3000 * 2, 3000 * 2]);
}

#[test]
fn the_compact_tree_wins_when_crossing_is_slow_and_the_call_is_small() {
    let mut links = Links::default();
    links.spine.latency_ns = 50_000;
    let topology = Topology::uniform(64, 1).unwrap().with_domains(|host| host as u64 / 32).with_links(links);
    let planner = Planner::new(topology, policy(&[("OXCCL_ORDER", "any")]).unwrap());
    let time = |count, compact| {
        let request = Request::new(AllReduce, count, DataType::F32);
        plan_by(&planner, request, Algorithm::DoubleTree { compact }).prediction().time_ns
    };
    assert!(time(16, true) < time(16, false));
    assert!(time(1 << 28, true) > time(1 << 28, false));
}

#[test]
fn no_prediction_beats_the_bound() {
    for seed in 0..300 {
        let mut random = Random::new(seed);
        let (planner, collective) = (random.planner(70, 9), random.pick(Collective::ALL));
        let request = random.request(collective, planner.topology().ranks(), 1 << 28);
        for plan in plans(&planner, request) {
            let prediction = plan.prediction();
            assert!(
                prediction.time_ns >= prediction.bound_ns,
                "{seed}: {request:?} {:?} {prediction:?}",
                plan.choice()
            );
        }
    }
}

#[test]
fn the_choice_does_not_depend_on_what_hosts_are_called() {
    let choice = |names: [u64; 3]| {
        let planner = Planner::new(Topology::new([0, 1, 0, 2, 1].map(|host| names[host])).unwrap(), <_>::default());
        let plan = planner.plan(Request::new(AllReduce, 1 << 20, DataType::F16)).unwrap();
        (plan.choice(), Vec::from_iter(plan.stages(3, 0).iter().flat_map(Stage::steps)))
    };
    assert_eq!(choice([1, 2, 3]), choice([u64::MAX, 0, 7]));
}

#[test]
fn one_rank_of_131072_has_few_steps_and_gets_a_rings_lazily() {
    let (planner, request) = (uniform(16384, 8, &[]), Request::new(AllReduce, 1 << 28, DataType::I32));
    let stages = plan_by(&planner, request, Algorithm::Halving { radix: 2 }).stages(77_777, 0);
    assert!(stages.iter().flat_map(Stage::steps).count() < 200);
    let (within, between) = (Phase::WithinHost, Phase::BetweenHosts);
    assert_eq!(Vec::from_iter(stages.iter().map(Stage::phase)), [within, between, between, within]);
    assert_eq!(plan_by(&planner, request, Algorithm::Ring).stages(77_777, 0)[1].steps().count(), 16383 * 5);
}

#[test]
fn an_empty_collective_has_no_rounds_but_a_barrier_has_one() {
    let planner = uniform(3, 2, &[]);
    for &collective in Collective::ALL {
        let plan = planner.plan(Request::new(collective, 0, DataType::U8)).unwrap();
        assert_eq!(plan.rounds(), usize::from(collective == Barrier));
    }
}

#[test]
fn what_cannot_be_planned_is_refused() {
    let (planner, sum) = (uniform(3, 2, &[]), Request::new(Reduce, 10, DataType::F32));
    let scaled_max = Request { op: ReduceOp::Max, premultiplied: true, ..sum };
    for request in
        [Request { root: 6, ..sum }, Request { count: usize::MAX, ..sum }, Request { biased: true, ..sum }, scaled_max]
    {
        assert_eq!(planner.plan(request).unwrap_err().kind(), ErrorKind::InvalidArgument, "{request:?}");
    }
    assert!(planner.with_scratch(8).plan(sum).unwrap_err().message().contains("8 bytes of scratch are too few"));
    for (hosts, ranks_per_host) in [(0, 8), (8, 0), (1, 65), (usize::MAX, 2)] {
        assert_eq!(Topology::uniform(hosts, ranks_per_host).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn slow_adds_make_two_hosts_share_them() {
    let algorithm = |combining_megabytes_per_s| {
        let topology =
            Topology::uniform(2, 1).unwrap().with_links(Links { combining_megabytes_per_s, ..Links::default() });
        let request = Request::new(AllReduce, 1 << 22, DataType::F32);
        Planner::new(topology, Policy::default()).plan(request).unwrap().choice().algorithm
    };
    assert_eq!(algorithm(None), Algorithm::Exchange { radix: 2 });
    assert_eq!(algorithm(std::num::NonZeroU32::new(10_000)), Algorithm::Halving { radix: 2 });
}
