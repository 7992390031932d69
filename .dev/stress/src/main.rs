//! Chaos runs, soaks and sweeps of limits: see `docs/reliability.md`.
//!
//! All are made of *trials*. For each, this program runs itself as a *director*, in namespaces of its own where it can,
//! which runs it once more for each *rank*. The ranks use only the public API. The *judge* then reads the record.

mod census;
mod chaos;
mod director;
mod event;
mod judge;
mod lab;
mod limits;
mod rank;
mod report;
mod runner;
mod soak;
mod trial;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::trial::Trial;

/// Tests oxccl under faults, long use and low limits
#[derive(Parser)]
enum Command {
    /// Many short jobs, each with one fault at a random moment
    Chaos(chaos::Chaos),
    /// One long job, in which memory, descriptors, threads and mappings must stay flat
    Soak(soak::Soak),
    /// Jobs under limits that are too low, from nothing to spare up to enough
    Limits(limits::Limits),
    /// Runs a trial again, as its failure says
    Replay {
        #[arg(value_parser = parse)]
        trial: Trial,
        /// The calls are the same each time, but the timing is not
        #[arg(long, default_value_t = 1)]
        times: usize,
    },
    #[command(hide = true)]
    Direct {
        #[arg(value_parser = parse)]
        trial: Trial,
        #[arg(long)]
        isolated: bool,
    },
    #[command(hide = true)]
    Rank {
        #[arg(value_parser = parse)]
        trial: Trial,
        rank: usize,
    },
}

fn parse(json: &str) -> Result<Trial> {
    let trial: Trial = serde_json::from_str(json)?;
    ensure!((2..=16).contains(&trial.size()), "hosts must list from 2 to 16 ranks");
    ensure!(trial.victim.max(trial.maker) < trial.size(), "victim and maker must be among the ranks");
    Ok(trial)
}

fn main() -> ExitCode {
    run(Command::parse())
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Chaos(chaos) => chaos.run(),
        Command::Soak(soak) => soak.run(),
        Command::Limits(limits) => limits.run(),
        Command::Replay { trial, times } => {
            runner::warm_up(&[trial.platform])?;
            let verdicts = runner::run_all(std::iter::repeat_n(trial, times), 4)?;
            verdicts.iter().find(|it| it.breaches.is_empty()).inspect(|it| println!("{}", it.describe()));
            runner::conclude(&verdicts)
        }
        Command::Direct { trial, isolated } => {
            // It would otherwise mount over the machine's folders, and cut its cables.
            ensure!(!isolated || std::process::id() == 1, "an isolated director must have namespaces of its own");
            Ok(serde_json::to_writer(std::io::stdout(), &director::direct(&trial, isolated)?)?)
        }
        Command::Rank { trial, rank } => rank::run(&trial, rank),
    }
}
