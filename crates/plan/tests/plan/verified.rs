//! The verifier accepts every schedule, and what it counts agrees with the cost model.

use oxccl_core::{Collective, DataType};
use oxccl_plan::{Algorithm, Phase, Plan, Planner, Policy, Proof, Request, Topology, verify};

use crate::random::Random;
use crate::support::{plan_by, plans, uniform};

#[track_caller]
fn proof(plan: &Plan, case: impl std::fmt::Debug) -> Proof {
    verify(plan).unwrap_or_else(|fault| panic!("{case:?}, {:?}: {fault}", plan.choice()))
}

/// The cost model's bytes between hosts in a round, for cells of one element.
fn modelled_bytes(plan: &Plan) -> usize {
    assert_eq!((plan.rounds(), plan.choice().cell_len), (1, 1));
    plan.prediction().stages.iter().filter(|it| it.phase == Phase::BetweenHosts).map(|it| it.bytes as usize).sum()
}

#[test]
fn every_candidate_on_random_topologies() {
    for seed in 0..200 {
        let mut random = Random::new(seed);
        let planner = if seed % 4 == 0 { random.planner(40, 3) } else { random.planner(12, 9) };
        for &collective in Collective::ALL {
            let request = random.request(collective, planner.topology().ranks(), 1 << 24);
            let plans = plans(&planner, request);
            assert!(!plans.is_empty());
            for plan in plans {
                proof(&plan, (seed, request));
            }
        }
    }
}

#[test]
fn every_number_of_hosts_keeps_the_order_with_few_peers() {
    for hosts in (1..=70).chain([127, 129, 257, 1025]) {
        let (planner, request) = (uniform(hosts, 1, &[]), Request::new(Collective::AllReduce, 1, DataType::Bf16));
        for plan in plans(&planner, request) {
            let (Algorithm::Halving { radix } | Algorithm::Exchange { radix }) = plan.choice().algorithm else {
                continue;
            };
            let (proof, levels) = (proof(&plan, hosts), hosts.next_power_of_two().ilog2().div_ceil(radix.ilog2()));
            assert!(proof.most_remote_peers <= 2 * (radix - 1) * levels as usize, "{hosts}: {proof:?}");
            assert!(proof.most_remote_bytes <= modelled_bytes(&plan), "{hosts}: {proof:?}");
        }
    }
}

#[test]
fn the_model_counts_the_bytes_that_the_steps_move() {
    let with_data = Collective::ALL.iter().filter(|&&it| it != Collective::Barrier);
    for (&collective, dtype) in with_data.flat_map(|it| [(it, DataType::F8E4M3), (it, DataType::F64)]) {
        let planner = uniform(32, 2, &[("OXCCL_ORDER", "any")]);
        let mut request = Request::new(collective, 1, dtype);
        request.biased = collective == Collective::AllReduce;
        // A double tree's figure is the mean of two lanes.
        for plan in &plans(&planner, request) {
            if !matches!(plan.choice().algorithm, Algorithm::DoubleTree { .. }) {
                assert_eq!(
                    proof(plan, request).most_remote_bytes,
                    modelled_bytes(plan),
                    "{request:?} {:?}",
                    plan.choice()
                );
            }
        }
    }
}

#[test]
fn pairwise_turns_in_several_batches() {
    let topology = Topology::new((0..330).map(|rank| rank % 270)).unwrap();
    let planner = Planner::new(topology, Policy::default());
    for collective in [Collective::AllToAll, Collective::Gather, Collective::Scatter] {
        for plan in plans(&planner, Request { root: 300, ..Request::new(collective, 5, DataType::U8) }) {
            proof(&plan, collective);
        }
    }
}

#[test]
fn a_rail_of_16384_hosts() {
    let (planner, request) = (uniform(16384, 1, &[]), Request::new(Collective::AllReduce, 1 << 26, DataType::Bf16));
    assert_eq!(proof(&plan_by(&planner, request, Algorithm::Halving { radix: 2 }), ()).most_remote_peers, 14);
}

#[test]
#[ignore = "takes gigabytes"]
fn all_of_131072_ranks() {
    let planner = uniform(16384, 8, &[]);
    for &collective in Collective::ALL.iter().filter(|&&it| it != Collective::AllToAll) {
        let count = if collective.has_parts() { 1 << 12 } else { 1 << 29 };
        let request = Request::new(collective, count * usize::from(collective != Collective::Barrier), DataType::Bf16);
        proof(&planner.plan(request).unwrap(), request);
    }
}
