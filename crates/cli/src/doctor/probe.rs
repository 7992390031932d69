//! The probes, and what they tell the doctor.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::{Command, ExitCode};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::finding::{Check, Finding};
use super::report::Setting;
use super::watch::Failure;
use super::{gpus, machine, network, settings, trial};

/// Starts a message, among whatever else drivers and plugins print.
pub const MARK: &str = "oxccl-probe:";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Probe {
    Settings,
    Machine,
    Gpus,
    Network,
    HostTrial,
    TcpTrial,
    NetworkTrial,
    GpuTrial,
    GpuHostsTrial,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// What it starts on, should that be the last that is heard of it.
    Doing(String),
    Finding(Finding),
    Setting(Setting),
    /// Later probes are to have this variable and value. An empty one has its default, whatever `nccl.conf` says.
    Set(String, String),
    /// The machine has what this trial needs.
    Due(Probe),
    Failed(String),
    Done,
}

impl Message {
    /// One write, since a trial's ranks share the pipe.
    pub fn send(self) {
        let line = format!("{MARK}{}\n", serde_json::to_string(&self).expect("a message is plain data"));
        let _ = io::stdout().write_all(line.as_bytes());
    }
}

pub fn doing(step: impl Display) {
    Message::Doing(step.to_string()).send();
}

pub fn found(finding: Finding) {
    Message::Finding(finding).send();
}

pub fn set_for_later(name: &str, value: &str) {
    Message::Set(name.into(), value.into()).send();
}

pub fn conclude(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    Message::Failed(format!("{error:#}")).send();
    ExitCode::FAILURE
}

impl Probe {
    pub fn arguments(self) -> [String; 3] {
        let name = self.to_possible_value().expect("none is skipped");
        ["doctor", "--probe", name.get_name()].map(Into::into)
    }

    pub fn command(self) -> io::Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(self.arguments());
        Ok(command)
    }

    /// What it has in its environment, whatever the user's settings.
    pub fn variables(self) -> Vec<(&'static str, &'static str)> {
        // Trials open nothing to other hosts.
        let trial = [("NCCL_SOCKET_IFNAME", "=lo"), ("NCCL_SOCKET_FAMILY", "")];
        let (on_host, over_tcp) = (("OXCCL_DEVICE", "cpu"), ("NCCL_NET", "Socket"));
        match self {
            Self::Settings | Self::Machine | Self::Gpus | Self::Network => Vec::new(),
            Self::HostTrial | Self::TcpTrial => [&trial[..], &[on_host, over_tcp]].concat(),
            Self::NetworkTrial => [&trial[..], &[on_host]].concat(),
            Self::GpuTrial | Self::GpuHostsTrial => trial.into(),
        }
    }

    /// In the child.
    pub fn run(self) -> ExitCode {
        let outcome = match self {
            Self::Settings => settings::examine(),
            Self::Machine => machine::examine(),
            Self::Gpus => gpus::examine(),
            Self::Network => network::examine(),
            Self::GpuTrial => trial::among_gpus(),
            Self::HostTrial | Self::TcpTrial | Self::NetworkTrial | Self::GpuHostsTrial => trial::start_ranks(self),
        };
        conclude(outcome.map(|()| Message::Done.send()))
    }

    /// The check under which it fails, and under which a trial succeeds.
    pub fn check(self) -> Check {
        Check(match self {
            Self::Settings => "settings.probe",
            Self::Machine => "machine.probe",
            Self::Gpus => "gpus.probe",
            Self::Network => "network.probe",
            Self::HostTrial => "collectives.host",
            Self::TcpTrial => "collectives.tcp",
            Self::NetworkTrial => "collectives.network",
            Self::GpuTrial => "collectives.gpus",
            Self::GpuHostsTrial => "collectives.gpu_hosts",
        })
    }

    pub fn failure(self, failure: &Failure) -> Finding {
        let remedy = match (self, failure) {
            (_, Failure::NotStarted(_)) => "raise the limits on processes, descriptors and memory",
            (Self::Settings, _) => "see that nccl.conf and the files that settings name are plain files on a live disk",
            (Self::Machine, _) => "look in dmesg for a PCI device that has failed",
            (Self::Gpus | Self::GpuTrial, Failure::Error { cause, .. }) => gpus::remedy(cause),
            (Self::Gpus | Self::GpuTrial, _) => gpus::WEDGED,
            (Self::Network | Self::NetworkTrial | Self::GpuHostsTrial, _) => {
                "check the NIC and its driver; NCCL_NET=Socket does without RDMA and plugins"
            }
            (Self::HostTrial, _) => {
                "mend the limits above; a sandbox must allow memfd_create and abstract Unix sockets"
            }
            (Self::TcpTrial, _) => "mend the limits above; the interface lo must be up, and open to TCP",
        };
        self.check().problem(failure, remedy)
    }
}
