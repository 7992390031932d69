//! From a request to the launches of its kernel.

use std::mem::offset_of;

use oxccl_core::{Algorithm, Call, Collective, Put, Result, Signature, StreamHandle, Transfer, Wait};
use oxccl_node::Pace;

use super::request::Header;
use super::{Phase, Portion, Request};
use crate::GpuEngine;
use crate::collective::Turn;
use crate::driver::table::MemOp;
use crate::kernels::Kernel;
use crate::layout::{
    Board, Errand, Launch, Queues, RELAY_BLOCKS, REQUEST_WORDS, ROLE_RELAY, Relayed, RelayedBesideRings, SIGNAL_SHAPE,
    STEPS_AHEAD, TransferList, VECTOR_BYTES,
};
use crate::order::Queue;

/// The vectors that a thread copies before another block is worth its polls.
const VECTORS_PER_THREAD: usize = 8;

impl GpuEngine {
    /// # Safety
    /// As for [`Self::queue`], and `queue` is that of the call's stream.
    pub(crate) async unsafe fn queue_relayed(&mut self, call: &Call, queue: Queue, pace: Pace<'_>) -> Result<()> {
        let (name, stream) = (call.name(), call.stream);
        let may_wait = match (&mut self.gate, queue) {
            (Some(gate), Queue::Eager(id)) => gate.enter((id, 1), &self.roster, pace, name).await? == 1,
            _ => true,
        };
        let turn = Turn { queue, stream, may_wait, name, pace };
        // SAFETY: the caller's promise.
        unsafe {
            match self.rails_for(call) {
                Some(rails) => self.queue_on_rails(rails, call, turn).await,
                None => self.relay_portion(self.whole(call), call, turn).await,
            }
        }
    }

    /// As [`Self::route`].
    pub(crate) fn relayed_route(&self, call: &Call) -> (Algorithm, usize) {
        let most = call.max_blocks.max(1).into();
        match self.rails_for(call) {
            Some(_) => (Algorithm::Rails, self.resident_blocks(self.topology.channels.min(most))),
            None => (Algorithm::Planned, self.relay_blocks(&Request::Collective(self.whole(call)), most)),
        }
    }

    /// Queues the relay's kernel for a portion of `call`.
    ///
    /// # Safety
    /// As for [`Self::queue`], and the portion's buffers live until it is done.
    pub(super) async unsafe fn relay_portion(&mut self, portion: Portion, call: &Call, turn: Turn<'_>) -> Result<()> {
        let Signature { shape, count } = Signature::of(call);
        let uncounted_calls = matches!(portion.phase, Phase::Whole | Phase::Opening).into();
        let launch = Launch { count, uncounted_calls, ..self.other_call(shape, turn.queue) };
        let request = Request::Collective(portion);
        // SAFETY: the caller's promise.
        unsafe {
            let mut relayed = self.prepare(&request, call.max_blocks.into(), launch, (turn.queue, turn.stream))?;
            for steps in turn.launches(request.steps(), self.relay().has_doorbells) {
                self.launch_relay(&mut relayed, steps, (turn.queue, turn.stream))?;
                self.meet_siblings(turn.queue, turn.pace, turn.name).await?;
            }
        }
        Ok(())
    }

    /// Launches the relay's blocks, and beside them those of the rings if there is a list for them.
    ///
    /// # Safety
    /// As for [`Self::launch_transfers`].
    pub(crate) unsafe fn relay_transfers(
        &self,
        transfers: Vec<Transfer>,
        rings: Option<(TransferList, usize)>,
        launch: Launch,
        (queue, stream): (Queue, StreamHandle),
    ) -> Result<()> {
        let (budget, threads) = (self.resident_blocks(self.topology.channels), self.kernels.threads_per_block);
        let most_blocks = if rings.is_some() { budget / 2 } else { budget };
        // SAFETY: the caller's promise.
        unsafe {
            let relayed = self.prepare(&Request::Transfers(transfers), most_blocks, launch, (queue, stream))?;
            let blocks = relayed.errand.blocks as usize;
            let Some((list, wanted)) = rings else {
                return self.kernels.launch(Kernel::Relay, (blocks, threads), &relayed, stream);
            };
            let both = RelayedBesideRings { list, errand: relayed.errand };
            let blocks = blocks + wanted.min(budget - blocks).max(1);
            self.kernels.launch(Kernel::RelayAndRings, (blocks, threads), &both, stream)
        }
    }

