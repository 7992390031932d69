//! One job, and what goes wrong in it. As JSON, this is all that a replay needs.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// `OXCCL_SILENCE_TIMEOUT`, in seconds.
pub const SILENCE: u64 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trial {
    /// It chooses the calls and their data.
    pub seed: u64,
    pub platform: Platform,
    /// Each rank's host.
    pub hosts: Vec<usize>,
    /// A step is at least one call on each rank.
    pub steps: u64,
    /// The rank that makes the id.
    pub maker: usize,
    pub fault: Fault,
    pub victim: usize,
    pub moment: Moment,
    /// From the moment to the fault.
    pub delay_us: u64,
    /// The ranks come to set-up at random times within this.
    pub stagger_us: u64,
    /// Ranks keep their communicators until all have failed or finished, so that no error can owe itself to a destroy.
    pub lingers: bool,
    /// The survivors shrink, and go on.
    pub recovers: bool,
    /// A rank that is killed while they do.
    pub second_victim: Option<usize>,
    /// Each rank has a thread that keeps forking.
    pub forks: bool,
    /// The ranks give up being root, if they are.
    pub unprivileged: bool,
    /// `OXCCL_TIMEOUT` in seconds, if the trial [needs one](Self::needs_timeout).
    pub timeout: u64,
    /// So many seconds with no news from any rank are a hang.
    pub hang: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Platform {
    /// Processes on one host
    Host,
    /// Pretended hosts, over TCP on loopback
    Hosts,
    /// Hosts in network namespaces, joined by a switch
    Switch,
    /// Processes on the simulated GPU
    Sim,
    /// The same, as pretended hosts
    SimHosts,
    /// Processes on a real GPU
    Cuda,
    /// The same, as pretended hosts
    CudaHosts,
    /// Pretended hosts over verbs, in the guest of .ci/with-soft-roce
    Roce,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    None,
    Kill,
    /// It is stopped, and continued after so many milliseconds.
    Pause(u64),
    /// It is stopped until the others have left.
    Stop,
    /// From another thread.
    Abort,
    Revoke,
    /// Its host is unplugged.
    Cut,
    /// Packets between its host and that of this rank are lost.
    Sever(usize),
    /// One of its TCP connections is reset.
    Reset,
    Mismatch(Field),
    Deadlock(Cycle),
    /// The victim, or all ranks, can have only so much more than they have before set-up.
    Limit {
        resource: Resource,
        spare: u64,
        on_all: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Cycle {
    /// All ranks of a ring receive first.
    Receives,
    /// The victim uses two communicators in the other order.
    Communicators,
}

/// What the victim's call differs in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Field {
    Collective,
    Count,
    /// The count, by enough to choose another algorithm.
    Size,
    Type,
    Operator,
    Root,
    Bias,
    Scale,
    /// A receive's bytes.
    Length,
    /// It splits, where the others suspend.
    Meeting,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Resource {
    Descriptors,
    AddressSpace,
    Threads,
    FileSize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Moment {
    SetUp,
    Step(u64),
    /// The victim's last call has returned.
    Teardown,
}

/// What the rank after the victim does wrong on purpose, to show that the judge notices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Flaw {
    WrongResult,
    Hang,
    Crash,
    NoError,
    WrongName,
    Descriptor,
    Thread,
    Mapping,
    File,
    Process,
    /// Only a soak can see it.
    Memory,
}

impl Trial {
    /// One with no fault.
    pub fn new(seed: u64, platform: Platform, hosts: Vec<usize>, steps: u64) -> Self {
        Self {
            seed,
            platform,
            hosts,
            steps,
            maker: 0,
            fault: Fault::None,
            victim: 0,
            moment: Moment::SetUp,
            delay_us: 0,
            stagger_us: 0,
            lingers: false,
            recovers: false,
            second_victim: None,
            forks: false,
            unprivileged: false,
            timeout: 2,
            hang: 60,
            flaw: None,
        }
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    /// A soak's calls are nearly all small, and its ranks count what they hold as they go.
    pub fn is_soak(&self) -> bool {
        self.steps >= 1000
    }

    /// A rank that is lost before any other has heard from it cannot be told from one that is late.
    pub fn may_never_come(&self) -> bool {
        self.moment == Moment::SetUp && !matches!(self.fault, Fault::None | Fault::Pause(_))
    }

    pub fn needs_timeout(&self) -> bool {
        self.fault == Fault::Stop || self.may_never_come()
    }

    /// The ranks that `rank` can go on with after the first fault. It is not among them if it is the one that is lost.
    pub fn survivors(&self, rank: usize) -> Vec<usize> {
        let is_cut_off = |rank: usize| self.hosts[rank] == self.hosts[self.victim];
        let survives = |&other: &usize| match self.fault {
            Fault::Kill | Fault::Stop | Fault::Abort => other != self.victim,
            Fault::Cut => is_cut_off(other) == is_cut_off(rank),
            _ => true,
        };
        (0..self.size()).filter(survives).collect()
    }

    pub fn has_flaw(&self, rank: usize, flaw: Flaw) -> bool {
        self.flaw == Some(flaw) && rank == (self.victim + 1) % self.size()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a trial is plain data")
    }
}

impl Platform {
    pub fn has_hosts(self) -> bool {
        !matches!(self, Self::Host | Self::Sim | Self::Cuda)
    }

    pub fn is_simulated(self) -> bool {
        matches!(self, Self::Sim | Self::SimHosts)
    }

    pub fn has_gpu(self) -> bool {
        self.is_simulated() || matches!(self, Self::Cuda | Self::CudaHosts)
    }

    /// For `size` ranks: two hosts or more, if it has hosts.
    pub fn deal(self, size: usize) -> Vec<usize> {
        (0..size).map(|rank| if self.has_hosts() { rank % (size - 1).max(2) } else { 0 }).collect()
    }
}

/// As it is spelled on the command line.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("none is hidden").get_name().to_owned()
}
