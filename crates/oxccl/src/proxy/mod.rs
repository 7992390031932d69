//! A GPU rank of a cluster: an engine among the GPU ranks that it shares memory with, its *neighbours*, and a thread
//! that runs the requests of that engine's relay over the links.

mod server;
mod staging;

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use oxccl_cluster::{Cluster, Directory};
use oxccl_core::{Exchange, Health, MAX_LOCAL_RANKS, Mapping, Result, Settings, ensure, error, log, refused};
use oxccl_gpu::{Gpu, GpuEngine, Site, Spread};
use oxccl_net::{Session, UniqueId, Watch};
use oxccl_node::{Lifeline, Roster};

use self::server::Server;
use crate::{Communicator, Device};

/// It must be dropped after its engine, whose end ends the thread.
pub struct Proxy {
    thread: Option<JoinHandle<()>>,
    _lifeline: Lifeline,
    neighbours: Neighbours,
}

/// The GPU ranks that map each other's memory, this one among them.
struct Neighbours {
    cluster: Arc<Cluster>,
    ranks: Vec<usize>,
    id: UniqueId,
    meetings: u64,
    settings: Settings,
    health: Arc<Health>,
}

impl Proxy {
    /// Every rank of a cluster that has GPUs calls this. One on the CPU only takes part in the exchanges.
    pub fn open(cluster: &Arc<Cluster>, comm: &Communicator, watch: Watch) -> Result<Option<(GpuEngine, Self)>> {
        cluster.meet("set-up", watch.clone(), |mut links| {
            let gpu = if let Device::Gpu(gpu) = comm.device() { Some(gpu) } else { None };
            let sites = links.all_gather(&gpu.map(Site::of).transpose()?)?;
            let mut rank = gpu.map(|gpu| Self::start(cluster, comm, (gpu, &sites), watch)).transpose()?;
            let topology = cluster.directory().topology();
            let spans_host = |(engine, proxy): &(GpuEngine, Self)| {
                engine.reaches_peers() && proxy.neighbours.ranks == topology.members(topology.host_of(comm.rank()))
            };
            let all_do = links.all_gather(&rank.as_ref().is_some_and(spans_host))?.iter().all(|&it| it);
            if let (Some((engine, _)), true) = (&mut rank, all_do) {
                engine.use_rails(&Vec::from_iter((0..comm.size()).map(|rank| topology.host_of(rank))));
            }
            Ok(rank)
        })
    }

    /// Maps the neighbours' parts of a window, and lets the other ranks put to this one's. Every rank calls this.
    pub fn map_window(
        &mut self,
        engine: &mut GpuEngine,
        exchange: &mut impl Exchange,
        buffer: &Range<usize>,
        slot: usize,
    ) -> Result<Mapping> {
        let near = self.neighbours.meet("register_window", None, |session| engine.map_window(session, buffer, slot))?;
        let Neighbours { cluster, ranks, .. } = &self.neighbours;
        // SAFETY: the CPU never touches the memory, and a NIC's registration holds on to it.
        let far = unsafe { cluster.share_window(exchange, slot, &engine.gpu().region(buffer.clone())?, Box::new(()))? };
        let mut views = far.views;
        views[cluster.rank()] = buffer.clone();
        ranks.iter().zip(near.views).for_each(|(&rank, view)| views[rank] = view);
        Ok(Mapping { views, owner: Box::new((far.owner, near.owner)) })
    }

    /// No rank may be in a call.
    pub fn suspend(&self) -> Result<()> {
        self.neighbours.cluster.suspend()
    }

    /// Every GPU rank calls this.
    pub fn resume(&mut self, engine: &mut GpuEngine) -> Result<()> {
        self.neighbours.meet("resume", None, |session| engine.resume(session))
    }

