//! The ways to get a communicator.

use std::sync::Mutex;
use std::thread;

use oxccl_core::{Exchange, MAX_LOCAL_RANKS, Result, Settings, ensure, error, refused};
use oxccl_net::{Session, UniqueId, Watch};
use oxccl_node::Roster;

use crate::communicator::Peers;
use crate::engine::Engine;
use crate::{Communicator, Config, Device};

impl Communicator {
    /// Becomes `rank` of the `size` ranks that hold `id`, and waits until all have come.
    /// Unless `config` has a device, it is [`Device::current`].
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        Self::join_watched(id, rank, size, config, config.watch(rank))
    }

    pub(crate) fn join_watched(id: &UniqueId, rank: usize, size: usize, config: &Config, watch: Watch) -> Result<Self> {
        check_size(size)?;
        ensure!(rank < size, InvalidArgument, "rank {rank} is out of range for {size} ranks");
        let settings = config.settings()?;
        let mut comm = Self::new(*id, (rank, size), config.device.map_or_else(Device::current, Ok)?, config);
        if size > 1 {
            let session = Session::open(id, rank, size, &settings, watch)?;
            let (peers, door) = session.conduct(|session| comm.connect(session, &settings))?;
            if let Some(mut door) = door {
                peers.lifeline.add_chore(move || door.turn_away_latecomers());
            }
            comm.peers = peers.into();
        }
        Ok(comm)
    }

    /// The engine of a lone rank.
    #[cold]
    pub(crate) fn connect_alone(&self) -> Result<Peers> {
        let settings = self.config.settings()?;
        let session = Session::open(&UniqueId::new()?, 0, 1, &settings, self.config.watch(0))?;
        session.conduct(|session| self.connect(session, &settings)).map(|(peers, _)| peers)
    }

    fn connect(&self, session: &mut Session, settings: &Settings) -> Result<Peers> {
        check_places(session, self.device(), settings)?;
        let (roster, lifeline) = Roster::open(session, settings, self.health.clone())?;
        let engine = Engine::open(session, self.device(), (&roster, &lifeline), self.config.first_count)?;
        Ok(Peers { engine: Mutex::new(engine), roster, lifeline })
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

fn check_places(session: &mut Session, device: Device, settings: &Settings) -> Result<()> {
    let host = settings.host_id.as_ref().map(|id| *blake3::hash(id.as_bytes()).as_bytes());
    let places = session.all_gather(&(host, device == Device::Cpu))?;
    for (rank, (host, on_cpu)) in places.iter().enumerate() {
        let differs = "and this version of oxccl needs all ranks alike";
        ensure!(*host == places[0].0, Unsupported, "rank 0 and rank {rank} differ in NCCL_HOSTID, {differs}");
        ensure!(*on_cpu == places[0].1, Unsupported, "one of rank 0 and rank {rank} is on a GPU, {differs}");
    }
    Ok(())
}
