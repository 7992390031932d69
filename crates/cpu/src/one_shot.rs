//! Reductions of one step a chunk: a rank shares its input, and every rank that needs the result combines them all.
//!
//! Each rank reads n-1 whole inputs, so it only wins while the saved step costs more than the extra bytes.

use oxccl_core::{Call, Collective, Result};
use oxccl_node::Pace;

use crate::HostEngine;
use crate::area::Area;

impl HostEngine {
    /// A reduction whose whole input fits one slot.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub(crate) unsafe fn one_shot(&mut self, call: &Call, pace: Pace<'_>) -> impl Future<Output = Result<()>> {
        // SAFETY: the caller's promise.
        unsafe { self.one_shot_of(call, call, pace) }
    }

    /// An all-reduce or a reduce of any size, as a one-shot of each chunk.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub(crate) async unsafe fn one_shots(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let (total, limit) = (call.bytes(), self.tuning.relay_for(call.bytes()));
        for offset in (0..total).step_by(limit) {
            let mut chunk = *call;
            chunk.count = limit.min(total - offset) / call.dtype.size();
            (chunk.send, chunk.recv) = (call.send.wrapping_add(offset), call.recv.wrapping_add(offset));
            if !call.bias.is_null() {
                chunk.bias = call.bias.wrapping_add(offset);
            }
            // SAFETY: the chunk lies within the buffers that this rank uses, and fits a slot.
            unsafe { self.one_shot_of(call, &chunk, pace).await? };
        }
        Ok(())
    }

    /// `part` is all or some of `call`, which gives the signature.
    ///
    /// # Safety
    /// As for [`Self::run`], for `part`, whose input fits one slot.
    async unsafe fn one_shot_of(&mut self, call: &Call, part: &Call, pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise, and the step has ended before the inputs are combined.
        unsafe {
            let step = self.share_input(call, part);
            self.tuning.pause_before_polling();
            self.await_posts(call, pace).await.map(|()| self.combine_inputs(part, step, self.tuning.streams(call)))
        }
    }

    /// Posts the current step, and returns its number.
    ///
    /// # Safety
    /// As for [`Self::one_shot_of`].
    #[inline(always)]
    pub(crate) unsafe fn share_input(&mut self, call: &Call, part: &Call) -> u64 {
        let (rank, step) = (self.roster.rank(), self.step);
        let shared = part.send_bytes(rank, self.roster.size());
        let shares = part.collective != Collective::Reduce || rank != part.root;
        if shares {
            // SAFETY: the input has `shared` bytes, and the slot is ours this step.
            unsafe { self.stager.copy(part.send, self.area.payload(rank, step, shared), shared) };
        }
        self.post(call);
        if shares {
            self.area.claim_next_slot(rank, step, shared);
        }
        step
    }

    /// # Safety
    /// As for [`Self::one_shot_of`], and `step`, in which all ranks shared `part`, has just ended.
    #[inline(always)]
    pub(crate) unsafe fn combine_inputs(&mut self, part: &Call, step: u64, streams: bool) {
        let (rank, size) = (self.roster.rank(), self.roster.size());
        let shared = part.send_bytes(rank, size);
        let offset = if part.collective == Collective::ReduceScatter { rank * part.bytes() } else { 0 };
        let input = |area: &Area, source| {
            let whole = if source == rank { part.send } else { area.payload(source, step, shared).cast_const() };
            whole.wrapping_add(offset)
        };
        if part.recv_bytes(rank, size) > 0 {
            // SAFETY: each peer has posted `shared` bytes for an equal call, and `validate` allowed only exact overlap.
            unsafe { self.reduce(part, input, &[part.recv], (part.bytes(), streams)) };
        }
        if part.collective != Collective::Reduce {
            self.area.trade_slots(step, shared);
        }
    }
}
