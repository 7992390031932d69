//! Starts one process for each rank, and sees them all to their end.

mod group;
mod preload;
mod signals;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use oxccl::UniqueId;
use oxccl_core::name_ranks;
use rustix::process::{Signal, getpid, kill_process};

use self::group::ProcessGroup;
use self::signals::Signals;
use crate::complain;

/// What follows a failure, each step after its wait. The first outlasts the second in which ranks notice a lost peer.
const ENDING: [(Duration, Signal); 2] =
    [(Duration::from_secs(2), Signal::TERM), (Duration::from_secs(3), Signal::KILL)];

/// `oxccl run`. With no number of ranks this process becomes the program, so its signals and status need no passing on.
pub fn run_preloaded(ranks: Option<usize>, program: &OsStr, args: &[OsString]) -> Result<ExitCode> {
    let variables = preload::variables();
    let Some(ranks) = ranks else {
        return Ok(cannot_start(program, &Command::new(program).args(args).envs(variables?).exec()));
    };
    // Ranks that are written in Rust or use the Python package need no library.
    let variables = variables.inspect_err(|cause| complain(format_args!("NCCL is not replaced: {cause:#}"))).ok();
    run(ranks, program, args, |_, command| _ = command.envs(variables.iter().flatten().cloned()))
}

/// Runs `program` as each of `ranks` ranks. The code is that of the first to fail, in the shell's convention.
/// `prepare` has the last word on each rank's command.
pub fn run(
    ranks: usize,
    program: &OsStr,
    args: &[OsString],
    prepare: impl Fn(usize, &mut Command),
) -> Result<ExitCode> {
    let (id, port) = (UniqueId::new()?.to_string(), free_port()?.to_string());
    let mut job = Job { group: ProcessGroup::new().context("cannot start a process group")?, running: Vec::new() };
    let signals = Signals::catch().context("cannot catch signals")?;
    for rank in 0..ranks {
        let mut command = Command::new(program);
        command.args(args).env("OXCCL_ID", &id).env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", &port);
        command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
        command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, ranks.to_string())));
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        prepare(rank, &mut command);
        match job.group.spawn(command) {
            Ok(child) => job.running.push((rank, child)),
            Err(cause) => return Ok(cannot_start(program, &cause)),
        }
    }
    job.supervise(&signals)
}

fn cannot_start(program: &OsStr, cause: &io::Error) -> ExitCode {
    complain(format_args!("cannot start {}: {cause}", program.display()));
    ExitCode::from(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

fn free_port() -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot find a free port for MASTER_PORT")?;
    Ok(listener.local_addr()?.port())
}

struct Job {
    group: ProcessGroup,
    running: Vec<(usize, Child)>,
}

impl Job {
    fn supervise(&mut self, signals: &Signals) -> Result<ExitCode> {
        let (mut failure, mut was_interrupted, mut has_signalled) = (None, false, false);
        let mut ending = ENDING.into_iter().map(|(wait, signal)| (Instant::now() + wait, signal));
        let mut next_step = None;
        while !self.running.is_empty() {
            match (signals.next(next_step.map(|(deadline, _)| deadline)), next_step) {
                (Some(Signal::CHILD), _) => {
                    let Some((rank, status)) = self.reap()? else { continue };
                    // A killed rank's sockets close before it has ended, so a peer can fail of that and end first.
                    let outweighs =
                        |first: ExitStatus| !has_signalled && first.code().is_some() && status.code().is_none();
                    if failure.is_none_or(outweighs) {
                        complain(format_args!("rank {rank} failed ({status})"));
                        next_step = if failure.is_none() { ending.next() } else { next_step };
                        failure = Some(status);
                    }
                }
                (Some(Signal::INT), _) if was_interrupted => self.signal(Signal::KILL),
                (Some(signal), _) => {
                    self.signal(signal);
                    has_signalled = true;
                    was_interrupted |= signal == Signal::INT;
                    if signal == Signal::TSTP {
                        kill_process(getpid(), Signal::STOP)?;
                    }
                }
                (None, Some((_, signal))) => {
                    let verb = if signal == Signal::KILL { "killing" } else { "ending" };
                    complain(format_args!("{verb} {}", name_ranks(self.running.iter().map(|(rank, _)| *rank))));
                    self.signal(signal);
                    (next_step, has_signalled) = (ending.next(), true);
                }
                (None, None) => unreachable!("only a deadline ends the wait for a signal"),
            }
        }
        let code = |status: ExitStatus| status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1);
        Ok(ExitCode::from(failure.map_or(0, code) as u8))
    }

    /// Forgets the ranks that have ended, and gives the likeliest cause among those that failed: a rank that a signal
    /// ended did not fail because of a peer.
    fn reap(&mut self) -> Result<Option<(usize, ExitStatus)>> {
        let mut ended = Vec::new();
        for (rank, child) in &mut self.running {
            ended.extend(child.try_wait().context("cannot wait for a rank")?.map(|status| (*rank, status)));
        }
        self.running.retain(|(rank, _)| ended.iter().all(|(other, _)| other != rank));
        Ok(ended.into_iter().filter(|(_, status)| !status.success()).min_by_key(|(_, status)| status.code().is_some()))
    }

    fn signal(&self, signal: Signal) {
        self.group.signal(signal, self.running.iter().map(|(_, child)| child));
    }
}
