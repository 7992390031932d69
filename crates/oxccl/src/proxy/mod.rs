//! A GPU rank of a cluster: an engine among the GPU ranks that it shares memory with, its *neighbours*, and a thread
//! that runs the requests of that engine's relay over the links.

mod neighbours;
mod server;
mod staging;

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::JoinHandle;

use oxccl_cluster::Cluster;
use oxccl_core::{Exchange, Mapping, Result, Settings, error, log};
use oxccl_gpu::device_api::Record;
use oxccl_gpu::{Gpu, GpuEngine, Site, Spread};
use oxccl_net::{Session, Watch};
use oxccl_node::{Lifeline, Roster};

use self::neighbours::Neighbours;
use self::server::Server;
use crate::{Communicator, Device};

/// It must be dropped after its engine, whose end ends the thread.
pub struct Proxy {
    thread: Option<JoinHandle<()>>,
    _lifeline: Lifeline,
    neighbours: Neighbours,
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
            // A rank that maps no peer's memory is a circle of its own.
            let circle = |(engine, proxy): &(GpuEngine, Self)| {
                (if engine.reaches_peers() { proxy.neighbours.ranks[0] } else { comm.rank() }, engine.can_multicast())
            };
            let circles = links.all_gather(&rank.as_ref().map(circle))?;
            let all_multicast = circles.iter().all(|circle| circle.is_some_and(|(_, can_multicast)| can_multicast));
            let circles = Vec::from_iter(circles.iter().map(|circle| circle.map(|(first, _)| first)));
            rank.iter_mut().for_each(|(engine, _)| engine.divide_into_lsa_teams(&circles, all_multicast));
            Ok(rank)
        })
    }

    /// Maps the neighbours' parts of a window, and lets the other ranks put to this one's. Every rank calls this.
    pub fn map_window(
        &mut self,
        engine: &mut GpuEngine,
        exchange: &mut impl Exchange,
        buffer: &Range<usize>,
        (slot, record): (usize, Option<Record>),
    ) -> Result<Mapping> {
        let map = |session: &mut _| engine.map_window(session, buffer, (slot, record));
        let near = self.neighbours.meet("register_window", None, map)?;
        let Neighbours { cluster, ranks, .. } = &self.neighbours;
        // SAFETY: the CPU never touches the memory, and a NIC's registration holds on to it.
        let far = unsafe { cluster.share_window(exchange, slot, &engine.gpu().region(buffer.clone())?, Box::new(()))? };
        let mut views = far.views;
        views[cluster.rank()] = buffer.clone();
        ranks.iter().zip(near.views).for_each(|(&rank, view)| views[rank] = view);
        Ok(Mapping { views, owner: Box::new((far.owner, near.owner)) })
    }

    /// Runs `business` among the neighbours, who can pass files. Every GPU rank calls this.
    pub fn among_neighbours<T>(
        &mut self,
        purpose: &'static str,
        business: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        self.neighbours.meet(purpose, None, business)
    }

    /// See [`Cluster::await_silence`].
    pub fn await_silence(&self) {
        self.neighbours.cluster.await_silence();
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
        // The relay's kernels have to run anyway.
        let (health, settings) = (comm.health.clone(), Settings { zero_ctas: false, ..*comm.settings.clone() });
        let mut neighbours = Neighbours::find(cluster, comm, sites, &settings)?;
        let members = neighbours.ranks.clone();
        log!(Init, "rank {} shares device memory with ranks {members:?}, and relays all else", comm.rank());
        let cuts = cluster.clone();
        let piece_len = Box::new(move |call: &_| cuts.piece_len(call));
        let spread = Spread { sites, slot_bytes: server::slot_bytes(comm.size()), piece_len };
        // In the order of their drops.
        let ((engine, desk), lifeline) = neighbours.meet("set-up", Some(watch), |session| {
            let (roster, lifeline) = Roster::open_among(session, members, &settings, comm.lookout()?.clone())?;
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
        let thread = oxccl_core::spawn("oxccl-proxy", serve);
        let thread = Some(thread?);
        Ok((engine, Self { thread, _lifeline: lifeline, neighbours }))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
