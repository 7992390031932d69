//! Jobs under limits that are too low, from nothing to spare up to enough.

use std::fs;

use anyhow::{Result, ensure};
use clap::Args;
use fastrand::Rng;

use crate::event::Outcome;
use crate::runner::{self, Verdict};
use crate::trial::{Fault, Platform, Resource, Trial, name};

const RANKS: usize = 3;
const STEPS: u64 = 24;
/// No job of this size needs more.
const MOST_POINTS: usize = 4096;

#[derive(Args)]
pub struct Limits {
    /// Chooses the calls, and the rank that has the limit
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Which limits
    #[arg(long, value_delimiter = ',', default_value = "descriptors,address-space,threads,file-size")]
    resources: Vec<Resource>,
    /// Where the jobs run
    #[arg(long, value_delimiter = ',', default_value = "host,hosts")]
    platforms: Vec<Platform>,
    /// Try only one in so many values
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    stride: u16,
    /// How many run at once. The sweep ends once so many in a row have had enough
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u16).range(2..))]
    jobs: u16,
}

impl Limits {
    pub fn run(self) -> Result<()> {
        runner::warm_up(&self.platforms)?;
        let mut all = Vec::new();
        println!(
            "| Limit | Platform | Trials | Refused | The most to spare that was too little |\n|---|---|--:|--:|--:|"
        );
        for &resource in &self.resources {
            if resource == Resource::Threads && !is_true_root() {
                println!("Skipped: threads, since only root can give each rank a user of its own");
                continue;
            }
            for &platform in &self.platforms {
                let verdicts = self.sweep(resource, platform)?;
                let refused: Vec<_> = verdicts.iter().filter(|it| !has_finished(it)).map(spare).collect();
                let (resource, platform, most) = (name(&resource), name(&platform), refused.iter().max());
                ensure!(most.is_some(), "no limit on {resource} was too low on {platform}");
                println!(
                    "| {resource} | {platform} | {} | {} | {} |",
                    verdicts.len(),
                    refused.len(),
                    most.unwrap_or(&0)
                );
                all.extend(verdicts);
            }
        }
        runner::conclude(&all)
    }

    fn sweep(&self, resource: Resource, platform: Platform) -> Result<Vec<Verdict>> {
        let (mut random, mut verdicts, jobs) = (Rng::with_seed(self.seed), Vec::new(), self.jobs.into());
        // Each value is tried on one rank and on all.
        let points = (0..MOST_POINTS as u64).step_by(self.stride.into()).flat_map(|it| [(it, false), (it, true)]);
        let mut trials = points.map(|(point, on_all)| Trial {
            fault: Fault::Limit { resource, spare: value(resource, point), on_all },
            victim: random.usize(..RANKS),
            maker: random.usize(..RANKS),
            lingers: random.bool(),
            timeout: 10,
            ..Trial::new(random.u64(..), platform, platform.deal(RANKS), STEPS)
        });
        loop {
            let batch = runner::run_all(trials.by_ref().take(jobs), jobs)?;
            ensure!(!batch.is_empty(), "no limit on {} was enough", name(&resource));
            let is_enough = batch.iter().all(has_finished);
            verdicts.extend(batch);
            if is_enough {
                return Ok(verdicts);
            }
        }
    }
}

/// Bytes go up by a page at first, and then by 2% at a time.
fn value(resource: Resource, point: u64) -> u64 {
    match resource {
        Resource::Descriptors | Resource::Threads => point,
        Resource::AddressSpace => (50.0 * (1.02f64.powi(point as i32) - 1.0)) as u64 * 4096,
        Resource::FileSize => (10.0 * (1.1f64.powi(point as i32) - 1.0)) as u64 * 1024,
    }
}

fn spare(verdict: &Verdict) -> u64 {
    if let Fault::Limit { spare, .. } = verdict.trial.fault { spare } else { 0 }
}

fn has_finished(verdict: &Verdict) -> bool {
    verdict.record.ranks.iter().all(|story| matches!(story.outcome, Some(Outcome::Finished)))
}

fn is_true_root() -> bool {
    let has_all_users = fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains(&u32::MAX.to_string()));
    rustix::process::geteuid().is_root() && has_all_users
}
