//! `oxccl status` and `oxccl trace`: what the flight recorders of running ranks hold, or files that were saved of them.

mod chains;
mod clocks;
mod lateness;
mod links;
mod ranks;
mod report;
mod sources;
pub mod table;
#[cfg(test)]
mod tests;
mod text;
mod trace;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use oxccl_core::limits::check_file_size;

use self::clocks::Clocks;
use self::report::Report;
use self::sources::Sources;
use crate::units::counted;
use crate::{complain, print};

#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    #[command(flatten)]
    sources: Sources,
    /// Show every rank and every link, with nothing folded
    #[arg(short, long)]
    all: bool,
    /// Print one JSON document, which status and trace can read again
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct TraceArgs {
    #[command(flatten)]
    sources: Sources,
    /// Where to write the trace, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "oxccl-trace.json")]
    output: PathBuf,
}

pub fn status(args: &StatusArgs) -> Result<ExitCode> {
    let communicators = args.sources.read()?;
    let report = Report::new(&communicators, &Clocks::of(&communicators));
    if args.json {
        print(report.to_json(&communicators)?)?;
    } else {
        // The words of a file must not steer the terminal.
        print(text::of(&report, &communicators, args.all).replace(|it: char| it.is_control() && it != '\n', "?"))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn trace(args: &TraceArgs) -> Result<ExitCode> {
    let communicators = args.sources.read()?;
    for communicator in communicators.iter().filter(|it| !it.missing().is_empty()) {
        complain(format_args!("communicator {} lacks {}", communicator.name(), communicator.missing()));
    }
    let trace = trace::of(&communicators, &Clocks::of(&communicators));
    if args.output.as_os_str() == "-" {
        return print(trace).map(|()| ExitCode::SUCCESS);
    }
    let (path, tracks) = (args.output.display(), communicators.iter().map(|it| it.ranks.len()).sum());
    check_file_size(trace.len(), "write the trace")?;
    fs::write(&args.output, trace).with_context(|| format!("cannot write {path}"))?;
    print(format_args!("{path} has {}. Open it in Perfetto\n", counted(tracks, "track"))).map(|()| ExitCode::SUCCESS)
}
