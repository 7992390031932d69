//! Reductions of one step a chunk: a rank shares its input, and every rank that needs the result combines them all.
//!
//! Each rank reads n-1 whole inputs, so it only wins while the saved step costs more than the extra bytes.

use std::ptr;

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
    pub(crate) async unsafe fn one_shot(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let (rank, size, step) = (self.roster.rank(), self.roster.size(), self.step);
        let shared = call.send_bytes(rank, size);
        // SAFETY: the input has `shared` bytes, the tuning keeps that within a slot, and the slot is ours this step.
        unsafe { ptr::copy_nonoverlapping(call.send, self.area.payload(rank, step, shared), shared) };
        self.finish_step(call, pace).await?;

        let offset = if call.collective == Collective::ReduceScatter { rank * call.bytes() } else { 0 };
        let input = |area: &Area, source| {
            let whole = if source == rank { call.send } else { area.payload(source, step, shared).cast_const() };
            whole.wrapping_add(offset)
        };
        // SAFETY: every peer has posted `shared` bytes for an equal call, and `validate` allowed only exact overlap.
        unsafe { self.reduce(call, input, &[call.recv], call.recv_bytes(rank, size)) };
        Ok(())
    }

    /// An all-reduce with a bias, of any size. Biases differ between ranks, so no rank can combine a shard for another.
    ///
    /// # Safety
    /// As for [`Self::run`], and the scales have been exchanged.
    pub(crate) async unsafe fn biased(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let (rank, total) = (self.roster.rank(), call.bytes());
        for offset in (0..total).step_by(self.tuning.chunk) {
            let (step, bytes) = (self.step, self.tuning.chunk.min(total - offset));
            let own = call.send.wrapping_add(offset);
            // SAFETY: the chunk lies within the input and a slot, and the slot is ours this step.
            unsafe { ptr::copy_nonoverlapping(own, self.area.payload(rank, step, bytes), bytes) };
            self.finish_step(call, pace).await?;

            let input = |area: &Area, source| if source == rank { own } else { area.payload(source, step, bytes) };
            let chunk = call.with_bias(call.bias.wrapping_add(offset));
            // SAFETY: every peer has posted this chunk for an equal call, and `validate` allowed only exact overlap.
            unsafe { self.reduce(&chunk, input, &[call.recv.add(offset)], bytes) };
        }
        Ok(())
    }
}
