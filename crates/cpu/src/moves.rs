//! Collectives that only move data, in one step a chunk: a rank shares what it sends, and peers copy out what they get.
//!
//! Every byte crosses between cores once for each rank that gets it, which is the least possible.

use oxccl_core::{Call, Collective, Result};
use oxccl_node::{Pace, RankSet};

use crate::HostEngine;
use crate::copy::Copier;

/// Which of a call's parts go where.
#[derive(Clone, Copy)]
pub struct Moves {
    /// The ranks that send, if there is only one.
    only_source: Option<usize>,
    /// The ranks that receive, if there is only one.
    only_target: Option<usize>,
    /// Bytes between the parts of an input that go to successive ranks. Zero if all get the same.
    pub send_stride: usize,
    /// Bytes between the parts of an output that come from successive ranks.
    pub recv_stride: usize,
}

impl Moves {
    #[inline]
    pub fn of(call: &Call) -> Self {
        use Collective::*;
        let only_source = matches!(call.collective, Broadcast | Scatter).then_some(call.root);
        Self {
            only_source,
            only_target: (call.collective == Gather).then_some(call.root),
            send_stride: if matches!(call.collective, AllToAll | Scatter) { call.bytes() } else { 0 },
            recv_stride: if only_source.is_some() { 0 } else { call.bytes() },
        }
    }

    #[inline]
    pub fn is_source(self, rank: usize) -> bool {
        self.only_source.is_none_or(|only| only == rank)
    }

    #[inline]
    pub fn goes(self, source: usize, target: usize) -> bool {
        self.is_source(source) && self.only_target.is_none_or(|only| only == target)
    }

    /// Copies `bytes` from `offset` of what `rank` sends to itself, if anything.
    ///
    /// # Safety
    /// As for [`HostEngine::run`], and the bytes lie within a part.
    #[inline]
    pub unsafe fn keep_own(self, call: &Call, rank: usize, (offset, bytes): (usize, usize), output: Copier) {
        let from = call.send.wrapping_add(rank * self.send_stride + offset);
        let to = call.recv.wrapping_add(rank * self.recv_stride + offset);
        if self.goes(rank, rank) && from != to {
            // SAFETY: this rank uses both buffers, and `validate` let parts overlap wholly or not at all.
            unsafe { output.copy(from, to, bytes) };
        }
    }
}

impl HostEngine {
    /// Each step reads one offset of every part before it writes that offset of any, so parts may coincide.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub(crate) async unsafe fn stage_moves(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let (rank, peers, total, moves) = (self.roster.rank(), self.roster.peers(), call.bytes(), Moves::of(call));
        let size = self.roster.size();
        let (sources, targets): (RankSet, RankSet) =
            (peers.such_that(|peer| moves.goes(peer, rank)), peers.such_that(|peer| moves.goes(rank, peer)));
        let is_personal = moves.send_stride > 0;
        let (limit, pieces) = if is_personal { (self.tuning.piece, size - 1) } else { (self.tuning.chunk, 1) };
        let limit = if call.collective.has_root() { limit.min(self.tuning.relay_for(total)) } else { limit };
        let output = self.tuning.output_for(total * if call.collective.has_parts() { size } else { 1 });
        let mut offset = 0;
        while offset < total {
            let (step, bytes) = (self.step, limit.min(total - offset));
            let staged = |engine: &Self, source: usize, target: usize| {
                let piece = if is_personal { target - usize::from(target > source) } else { 0 };
                engine.area.payload(source, step, pieces * bytes).wrapping_add(piece * bytes)
            };
            for target in targets.take(pieces) {
                let (input, place) =
                    (call.send.wrapping_add(target * moves.send_stride + offset), staged(self, rank, target));
                // SAFETY: the piece lies within the input, the tuning fits all pieces in a slot, and it is ours.
                unsafe { self.stager.copy(input, place, bytes) };
            }
            self.post(call);
            if !targets.is_empty() {
                self.area.claim_next_slot(rank, step, pieces * bytes);
            }
            // SAFETY: the caller's promise.
            unsafe { moves.keep_own(call, rank, (offset, bytes), output) };
            if !self.posts_come_soon(call, pace)? {
                self.await_posts(call, pace).await?;
            }
            for source in sources {
                let place = call.recv.wrapping_add(source * moves.recv_stride + offset);
                // SAFETY: the source has posted this piece for an equal call, and the output has room for it.
                unsafe { output.copy(staged(self, source, rank), place, bytes) };
            }
            if !call.collective.has_root() {
                self.area.trade_slots(step, bytes);
            }
            offset += bytes;
        }
        Ok(())
    }
}