    /// # Safety
    /// As for [`Self::put`], with the source within the kernels' reach, and the put's stream has `queue`.
    pub(crate) unsafe fn relay_put(&mut self, put: &Put, queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.relay_one_sided(&Request::Put(*put), 0, (queue, put.stream)) }
    }

    /// # Safety
    /// As for [`Self::wait`], and the wait's stream has `queue`.
    pub(crate) unsafe fn relay_wait(&mut self, wait: &Wait, queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.relay_one_sided(&Request::Wait(*wait), wait.count, (queue, wait.stream)) }
    }

    /// # Safety
    /// `stream` is alive and has `queue`, and the request's buffers live until it is done.
    unsafe fn relay_one_sided(&mut self, request: &Request, count: u32, on: (Queue, StreamHandle)) -> Result<()> {
        let launch = Launch { count: count.into(), ..self.other_call(SIGNAL_SHAPE, on.0) };
        let turn = Turn { queue: on.0, stream: on.1, may_wait: true, name: "", pace: Pace::Block };
        // SAFETY: the caller's promise.
        unsafe {
            let mut relayed = self.prepare(request, usize::MAX, launch, on)?;
            let mut launches = turn.launches(request.steps(), self.relay().has_doorbells);
            launches.try_for_each(|steps| self.launch_relay(&mut relayed, steps, on))
        }
    }

    fn whole(&self, call: &Call) -> Portion {
        let mut call = *call;
        if call.collective == Collective::Barrier {
            call.count = 0;
        }
        let ((rank, size), stride) = (self.rank_and_size(), call.bytes());
        let [send_parts, recv_parts] =
            [call.send_bytes(rank, size), call.recv_bytes(rank, size)].map(|bytes| bytes / stride.max(1));
        let piece_len = (self.relay().piece_len)(&call).max(1);
        let pieces = call.count.div_ceil(piece_len).max(1);
        Portion { phase: Phase::Whole, call, send_parts, recv_parts, stride, piece_len, pieces }
    }

    fn relay_blocks(&self, request: &Request, most: usize) -> usize {
        let useful =
            request.largest_copy().div_ceil(self.kernels.threads_per_block * VECTORS_PER_THREAD * VECTOR_BYTES);
        self.resident_blocks(useful.min(most).min(self.topology.channels).clamp(1, RELAY_BLOCKS))
    }

    /// The argument of the kernel for `request`, which must then be launched.
    ///
    /// # Safety
    /// `stream` is alive and has `queue`. For a request of many messages, the context is current and the stream has
    /// been ordered after the call before.
    unsafe fn prepare(
        &self,
        request: &Request,
        most_blocks: usize,
        launch: Launch,
        (queue, stream): (Queue, StreamHandle),
    ) -> Result<Relayed> {
        let (relay, (kind, words), blocks) = (self.relay(), request.encode(), self.relay_blocks(request, most_blocks));
        let (queues, slots) = (relay.queues, relay.slots);
        let mut errand = Errand { queues, slots, blocks: blocks as u32, word_count: 1, words: [0; REQUEST_WORDS] };
        errand.words[0] = Header { kind, blocks, has_doorbells: relay.has_doorbells, words: words.len() }.encode();
        match errand.words[1..].get_mut(..words.len()) {
            Some(inline) => {
                inline.copy_from_slice(&words);
                errand.word_count += words.len() as u32;
            }
            // SAFETY: the caller's promise, and the overflow has room for the most messages that a group can have.
            None => unsafe { self.upload(queues + offset_of!(Queues, overflow) as u64, &words, stream)? },
        }
        relay.summons.expect(queue);
        let steps = request.steps();
        Ok(Relayed { launch: Launch { role: ROLE_RELAY, steps, end_step: steps, ..launch }, errand })
    }

    /// # Safety
    /// `stream` is alive and has `queue`, and the request's buffers live until its kernels end.
    unsafe fn launch_relay(
        &mut self,
        relayed: &mut Relayed,
        (first_step, end_step): (u32, u32),
        (queue, stream): (Queue, StreamHandle),
    ) -> Result<()> {
        let (_context, grid) = (self.gpu.enter()?, (relayed.errand.blocks as usize, self.kernels.threads_per_block));
        (relayed.launch.first_step, relayed.launch.end_step) = (first_step, end_step);
        // SAFETY: the caller's promise, and the drop keeps our own memory until the context is idle.
        unsafe {
            if first_step == 0 {
                self.order.before_call(queue, stream)?;
            } else if self.relay().has_doorbells {
                let doorbells = relayed.launch.board(self.roster.rank()) + offset_of!(Board, relay_doorbells) as u64;
                let doorbell = doorbells + (first_step as usize % STEPS_AHEAD * size_of::<u32>()) as u64;
                self.kernels.operate(stream, &mut [MemOp::wait(doorbell, 1)])?;
            }
            self.kernels.launch(Kernel::Relay, grid, relayed, stream)?;
            if end_step == relayed.launch.steps { self.order.after_call(queue, stream) } else { Ok(()) }
        }
    }
}
