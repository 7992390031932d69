//! The host's side of GIN. Each device communicator that has it has a mesh of its own, so that its traffic waits for no
//! collective, and a proxy thread, which joins that mesh to the queues of [`oxccl_gpu::gin`].

mod atlas;
mod inbound;
mod letter;
mod losses;
mod outbound;
mod proxy;

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use oxccl_core::{Error, Exchange, Health, Patience, Result, error};
use oxccl_gpu::device_api::{DevComm, GinLosses};
use oxccl_gpu::gin::Needs;
use oxccl_net::UniqueId;
use oxccl_node::{Pace, block_on};

use self::atlas::{Atlas, Serial};
use self::inbound::Inbound;
use self::losses::Losses;
use self::outbound::Outbound;
use self::proxy::Proxy;
use crate::Communicator;
use crate::meeting::Forum;

/// One rank's GIN, for one device communicator. Dropping it sends what kernels have posted, unless that fails.
pub struct Gin {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// What other threads have of a proxy.
pub struct Shared {
    rank: usize,
    health: Arc<Health>,
    patience: Patience,
    losses: Losses,
    /// The requests to settle so far, and the last that has been met.
    requests: AtomicU64,
    settled: AtomicU64,
    is_dismissed: AtomicBool,
}

/// A communicator's windows, and the proxies that use them.
#[derive(Default)]
pub struct Commons {
    atlas: Arc<RwLock<Atlas>>,
    proxies: Mutex<Vec<Weak<Shared>>>,
}

impl Gin {
    /// Every rank calls this in the meeting that has `id`, with the same `needs`. Kernels may use `described` once that
    /// has ended.
    pub fn open(
        comm: &Communicator,
        (forum, id): (&mut Forum, &UniqueId),
        needs: Needs,
        described: &mut DevComm,
    ) -> Result<Self> {
        let (rank, size) = (comm.rank(), comm.size());
        let gpu = comm.with_gpu(|engine| {
            engine.heed(comm.gin.clone());
            engine.gpu()
        })?;
        let (depot, porter) = oxccl_gpu::gin::open(gpu, needs, &comm.settings, &comm.health)?;
        let candidate = comm.candidate_for_another_mesh(id)?;
        let (cards, watch) = (forum.all_gather(candidate.card())?, comm.watch("GIN's set-up", &comm.config)?);
        let cluster = candidate.join(cards, rank, comm.lookout()?.clone(), watch, 0)?;

        let (losses, requests, settled, is_dismissed) = Default::default();
        let (health, patience) = (comm.health.clone(), Patience::new(&comm.settings));
        let shared = Arc::new(Shared { rank, health, patience, losses, requests, settled, is_dismissed });
        (described.gin, described.gin_context_count) = (depot.words(), needs.contexts);
        (described.gin_signal_count, described.gin_counter_count) = (needs.signals, needs.counters);
        let (own, atlas) = (shared.clone(), comm.gin.atlas.clone());
        let serve = move || {
            let conduit = cluster.conduit().expect("nothing has had the mesh that could panic with it");
            let (outbound, inbound) = (Outbound::new(rank, size), Inbound::new(rank, size));
            let mut proxy = Proxy { conduit, depot, porter: &porter, atlas: &atlas, shared: &own, outbound, inbound };
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| proxy.run()));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(error!(Internal, "GIN's proxy panicked"))) {
                proxy.conduit.fail(error);
            }
            drop(proxy);
            // Peers that have no link yet are told of a failure only while the mesh lasts.
            while !own.is_dismissed.load(Relaxed) {
                std::thread::park();
            }
            drop(cluster);
            // An abort has no time to wait.
            if own.health.check().is_ok() {
                porter.dismiss();
            }
        };
        let thread = Some(oxccl_core::spawn("oxccl-gin", serve)?);
        let mut proxies = comm.gin.proxies.lock().unwrap_or_else(PoisonError::into_inner);
        proxies.retain(|proxy| proxy.strong_count() > 0);
        proxies.push(Arc::downgrade(&shared));
        Ok(Self { shared, thread })
    }
}

impl Drop for Gin {
    fn drop(&mut self) {
        let _ = self.shared.settle();
        self.shared.is_dismissed.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Shared {
    /// Waits until the calls that kernels have posted are on their way, and the tasks so far are done. An error fails
    /// the communicator.
    fn settle(&self) -> Result<()> {
        // Release: pairs with the acquire in `Proxy::run`.
        let (request, start, mut patience) = (self.requests.fetch_add(1, Release) + 1, Instant::now(), self.patience);
        let outcome = block_on(Pace::Block.until(|| {
            self.health.check()?;
            patience.check(self.rank, start.elapsed(), || "its kernels' GIN calls to end".into())?;
            // Acquire: pairs with the release in `Proxy::pursue`.
            Ok(self.settled.load(Acquire) >= request || self.is_dismissed.load(Relaxed))
        }));
        outcome.map_err(|error| self.health.fail(error))
    }
}

impl Commons {
    /// Every rank calls this for every window, before any may use it. `sizes` has each rank's.
    pub fn add_window(&self, window: Serial, address: usize, sizes: Vec<usize>) {
        self.atlas.write().unwrap_or_else(PoisonError::into_inner).add(window, address, sizes);
    }

    /// Returns once no task touches the window. Puts from it that were posted before are sent, and later ones to it
    /// are dropped.
    pub fn remove_window(&self, window: Serial) -> Result<()> {
        let settle = || self.proxies().iter().try_for_each(|proxy| proxy.settle());
        settle()?;
        self.atlas.write().unwrap_or_else(PoisonError::into_inner).remove(window);
        settle()
    }

    fn proxies(&self) -> Vec<Arc<Shared>> {
        self.proxies.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }
}

impl GinLosses for Commons {
    /// A kernel does not say which device communicator it uses, so all must have lost the peer.
    fn loss(&self, peer: Option<usize>, call: &str) -> Option<Error> {
        let losses = Vec::from_iter(self.proxies().iter().map(|proxy| proxy.losses.of(peer, call)));
        losses.into_iter().collect::<Option<Vec<_>>>()?.pop()
    }
}
