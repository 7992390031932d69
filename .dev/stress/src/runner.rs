//! Running trials side by side, each under a director of its own, and saying which have failed.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{env, thread};

use anyhow::{Result, ensure};

use crate::director::Record;
use crate::event::Outcome;
use crate::trial::{Platform, Trial};
use crate::{judge, lab};

pub struct Verdict {
    pub trial: Trial,
    pub record: Record,
    pub breaches: Vec<String>,
    /// What happened each time that it was void, and was run again with a longer timeout.
    pub void_runs: Vec<String>,
}

/// Trials that run at once are in no order.
pub fn run_all(trials: impl Iterator<Item = Trial> + Send, jobs: usize) -> Result<Vec<Verdict>> {
    let trials = Mutex::new(trials);
    let next = || trials.lock().expect("drawing a trial does not panic").next();
    thread::scope(|scope| {
        let work = || std::iter::from_fn(next).map(run).collect::<Result<Vec<_>>>();
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        let verdicts = workers.into_iter().map(|worker| worker.join().expect("judging does not panic"));
        Ok(verdicts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

/// Has the kernels of `platforms` compiled, by one job at a time and with time to spare.
pub fn warm_up(platforms: &[Platform]) -> Result<()> {
    for platform in BTreeSet::from_iter(platforms.iter().filter(|platform| platform.has_gpu())) {
        let verdict = run(Trial { hang: 600, ..Trial::new(0, *platform, platform.deal(2), 0) })?;
        ensure!(verdict.breaches.is_empty(), "a job with no fault has failed");
    }
    Ok(())
}

/// Prints a failure at once.
pub fn run(mut trial: Trial) -> Result<Verdict> {
    let mut void_runs = Vec::new();
    let verdict = loop {
        let record = direct(&trial)?;
        let is_void = judge::is_void(&trial, &record) && trial.timeout * 4 < trial.hang;
        let verdict = Verdict { breaches: judge::breaches(&trial, &record), trial, record, void_runs };
        if !is_void {
            break verdict;
        }
        let story = verdict.describe();
        Verdict { trial, void_runs, .. } = verdict;
        trial.timeout *= 2;
        void_runs.push(story);
    };
    if !verdict.breaches.is_empty() {
        println!("{}", verdict.describe());
    }
    Ok(verdict)
}

fn direct(trial: &Trial) -> Result<Record> {
    // Soft-RoCE's devices are in the guest's own network.
    let is_isolated = trial.platform != Platform::Roce && lab::obstacle().is_none();
    let mut command = if is_isolated { lab::unshare() } else { Command::new("env") };
    command.arg(env::current_exe()?).args(["direct", &trial.to_json()]).args(is_isolated.then_some("--isolated"));
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the director of {} ended with {}", trial.to_json(), output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

impl Verdict {
    pub fn describe(&self) -> String {
        let Self { trial, record, breaches, .. } = self;
        let struck = record.strike.map_or(0.0, |strike| strike.at);
        let outcomes = record.ranks.iter().enumerate().map(|(rank, story)| match &story.outcome {
            Some(Outcome::Failed(it)) => {
                let after = record.strike.map_or(String::new(), |_| format!(" after {:.3} s", it.at - struck));
                format!("rank {rank} of {:?}, in {:?}{after}: {}: {}", it.members, it.moment, it.kind, it.message)
            }
            outcome => format!("rank {rank}: {outcome:?}"),
        });
        let laggards = record.ranks.iter().enumerate().filter(|(_, story)| story.leaving_took.is_none());
        let outcomes = outcomes
            .chain(laggards.map(|(rank, story)| format!("rank {rank} has not left; recovery: {:?}", story.recovery)));
        let details: Vec<_> = outcomes.chain(record.log.iter().take(40).cloned()).collect();
        let program = env::args().next().unwrap_or_default();
        format!(
            "{}: {:?} of rank {} on {:?}, in {:?}\n{}    {}\n  replay: {program} replay '{}'\n",
            if breaches.is_empty() { "passed" } else { "FAILED" },
            trial.fault,
            trial.victim,
            trial.platform,
            record.strike.map_or(trial.moment, |strike| strike.moment),
            breaches.iter().map(|breach| format!("  {breach}\n")).collect::<String>(),
            details.join("\n    "),
            trial.to_json(),
        )
    }
}

/// The last line of a run. It is an error if any trial has failed.
pub fn conclude(verdicts: &[Verdict]) -> Result<()> {
    let failed = verdicts.iter().filter(|verdict| !verdict.breaches.is_empty()).count();
    ensure!(failed == 0, "{failed} of {} trials failed", verdicts.len());
    println!("All {} trials passed.", verdicts.len());
    Ok(())
}
