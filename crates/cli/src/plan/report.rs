//! All that is said about a plan. It is the JSON document, and the text and the picture are made from it.

use std::collections::BTreeSet;

use anyhow::Result;
use oxccl_plan::{Link, Phase, Plan, Planner, Proof, Request, Stage, Step};
use serde::Serialize;

use super::Args;
use super::host::Host;
use crate::bench::words::type_name;
use crate::units::{bytes, counted};

/// It rises when a field goes or changes its meaning.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    format_version: u32,
    oxccl_version: &'static str,
    pub collective: &'static str,
    pub size: usize,
    count: usize,
    #[serde(rename = "type")]
    dtype: Option<&'static str>,
    redop: Option<&'static str>,
    root: Option<usize>,
    pub order: &'static str,
    pub ranks: usize,
    pub hosts: usize,
    pub rails: usize,
    pub domains: usize,
    pub links: Vec<LinkRow>,
    pub topology: Option<Host>,
    pub algorithm: String,
    pub protocol: String,
    pub rounds: usize,
    pub lanes: usize,
    pub scratch_bytes: usize,
    pub predicted_us: f64,
    pub bound_us: f64,
    pub phases: Vec<PhaseRow>,
    /// The fastest first, and last those that are excluded.
    pub alternatives: Vec<Alternative>,
    pub sample: Sample,
    pub verified: Option<Verified>,
    pub remarks: Vec<String>,
}

#[derive(Serialize)]
pub struct LinkRow {
    pub name: &'static str,
    pub bandwidth_gbps: f64,
    pub latency_us: f64,
}

#[derive(Serialize)]
pub struct PhaseRow {
    pub name: &'static str,
    pub between_hosts: bool,
    pub hops: usize,
    pub bytes: u64,
    pub predicted_round_us: f64,
    pub predicted_busy_us: f64,
}

#[derive(Serialize)]
pub struct Alternative {
    pub algorithm: String,
    pub protocol: Option<String>,
    pub predicted_us: Option<f64>,
    pub excluded: Option<String>,
}

/// The connections of one rank: the first on the root's host, which is on a rail even if the root is not.
#[derive(Serialize)]
pub struct Sample {
    pub rank: usize,
    pub local_peers: usize,
    pub remote_peers: usize,
    #[serde(skip)]
    pub peers: BTreeSet<usize>,
}

#[derive(Serialize)]
pub struct Verified {
    pub steps: u64,
    pub most_remote_peers: usize,
}

impl Report {
    pub fn new(
        args: &Args,
        order: &'static str,
        planner: &Planner,
        request: Request,
        plan: &Plan,
        proof: Option<Proof>,
        host: Option<Host>,
    ) -> Result<Self> {
        let (topology, choice, prediction) = (planner.topology(), plan.choice(), plan.prediction());
        let (collective, links) = (request.collective, topology.links());
        let links = [("host", links.host), ("network", links.network), ("spine", links.spine)];
        let used_links = 1 + usize::from(topology.hosts() > 1) + usize::from(topology.domains() > 1);
        let phases = prediction.stages.iter().map(|stage| PhaseRow {
            name: stage.name,
            between_hosts: stage.phase == Phase::BetweenHosts,
            hops: stage.hops,
            bytes: stage.bytes,
            predicted_round_us: micros(stage.round_ns),
            predicted_busy_us: micros(stage.busy_ns),
        });
        Ok(Self {
            format_version: FORMAT_VERSION,
            oxccl_version: env!("CARGO_PKG_VERSION"),
            collective: args.collective.name(),
            size: request.count * request.dtype.size() * if collective.has_parts() { topology.ranks() } else { 1 },
            count: request.count,
            dtype: args.collective.has_data().then(|| type_name(request.dtype)),
            redop: collective.reduces().then(|| args.op.name()),
            root: collective.has_root().then_some(request.root),
            order,
            ranks: topology.ranks(),
            hosts: topology.hosts(),
            rails: topology.rails(),
            domains: topology.domains(),
            links: links.into_iter().take(used_links).map(LinkRow::new).collect(),
            topology: host,
            algorithm: choice.algorithm.to_string(),
            protocol: choice.protocol.to_string(),
            rounds: plan.rounds(),
            lanes: choice.lanes,
            scratch_bytes: plan.scratch_bytes(),
            predicted_us: micros(prediction.time_ns),
            bound_us: micros(prediction.bound_ns),
            phases: phases.collect(),
            alternatives: alternatives(planner, request)?,
            sample: Sample::new(planner, plan, topology.members(topology.host_of(request.root))[0]),
            verified: proof.map(|proof| Verified { steps: proof.steps, most_remote_peers: proof.most_remote_peers }),
            remarks: planner.remarks(request),
        })
    }

