//! `oxccl bench`: checks the flags, and starts the ranks as threads or as processes, or joins a job as one.

mod args;
mod batches;
mod memory;
mod moe;
pub mod operation;
mod pattern;
mod rank;
mod record;
mod report;
mod rmsnorm;
mod slot;
mod sweep;
mod table;
pub mod words;
mod work;
mod workbench;

use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use oxccl::{Communicator, Device};
use oxccl_core::MAX_LOCAL_RANKS;

pub use self::args::Args;
use self::sweep::Sweep;
use crate::{complain, launch};

/// Must be called before the process has a second thread.
pub fn run(args: &Args) -> Result<ExitCode> {
    oxccl_core::log::spare_stdout();
    if let Some(device) = &args.device {
        // SAFETY: no other thread exists to read the environment.
        unsafe { env::set_var("OXCCL_DEVICE", device) };
    }
    let Some(ranks) = args.ranks.filter(|_| !args.launched) else { return as_one_rank(args) };
    let hosts = args.hosts.unwrap_or(1);
    ensure!(hosts <= ranks, "--hosts {hosts} is more than --ranks {ranks}");
    ensure!(
        ranks.div_ceil(hosts) <= MAX_LOCAL_RANKS,
        "--ranks {ranks} needs --hosts {} or more: a host holds at most {MAX_LOCAL_RANKS}",
        ranks.div_ceil(MAX_LOCAL_RANKS)
    );
    let (sweep, device) = (Sweep::new(args, ranks)?, Device::current()?);
    check_machine(args, &sweep, device, ranks)?;
    // Processes that share a GPU take turns on it, which would be all that the figures showed.
    if args.threads || (device != Device::Cpu && !args.processes && args.hosts.is_none()) {
        in_threads(args, &sweep, ranks)
    } else {
        in_processes(ranks, args.hosts)
    }
}

fn check_machine(args: &Args, sweep: &Sweep, device: Device, ranks_here: usize) -> Result<()> {
    ensure!(args.cudagraph == 0 || device != Device::Cpu, "--cudagraph needs a GPU, and the device is the CPU");
    memory::ensure_room(ranks_here, sweep.most_bytes(args, device))
}

fn as_one_rank(args: &Args) -> Result<ExitCode> {
    let joined = Communicator::from_env(&args.config());
    let comm = if args.launched { joined? } else { joined.context("without --ranks, this must be a rank of a job")? };
    let sweep = Sweep::new(args, comm.size())?;
    if !args.launched {
        let hosts = comm.hosts();
        check_machine(args, &sweep, comm.device(), hosts.iter().filter(|&&host| host == hosts[comm.rank()]).count())?;
    }
    rank::run(&comm, args, &sweep).map(|()| ExitCode::SUCCESS)
}

fn in_processes(ranks: usize, hosts: Option<usize>) -> Result<ExitCode> {
    let program = env::current_exe().context("cannot find this program to start its ranks")?;
    let mut words: Vec<_> = env::args_os().skip(1).collect();
    // Straight after the subcommand, where no `--` can come before it.
    words.insert(1, "--launched".into());
    launch::run(ranks, program.as_os_str(), &words, |rank, command| {
        command.envs(hosts.map(|hosts| ("NCCL_HOSTID", format!("host-{}", rank * hosts / ranks))));
    })
}

fn in_threads(args: &Args, sweep: &Sweep, ranks: usize) -> Result<ExitCode> {
    let ranks = Communicator::local(ranks, &args.config())?;
    thread::scope(|scope| {
        let start = |comm| {
            let run = move || rank::run(&comm, args, sweep).map_err(|error| complain(format_args!("{error:#}")));
            thread::Builder::new().spawn_scoped(scope, run).context("cannot start a rank's thread")
        };
        let threads = ranks.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let failures = threads.into_iter().map(|thread| thread.join()).filter(|end| !matches!(end, Ok(Ok(()))));
        Ok(if failures.count() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}
