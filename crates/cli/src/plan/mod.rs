//! `oxccl plan`: plans one call for one host or a described cluster, and shows the outcome. Nothing is run.

mod args;
mod host;
mod local;
mod report;
mod svg;
mod text;

use std::fmt::Display;
use std::fs;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use oxccl_core::Settings;
use oxccl_plan::{Plan, Planner, Policy, Proof, Stage};
use serde::Serialize;

pub use self::args::Args;
use self::report::Report;
use crate::print;

/// About a minute's work, and a few gigabytes.
const MAX_VERIFIED_STEPS: usize = 100_000_000;

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(ranks) = args.ranks {
        return show(&local::Report::new(args, ranks)?, args);
    }
    let policy = Policy::of(&Settings::from_env()?)?;
    let order = if policy.allows_any_order() { "any" } else { "fixed" };
    let host = args.host()?;
    let planner = Planner::new(args.topology(host.as_ref())?, policy).with_scratch(args.scratch);
    let request = args.request(planner.topology().ranks())?;
    let plan = planner.plan(request)?;
    let proof = args.verify.then(|| verify(&plan, planner.topology().ranks(), request.root)).transpose()?;
    let report = Report::new(args, order, &planner, request, &plan, proof, host)?;
    if let Some(path) = &args.svg {
        let picture = svg::Picture { report: &report, topology: planner.topology() };
        fs::write(path, picture.to_string()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    show(&report, args)
}

fn show(report: &(impl Display + Serialize), args: &Args) -> Result<ExitCode> {
    let text = if args.json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    print(text).map(|()| ExitCode::SUCCESS)
}

fn verify(plan: &Plan, ranks: usize, root: usize) -> Result<Proof> {
    // A root can have far more steps than the others.
    let steps =
        plan.stages((root + 1) % ranks, 0).iter().flat_map(Stage::steps).count() * ranks * plan.distinct_lanes();
    ensure!(
        steps <= MAX_VERIFIED_STEPS,
        "--verify takes up to {MAX_VERIFIED_STEPS} steps, and this plan has about {steps}"
    );
    oxccl_plan::verify(plan).context("the schedule is wrong, which is a bug in oxccl")
}
