//! One rank's state on a GPU, from set-up to its end.

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use oxccl_core::{Exchange, MemoryStats, Result, StreamHandle, log};
use oxccl_node::{Lifeline, Pace, Roster, block_on};

use crate::Gpu;
use crate::driver::cuda;
use crate::gate::Gate;
use crate::held_stream::watch_siblings;
use crate::kernels::Kernels;
use crate::monitor::{Boards, Monitor};
use crate::order::{Order, Queue};
use crate::plan::Planner;
use crate::relay::Relay;
use crate::resources::Resources;
use crate::sharers::Sharer;
use crate::switchboard::Switchboard;
use crate::topology::{Site, Topology};

/// How long a drop waits for the memory to be freed. After that, it is freed whenever the GPU allows.
const FREE_PATIENCE: Duration = Duration::from_millis(500);

/// Runs one rank's calls on a GPU. Dropping it waits for queued calls, unless they fail.
pub struct GpuEngine {
    pub(crate) gpu: Gpu,
    pub(crate) roster: Arc<Roster>,
    pub(crate) kernels: &'static Kernels,
    pub(crate) topology: Topology,
    pub(crate) planner: Planner,
    pub(crate) order: Order,
    pub(crate) gate: Option<Gate>,
    pub(crate) switchboard: Arc<Switchboard>,
    /// The collectives made so far, and those of them that the copy engines ran. Replays are not counted.
    pub(crate) calls: u64,
    pub(crate) copied_calls: u64,
    /// For the ranks that the roster lacks, if the communicator has any.
    pub(crate) relay: Option<Relay>,
    pub(crate) boards: Boards,
    /// Only `None` during the drop.
    resources: Option<Resources>,
}

impl GpuEngine {
    /// Loads the kernels and maps every rank's inbox. Every rank calls this. `lifeline` must outlive the engine,
    /// whose counters start from `first_count`.
    pub fn open(
        exchange: &mut impl Exchange,
        gpu: Gpu,
        roster: Arc<Roster>,
        lifeline: &Lifeline,
        first_count: u64,
    ) -> Result<Self> {
        let (engine, sites) = Self::open_quietly(exchange, gpu, roster, lifeline, first_count)?;
        // The log names the current GPU.
        let (_context, rank, size) = (gpu.enter_relaxed()?, exchange.rank(), exchange.size());
        log::info(engine.roster.settings(), format_args!("rank {rank} of {size} is on {gpu:?}: {:?}", engine.topology));
        Site::warn_of_sharing(&sites, rank);
        Ok(engine)
    }

    pub(crate) fn open_quietly(
        exchange: &mut impl Exchange,
        gpu: Gpu,
        roster: Arc<Roster>,
        lifeline: &Lifeline,
        first_count: u64,
    ) -> Result<(Self, Vec<Option<Site>>)> {
        let (_context, settings) = (gpu.enter_relaxed()?, roster.settings());
        let kernels = Kernels::of(gpu, settings)?;
        let (topology, sites) = Topology::discover(exchange, gpu, kernels, settings)?;
        let boards = Boards::open(exchange)?;
        let gate = Gate::open(exchange, &topology, &kernels.sharers, gpu.vendor())?;
        let resources = Resources::open(exchange, gpu, kernels, &topology, &boards, settings, first_count)?;
        lifeline.add_chore(watch_siblings(boards.clone(), roster.clone(), topology.siblings));
        let switchboard = Switchboard::open(exchange, topology.siblings)?;
        let (state, lookout) = (resources.launch.state, roster.lookout().clone());
        let order = Order::new(kernels, state, first_count as u32, lookout, topology.zero_ctas)?;
        let planner = Planner::new(resources.launch, &topology, kernels.threads_per_block);

        let mut monitor = Monitor::new(boards.clone(), roster.clone(), kernels);
        lifeline.add_chore(move || monitor.tick());
        let (calls, copied_calls, resources) = (first_count, 0, Some(resources));
        let engine = Self {
            gpu,
            roster,
            kernels,
            topology,
            planner,
            order,
            gate,
            switchboard,
            calls,
            copied_calls,
            relay: None,
            boards,
            resources,
        };
        Ok((engine, sites))
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Waits for all work on the GPU, if any of it may be a replay of this rank's.
    pub fn await_replays(&self) -> Result<()> {
        let _context = self.gpu.enter_relaxed()?;
        // SAFETY: it takes no arguments.
        if self.order.has_captured() { unsafe { cuda!(self.gpu.driver, cuCtxSynchronize()) } } else { Ok(()) }
    }

    /// Frees the scratch memory. Every rank must have flushed.
    pub fn suspend(&mut self) -> Result<()> {
        self.await_replays()?;
        let _context = self.gpu.enter_relaxed()?;
        self.resources_mut().suspend()
    }

    /// Maps new scratch memory at the old addresses, so that graphs still work. Every rank calls this.
    pub fn resume(&mut self, exchange: &mut impl Exchange) -> Result<()> {
        let _context = self.gpu.enter_relaxed()?;
        self.resources_mut().resume(exchange)
    }

    /// The device memory of this rank's inbox.
    pub fn memory(&self) -> MemoryStats {
        self.resources().inboxes.memory()
    }

    /// Waits for the eager calls queued so far, or for a failure.
    pub fn flush(&self) -> Result<()> {
        self.roster.check()?;
        let (_context, stream) = (self.gpu.enter_relaxed()?, self.resources().stream.as_raw());
        // SAFETY: the context is current and the stream is ours.
        unsafe {
            self.order.before_call(Queue::of(self.gpu, stream)?, stream)?;
            let _following = self.roster.lookout().follow();
            block_on(self.finish(stream, Pace::Block))
        }
    }

    /// Whether the eager calls queued so far are done. It does not wait for them.
    pub fn is_idle(&self) -> Result<bool> {
        let (_context, stream) = (self.gpu.enter_relaxed()?, self.resources().stream.as_raw());
        let ((address, last), mut reached) = (self.order.last_ticket(), 0u32);
        // SAFETY: the stream is ours, and a copy to pageable memory has finished when it returns.
        unsafe {
            block_on(self.finish(stream, Pace::Block))?;
            self.gpu.copy((&raw mut reached).expose_provenance() as u64, address, size_of::<u32>(), stream)?;
            block_on(self.finish(stream, Pace::Block))?;
        }
        Ok(reached == last)
    }

    /// Waits until `stream` has done its work, or the communicator fails.
    ///
    /// # Safety
    /// `stream` is alive.
    pub(crate) async unsafe fn finish(&self, stream: StreamHandle, pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gpu.drain(stream, pace, || self.roster.check()) }.await?;
        // An abort ends the kernels too, so an idle stream alone does not prove a result.
        if self.roster.is_aborted() { self.roster.check() } else { Ok(()) }
    }

