//! `oxccl bench`: checks the flags, and starts the ranks as threads or as processes.

mod args;
mod batches;
mod memory;
pub mod operation;
mod pattern;
mod rank;
mod record;
mod report;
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

pub use self::args::Args;
use self::batches::Batches;
use self::sweep::Sweep;
use crate::{complain, launch};

/// Must be called before the process has a second thread.
pub fn run(args: &Args) -> Result<ExitCode> {
    oxccl_core::log::spare_stdout();
    if let Some(device) = &args.device {
        // SAFETY: no other thread exists to read the environment.
        unsafe { env::set_var("OXCCL_DEVICE", device) };
    }
    let sweep = Sweep::new(args)?;
    if args.launched {
        return rank::run(&Communicator::from_env(&args.config())?, args, &sweep).map(|()| ExitCode::SUCCESS);
    }

    let device = Device::current()?;
    ensure!(args.cudagraph == 0 || device != Device::Cpu, "--cudagraph needs a GPU, and the device is the CPU");
    memory::ensure_room(args.ranks, Batches::most_bytes(args, device, sweep.largest()))?;
    // Processes that share a GPU take turns on it, which would be all that the figures showed.
    if args.threads || (device != Device::Cpu && !args.processes) {
        in_threads(args, &sweep)
    } else {
        in_processes(args)
    }
}

fn in_processes(args: &Args) -> Result<ExitCode> {
    let program = env::current_exe().context("cannot find this program to start its ranks")?;
    let mut words: Vec<_> = env::args_os().skip(1).collect();
    // Straight after the subcommand, where no `--` can come before it.
    words.insert(1, "--launched".into());
    launch::run(args.ranks, program.as_os_str(), &words)
}

fn in_threads(args: &Args, sweep: &Sweep) -> Result<ExitCode> {
    let ranks = Communicator::local(args.ranks, &args.config())?;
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
