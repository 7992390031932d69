//! From a collective to its launches.

use std::iter;
use std::mem::offset_of;

use oxccl_core::{Algorithm, Call, Places, Result, Scalar, StreamHandle, Windows};
use oxccl_node::Pace;

use crate::GpuEngine;
use crate::driver::table::MemOp;
use crate::kernels::Kernel;
use crate::layout::{Board, Fused, Launch, MAX_FUSED};
use crate::order::Queue;
use crate::pageable::{Residence, StandIns};
use crate::plan::Plan;

/// How the launches of one collective are queued.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub queue: Queue,
    pub stream: StreamHandle,
    /// Whether a kernel may wait for a sibling's that has yet to be launched.
    pub may_wait: bool,
    pub name: &'static str,
    pub pace: Pace<'a>,
}

impl Turn<'_> {
    /// The first step and the end of each launch of a kernel that has `steps`.
    #[inline]
    pub fn launches(self, steps: u32, has_doorbells: bool) -> impl Iterator<Item = (u32, u32)> + use<> {
        let each = if self.may_wait && !has_doorbells { steps } else { 1 };
        (0..steps).step_by(each as usize).map(move |first| (first, first + each))
    }
}

impl GpuEngine {
    /// Queues `call`, and as many of those that follow it on its stream as can share its launch. Returns how many it
    /// queued. The future must be polled to its end.
    ///
    /// # Safety
    /// The calls have passed [`Call::validate`], and kernels can reach their buffers. Those and the stream live until
    /// the calls are done.
    #[inline]
    pub async unsafe fn queue<'c>(
        &mut self,
        call: &'c Call,
        following: impl Iterator<Item = &'c Call> + Clone,
        windows: &Windows,
        pace: Pace<'_>,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let queue = unsafe { Queue::of(self.gpu, call.stream)? };
        self.roster.lookout().collective(call, false);
        if self.relay.is_some() {
            // SAFETY: the caller's promise. In a box, the future's size costs the calls of one host nothing.
            unsafe {
                Box::pin(self.queue_relayed(call, queue, pace)).await?;
                return self.normalize(call, queue).map(|()| 1);
            }
        }
        if call.norm.is_some() && self.roster.size() == 1 {
            // SAFETY: the caller's promise.
            return unsafe { self.normalize(call, queue) }.map(|()| 1);
        }
        let is_copied = self.topology.zero_ctas || call.zero_ctas;
        let calls = iter::once(call).chain(following).take(MAX_FUSED);
        let mut together = calls.clone().take_while(|call| !is_copied && self.planner.can_fuse(call)).count().max(1);
        let name = call.name();
        if let (Some(gate), Queue::Eager(stream)) = (&mut self.gate, queue) {
            together = gate.enter((stream, together), &self.roster, pace, name).await?;
        }
        self.calls += together.max(1) as u64;

