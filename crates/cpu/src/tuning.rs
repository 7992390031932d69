//! The sizes at which the host's algorithms change. They depend only on facts that all ranks share.

use crate::area::SLOT_BYTES;
use crate::copy::Output;
use crate::ring::CELLS;

/// Pieces start on cache lines, so that no line has two writers.
pub const CACHE_LINE: usize = 64;

/// Calls whose larger buffer has up to this many bytes ignore windows: two more steps cost more than the copy.
pub const STAGING_LIMIT: usize = 16 << 10;

/// The most that all of a rank's outgoing rings hold. It may also come to fill the buffers of the incoming ones.
const RINGS_BYTES: usize = 4 << 20;

/// A buffer this large, with its counterparts on other ranks, does not stay in a last-level cache.
const STREAM_FROM: usize = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Reductions of up to this many input bytes take the one-shot.
    pub one_shot_limit: usize,
    /// What a rank shares in one step, if all peers read the same.
    pub chunk: usize,
    /// What a rank gives to one peer in one step, if each gets its own.
    pub piece: usize,
    /// A limit on both, if data flows one way: readers are idle until the first step ends, and writers after the last.
    pub relay: usize,
    /// The most that a ring moves at once.
    pub fragment: usize,
}

impl Tuning {
    pub fn new(size: usize, crowded: bool) -> Self {
        // With a core each, a step's data should stay in the second-level cache. Without, every step costs context
        // switches, so steps should be few.
        let (one_shot_traffic, step_bytes) = if crowded { (64 << 10, 1 << 20) } else { (4 << 10, 256 << 10) };
        let piece = (step_bytes / size).max(16 << 10).min(SLOT_BYTES / size);
        let peers = (size - 1).max(1);
        Self {
            one_shot_limit: (one_shot_traffic / peers).min(step_bytes),
            chunk: step_bytes,
            piece: piece / CACHE_LINE * CACHE_LINE,
            relay: if crowded { step_bytes } else { 64 << 10 },
            fragment: 1 << ((4 * step_bytes).min(RINGS_BYTES / peers) / CELLS).ilog2(),
        }
    }
}

/// How to write the output of a call whose larger buffer has `bytes`.
#[inline]
pub fn output_for(bytes: usize) -> Output {
    if bytes < STREAM_FROM { Output::Cached } else { Output::Streamed }
}

#[cfg(test)]
mod tests {
    use oxccl_core::{MAX_LOCAL_RANKS, SMALL_SEND_BYTES};

    use super::*;
    use crate::area::Area;

    #[test]
    fn a_small_send_fits_a_cell_and_a_rank_fills_at_most_16_mib() {
        for (size, crowded) in (1..=MAX_LOCAL_RANKS).flat_map(|size| [(size, false), (size, true)]) {
            let Tuning { fragment, .. } = Tuning::new(size, crowded);
            let memory = Area::share_of_memory(size, fragment);
            assert!(fragment >= SMALL_SEND_BYTES, "{size} ranks: {fragment}");
            assert!(memory.suspendable + memory.persistent <= 16 << 20, "{size} ranks: {memory:?}");
        }
    }
}
