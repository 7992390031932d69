//! The fuzzer's entry: the planner's settings, as lines of `NAME=value`.

use oxccl_core::settings::Source;
use oxccl_core::{Collective, DataType, MAX_LOCAL_RANKS};

use crate::{Planner, Policy, Request, Topology, verify};

/// Verifying takes too long on larger hosts.
const MOST_VERIFIED: usize = 6;

/// A refusal is short, and whatever rings and trees are taken give a correct schedule.
pub fn run(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let value = |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    let policy = match Policy::parse(|name| Ok(value(name).map(|value| (value.into(), Source::Environment)))) {
        Ok(policy) => policy,
        Err(error) => return assert!(error.message().len() < 1024, "{error}"),
    };
    let lone = Topology::uniform(1, 1).unwrap();
    let has_route = |&ranks: &usize| policy.trees(ranks).next().is_some() || policy.rings(&lone, ranks).count() > 0;
    let Some(ranks) = (1..=MAX_LOCAL_RANKS).rfind(has_route) else { return };
    let planner = Planner::new(Topology::uniform(2, ranks).unwrap(), policy.clone());
    let request = Request::new(Collective::AllReduce, 1 << 20, DataType::F32);
    planner.remarks(request);
    if let Ok(plan) = planner.plan(request)
        && ranks <= MOST_VERIFIED
    {
        verify(&plan).unwrap();
    }
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("settings", run);
}
