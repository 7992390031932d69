//! Real all-reduces among ranks on this machine, with their results checked.

use std::ffi::OsString;
use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Result, ensure};
use oxccl::gpu::{DeviceBuffer, Gpu, Stream};
use oxccl::{Communicator, Config, Device, Error, ReduceOp, UniqueId};
use oxccl_core::{MAX_LOCAL_RANKS, Settings, spawn_scoped};

use super::finding::Check;
use super::probe::{Probe, conclude, doing, found};
use crate::launch;
use crate::units::counted;

/// Elements, for the algorithms of small and of large calls.
const COUNTS: [usize; 2] = [3, 300_001];

fn subject(trial: Probe) -> &'static str {
    match trial {
        Probe::HostTrial => "an all-reduce between two processes on the CPU",
        Probe::TcpTrial => "an all-reduce between two pretended hosts over TCP",
        Probe::NetworkTrial => "an all-reduce between two pretended hosts over the NICs",
        _ => "an all-reduce between GPU ranks on two pretended hosts",
    }
}

pub fn start_ranks(trial: Probe) -> Result<()> {
    doing(subject(trial));
    let words = Vec::from_iter(trial.arguments().into_iter().chain(["--launched".into()]).map(OsString::from));
    let code = launch::run(2, env::current_exe()?.as_os_str(), &words, |rank, command| {
        command.envs((trial != Probe::HostTrial).then(|| ("NCCL_HOSTID", format!("host-{rank}"))));
    })?;
    if code != ExitCode::SUCCESS {
        // A rank that had an error has said so. After a crash, the doctor quotes what the launcher printed.
        std::process::exit(1);
    }
    found(trial.check().ok(format_args!("{} is right", subject(trial))));
    Ok(())
}

pub fn be_rank() -> Result<()> {
    all_reduce(&Communicator::from_env(&Config::new())?)
}

/// One rank on each GPU. Their set-up tests peer access.
pub fn among_gpus() -> Result<()> {
    let count = Gpu::count()?.min(MAX_LOCAL_RANKS);
    let subject = format!("an all-reduce among {} threads on {}", count.max(2), counted(count, "GPU"));
    doing(format_args!("compiling the kernels, and {subject}"));
    let staging_cause = in_threads(&Vec::from_iter((0..count).cycle().take(count.max(2))))?;
    found(Probe::GpuTrial.check().ok(format_args!("{subject} is right")));

    let check = Check("collectives.peer_access");
    found(match staging_cause {
        None if count == 1 => check.ok("ranks on the GPU map each other's memory"),
        None => check.ok("every GPU has written and read every other's memory"),
        Some(cause) if Settings::from_env()?.p2p_disable => {
            check.warning(format_args!("GPUs exchange data through host memory: {cause}"), "unset NCCL_P2P_DISABLE")
        }
        Some(cause) if cause.to_string().contains("hipIpc") => {
            check.warning(format_args!("GPUs exchange data through host memory: {cause}"), super::amd::IPC_REMEDY)
        }
        Some(cause) => check.warning(
            format_args!("GPUs exchange data through host memory: {cause}{}", pairs_without_access(count)?),
            "see nvidia-smi topo -p2p r, or amd-smi topology; on bare metal turn ACS off and boot with iommu=pt; or \
             keep each job to GPUs that reach each other",
        ),
    });
    Ok(())
}

fn pairs_without_access(count: usize) -> Result<String> {
    if count <= 2 {
        return Ok(String::new());
    }
    let mut pairs = Vec::new();
    for [first, second] in (0..count).flat_map(|first| (first + 1..count).map(move |second| [first, second])) {
        doing(format_args!("testing peer access between GPUs {first} and {second}"));
        pairs.extend(in_threads(&[first, second])?.map(|_| format!("{first}-{second}")));
    }
    Ok(match pairs.len() {
        0 => "\neach pair works by itself".into(),
        all if all == count * (count - 1) / 2 => "\nno pair works".into(),
        _ => format!("\nthese pairs do not work: {}", pairs.join(", ")),
    })
}

/// Returns why ranks on these GPUs stage through the host, if they do.
fn in_threads(ordinals: &[usize]) -> Result<Option<Error>> {
    let id = UniqueId::local()?;
    let run = |rank: usize| -> Result<Option<Error>> {
        let config = Config::new().device(Device::Gpu(Gpu::new(ordinals[rank])?));
        let comm = Communicator::join(&id, rank, ordinals.len(), &config)?;
        all_reduce(&comm)?;
        Ok(comm.staging_cause()?)
    };
    // The first error ends the probe, so that no rank waits for one that never joined.
    let fail = |error| {
        conclude(Err(error));
        None
    };
    let run = |rank| run(rank).unwrap_or_else(fail);
    thread::scope(|scope| {
        let start = |rank| spawn_scoped(scope, "oxccl-doctor", move || run(rank));
        let threads = (1..ordinals.len()).map(start).collect::<oxccl::Result<Vec<_>>>();
        Ok(threads.map_or_else(|error| fail(error.into()), |_| run(0)))
    })
}

fn all_reduce(comm: &Communicator) -> Result<()> {
    let value = |rank: usize, index: usize| ((rank + 1) * (index % 251 + 1)) as f32;
    for count in COUNTS {
        let mut values = Vec::from_iter((0..count).map(|index| value(comm.rank(), index)));
        match comm.device() {
            Device::Gpu(gpu) => values = on_gpu(comm, gpu, &values)?,
            _ => comm.all_reduce_in_place(&mut values, ReduceOp::Sum)?,
        }
        let is_wrong = |&index: &usize| values[index] != (0..comm.size()).map(|rank| value(rank, index)).sum::<f32>();
        let wrong = (0..count).filter(is_wrong).count();
        ensure!(wrong == 0, "rank {} has {wrong} wrong elements of {count}", comm.rank());
    }
    Ok(())
}

fn on_gpu(comm: &Communicator, gpu: Gpu, values: &[f32]) -> Result<Vec<f32>> {
    let stream = Stream::new(gpu)?;
    let mut buffer = DeviceBuffer::from_slice(&stream, values)?;
    // The barrier returns once the call has ended or failed. A failed call holds its stream until an abort.
    let done = comm.on(&stream).all_reduce_in_place(&mut buffer, ReduceOp::Sum).and_then(|()| comm.barrier());
    done.inspect_err(|_| comm.abort())?;
    let result = buffer.to_vec(&stream)?;
    // Freeing waits for the whole GPU, so it must not come between a sibling's launches.
    comm.barrier()?;
    Ok(result)
}
