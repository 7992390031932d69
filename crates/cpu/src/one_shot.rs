//! Algorithms of one step a chunk: a rank shares its input, and every rank that needs it reads it.
//!
//! For calls that only move data this is the least traffic possible. For reductions each rank reads n-1 whole inputs,
//! so it only wins while the saved step costs more than the extra bytes.

use std::ptr;

use oxccl_core::{Call, Collective, Result};
use oxccl_node::Pace;

use crate::HostEngine;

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
        let input = |area: &crate::area::Area, source| {
            let whole = if source == rank { call.send } else { area.payload(source, step, shared).cast_const() };
            whole.wrapping_add(offset)
        };
        // SAFETY: every peer has posted `shared` bytes for an equal call, and `validate` allowed only exact overlap.
        unsafe { self.reduce(call, input, &[call.recv], call.recv_bytes(rank, size)) };
        Ok(())
    }

    /// All-gather and broadcast, of any size.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub(crate) async unsafe fn share(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let (rank, total) = (self.roster.rank(), call.bytes());
        let (sources, stride) = match call.collective {
            Collective::Broadcast => (call.root..call.root + 1, 0),
            _ => (0..self.roster.size(), total),
        };
        for offset in (0..total).step_by(self.tuning.chunk) {
            let (step, bytes) = (self.step, self.tuning.chunk.min(total - offset));
            let place = |source: usize| call.recv.wrapping_add(source * stride + offset);
            if sources.contains(&rank) {
                // SAFETY: the chunk lies within both buffers and a slot, and `validate` allowed only exact overlap.
                unsafe {
                    let input = call.send.add(offset);
                    ptr::copy_nonoverlapping(input, self.area.payload(rank, step, bytes), bytes);
                    if input != place(rank) {
                        ptr::copy_nonoverlapping(input, place(rank), bytes);
                    }
                }
            }
            self.finish_step(call, pace).await?;
            for source in sources.clone().filter(|&source| source != rank) {
                // SAFETY: the source has posted this chunk for an equal call, and the output has room for it.
                unsafe { ptr::copy_nonoverlapping(self.area.payload(source, step, bytes), place(source), bytes) };
            }
        }
        Ok(())
    }
}
