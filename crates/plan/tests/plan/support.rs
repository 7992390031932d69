//! Short ways to make planners and plans.

use oxccl_core::Result;
use oxccl_core::settings::Source;
use oxccl_plan::{Algorithm, Plan, Planner, Policy, Request, Topology};

pub fn policy(variables: &[(&str, &str)]) -> Result<Policy> {
    Policy::parse(|name| Ok(variables.iter().find(|it| it.0 == name).map(|it| (it.1.into(), Source::Environment))))
}

pub fn uniform(hosts: usize, ranks_per_host: usize, variables: &[(&str, &str)]) -> Planner {
    Planner::new(Topology::uniform(hosts, ranks_per_host).unwrap(), policy(variables).unwrap())
}

pub fn plans(planner: &Planner, request: Request) -> Vec<Plan<'_>> {
    planner.candidates(request).unwrap().into_iter().filter_map(|(_, plan)| plan.ok()).collect()
}

pub fn plan_by(planner: &Planner, request: Request, algorithm: Algorithm) -> Plan<'_> {
    plans(planner, request).into_iter().find(|plan| plan.choice().algorithm == algorithm).unwrap()
}
