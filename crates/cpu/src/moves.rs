//! Collectives that only move data, in one step a chunk: a rank shares what it sends, and peers copy out what they get.
//!
//! Every byte crosses between cores once for each rank that gets it, which is the least possible.

use std::ops::Range;

use oxccl_core::{Call, Collective, Result};
use oxccl_node::{Pace, RankSet};

use crate::HostEngine;
use crate::area::Area;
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
    fn goes(self, source: usize, target: usize) -> bool {
        self.is_source(source) && self.only_target.is_none_or(|only| only == target)
    }

    /// Those of `peers` that send to `rank`.
    #[inline(always)]
    pub fn sources(self, rank: usize, peers: RankSet) -> RankSet {
        peers.such_that(|peer| self.goes(peer, rank))
    }

    #[inline(always)]
    fn targets(self, rank: usize, peers: RankSet) -> RankSet {
        peers.such_that(|peer| self.goes(rank, peer))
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

/// The same stretch of every part, which is shared in one step.
#[derive(Clone, Copy)]
pub struct Chunk {
    moves: Moves,
    step: u64,
    offset: usize,
    bytes: usize,
    /// How many such stretches a source shares: one for all its peers, or one for each.
    pieces: usize,
    output: Copier,
}

impl Chunk {
    /// Where `source` puts the piece that `target` reads.
    #[inline(always)]
    fn staged(self, area: &Area, source: usize, target: usize) -> *mut u8 {
        let piece = if self.pieces > 1 { target - usize::from(target > source) } else { 0 };
        area.payload(source, self.step, self.pieces * self.bytes).wrapping_add(piece * self.bytes)
    }
}

impl HostEngine {
    /// Each step reads one offset of every part before it writes that offset of any, so parts may coincide.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub(crate) async unsafe fn stage_moves(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let total = call.bytes();
        let limit = if Moves::of(call).send_stride > 0 { self.tuning.piece } else { self.tuning.chunk };
        let limit = if call.collective.has_root() { limit.min(self.tuning.relay_for(total)) } else { limit };
        for offset in (0..total).step_by(limit) {
            // SAFETY: the caller's promise, the tuning fits all pieces in a slot, and the step ends in between.
            unsafe {
                let chunk = self.share_chunk(call, offset..total.min(offset + limit));
                self.tuning.pause_before_polling();
                self.await_posts(call, pace).await?;
                self.collect_chunk(call, chunk);
            }
        }
        Ok(())
    }

    /// Posts the current step, with the bytes in `range` of each part that goes to a peer, and copies this rank's own.
    ///
    /// # Safety
    /// As for [`Self::run`]. The range lies within a part, and all its pieces fit a slot.
    #[inline(always)]
    pub(crate) unsafe fn share_chunk(&mut self, call: &Call, range: Range<usize>) -> Chunk {
        let (rank, step, moves) = (self.roster.rank(), self.step, Moves::of(call));
        let pieces = if moves.send_stride > 0 { self.roster.size() - 1 } else { 1 };
        let (offset, bytes, output) =
            (range.start, range.len(), self.tuning.output_for(self.tuning.larger_buffer(call)));
        let (chunk, targets) =
            (Chunk { moves, step, offset, bytes, pieces, output }, moves.targets(rank, self.roster.peers()));
        for target in targets.take(pieces) {
            let input = call.send.wrapping_add(target * moves.send_stride + offset);
            // SAFETY: the piece lies within the input, and the slot is ours this step.
            unsafe { self.stager.copy(input, chunk.staged(&self.area, rank, target), bytes) };
        }
        self.post(call);
        if !targets.is_empty() {
            self.area.claim_next_slot(rank, step, pieces * bytes);
        }
        // SAFETY: the caller's promise.
        unsafe { moves.keep_own(call, rank, (offset, bytes), output) };
        chunk
    }

    /// # Safety
    /// As for [`Self::run`], and the step in which all ranks shared `chunk` has just ended.
    #[inline(always)]
    pub(crate) unsafe fn collect_chunk(&mut self, call: &Call, chunk: Chunk) {
        let (rank, Chunk { moves, offset, bytes, output, .. }) = (self.roster.rank(), chunk);
        for source in moves.sources(rank, self.roster.peers()).after(rank) {
            let place = call.recv.wrapping_add(source * moves.recv_stride + offset);
            // SAFETY: the source has posted this piece for an equal call, and the output has room for it.
            unsafe { output.copy(chunk.staged(&self.area, source, rank), place, bytes) };
        }
        if !call.collective.has_root() {
            self.area.trade_slots(chunk.step, bytes);
        }
    }
}
