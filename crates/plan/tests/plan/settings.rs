//! `NCCL_ALGO`, `NCCL_PROTO`, `NCCL_RINGS` and `RCCL_TREES`: what is refused, and what the rest does to a plan.

use oxccl_core::Collective::{self, *};
use oxccl_core::{DataType, ErrorKind};
use oxccl_plan::{Algorithm, Phase, Plan, Protocol, Request, Step, verify};

use crate::support::{plan_by, plans, policy, uniform};

fn request(collective: Collective) -> Request {
    Request::new(collective, 1 << 20, DataType::F32)
}

/// The first word of each algorithm that is allowed.
fn allowed(variables: &[(&str, &str)], collective: Collective) -> String {
    let planner = uniform(2, 2, variables);
    let names = plans(&planner, request(collective)).into_iter().map(|plan| plan.choice().algorithm.to_string());
    Vec::from_iter(names.map(|name| name.split(',').next().unwrap().to_owned())).join(", ")
}

/// Whom `rank` puts to in its last stage that does so within the host.
fn last_local_targets(plan: &Plan, rank: usize, lane: usize) -> Vec<usize> {
    let target = |step| if let Step::Put { to, .. } = step { Some(to) } else { None };
    let stages = plan.stages(rank, lane);
    let local = stages.iter().filter(|stage| stage.phase() == Phase::WithinHost);
    let mut targets = local.map(|it| Vec::from_iter(it.steps().filter_map(target))).rfind(|it| !it.is_empty()).unwrap();
    targets.dedup();
    targets
}

#[test]
fn malformed_and_oversized_values_are_refused_by_name() {
    let gpus = Vec::from_iter((0..65).map(|gpu| gpu.to_string()));
    let chain = format!("({}{}", gpus.join("("), ")".repeat(65));
    let (rings, trees, deep, nics) =
        (["0 1"; 129].join("|"), ["(0)"; 129].join("|"), "(0".repeat(100_000), "N0 ".repeat(65));
    let cases: [(&str, &[&str]); 5] = [
        (
            "RCCL_TREES",
            &["(1)(2)(3)(4)(5)(6", "(4294967299)", "(5)(6)|(0)(x)", "(0 (1))", "(0(1)(2)(3)(4))", "()", "(0))", "0"],
        ),
        ("RCCL_TREES", &[&chain, &trees, &deep, "(é)"]),
        ("NCCL_RINGS", &["0 4294967297", "N4294967296 0 1 N1", "N 0 1", &rings, &gpus.join(" "), &nics]),
        (
            "NCCL_ALGO",
            &["Rings", "Ring;Tree", "gather:ring", "allreduce:", "^", "ring,^tree", "LL", "allreduce:ring:tree"],
        ),
        ("NCCL_PROTO", &["LL64", "Ring", "allreduce:LL;Simple"]),
    ];
    for (name, value) in cases.into_iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value))) {
        let error = policy(&[(name, value)]).expect_err(value);
        assert_eq!(error.kind(), ErrorKind::InvalidUsage);
        assert!(error.message().starts_with(&format!("{name}=")) && error.message().len() < 200, "{error}");
    }
}

#[test]
fn values_at_the_limits_are_used() {
    let gpus = Vec::from_iter((0..64).map(|gpu| gpu.to_string()));
    let (ring, chain) = (gpus.join(" "), format!("({}{}", gpus.join("("), ")".repeat(64)));
    assert_eq!(uniform(2, 64, &[("NCCL_RINGS", &vec![ring; 128].join("|"))]).remarks(request(AllGather)), [""; 0]);
    let planner = uniform(2, 64, &[("RCCL_TREES", &vec![chain; 128].join("|")), ("OXCCL_ORDER", "any")]);
    let plan = plan_by(&planner, request(AllReduce), Algorithm::DoubleTree { compact: false });
    assert_eq!((plan.choice().lanes, last_local_targets(&plan, 62, 255)), (256, vec![63]));
}

#[test]
fn later_entries_replace_earlier_ones_and_a_caret_inverts() {
    let any = |algo, collective| allowed(&[("OXCCL_ORDER", "any"), ("NCCL_ALGO", algo)], collective);
    assert_eq!(
        any("ring,collnetdirect;allreduce:tree,collnetdirect", AllReduce),
        "exchange, halving/doubling, double tree"
    );
    assert_eq!(any("ring,collnetdirect;allreduce:tree,collnetdirect", Broadcast), "ring");
    assert_eq!(any("ALLREDUCE:^Tree", AllReduce), "halving/doubling, halving/ring, ring");
    assert_eq!(any("allreduce:^tree", Reduce), "exchange, halving/doubling, ring, double tree");
    assert_eq!(any(" allgather : ring ; allgather : pat ,;\r", AllGather), "halving/doubling");
    assert_eq!(any("NVLS", AllToAll), "relay, direct");
}