    /// Such as "reduce of 1 GiB, float, sum, root 0".
    pub fn call(&self) -> String {
        let Some(dtype) = self.dtype else { return self.collective.into() };
        let details =
            self.redop.map(|op| format!(", {op}")).into_iter().chain(self.root.map(|it| format!(", root {it}")));
        format!("{} of {}, {dtype}{}", self.collective, bytes(self.size as u64), String::from_iter(details))
    }

    pub fn cluster(&self) -> String {
        let Self { ranks, hosts, rails, domains, .. } = *self;
        let (rails, domains) = (counted(rails, "rail"), counted(domains, "domain"));
        let network = if hosts > 1 { format!(", with {rails} and {domains}") } else { String::new() };
        format!("{} on {}{network}", counted(ranks, "rank"), counted(hosts, "host"))
    }

    pub fn pipeline(&self) -> String {
        let (rounds, lanes) = (counted(self.rounds, "round"), counted(self.lanes, "lane"));
        format!("{rounds} on {lanes}, in at most {} of scratch a rank", bytes(self.scratch_bytes as u64))
    }
}

impl LinkRow {
    fn new((name, link): (&'static str, Link)) -> Self {
        Self {
            name,
            bandwidth_gbps: f64::from(link.megabytes_per_s.get()) / 1e3,
            latency_us: micros(link.latency_ns.into()),
        }
    }
}

impl PhaseRow {
    pub fn place(&self) -> Phase {
        if self.between_hosts { Phase::BetweenHosts } else { Phase::WithinHost }
    }
}

impl Sample {
    fn new(planner: &Planner, plan: &Plan, rank: usize) -> Self {
        let peer = |step| if let Step::Signal { to, .. } | Step::Put { to, .. } = step { Some(to) } else { None };
        let stages = (0..plan.distinct_lanes()).flat_map(|lane| plan.stages(rank, lane));
        let peers = BTreeSet::from_iter(stages.flat_map(Stage::into_steps).filter_map(peer));
        let topology = planner.topology();
        let local_peers = peers.iter().filter(|&&peer| topology.host_of(peer) == topology.host_of(rank)).count();
        Self { rank, local_peers, remote_peers: peers.len() - local_peers, peers }
    }

    pub fn summary(&self) -> String {
        let Self { rank, local_peers, remote_peers, .. } = *self;
        format!("rank {rank} has {} in its host and {remote_peers} on others", counted(local_peers, "peer"))
    }
}

fn alternatives(planner: &Planner, request: Request) -> Result<Vec<Alternative>> {
    let mut candidates = planner.candidates(request)?;
    candidates.sort_by_cached_key(|(_, plan)| (plan.is_err(), plan.ok().map(|plan| plan.prediction().time_ns)));
    let rows = candidates.into_iter().map(|(algorithm, plan)| Alternative {
        algorithm: algorithm.to_string(),
        protocol: plan.ok().map(|plan| plan.choice().protocol.to_string()),
        predicted_us: plan.ok().map(|plan| micros(plan.prediction().time_ns)),
        excluded: plan.err().map(|why| why.to_string()),
    });
    Ok(rows.collect())
}

fn micros(ns: u64) -> f64 {
    ns as f64 / 1e3
}
