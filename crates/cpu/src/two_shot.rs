//! Reductions of any size, with each rank combining one shard.
//!
//! A round takes one piece of every shard through three stages, a step apart, so that three rounds are in flight:
//!
//! 1. *Scatter:* a rank copies its piece of every peer's shard into its slot.
//! 2. *Combine:* it reduces its own shard's piece from all slots, in the fixed order. The result replaces the input
//!    in the next rank's slot, whose cache lines it has just fetched anyway.
//! 3. *Gather:* it copies the peers' results out. Reduce-scatter has no such stage, and in reduce only the root does.
//!
//! Of S input bytes, (n-1)/n S cross between cores in each of stages 2 and 3, on every rank.

use oxccl_core::{Call, Collective, Result, Shards};
use oxccl_node::Pace;

use crate::HostEngine;
use crate::area::Area;
use crate::tuning::CACHE_LINE;

/// One piece of every shard.
#[derive(Clone, Copy)]
struct Round {
    shards: Shards,
    /// Where the pieces start within their shards.
    offset: usize,
    piece: usize,
    /// The step in which it is scattered, whose slots it keeps.
    step: u64,
}

impl Round {
    /// The start and length of `owner`'s piece in the caller's buffer.
    fn span(self, owner: usize) -> (usize, usize) {
        let range = self.shards.piece(owner, self.offset, self.piece);
        (range.start, range.len())
    }

    /// Where `source` puts its input for a peer's piece.
    fn staged(self, area: &Area, source: usize, owner: usize) -> *mut u8 {
        area.slot(source, self.step).wrapping_add((owner - usize::from(owner > source)) * self.piece)
    }

    fn result(self, area: &Area, owner: usize, size: usize) -> *mut u8 {
        self.staged(area, if owner + 1 == size { 0 } else { owner + 1 }, owner)
    }
}

impl HostEngine {
    /// # Safety
    /// As for [`Self::run`].
    pub(crate) async unsafe fn two_shot(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let (rank, size, first_step) = (self.roster.rank(), self.roster.size(), self.step);
        let shards = Shards::of(call, size, CACHE_LINE);
        let piece = self.tuning.piece.min(shards.stride.next_multiple_of(CACHE_LINE));
        let rounds = shards.stride.div_ceil(piece);
        let round = |tick: usize, stage: usize| {
            let index = tick.checked_sub(stage).filter(|&index| index < rounds)?;
            Some(Round { shards, offset: index * piece, piece, step: first_step + index as u64 })
        };
        let scatters_only = call.collective == Collective::ReduceScatter;
        let gathers = !scatters_only && call.recv_bytes(rank, size) > 0;
        let last_tick = if scatters_only { rounds } else { rounds + 1 };
        for tick in 0..=last_tick {
            // SAFETY: each stage of a round comes a finished step after the one before, on every rank.
            unsafe {
                if let Some(round) = round(tick, 2).filter(|_| gathers) {
                    self.gather(call, round);
                }
                if let Some(round) = round(tick, 1) {
                    self.combine(call, round);
                    // A result would take its lines back to their owner.
                    if scatters_only {
                        self.area.trade_slots(round.step, piece);
                    }
                }
                if let Some(round) = round(tick, 0) {
                    self.scatter(call, round);
                }
            }
            if tick < last_tick {
                self.finish_step(call, pace).await?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::run`], and the current step is the round's.
    unsafe fn scatter(&self, call: &Call, round: Round) {
        for owner in self.roster.peers().after(self.roster.rank()) {
            let (start, bytes) = round.span(owner);
            let staged = round.staged(&self.area, self.roster.rank(), owner);
            // SAFETY: the span lies within the input, and the tuning fits one piece a rank in a slot.
            unsafe { self.tuning.copier.copy(call.send.add(start), staged, bytes) };
        }
    }

    /// # Safety
    /// As for [`Self::run`], and all ranks have scattered the round.
    unsafe fn combine(&mut self, call: &Call, round: Round) {
        let (rank, size) = (self.roster.rank(), self.roster.size());
        let (start, bytes) = round.span(rank);
        let input = |area: &Area, source| {
            if source == rank { call.send.wrapping_add(start) } else { round.staged(area, source, rank).cast_const() }
        };
        let (shared, own) = (round.result(&self.area, rank, size), call.recv.wrapping_add(start));
        let outputs: &[*mut u8] = match call.collective {
            Collective::ReduceScatter => &[call.recv.wrapping_add(round.offset)],
            Collective::Reduce if rank == call.root => &[own],
            Collective::Reduce => &[shared],
            _ => &[own, shared],
        };
        let streams = call.recv_bytes(rank, size) > 0 && self.tuning.streams(call);
        // SAFETY: in this step only we touch our piece of each slot, and the span lies within the buffers.
        unsafe { self.reduce(call, input, outputs, (bytes, streams)) };
    }

    /// # Safety
    /// As for [`Self::run`], and all ranks have combined the round.
    unsafe fn gather(&self, call: &Call, round: Round) {
        // In place, the scatter has just brought these lines into the cache.
        let output = if call.send == call.recv { self.tuning.copier } else { self.tuning.output_for(call.bytes()) };
        for owner in self.roster.peers().after(self.roster.rank()) {
            let (start, bytes) = round.span(owner);
            let result = round.result(&self.area, owner, self.roster.size());
            // SAFETY: nobody writes the result until after our next post, and the span lies within the output.
            unsafe { output.copy(result, call.recv.add(start), bytes) };
        }
    }
}