#[test]
fn ring_alone_shapes_only_the_phases_that_move_data() {
    let ring = [("NCCL_ALGO", "Ring")];
    assert_eq!(allowed(&ring, AllReduce), "halving/ring");
    assert_eq!(allowed(&ring, ReduceScatter), "halving/doubling");
    assert_eq!(allowed(&ring, AllGather), "ring");
    assert!(uniform(2, 2, &ring).remarks(request(AllReduce))[0].contains("only the phases that move data"));
    assert!(uniform(2, 2, &ring).remarks(request(AllGather)).is_empty());
}

#[test]
fn there_is_no_silent_fallback() {
    for (name, value) in [("NCCL_ALGO", "NVLS,CollNetChain"), ("NCCL_PROTO", "^LL,LL128,Simple")] {
        let error = uniform(2, 2, &[(name, value)]).plan(request(AllReduce)).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidUsage && error.message().starts_with(name), "{error}");
    }
}

#[test]
fn the_protocol_is_one_that_is_allowed() {
    let protocol = |value, count| {
        uniform(4, 2, &[("NCCL_PROTO", value)]).plan(Request { count, ..request(AllReduce) }).unwrap().choice().protocol
    };
    assert_eq!(protocol("simple", 1), Protocol::Staged);
    assert_eq!(protocol("^LL128;allreduce:LL128", 1 << 28), Protocol::Packets);
}

#[test]
fn lanes_take_the_rings_in_turn_and_odd_hosts_reverse_them() {
    let planner = uniform(2, 4, &[("NCCL_RINGS", "N0 0 2 1 3 N1|0 1|3,1,0,2")]);
    let plan = planner.plan(request(AllGather)).unwrap();
    let next = |rank, lane| last_local_targets(&plan, rank, lane);
    assert_eq!([next(0, 0), next(1, 0), next(1, 1), next(1, 2)], [[2], [3], [0], [3]]);
    assert_eq!([next(4, 0), next(5, 1)], [[7], [7]]);
    verify(&plan).unwrap();
}

#[test]
fn with_no_usable_ring_the_plan_is_the_usual_one() {
    let usual = uniform(2, 3, &[]).plan(request(AllGather)).unwrap().choice();
    for rings in ["0 1", "0 1 1", "0 1 3", "N0 0 1 2", "0 N0 1 N1 2", "N0 N1 0 1 2", "|", "none"] {
        let planner = uniform(2, 3, &[("NCCL_RINGS", rings)]);
        assert_eq!(planner.plan(request(AllGather)).unwrap().choice(), usual, "{rings}");
        assert_eq!(planner.remarks(request(AllGather)), ["NCCL_RINGS has no usable ring for a host of 3 ranks"]);
    }
}

#[test]
fn lanes_take_the_trees_in_turn_and_trees_override_rings() {
    let variables =
        [("RCCL_TREES", "(0(1(3))(2))|(0(1))|(3(0)(1)(2))"), ("NCCL_RINGS", "0 1 2 3"), ("OXCCL_ORDER", "any")];
    let planner = uniform(3, 4, &variables);
    let plan = plan_by(&planner, request(AllReduce), Algorithm::DoubleTree { compact: false });
    assert_eq!(last_local_targets(&plan, 4, 0), [5, 6]);
    assert_eq!(last_local_targets(&plan, 7, 1), [4, 5, 6]);
    assert_eq!(last_local_targets(&plan, 5, 2), [7]);
    verify(&plan).unwrap();
    assert!(planner.remarks(request(AllReduce)).iter().any(|remark| remark.contains("RCCL_TREES overrides")));
    assert_eq!(last_local_targets(&planner.plan(request(AllGather)).unwrap(), 0, 0), [1, 2, 3]);
}

#[test]
fn rings_and_trees_count_devices_and_not_ranks() {
    let on_reversed_devices = |variables| {
        let topology = oxccl_plan::Topology::uniform(2, 4).unwrap().with_devices(|rank| 7 - rank);
        oxccl_plan::Planner::new(topology, crate::support::policy(variables).unwrap())
    };
    let planner = on_reversed_devices(&[("NCCL_RINGS", "0 2 1 3")]);
    assert_eq!(last_local_targets(&planner.plan(request(AllGather)).unwrap(), 3, 0), [1]);
    let planner = on_reversed_devices(&[("RCCL_TREES", "(0(1(3))(2))"), ("OXCCL_ORDER", "any")]);
    let plan = planner.plan(request(AllReduce)).unwrap();
    assert_eq!(plan.choice().algorithm, Algorithm::DoubleTree { compact: false });
    assert_eq!(last_local_targets(&plan, 3, 0), [2, 1]);
}
