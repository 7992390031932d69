//! One rank's engine, from set-up to its end.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{MemoryStats, Region, Result, Settings, error, log, refused};
use oxccl_net::{Port, UniqueId, Watch};
use oxccl_node::{HostAllocation, Pace, block_on};
use oxccl_plugin::OnGpu;
use oxccl_topo::Site;
use oxccl_transport::Registration;
use oxccl_watch::Lookout;
use rustix::event::{EventfdFlags, eventfd};

use crate::collective::{Runner, scratch_bytes};
use crate::mesh::{Attendant, Home, Mesh, Purpose};
use crate::network::{self, Network};
use crate::{Card, Directory, Seat};

/// News of a loss travels along a tree of links that are made at once. A rank has this many children in it.
const FAN_OUT: usize = 4;

/// An abort must return within a second, whatever a plugin does.
const CLOSING_TIME: Duration = Duration::from_millis(400);

type WeakRegistration = Weak<dyn Any + Send + Sync>;

/// A rank that is ready to be dialled, and has yet to hear of the others.
pub struct Candidate {
    card: Card,
    key: [u8; 32],
    port: Port,
    network: Result<Network, String>,
    site: Site,
    settings: Settings,
}

impl Candidate {
    /// Listens as `rank` of those in `seats`, and opens the network if they need one. `gpu` is the rank's PCI bus id
    /// and UUID, and `on_gpu` runs a plugin's code in its context.
    pub fn new(
        id: &UniqueId,
        (rank, seats): (usize, &[Seat]),
        settings: &Settings,
        gpu: Option<(&str, [u8; 16])>,
        on_gpu: Option<OnGpu>,
    ) -> Result<Self> {
        let on_host = |among: &[Seat]| among.iter().filter(|seat| seat.host == seats[rank].host).count();
        let place = oxccl_topo::Seat { rank, local_rank: on_host(&seats[..rank]), local_ranks: on_host(seats) };
        let (key, site) = (id.key("links"), oxccl_topo::survey(settings, gpu, place)?);
        let several_hosts = place.local_ranks < seats.len();
        let port = Port::open(key, settings)?;
        let network =
            if several_hosts { network::open(settings, &site, id.fingerprint(), on_gpu)? } else { Err(String::new()) };
        let facts = match &network {
            Ok(network) => (Some(network.name.to_ascii_lowercase()), network.transport.megabytes_per_s()),
            Err(_) => (None, site.socket_megabytes_per_s),
        };
        let mut card = Card::new(seats[rank], port.contact().clone(), facts, settings);
        card.gpu_number = site.gpu_number;
        Ok(Self { card, key, port, network, site, settings: settings.clone() })
    }

    /// For ranks that all share memory. It opens nothing that another host could reach.
    pub fn near(id: &UniqueId, settings: &Settings) -> Result<Self> {
        let (key, seat) = (id.key("links"), Seat { host: 0, is_gpu: false, shares_memory: true });
        let port = Port::open_near(key)?;
        let card = Card::new(seat, port.contact().clone(), (None, None), settings);
        Ok(Self { card, key, port, network: Err(String::new()), site: Site::default(), settings: settings.clone() })
    }

    /// What the other ranks need of it.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Becomes `rank` of those with these `cards`, and makes its first link. Calls are numbered after `first_count`.
    pub fn join(
        self,
        cards: Vec<Card>,
        rank: usize,
        lookout: Arc<Lookout>,
        watch: Watch,
        first_count: u64,
    ) -> Result<Cluster> {
        let Self { key, port, network, site, settings, .. } = self;
        let directory = Directory::new(cards)?;
        let transport = network::agree(network, (rank, &directory), &settings, &site)?;
        let (topology, scratch) = (directory.topology(), HostAllocation::new(scratch_bytes(&directory))?);
        let (size, host, hosts) = (topology.ranks(), topology.host_of(rank), topology.hosts());
        log!(Init, "rank {rank} of {size} is on host {host} of {hosts}; network domains: {}", topology.domains());
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(refused("create an eventfd"))?;
        let (windows, has_events, is_occupied, is_silent) = Default::default();
        let home = Arc::new(Home {
            rank,
            key,
            directory,
            settings,
            health: lookout.health.clone(),
            lookout,
            windows,
            transport,
            scratch,
            bell,
            has_events,
            is_occupied,
            is_silent,
            notice: Mutex::default(),
        });
        let listener = Arc::downgrade(&home);
        home.health.on_failure(move |_| listener.upgrade().iter().for_each(|home| home.ring()));

        let mesh = Mesh::new(home.clone(), port, first_count)?;
        let (mesh, runner) = (Arc::new(Mutex::new(mesh)), Mutex::new(Runner::new(&home)?));
        let attendant = Attendant::start(mesh.clone(), home.clone())?;
        let mut cluster =
            Cluster { _attendant: attendant, mesh, runner, _scratch: None, on_device: Mutex::default(), home };
        // SAFETY: the scratch is dropped after its registration.
        cluster._scratch = unsafe { cluster.register(&Region::host(cluster.home.scratch.range())) };
        cluster.meet("set-up", watch, Cluster::reach_parent).map(|()| cluster)
    }
}

