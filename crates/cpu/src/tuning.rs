//! What follows from the tuning table for one communicator. All its ranks have the same.

use std::time::Duration;

use oxccl_core::tuning::{Key, Values};
use oxccl_core::{Algorithm, Call, Collective};

use crate::area::SLOT_BYTES;
use crate::copy::{AdaptiveCopier, Copier};
use crate::ring::CELLS;

/// Pieces start on cache lines, so that no line has two writers.
pub const CACHE_LINE: usize = 64;

/// The most that all of a rank's outgoing rings hold. It may also come to fill the buffers of the incoming ones.
const RINGS_BYTES: usize = 4 << 20;
/// With many ranks a step grows, so that each peer's share of it stays worth a flag.
const LEAST_PIECE: usize = 16 << 10;

/// How a call goes through the slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staging {
    /// A barrier.
    Nothing,
    Moves,
    OneShot,
    /// A one-shot of each chunk.
    OneShots,
    TwoShot,
}

/// The sizes at which the host's algorithms change.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub(crate) size: usize,
    /// Reductions of up to this many input bytes take the one-shot.
    pub(crate) one_shot_limit: usize,
    /// What a rank shares in one step, if all peers read the same.
    pub(crate) chunk: usize,
    /// What a rank gives to one peer in one step, if each gets its own.
    pub(crate) piece: usize,
    /// A limit on both, if data flows one way: readers are idle until the first step ends, and writers after the last.
    pub(crate) relay: usize,
    /// The most that a ring moves at once.
    pub(crate) fragment: usize,
    pub(crate) staging_limit: usize,
    pub(crate) stream_from: usize,
    pub(crate) copier: Copier,
    pub(crate) far_from: Duration,
    pub(crate) pauses: usize,
}

impl Tuning {
    /// For `size` ranks.
    pub fn new(values: &Values, size: usize) -> Self {
        let lines = |bytes: usize| bytes / CACHE_LINE * CACHE_LINE;
        let (step_bytes, peers) = (lines(values[Key::StepBytes]), (size - 1).max(1));
        Self {
            size,
            one_shot_limit: (values[Key::OneShotBytes] / peers).min(step_bytes),
            chunk: step_bytes,
            piece: lines((step_bytes / size).max(LEAST_PIECE).min(SLOT_BYTES / size)),
            relay: lines(values[Key::OneWayBytes]),
            fragment: 1 << ((4 * step_bytes).min(RINGS_BYTES / peers) / CELLS).ilog2(),
            staging_limit: values[Key::StagedBytes],
            stream_from: values[Key::StreamBytes],
            copier: if values[Key::VectorCopies] == 1 { Copier::Vectors } else { Copier::String },
            far_from: Duration::from_nanos(values[Key::FarNanoseconds] as u64),
            pauses: values[Key::PollPauses],
        }
    }

    /// What `call` takes, if every rank's buffers are `on_windows` or none are.
    pub fn algorithm(&self, call: &Call, on_windows: bool) -> Algorithm {
        match self.staging(call) {
            _ if on_windows && self.gains_from_windows(call) => Algorithm::Direct,
            Staging::TwoShot => Algorithm::TwoShot,
            _ => Algorithm::OneShot,
        }
    }

    #[inline(always)]
    pub(crate) fn staging(&self, call: &Call) -> Staging {
        match call.collective {
            Collective::Barrier => Staging::Nothing,
            collective if !collective.reduces() => Staging::Moves,
            _ if call.send_bytes(0, self.size) <= self.one_shot_limit_for(call) => Staging::OneShot,
            _ if call.norm.is_some() => Staging::TwoShot,
            // Biases differ between ranks, so no rank can combine a shard for another.
            _ if !call.bias.is_null() => Staging::OneShots,
            // A root with one peer reads no more this way than it would in the two-shot.
            Collective::Reduce if self.size == 2 => Staging::OneShots,
            _ => Staging::TwoShot,
        }
    }