        // SAFETY: the caller's promise.
        unsafe {
            if is_copied {
                self.queue_copies(call, queue, windows, pace).await?;
                return self.normalize(call, queue).map(|()| 1);
            }
            if together > 1 {
                calls.clone().take(together).skip(1).for_each(|call| self.roster.lookout().collective(call, true));
                self.launch_fused(calls.take(together), queue, call.stream)?;
                return self.meet_siblings(queue, pace, name).await.map(|()| together);
            }
        }
        let turn = Turn { queue, stream: call.stream, may_wait: together == 1, name, pace };
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(plan) = self.plan_normed(call, windows) {
                return self.launch_normed(plan, turn).await.map(|()| 1);
            }
            self.launch_steps(self.plan(call, windows), turn).await?;
            self.normalize(call, queue).map(|()| 1)
        }
    }

    /// # Safety
    /// As for [`Self::launch`].
    #[inline]
    pub(crate) unsafe fn launch_steps(&mut self, plan: Plan, turn: Turn<'_>) -> impl Future<Output = Result<()>> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_steps_with(plan, |&launch| launch, turn) }
    }

    /// The same for a kernel that takes more than a [`Launch`].
    ///
    /// # Safety
    /// As for [`Self::launch`], for what `argument` makes.
    #[inline]
    pub(crate) async unsafe fn launch_steps_with<T>(
        &mut self,
        mut plan: Plan,
        argument: impl Fn(&Launch) -> T,
        turn: Turn<'_>,
    ) -> Result<()> {
        plan.launch.ticket = self.order.next_ticket(turn.queue);
        for steps in turn.launches(plan.launch.steps, plan.launch.rings_doorbells != 0) {
            (plan.launch.first_step, plan.launch.end_step) = steps;
            // SAFETY: the caller's promise.
            unsafe { self.launch(&plan, &argument(&plan.launch), turn.queue, turn.stream)? };
            self.meet_siblings(turn.queue, turn.pace, turn.name).await?;
        }
        Ok(())
    }

    /// Does `call` and waits for it. Unless it uses memory that the driver knows, no stream of the caller's is
    /// involved.
    ///
    /// # Safety
    /// `call` has passed [`Call::validate`], `residence` is its own, and its stream is null.
    pub async unsafe fn run_to_end(
        &mut self,
        call: &Call,
        residence: Residence,
        windows: &Windows,
        pace: Pace<'_>,
    ) -> Result<()> {
        let (gpu, (rank, size)) = (self.gpu, self.rank_and_size());
        let (send_bytes, recv_bytes) = (call.send_bytes(rank, size), call.recv_bytes(rank, size));
        let stream = if residence.any_known { call.stream } else { self.resources().stream.as_raw() };
        // SAFETY: the caller's promise. The stand-ins have the buffers' sizes, and outlive the work on the stream.
        unsafe {
            let mut stand_ins = StandIns::new(gpu, stream);
            let mut on_device = call.with_stream(stream);
            on_device.send = stand_ins.input(residence.send_pageable, call.send, send_bytes)?;
            on_device.bias = stand_ins.input(residence.bias_pageable, call.bias, call.bytes())?;
            on_device.recv = stand_ins.output(residence.recv_pageable, call.recv, recv_bytes)?;
            if let Some(norm) = &mut on_device.norm {
                let [weight, scale, output] = residence.norm_pageable;
                norm.weight = stand_ins.input(weight, norm.weight, norm.hidden * call.dtype.size())?;
                norm.scale = stand_ins.input(scale, norm.scale.cast(), size_of::<f32>())?.cast();
                norm.output = match norm.output == call.recv {
                    true => on_device.recv,
                    false => stand_ins.output(output, norm.output, call.count * norm.output_type.size())?,
                };
            }
            if residence.scalar_pageable {
                on_device.scale = call.scale.map(|scalar| Scalar::Value(scalar.read(call.dtype)));
            }
            self.queue(&on_device, iter::empty(), windows, pace).await?;
            let _following = self.roster.lookout().follow();
            // A copy to pageable memory would wait in the driver, where no failure can end the wait.
            self.finish(stream, pace).await?;
            if !stand_ins.deliver()? {
                return Ok(());
            }
            // Pinned memory is copied later. Nothing on our own stream can hold that up.
            if residence.any_known { Ok(()) } else { self.resources().stream.synchronize() }
        }
    }

    /// The algorithm that `call` would take, and the blocks in its kernel.
    pub fn route(&self, call: &Call, windows: &Windows) -> (Algorithm, usize) {
        if self.relay.is_some() {
            return self.relayed_route(call);
        }
        if self.topology.zero_ctas || call.zero_ctas {
            return (Algorithm::CopyEngines, if call.collective.reduces() { self.plan_adds(call).blocks } else { 0 });
        }
        if let Some(plan) = self.plan_normed(call, windows) {
            return plan.route();
        }
        let plan = self.plan(call, windows);
        let algorithm = match plan.kernel {
            Kernel::Packets(_) => Algorithm::Packets,
            Kernel::Direct(_) => Algorithm::Direct,
            _ => Algorithm::Staged,
        };
        (algorithm, plan.blocks)
    }

    /// After each launch, and after each write that a sibling's stream is about to wait for.
    #[inline]
    pub(crate) async fn meet_siblings(&mut self, queue: Queue, pace: Pace<'_>, call: &str) -> Result<()> {
        match (&mut self.gate, queue) {
            (Some(gate), Queue::Eager(_)) => gate.meet(&self.roster, pace, call).await,
            // A thread that drives several GPUs must not fill one's queue, which only moves once the others get work.
            _ => {
                pace.give_way().await;
                Ok(())
            }
        }
    }

    #[inline]
    fn plan(&self, call: &Call, windows: &Windows) -> Plan {
        let (rank, size) = (self.roster.rank(), self.roster.size());
        let places = if self.planner.is_large(call) { windows.places(call, rank, size) } else { Places::default() };
        let mut plan = self.planner.plan(call, places);
        plan.blocks = self.resident_blocks(plan.blocks);
        plan.launch.uncounted_calls = self.copied_calls;
        plan
    }

    /// # Safety
    /// `stream` is alive and has `queue`, `argument` has the kernel's type and the plan's launch, and its buffers live
    /// until the kernel ends.
    #[inline]
    unsafe fn launch<T>(&mut self, plan: &Plan, argument: &T, queue: Queue, stream: StreamHandle) -> Result<()> {
        let (_context, launch) = (self.gpu.enter()?, &plan.launch);
        // SAFETY: the caller's promise, and the drop keeps our own memory until the context is idle. A plan's kernel
        // begins with `await_kernel_before`.
        unsafe {
            if launch.first_step == 0 {
                self.order.before_call(queue, stream)?;
            } else if launch.rings_doorbells != 0 {
                let doorbells = launch.board(self.roster.rank()) + offset_of!(Board, doorbells) as u64;
                let wait = |peer| MemOp::wait(doorbells + (peer * size_of::<u32>()) as u64, 1);
                self.kernels.operate(stream, &mut self.roster.peers().map(wait).collect::<Vec<_>>())?;
            }
            let (function, grid) = (self.kernels.function(plan.kernel)?, (plan.blocks, plan.threads));
            function.launch_in_context(grid, argument, stream, self.starts_early(queue))?;
            if launch.end_step == launch.steps {
                self.order.after_call(queue, stream)?;
            }
        }
        Ok(())
    }

    /// Whether a kernel's start may overlap the end of the one before. Not in a capture, since a program that lists its
    /// graph's edges in the older way fails on such an edge. Nor with inboxes in host memory, since the kernel's own
    /// wait only promises that this GPU sees the earlier writes.
    #[inline]
    fn starts_early(&self, queue: Queue) -> bool {
        let suits_ranks = !self.topology.time_sliced && self.resources().inboxes.are_on_devices();
        self.kernels.can_start_early && suits_ranks && matches!(queue, Queue::Eager(_))
    }

    /// # Safety
    /// As for [`Self::launch`], and the planner can fuse the calls.
    unsafe fn launch_fused<'c>(
        &mut self,
        calls: impl Iterator<Item = &'c Call>,
        queue: Queue,
        stream: StreamHandle,
    ) -> Result<()> {
        let mut fused = Fused { count: 0, launches: [Launch::default(); MAX_FUSED] };
        for (launch, call) in fused.launches.iter_mut().zip(calls) {
            let whole = self.plan(call, &Windows::default()).launch;
            *launch = Launch { end_step: whole.steps, ..whole };
            fused.count += 1;
        }
        fused.launches[fused.count as usize - 1].ticket = self.order.next_ticket(queue);
        // SAFETY: the caller's promise.
        unsafe { self.launch_whole(Kernel::Fused, 1, &fused, queue, stream) }
    }

    /// Queues the one kernel of a call, in its turn.
    ///
    /// # Safety
    /// As for [`Self::launch`], and `argument` has the kernel's type and the call's ticket.
    pub(crate) unsafe fn launch_whole<T>(
        &mut self,
        kernel: Kernel,
        blocks: usize,
        argument: &T,
        queue: Queue,
        stream: StreamHandle,
    ) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            self.order.before_call(queue, stream)?;
            self.kernels.launch(kernel, (blocks, self.kernels.threads_per_block), argument, stream)?;
            self.order.after_call(queue, stream)
        }
    }

    /// The argument for a call that is not a collective.
    pub(crate) fn other_call(&self, shape: u64, queue: Queue) -> Launch {
        let (launch, ticket) = (self.resources().launch, self.order.next_ticket(queue));
        Launch { shape, ticket, steps: 1, end_step: 1, rings_doorbells: 0, ..launch }
    }
}
