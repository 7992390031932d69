//! Reading records from this machine's processes or from files, and choosing among them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::iter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oxccl_core::settings::decode;
use oxccl_recorder::Dump;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::ranks::{Communicator, Rank};
use crate::complain;
use crate::system::System;

/// Thousands of ranks' full recorders.
const MAX_FILE_BYTES: u64 = 1 << 30;

#[derive(Debug, clap::Args)]
pub struct Sources {
    /// Dumps, saved output of status --json, folders of either, or - for standard input
    /// [default: the ranks that run on this machine]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Only the job of this process: one of its ranks, or their launcher
    #[arg(short, long)]
    pid: Option<u32>,
    /// Only the communicators whose fingerprints start like this
    #[arg(short, long, value_name = "FINGERPRINT")]
    communicator: Option<String>,
}

impl Sources {
    /// There is one at least.
    pub fn read(&self) -> Result<Vec<Communicator>> {
        // Each rank, and whether `--pid` names its process.
        let ranks = if self.files.is_empty() { self.running()? } else { self.saved()? };
        let named = ranks.iter().filter(|(_, is_named)| *is_named).map(|(rank, _)| rank.process());
        let named = BTreeSet::from_iter(named.map(|(host, pid)| (host.to_owned(), pid)));
        let mut communicators = Communicator::gather(ranks.into_iter().map(|(rank, _)| rank));
        if let Some(pid) = self.pid {
            ensure!(!named.is_empty(), "--pid {pid}: that process has no ranks, and has started none");
            communicators = job_of(named, communicators);
        }
        ensure!(self.files.is_empty() || !communicators.is_empty(), "the files hold no records");
        ensure!(!communicators.is_empty(), "no rank of yours is running on this machine, or none that /proc shows");
        if let Some(start) = &self.communicator {
            let all = Vec::from_iter(communicators.iter().map(Communicator::name)).join(", ");
            communicators.retain(|it| it.fingerprint.starts_with(&start.trim().to_ascii_lowercase()));
            ensure!(!communicators.is_empty(), "--communicator {start} is none of {all}");
        }
        Ok(communicators)
    }

    fn running(&self) -> Result<Vec<(Rank, bool)>> {
        let (survey, system) = (oxccl_recorder::survey()?, System::here());
        let is_named = |pid| self.pid.is_some_and(|named| lineage(&system, pid).any(|it| it == named));
        for (pid, error) in survey.unread.iter().filter(|(pid, _)| self.pid.is_none() || is_named(*pid)) {
            complain(format_args!("process {pid} is left out: {error}"));
        }
        let rank = |(pid, record)| (Rank { record, stopped: is_stopped(&system, pid) }, is_named(pid));
        Ok(survey.records.into_iter().map(rank).collect())
    }

    fn saved(&self) -> Result<Vec<(Rank, bool)>> {
        let mut ranks = Vec::new();
        for path in &self.files {
            let read = |file: &Path| read_file(file).with_context(|| format!("cannot read {}", file.display()));
            if !path.is_dir() {
                ranks.extend(read(path)?);
                continue;
            }
            // A launcher may kill a rank while it writes its dump, which must not hide the others.
            for file in files_in(path)? {
                ranks.extend(read(&file).map_err(|error| complain(format_args!("{error:#}"))).unwrap_or_default());
            }
        }
        let are_named = Vec::from_iter(ranks.iter().map(|rank| Some(rank.process().1) == self.pid));
        Ok(ranks.into_iter().zip(are_named).collect())
    }
}

/// The communicators of `processes`, those of the other processes in them, and so on.
fn job_of(mut processes: BTreeSet<(String, u32)>, all: Vec<Communicator>) -> Vec<Communicator> {
    let members = |communicator: &Communicator| {
        Vec::from_iter(communicator.ranks.values().map(Rank::process).map(|(host, pid)| (host.to_owned(), pid)))
    };
    let touches =
        |processes: &BTreeSet<_>, communicator: &_| members(communicator).iter().any(|it| processes.contains(it));
    let mut before = 0;
    while processes.len() > before {
        before = processes.len();
        for communicator in &all {
            if touches(&processes, communicator) {
                processes.extend(members(communicator));
            }
        }
    }
    all.into_iter().filter(|communicator| touches(&processes, communicator)).collect()
}

/// The fields of `/proc/PID/stat` from the state on. The name before them may hold anything.
fn stat(system: &System, pid: u32, field: usize) -> Option<String> {
    let text = String::from_utf8_lossy(&fs::read(system.path(format!("proc/{pid}/stat"))).ok()?).into_owned();
    Some(text.rsplit_once(')')?.1.split_whitespace().nth(field)?.to_owned())
}

/// A process, its parent, and so on.
fn lineage(system: &System, pid: u32) -> impl Iterator<Item = u32> {
    const DEEPEST: usize = 1000;
    iter::successors(Some(pid), |&pid| stat(system, pid, 1)?.parse().ok().filter(|&parent| parent != 0)).take(DEEPEST)
}

fn is_stopped(system: &System, pid: u32) -> bool {
    stat(system, pid, 0).is_some_and(|state| state.eq_ignore_ascii_case("t"))
}

fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(path).with_context(|| format!("cannot list {}", path.display()))?;
    let mut files = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    files.retain(|file| file.is_file() && file.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")));
    ensure!(!files.is_empty(), "{} has no .json file", path.display());
    files.sort();
    Ok(files)
}

fn read_file(path: &Path) -> Result<Vec<Rank>> {
    let source: Box<dyn Read> =
        if path.as_os_str() == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 GiB");
    parse(&decode(&bytes))
}

/// One document, or those of several hosts one after another.
pub fn parse(text: &str) -> Result<Vec<Rank>> {
    /// What `status --json` has of a rank, and a dump has not.
    #[derive(Deserialize)]
    struct Extras {
        ranks: Vec<Extra>,
    }
    #[derive(Deserialize)]
    struct Extra {
        #[serde(default)]
        stopped: bool,
    }
    let (mut ranks, mut rest) = (Vec::new(), text.trim());
    ensure!(!rest.is_empty(), "it is empty");
    while !rest.is_empty() {
        let mut documents = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        let len = if let Some(Ok(_)) = documents.next() { documents.byte_offset() } else { rest.len() };
        let (dump, extras) = (Dump::from_json(&rest.as_bytes()[..len])?, serde_json::from_str::<Extras>(&rest[..len])?);
        ranks.extend(
            dump.ranks.into_iter().zip(extras.ranks).map(|(record, Extra { stopped })| Rank { record, stopped }),
        );
        rest = rest[len..].trim_start();
    }
    Ok(ranks)
}
