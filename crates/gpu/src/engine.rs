//! One rank's collectives on a GPU, from the call to the launches.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{Call, Exchange, Result, StreamHandle, log};
use oxccl_node::{Lifeline, Pace, Roster, block_on};

use crate::Gpu;
use crate::driver::table::Address;
use crate::gate::Gate;
use crate::kernels::Kernels;
use crate::layout::{Board, Launch};
use crate::monitor::{Boards, Monitor};
use crate::order::{Order, Queue};
use crate::pageable::{Residence, StandIn};
use crate::plan::{Plan, Planner};
use crate::resources::Resources;
use crate::topology::Topology;

/// How long a drop waits for the memory to be freed. After that, it is freed whenever the GPU allows.
const FREE_PATIENCE: Duration = Duration::from_millis(500);

/// Runs one rank's collectives on a GPU, for two ranks or more. Dropping it waits for queued calls, unless they fail.
pub struct GpuEngine {
    gpu: Gpu,
    roster: Arc<Roster>,
    kernels: &'static Kernels,
    planner: Planner,
    order: Order,
    gate: Option<Gate>,
    boards: Boards,
    /// Only `None` during the drop.
    resources: Option<Resources>,
}

impl GpuEngine {
    /// Loads the kernels and maps every rank's inbox. Every rank calls this. `lifeline` must outlive the engine.
    pub fn open(
        exchange: &mut impl Exchange,
        gpu: Gpu,
        roster: Arc<Roster>,
        lifeline: &Lifeline,
        _first_count: u64,
    ) -> Result<Self> {
        let (_context, settings) = (gpu.enter_relaxed()?, roster.settings());
        let kernels = Kernels::of(gpu, settings)?;
        let topology = Topology::discover(exchange, gpu, kernels, settings)?;
        log::info(settings, format_args!("rank {} of {} is on {gpu:?}: {topology:?}", roster.rank(), roster.size()));
        let boards = Boards::open(exchange)?;
        let gate = Gate::open(exchange, topology.siblings)?;
        let resources = Resources::open(exchange, gpu, kernels, &topology, &boards, settings)?;
        let order = Order::new(gpu, resources.launch.state)?;
        let planner = Planner::new(resources.launch, &topology, kernels.threads_per_block);

        let mut monitor = Monitor::new(boards.clone(), roster.clone());
        lifeline.add_chore(move || monitor.tick());
        kernels.sharing_ranks.fetch_add(gate.is_some().into(), Ordering::Relaxed);
        Ok(Self { gpu, roster, kernels, planner, order, gate, boards, resources: Some(resources) })
    }

    /// Does `call` and waits for it. Unless it uses memory that the driver knows, no stream of the caller's is involved.
    ///
    /// # Safety
    /// As for [`Self::run`], and the call's stream is null.
    pub async unsafe fn run_to_end(
        &mut self,
        call: &Call,
        residence: Residence,
        _: &oxccl_core::Windows,
        pace: Pace<'_>,
    ) -> Result<()> {
        let (gpu, rank, size) = (self.gpu, self.roster.rank(), self.roster.size());
        let (send_bytes, recv_bytes) = (call.send_bytes(rank, size), call.recv_bytes(rank, size));
        let stream = if residence.any_known { call.stream } else { self.resources().stream.as_raw() };
        // SAFETY: the caller's promise. The stand-ins have the buffers' sizes, and outlive the work on the stream.
        unsafe {
            let mut on_device = call.with_stream(stream);
            let stand_in = |needed, bytes| (needed && bytes > 0).then(|| StandIn::new(gpu, bytes, stream)).transpose();
            let send = stand_in(residence.send_pageable, send_bytes)?;
            let recv = stand_in(residence.recv_pageable, recv_bytes)?;
            if let Some(send) = &send {
                gpu.copy(send.address, call.send as Address, send_bytes, stream)?;
                on_device.send = send.address as _;
            }
            on_device.recv = recv.as_ref().map_or(call.recv, |recv| recv.address as _);
            self.queue_one(&on_device, pace).await?;
            // A copy to pageable memory would wait in the driver, where no failure can end the wait.
            gpu.drain(stream, pace, || self.roster.check()).await?;
            self.check_finished()?;
            let Some(recv) = recv else { return Ok(()) };
            gpu.copy(call.recv as Address, recv.address, recv_bytes, stream)?;
            // Pinned memory is copied later. Nothing on our own stream can hold that up.
            if residence.any_known { Ok(()) } else { self.resources().stream.synchronize() }
        }
    }

