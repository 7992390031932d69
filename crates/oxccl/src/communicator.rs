//! A rank's handle: who it is, whether it has failed, and its end.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::{fmt, mem};

use oxccl_cluster::Cluster;
use oxccl_core::{Error, Health, Result, Settings, ensure, error};
use oxccl_gpu::Stream;
use oxccl_net::UniqueId;
use oxccl_node::{Birthplace, Lifeline, Pace, Roster, block_on};
use oxccl_watch::Lookout;

use crate::companion::Signals;
use crate::engine::Engine;
use crate::gin::Commons;
use crate::recovery::Standing;
use crate::{Config, Device};

/// One rank's membership of a set of ranks.
///
/// Calls from several threads take turns, but the ranks must agree on their order. Dropping it waits for its queued GPU
/// calls, unless they fail, and never for a rank that has ended.
pub struct Communicator {
    pub(crate) id: UniqueId,
    rank: usize,
    size: usize,
    device: Device,
    pub(crate) config: Config,
    /// As they were when it was made.
    pub(crate) settings: Box<Settings>,
    /// A lone rank costs next to nothing, until it makes a call that is more than a copy.
    pub(crate) peers: OnceLock<Peers>,
    /// How often the ranks have met to change the communicator.
    pub(crate) meetings: AtomicU64,
    pub(crate) is_suspended: AtomicBool,
    pub(crate) health: Arc<Health>,
    pub(crate) standing: Arc<Standing>,
    pub(crate) lookout: OnceLock<Arc<Lookout>>,
    pub(crate) gin: Arc<Commons>,
    pub(crate) signals: Signals,
    birthplace: Birthplace,
}

/// In the order of their drops: the engine finishes its work before the lifeline says that the rank has left.
pub(crate) struct Peers {
    pub engine: Mutex<Engine>,
    pub company: Company,
    pub lifeline: Option<Lifeline>,
}

/// How a rank knows the others.
#[derive(Clone)]
pub(crate) enum Company {
    /// All are alike, and share memory.
    Host(Arc<Roster>),
    Cluster(Arc<Cluster>),
}

impl Communicator {
    pub(crate) fn new(
        id: UniqueId,
        (rank, size): (usize, usize),
        device: Device,
        config: &Config,
        settings: Settings,
    ) -> Self {
        Self {
            id,
            rank,
            size,
            device,
            config: config.inheritance(device),
            settings: settings.into(),
            peers: OnceLock::new(),
            meetings: AtomicU64::new(0),
            is_suspended: AtomicBool::new(false),
            health: Arc::default(),
            standing: Arc::default(),
            lookout: OnceLock::new(),
            gin: Arc::default(),
            signals: Signals::new(),
            birthplace: Birthplace::here(),
        }
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where this rank's collectives run.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// Each rank's host. Hosts are numbered from 0 in the order of their lowest ranks, which is that of the adds.
    pub fn hosts(&self) -> Vec<usize> {
        let host_of = |rank| self.cluster().map_or(0, |cluster| cluster.directory().topology().host_of(rank));
        (0..self.size).map(host_of).collect()
    }

    /// A number that all ranks of this communicator share, and that tells it from others.
    pub fn fingerprint(&self) -> u64 {
        self.id.fingerprint()
    }

    /// The communicator's first failure, if it has had one. This is how queued GPU calls report theirs.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.check_process().and_then(|()| self.health.check())
    }

    #[inline(always)]
    pub(crate) fn check_process(&self) -> Result<()> {
        ensure!(self.birthplace.is_here(), InvalidUsage, "a forked process cannot use its parent's communicator");
        Ok(())
    }

    /// Fails the communicator, from any thread and with no help from other ranks. Its calls that wait return an error,
    /// its kernels end and leave their outputs unfinished, and ranks that need this one get an error that names it.
    ///
    /// To the others this rank is then lost. One that is to go on with them calls [`Self::revoke`] instead.
    pub fn abort(&self) {
        if self.birthplace.is_here() {
            self.post_abort();
        }
        self.abort_with(error!(Aborted, "rank {} aborted the communicator", self.rank));
    }

    /// Ends the calls as [`Self::abort`] does, with `cause` as the failure unless there was an earlier one.
    #[doc(hidden)]
    pub fn abort_with(&self, cause: Error) {
        if self.birthplace.is_here() {
            self.health.fail(cause.clone());
            // The abort lets streams go on.
            self.cluster().inspect(|cluster| cluster.await_silence());
            self.health.abort(cause);
        }
    }

    /// Waits until `stream` has done all its work, or this communicator fails.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        block_on(Pace::Block.until(|| {
            // In this order: an abort also makes the stream idle.
            let is_idle = stream.is_idle()?;
            self.check().map(|()| is_idle)
        }))
    }

    /// Waits until the calls queued so far are done, on whatever stream, or one fails. Replays of graphs do not count,
    /// nor do the calls of `oxccl-moe`.
    pub fn flush(&self) -> Result<()> {
        self.check()?;
        if self.peers.get().is_some() { self.engine()?.flush() } else { Ok(()) }
    }

    pub(crate) fn cluster(&self) -> Option<&Arc<Cluster>> {
        if let Company::Cluster(cluster) = &self.peers.get()?.company { Some(cluster) } else { None }
    }

    /// This rank's turn on the engine.
    #[inline(always)]
    pub(crate) fn engine(&self) -> Result<MutexGuard<'_, Engine>> {
        let engine =
            self.peers()?.engine.lock().map_err(|_| self.health.fail(error!(Internal, "an earlier call panicked")))?;
        // The call that had the engine before may have failed in mid-step.
        self.health.check().map(|()| engine)
    }

    #[inline(always)]
    pub(crate) fn peers(&self) -> Result<&Peers> {
        match self.peers.get() {
            Some(peers) => Ok(peers),
            None => self.connect_alone().map(|peers| self.peers.get_or_init(|| peers)),
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child has neither the threads nor the GPU context, and must not give up its parent's seat.
        if !self.birthplace.is_here() {
            mem::forget(self.peers.take());
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {} on {:?})", self.rank, self.size, self.device)
    }
}
