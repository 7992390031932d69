//! The `oxccl` command.

mod bench;
mod doctor;
mod installation;
mod kernels;
mod launch;
mod plan;
mod status;
mod system;
mod tune;
mod units;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::RangedU64ValueParser;
use oxccl_core::MAX_LOCAL_RANKS;

/// Collective communication on CPUs and GPUs
#[derive(Debug, Parser)]
#[command(name = "oxccl", version)]
enum Cli {
    /// Time a collective over a range of sizes, and check its results
    Bench(bench::Args),
    /// Check this machine and the settings, and say how to mend each problem
    Doctor(doctor::Args),
    /// Build, list and verify kernel packs, with which GPUs need no compiler
    #[command(subcommand)]
    Kernels(kernels::Command),
    /// Print where the library or the headers are
    Path { part: installation::Part },
    /// Explain how a collective would run: on one host by the tuning table, or on many with its predicted time
    Plan(plan::Args),
    /// Run a program with oxccl in the place of NCCL
    Run {
        /// Start it once for each of this many ranks, on this machine
        #[arg(short = 'n', long, value_parser = rank_count())]
        ranks: Option<usize>,
        /// The program and its arguments
        #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Show which call each rank of a job is in, who waits for whom, who is late, and what the links have carried
    Status(status::StatusArgs),
    /// Write the ranks' recent calls as a trace for Perfetto
    Trace(status::TraceArgs),
    /// Measure the thresholds for this machine, and write them to a table that later jobs load
    Tune(tune::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse() {
        Cli::Bench(args) => bench::run(&args),
        Cli::Doctor(args) => doctor::run(&args),
        Cli::Kernels(command) => kernels::run(&command),
        Cli::Path { part } => installation::print_path(part),
        Cli::Plan(args) => plan::run(&args),
        Cli::Run { ranks, command } => launch::run_preloaded(ranks, &command[0], &command[1..]),
        Cli::Status(args) => status::status(&args),
        Cli::Trace(args) => status::trace(&args),
        Cli::Tune(args) => tune::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MAX_LOCAL_RANKS as u64).into()
}

/// A reader that has gone is no error.
fn print(text: impl Display) -> Result<()> {
    match io::stdout().write_all(text.to_string().as_bytes()) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cause).context("cannot write to standard output"),
        _ => Ok(()),
    }
}

/// One write, so that the lines of several ranks do not mix. A closed stderr is no reason to panic.
fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("oxccl: {message}\n").as_bytes());
}
