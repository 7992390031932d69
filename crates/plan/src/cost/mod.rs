//! The cost model. It uses only integers and facts that all ranks share, so all ranks choose alike.
//!
//! A round takes the sum of its stages' latencies and of the time that their bytes need on the links. After the first
//! round, the pipeline is held up by whichever is slowest: the links within a host, the network, or the lanes, each of
//! which runs one round at a time. Local copies and contention between jobs are not counted.

mod legs;

use oxccl_core::Collective;

pub(crate) use self::legs::{Leg, footprint, legs};
use crate::plan::Job;
use crate::{Choice, Link, Phase, Plan, Protocol, Request, Topology};

/// What a staged put adds to a hop, to make its data visible before its signal.
const FENCE_PS: u128 = 1_000_000;
/// How long a rank takes to post one message within its host, or to take one in.
const MESSAGE_PS: u128 = 200_000;

/// What the cost model expects of a plan. Nothing in it is measured.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prediction {
    /// Nanoseconds for the call.
    pub time_ns: u64,
    /// Nanoseconds that any algorithm needs for the bytes alone, on these links.
    pub bound_ns: u64,
    /// The stages in which ranks communicate.
    pub stages: Vec<StagePrediction>,
}

/// What the cost model expects of a stage, on the rank that has the most to do in it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagePrediction {
    /// What it does.
    pub name: &'static str,
    /// Which links it uses.
    pub phase: Phase,
    /// The most puts that follow one another in a round.
    pub hops: usize,
    /// Bytes in the busier direction over the whole call, without any flags.
    pub bytes: u64,
    /// Nanoseconds that one round takes in it, alone on the links.
    pub round_ns: u64,
    /// Nanoseconds for which it occupies the link over the whole call.
    pub busy_ns: u64,
}

pub(crate) fn predict(plan: &Plan) -> Prediction {
    let (legs, rounds) = (legs(&plan.job), plan.rounds() as u128);
    let stage = |leg: &Leg| {
        let times = Times::of(&plan.job, leg, plan.choice);
        StagePrediction {
            name: leg.name,
            phase: leg.phase,
            hops: leg.hops,
            bytes: saturate(leg.bytes as u128 * plan.job.whole_cell_len() as u128),
            round_ns: saturate(times.path / 1000),
            busy_ns: saturate(times.busy * rounds / 1000),
        }
    };
    Prediction {
        time_ns: saturate(time_ps(&plan.job, &legs, plan.choice).div_ceil(1000)),
        bound_ns: saturate(bound_ps(plan.job.topology, &plan.job.request) / 1000),
        stages: legs.iter().filter(|leg| leg.hops > 0).map(stage).collect(),
    }
}

pub(crate) fn time_ps(job: &Job, legs: &[Leg], choice: Choice) -> u128 {
    let Some(later_rounds) = job.rounds(choice.cell_len).checked_sub(1) else { return 0 };
    let (mut first_round, mut lane, mut links) = (0, 0, [0, 0]);
    for leg in legs {
        let times = Times::of(job, leg, choice);
        first_round += times.path;
        lane += if leg.streams { times.path / leg.hops.max(1) as u128 } else { times.path };
        links[leg.phase as usize] += times.busy;
    }
    first_round + (lane * (later_rounds / choice.lanes) as u128).max(links[0].max(links[1]) * later_rounds as u128)
}

/// Picoseconds for one round of a stage.
struct Times {
    path: u128,
    busy: u128,
}

impl Times {
    fn of(job: &Job, leg: &Leg, choice: Choice) -> Self {
        let on_network = u128::from(job.topology.links().message_ns) * 1000;
        let message = if leg.phase == Phase::BetweenHosts { on_network } else { MESSAGE_PS };
        let (fence, inflation) = if choice.protocol == Protocol::Staged { (FENCE_PS, 1) } else { (0, 2) };
        let (len, posting) = (choice.cell_len as u128 * inflation, leg.messages as u128 * message);
        Self {
            path: u128::from(leg.latency_ns) * 1000 + leg.hops as u128 * fence + leg.path_ps * len + posting,
            busy: leg.busy_ps * len + posting,
        }
    }
}

/// Some host must move a certain amount through its NICs, and some rank through all its links together.
fn bound_ps(topology: &Topology, request: &Request) -> u128 {
    let (ranks, hosts, links) = (topology.ranks() as u128, topology.hosts() as u128, topology.links());
    let (bytes, rails) = ((request.count * request.dtype.size()) as u128, topology.rails() as u128);
    let (of_host, of_rank) = match request.collective {
        // The mean over hosts is more than the smallest need move, so their NICs are counted together.
        Collective::AllReduce => {
            ((2 * (hosts - 1) * bytes * rails / ranks).max(bytes), 2 * (ranks - 1) * bytes / ranks)
        }
        Collective::ReduceScatter | Collective::AllGather => ((ranks - rails) * bytes, (ranks - 1) * bytes),
        Collective::AllToAll => (rails * (ranks - rails) * bytes, (ranks - 1) * bytes),
        Collective::Gather | Collective::Scatter => {
            let at_root = topology.members(topology.host_of(request.root)).len() as u128;
            ((ranks - at_root) * bytes * rails / at_root, (ranks - 1) * bytes)
        }
        _ => (bytes, if ranks > 1 { bytes } else { 0 }),
    };
    let speed = |link: Link| u128::from(link.megabytes_per_s.get());
    if hosts == 1 {
        return of_rank * 1_000_000 / speed(links.host);
    }
    let nic = speed(links.network);
    (of_host * 1_000_000 / (rails * nic)).max(of_rank * 1_000_000 / (nic + speed(links.host)))
}

fn saturate(value: u128) -> u64 {
    value.try_into().unwrap_or(u64::MAX)
}
