//! `oxccl doctor`: checks this machine and the settings, and gives the remedy for each problem.
//!
//! Whatever opens a user's file, a driver or a plugin can hang or crash, so it runs in a *probe*: a child process that
//! reports as it goes, and is abandoned if it falls silent.

mod amd;
mod finding;
mod gpus;
mod limits;
mod machine;
mod network;
mod pci;
mod ports;
mod probe;
mod report;
mod settings;
mod trial;
mod watch;

use std::ffi::OsString;
use std::path::Path;
use std::process::{self, ExitCode};
use std::time::Duration;
use std::{fs, io};

use anyhow::Result;

use self::finding::Check;
use self::probe::{Message, Probe};
use self::report::Report;
use crate::system::System;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Give up on a check after this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Be this probe
    #[arg(long, hide = true)]
    probe: Option<Probe>,
    /// Be one of its ranks
    #[arg(long, hide = true, requires = "probe")]
    launched: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a positive number of seconds")
}

/// Later probes must not write the files of the user's job, look for its hosts, or heed its patience.
const OF_THE_JOB: [&str; 4] = ["NCCL_TOPO_DUMP_FILE", "NCCL_COMM_ID", "OXCCL_TIMEOUT", "OXCCL_WARN_AFTER"];

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(probe) = args.probe {
        return Ok(if args.launched { probe::conclude(trial::be_rank()) } else { probe.run() });
    }
    let mut doctor = Doctor { report: Report::new(args.json), patience: args.timeout, ..Doctor::default() };
    let has_settings = doctor.send(Probe::Settings)?;
    doctor.variables.extend(OF_THE_JOB.map(|name| (name.into(), "".into())));
    limits::examine(&System::here(), limits::Limits::here()).into_iter().try_for_each(|it| doctor.report.add(it))?;
    if !has_settings {
        doctor.report.add(Check("limits.rest").note("the other checks need the settings, and are not made"))?;
        return doctor.report.finish();
    }
    doctor.send(Probe::Machine)?;
    doctor.send(Probe::Gpus)?;
    let uses_gpus = doctor.due.contains(&Probe::GpuTrial);
    doctor.variables.extend((!uses_gpus).then(|| ("OXCCL_DEVICE".into(), "cpu".into())));
    doctor.send(Probe::Network)?;
    for trial in [Probe::HostTrial, Probe::TcpTrial].into_iter().chain(doctor.due.clone()) {
        doctor.send(trial)?;
    }
    doctor.report.finish()
}

#[derive(Default)]
struct Doctor {
    report: Report,
    patience: Duration,
    /// For the environment of the probes to come.
    variables: Vec<(OsString, OsString)>,
    /// The trials that only some machines can make, and this one can.
    due: Vec<Probe>,
}

impl Doctor {
    /// Returns whether the probe came to its end.
    fn send(&mut self, probe: Probe) -> Result<bool> {
        let mut due = Vec::new();
        let command = probe.command().map(|mut command| {
            command.envs(self.variables.clone()).envs(probe.variables());
            command
        });
        let outcome = watch::watch(command, self.patience, |message| {
            match message {
                Message::Finding(finding) => self.report.add(finding)?,
                Message::Setting(setting) => self.report.settings.push(setting),
                Message::Set(name, value) => self.variables.push((name.into(), value.into())),
                Message::Due(trial) => due.push(trial),
                Message::Doing(_) | Message::Failed(_) | Message::Done => {}
            }
            Ok(())
        })?;
        match &outcome {
            Ok(()) => self.due.append(&mut due),
            Err(failure) => self.report.add(probe.failure(failure))?,
        }
        Ok(outcome.is_ok())
    }
}

/// Makes the folder, as a job would, and leaves nothing in it.
pub fn try_to_write(folder: &Path) -> io::Result<()> {
    let path = folder.join(format!("doctor-{}", process::id()));
    fs::create_dir_all(folder)?;
    fs::write(&path, [0]).and(fs::remove_file(&path))
}
