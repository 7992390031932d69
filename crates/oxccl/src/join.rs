//! The ways to get a communicator.

use std::str::FromStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, thread};

use oxccl_core::{Exchange, MAX_LOCAL_RANKS, Result, Settings, ensure, error, refused};
use oxccl_cpu::HostEngine;
use oxccl_gpu::GpuEngine;
use oxccl_net::{Session, UniqueId};
use oxccl_node::Roster;

use crate::communicator::{Engine, Peers};
use crate::{Communicator, Config, Device};

impl Communicator {
    /// Becomes `rank` of the `size` ranks that hold `id`, and waits until all have come.
    /// Unless `config` has a device, it is [`Device::current`].
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        check_size(size)?;
        ensure!(rank < size, InvalidArgument, "rank {rank} is out of range for {size} ranks");
        let settings = config.settings()?;
        let device = config.device.map_or_else(Device::current, Ok)?;
        if size == 1 {
            return Ok(Self::new(*id, rank, size, device, None));
        }
        let mut session = Session::open(id, rank, size, &settings)?;
        match connect(&mut session, device, &settings) {
            Ok(peers) => {
                if let Some(mut door) = session.finish() {
                    peers.lifeline.add_chore(move || door.turn_away_latecomers());
                }
                Ok(Self::new(*id, rank, size, device, Some(peers)))
            }
            Err(error) => {
                session.fail(&error);
                Err(error)
            }
        }
    }

    /// Joins the other processes that `oxccl run` started. Each call makes another communicator of them all.
    /// Unless `config` has a device, it is [`Device::for_local_rank`].
    pub fn from_env(config: &Config) -> Result<Self> {
        static JOINED: AtomicU64 = AtomicU64::new(0);
        let (id, rank, size): (UniqueId, _, _) =
            (launch_var("OXCCL_ID")?, launch_var("RANK")?, launch_var("WORLD_SIZE")?);
        let config = config.or_device(|| Device::for_local_rank(rank))?;
        Self::join(&id.derive(JOINED.fetch_add(1, Ordering::Relaxed)), rank, size, &config)
    }

    /// All `size` ranks of a new communicator, in rank order, for threads of this process.
    /// Unless `config` has a device, each has [`Device::for_local_rank`].
    pub fn local(size: usize, config: &Config) -> Result<Vec<Self>> {
        check_size(size)?;
        let id = UniqueId::new()?;
        let configs = (0..size).map(|rank| config.or_device(|| Device::for_local_rank(rank)));
        let configs = configs.collect::<Result<Vec<_>>>()?;
        // No rank may start to wait for the others before all their threads exist.
        let all_started = Mutex::new(false);
        thread::scope(|scope| {
            let mut verdict = all_started.lock().expect("nothing has panicked yet");
            let start = |(rank, config)| {
                let (id, all_started) = (&id, &all_started);
                let join = move || all_started.lock().is_ok_and(|all| *all).then(|| Self::join(id, rank, size, config));
                thread::Builder::new().spawn_scoped(scope, join).map_err(refused("start a thread"))
            };
            let threads = configs.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
            *verdict = true;
            drop(verdict);
            let panicked = || Err(error!(Internal, "a rank panicked during set-up"));
            threads.into_iter().map(|thread| thread.join().ok().flatten().unwrap_or_else(panicked)).collect()
        })
    }
}

fn check_size(size: usize) -> Result<()> {
    ensure!(size > 0, InvalidArgument, "nranks is 0, but a communicator needs a rank");
    ensure!(size <= MAX_LOCAL_RANKS, InvalidArgument, "nranks is {size}, but a host holds at most {MAX_LOCAL_RANKS}");
    Ok(())
}

fn launch_var<T: FromStr<Err: ToString>>(name: &str) -> Result<T> {
    let text = env::var(name).map_err(|_| error!(InvalidUsage, "{name} is not set: start this with `oxccl run`"))?;
    text.trim().parse().map_err(|cause: T::Err| error!(InvalidUsage, "{name} is not valid: {}", cause.to_string()))
}

fn connect(session: &mut Session, device: Device, settings: &Settings) -> Result<Peers> {
    let host = settings.host_id.as_ref().map(|id| *blake3::hash(id.as_bytes()).as_bytes());
    let places = session.all_gather(&(host, device == Device::Cpu))?;
    for (rank, (host, on_cpu)) in places.iter().enumerate() {
        let differs = "and this version of oxccl needs all ranks alike";
        ensure!(*host == places[0].0, Unsupported, "rank 0 and rank {rank} differ in NCCL_HOSTID, {differs}");
        ensure!(*on_cpu == places[0].1, Unsupported, "one of rank 0 and rank {rank} is on a GPU, {differs}");
    }
    let (roster, lifeline) = Roster::open(session, settings)?;
    let engine = match device {
        Device::Cpu => Engine::Host(HostEngine::open(session, roster.clone())?),
        Device::Gpu(gpu) => Engine::Gpu(Box::new(GpuEngine::open(session, gpu, roster.clone(), &lifeline)?)),
    };
    // No rank reports success unless all have succeeded.
    session.barrier()?;
    Ok(Peers { engine: Mutex::new(engine), roster, lifeline })
}