    fn start(
        cluster: &Arc<Cluster>,
        comm: &Communicator,
        (gpu, sites): (Gpu, &[Option<Site>]),
        watch: Watch,
    ) -> Result<(GpuEngine, Self)> {
        let (health, ranks) = (comm.health.clone(), neighbours_of(comm.rank(), cluster.directory(), sites)?);
        log!(Init, "rank {} shares device memory with ranks {ranks:?}, and relays all else", comm.rank());
        // The relay's kernels have to run anyway.
        let settings = Settings { zero_ctas: false, ..comm.config.settings()? };
        let (id, members) = (comm.id.derive("neighbours", ranks[0] as u64), ranks.clone());
        let mut neighbours = Neighbours {
            cluster: cluster.clone(),
            ranks,
            id,
            meetings: 0,
            settings: settings.clone(),
            health: health.clone(),
        };
        let cuts = cluster.clone();
        let piece_len = Box::new(move |call: &_| cuts.piece_len(call));
        let spread = Spread { sites, slot_bytes: server::slot_bytes(comm.size()), piece_len };
        // In the order of their drops.
        let ((engine, desk), lifeline) = neighbours.meet("set-up", Some(watch), |session| {
            let (roster, lifeline) = Roster::open_among(session, members, &settings, health.clone())?;
            let first_count = comm.config.first_count;
            Ok((GpuEngine::open_with_relay(session, gpu, (&roster, &lifeline), spread, first_count)?, lifeline))
        })?;
        let mut server = Server::new(cluster.clone(), desk);
        let serve = move || {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| server.run()));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(error!(Internal, "the proxy thread panicked"))) {
                health.fail(error);
            }
        };
        let thread = thread::Builder::new().name("oxccl-proxy".into()).spawn(serve);
        let thread = Some(thread.map_err(refused("start a thread"))?);
        Ok((engine, Self { thread, _lifeline: lifeline, neighbours }))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Neighbours {
    /// They meet on their own socket, since files cannot pass over links.
    fn meet<T>(
        &mut self,
        purpose: &'static str,
        outer: Option<Watch>,
        business: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let (cluster, ranks, health) = (self.cluster.clone(), self.ranks.clone(), self.health.clone());
        let watch = move |missing: &[usize]| {
            health.check().and_then(|()| outer.as_ref().map_or(Ok(()), |outer| outer(&[])))?;
            cluster.check_presence(&Vec::from_iter(missing.iter().map(|&place| ranks[place])), purpose)
        };
        self.meetings += 1;
        let id = self.id.derive("meeting", self.meetings).localized();
        let place = self.ranks.binary_search(&self.cluster.rank()).expect("a rank is its own neighbour");
        let session = Session::open(&id, place, self.ranks.len(), &self.settings, Arc::new(watch))?;
        session.conduct(business).map(|(value, _)| value)
    }
}

/// The GPU ranks of `rank`'s host that it can share memory with. Ranks in one context are always neighbours, since only
/// neighbours keep each other from deadlocking in the driver. If that contradicts the hosts, no others are.
fn neighbours_of(rank: usize, directory: &Directory, sites: &[Option<Site>]) -> Result<Vec<usize>> {
    let context = |rank: usize| Some((sites[rank]?, directory.neighbourhood(rank)));
    let by_host = |rank: usize| {
        let seat = directory.seat(rank);
        (seat.is_gpu && seat.shares_memory).then(|| (seat.host, directory.neighbourhood(rank)))
    };
    let mut hosts = HashMap::new();
    let hosts_fit = (0..sites.len()).all(|rank| *hosts.entry(context(rank)).or_insert(by_host(rank)) == by_host(rank));
    let is_neighbour = |other: &usize| match by_host(rank).filter(|_| hosts_fit) {
        Some(host) => by_host(*other) == Some(host),
        None => context(*other) == context(rank),
    };
    let ranks = Vec::from_iter((0..sites.len()).filter(is_neighbour));
    let count = ranks.len();
    ensure!(
        count <= MAX_LOCAL_RANKS,
        Unsupported,
        "{count} ranks share a GPU in one process, and {MAX_LOCAL_RANKS} can"
    );
    Ok(ranks)
}