/// Runs one rank's calls, one at a time. Dropping it tells the peers that the rank has left, and waits for none.
pub struct Cluster {
    _attendant: Attendant,
    mesh: Arc<Mutex<Mesh>>,
    pub(crate) runner: Mutex<Runner>,
    _scratch: Option<Registration>,
    /// The registered memory of the GPU.
    on_device: Mutex<Vec<(Range<usize>, WeakRegistration)>>,
    pub(crate) home: Arc<Home>,
}

impl Cluster {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.home.rank
    }

    /// Where the ranks are.
    pub fn directory(&self) -> &Directory {
        &self.home.directory
    }

    /// Lets the network use `region` with no copy, if it can. It does not wait for a call that is under way.
    ///
    /// # Safety
    /// The region stays allocated until the result is dropped, and the calls that use it have ended.
    pub unsafe fn register(&self, region: &Region) -> Option<Registration> {
        let (range, segments) = (region.range(), region.segments.len());
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.home.transport.as_ref()?.register(region) };
        let verdict =
            outcome.as_ref().map_or_else(|refusal| format!("is staged: {refusal}"), |_| "is registered".into());
        log!(Reg, "rank {}: {range:#x?}, in {segments} segments, {verdict}", self.home.rank);
        let registration: Registration = Arc::new(outcome.ok()?);
        if region.is_on_device {
            let mut on_device = self.on_device.lock().unwrap_or_else(PoisonError::into_inner);
            on_device.retain(|(_, held)| held.strong_count() > 0);
            on_device.push((range, Arc::downgrade(&registration)));
        }
        Some(registration)
    }

    /// A registration of a GPU's memory that holds all of `range`, if there still is one.
    pub fn registration_on_device(&self, range: Range<usize>) -> Option<Registration> {
        let on_device = self.on_device.lock().unwrap_or_else(PoisonError::into_inner);
        let mut around = on_device.iter().filter(|(whole, _)| whole.start <= range.start && range.end <= whole.end);
        around.find_map(|(_, held)| held.upgrade())
    }

    /// Gives the scratch back, unless a NIC holds it. It returns by itself when it is next used.
    pub fn suspend(&self) -> Result<()> {
        let _between_calls = self.mesh()?;
        // SAFETY: peers write the scratch only where a call has offered it.
        if self._scratch.is_none() { unsafe { self.home.scratch.discard() } } else { Ok(()) }
    }

    /// The host memory that this rank fills, without that of its links.
    pub fn memory(&self) -> MemoryStats {
        let bytes = self.home.scratch.range().len();
        if self._scratch.is_none() { MemoryStats::new(bytes, 0) } else { MemoryStats::new(0, bytes) }
    }

    /// After a failure, waits a moment for the channels to close, so that no NIC still has the user's memory.
    pub fn await_silence(&self) {
        let deadline = Instant::now() + CLOSING_TIME;
        let is_open = || self.home.health.check().is_err() && !self.home.is_silent.load(Ordering::Acquire);
        while self.home.transport.is_some() && is_open() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }

    pub(crate) fn mesh(&self) -> Result<MutexGuard<'_, Mesh>> {
        self.mesh.lock().map_err(|_| self.home.health.fail(error!(Internal, "an earlier call panicked")))
    }

    pub(crate) fn try_mesh(&self) -> Option<MutexGuard<'_, Mesh>> {
        self.mesh.try_lock().ok()
    }

    fn reach_parent(&self) -> Result<()> {
        let Some(parent) = self.home.rank.checked_sub(1).map(|place| place / FAN_OUT) else { return Ok(()) };
        let advance = |mesh: &mut Mesh| {
            // Until the parent has taken the link over, it would send no news on it.
            let is_open = mesh.link(parent)?.control.as_ref().is_some_and(|control| control.has_spoken);
            if !is_open {
                mesh.await_peer(parent);
            }
            Ok(is_open)
        };
        block_on(self.mesh()?.drive(Pace::Block, Purpose::Other(&|| "set-up".into()), advance))
    }
}