    /// The table's limit is an all-reduce's. The two-shot of a reduce-scatter has no second step, and that of a norm
    /// computes while it gathers, so both win sooner.
    #[inline(always)]
    fn one_shot_limit_for(&self, call: &Call) -> usize {
        match call.collective {
            Collective::ReduceScatter => self.one_shot_limit.min(4 << 10),
            _ if call.norm.is_some() => self.one_shot_limit.min(16 << 10),
            _ => self.one_shot_limit,
        }
    }

    #[inline]
    pub(crate) fn gains_from_windows(&self, call: &Call) -> bool {
        let can_go_direct = match self.staging(call) {
            Staging::Nothing => false,
            staging => call.is_plain() || call.norm.is_some() && staging == Staging::TwoShot,
        };
        can_go_direct && self.larger_buffer(call) > self.staging_limit
    }

    #[inline]
    pub(crate) fn larger_buffer(&self, call: &Call) -> usize {
        call.bytes() * if call.collective.has_parts() { self.size } else { 1 }
    }

    /// [`Self::relay`] for `bytes` in all. In a long call the idle ends matter less, and the flags between them more.
    #[inline]
    pub(crate) fn relay_for(&self, bytes: usize) -> usize {
        (bytes / 16 / CACHE_LINE * CACHE_LINE).min(self.chunk).max(self.relay)
    }

    /// No call that moves data takes a second step for a part of this size.
    #[inline]
    pub(crate) fn least_step(&self) -> usize {
        self.chunk.min(self.piece).min(self.relay)
    }

    /// What a rank combines in one step on windows. Nothing is staged, so it need only stay in the last-level cache.
    #[inline]
    pub(crate) fn direct_piece(&self) -> usize {
        self.chunk * (8 / self.size).max(1)
    }

    /// Whether the output of `call` is so large that it would only push other data out of the caches.
    #[inline]
    pub(crate) fn streams(&self, call: &Call) -> bool {
        self.larger_buffer(call) >= self.stream_from
    }

    /// How to write the output of a call whose larger buffer has `bytes`.
    #[inline]
    pub(crate) fn output_for(&self, bytes: usize) -> Copier {
        if bytes < self.stream_from { self.copier } else { Copier::Streaming }
    }

    /// A poll that comes just before a peer's store takes the line from it, which then crosses three times and not
    /// once.
    #[inline(always)]
    pub(crate) fn pause_before_polling(&self) {
        (0..self.pauses).for_each(|_| std::hint::spin_loop());
    }

    pub(crate) fn adaptive_copier(&self) -> AdaptiveCopier {
        AdaptiveCopier::new(self.copier, self.far_from)
    }
}

#[cfg(test)]
mod tests {
    use oxccl_core::tuning::Assignments;
    use oxccl_core::{MAX_LOCAL_RANKS, SMALL_SEND_BYTES};

    use super::*;
    use crate::area::Area;

    #[test]
    fn at_any_limit_steps_fit_a_slot_a_small_send_fits_a_cell_and_a_rank_fills_at_most_16_mib() {
        let limits: [fn(Key) -> usize; 2] = [|key| *key.limits().start(), |key| *key.limits().end()];
        for (size, limit) in (1..=MAX_LOCAL_RANKS).flat_map(|size| limits.map(|limit| (size, limit))) {
            let mut values = oxccl_core::tuning::Tuning::built_in().values(&"cpu".parse().unwrap());
            values.apply(&Assignments(Key::ALL.iter().map(|&key| (key, limit(key))).collect()));
            let tuning @ Tuning { fragment, .. } = Tuning::new(&values, size);
            let (memory, steps) =
                (Area::share_of_memory(size, fragment), [tuning.chunk, tuning.piece * size, tuning.relay]);
            assert!(steps.iter().all(|bytes| (1..=SLOT_BYTES).contains(bytes)), "{tuning:?}");
            assert!(fragment >= SMALL_SEND_BYTES, "{size} ranks: {fragment}");
            assert!(memory.suspendable + memory.persistent <= 16 << 20, "{size} ranks: {memory:?}");
        }
    }
}