    pub(crate) fn resources(&self) -> &Resources {
        self.resources.as_ref().expect("only the drop takes them")
    }

    pub(crate) fn resources_mut(&mut self) -> &mut Resources {
        self.resources.as_mut().expect("only the drop takes them")
    }

    /// This rank's number in the communicator, and the communicator's size.
    #[inline]
    pub(crate) fn rank_and_size(&self) -> (usize, usize) {
        (self.roster.number(), self.relay.as_ref().map_or(self.roster.size(), |relay| relay.size))
    }

    /// Whether the host matches a message or a signal on `queue` with its other end, on `peer`.
    pub(crate) fn uses_switchboard(&self, peer: usize, queue: Queue) -> bool {
        matches!(queue, Queue::Eager(_)) && { self.topology.siblings }.any(|sibling| sibling == peer)
    }

    /// Keeps `memory` until no work can use it any more, which after an abort may be later than this engine's end.
    pub fn keep_until_idle(&mut self, memory: Box<dyn Any + Send>) {
        self.resources_mut().kept.push(memory);
    }

    /// Waiting kernels must all be resident, and leave whole multiprocessors for the work ahead of a late one.
    #[inline]
    pub(crate) fn resident_blocks(&self, wanted: usize) -> usize {
        let share = |gate: &Gate| (self.kernels.multiprocessors / gate.sharer.ranks_in_context()).max(1);
        self.gate.as_ref().map_or(wanted, |gate| wanted.min(share(gate)))
    }
}

impl Drop for GpuEngine {
    fn drop(&mut self) {
        let _ = self.flush().map_err(|error| self.roster.fail(error));
        let (resources, (report, progress)) = (self.resources.take(), mpsc::channel());
        // Its frees may outlast this drop, and must not come between the launches of siblings that wait for each other.
        let mut closer = self.gate.as_ref().map(|_| Sharer::closing(&self.kernels.sharers));
        let close = move || {
            closer.as_mut().map(Sharer::claim);
            resources.into_iter().for_each(|resources| resources.close(|| _ = report.send(())));
            drop((closer, report));
        };
        let _ = oxccl_core::spawn("oxccl-close", close);
        // Replays are not ours to count, so only an idle context proves that peers need nothing more of us.
        if self.order.has_captured() {
            let is_idle = || self.roster.check().map(|()| progress.try_recv() != Err(TryRecvError::Empty));
            let _ = block_on(Pace::Block.until(is_idle));
        }
        self.boards.release(self.roster.check().is_err());
        let deadline = Instant::now() + FREE_PATIENCE;
        while progress.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok() {}
    }
}