    /// Waits for the eager calls queued so far, or for a failure.
    pub fn flush(&self) -> Result<()> {
        self.roster.check()?;
        let (_context, stream) = (self.gpu.enter_relaxed()?, self.resources().stream.as_raw());
        // SAFETY: the context is current and the stream is ours.
        unsafe {
            self.order.before_call(Queue::of(self.gpu, stream)?, stream)?;
            block_on(self.gpu.drain(stream, Pace::Block, || self.roster.check()))?;
        }
        self.check_finished()
    }

    /// An abort ends the kernels too, so an idle stream alone does not prove a result.
    fn check_finished(&self) -> Result<()> {
        if self.roster.is_aborted() { self.roster.check() } else { Ok(()) }
    }

    fn resources(&self) -> &Resources {
        self.resources.as_ref().expect("only the drop takes them")
    }

    /// # Safety
    /// As for [`Self::run`], and kernels can reach the buffers.
    #[inline]
    pub(crate) async unsafe fn queue_one(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = unsafe { Queue::of(self.gpu, call.stream)? };
        let mut plan = self.planner.plan(call);
        plan.launch.ticket = self.order.next_ticket(queue);
        let mut in_one_launch = plan.launch.rings_doorbells == 0;
        let name = call.collective.name();
        if let Some(gate) = &mut self.gate {
            // Waiting kernels must all be resident, and leave whole multiprocessors for the work ahead of a late one.
            let sharing = self.kernels.sharing_ranks.load(Ordering::Relaxed);
            plan.blocks = plan.blocks.min(self.kernels.multiprocessors / sharing).max(1);
            if let Queue::Eager(stream) = queue {
                in_one_launch &= gate.enter(stream, &self.roster, pace, name).await?;
            }
        }

        let steps = plan.launch.steps;
        let steps_per_launch = if in_one_launch { steps } else { 1 };
        for first_step in (0..steps).step_by(steps_per_launch as usize) {
            plan.launch = Launch { first_step, end_step: first_step + steps_per_launch, ..plan.launch };
            // SAFETY: the caller's promise.
            unsafe { self.launch(&plan, queue, call.stream)? };
            if let (Some(gate), Queue::Eager(_)) = (&mut self.gate, queue) {
                gate.meet(&self.roster, pace, name).await?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// `stream` is alive and has `queue`, and the plan's buffers live until its kernel ends.
    #[inline]
    unsafe fn launch(&mut self, plan: &Plan, queue: Queue, stream: StreamHandle) -> Result<()> {
        let (_context, launch) = (self.gpu.enter()?, plan.launch);
        // SAFETY: the caller's promise, and the drop keeps our own memory until the context is idle.
        unsafe {
            if launch.first_step == 0 {
                self.order.before_call(queue, stream)?;
            } else if launch.rings_doorbells != 0 {
                let doorbells = self.roster.rank() * size_of::<Board>() + offset_of!(Board, doorbells);
                let doorbell = |peer| launch.boards + (doorbells + peer * size_of::<u32>()) as u64;
                self.gpu.hold(stream, self.roster.peers().map(doorbell), 1)?;
            }
            self.kernels.launch(plan.kernel, (plan.blocks, plan.threads), launch, stream)?;
            if launch.end_step == launch.steps {
                self.order.after_call(queue, stream)?;
            }
        }
        Ok(())
    }
}

impl Drop for GpuEngine {
    fn drop(&mut self) {
        let _ = self.flush();
        let (resources, (report, progress)) = (self.resources.take(), mpsc::channel());
        let close = move || resources.map(|resources| resources.close(|| _ = report.send(())));
        let _ = thread::Builder::new().name("oxccl-close".into()).spawn(close);
        // Replays are not ours to count, so only an idle context proves that peers need nothing more of us.
        if self.order.has_captured() {
            let is_idle = || self.roster.check().map(|()| progress.try_recv() != Err(TryRecvError::Empty));
            let _ = block_on(Pace::Block.until(is_idle));
        }
        self.boards.release();
        let deadline = Instant::now() + FREE_PATIENCE;
        while progress.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok() {}
        self.kernels.sharing_ranks.fetch_sub(self.gate.is_some().into(), Ordering::Relaxed);
    }
}
