//! The sizes at which the host's algorithms change. They depend only on facts that all ranks share.

use crate::area::SLOT_BYTES;

/// Pieces start on cache lines, so that no line has two writers.
pub const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Reductions of up to this many input bytes take the one-shot.
    pub one_shot_limit: usize,
    /// What a rank shares in one step of the one-shot.
    pub chunk: usize,
    /// What a rank gives to one peer in one step of the two-shot.
    pub piece: usize,
}

impl Tuning {
    pub fn new(size: usize, crowded: bool) -> Self {
        // With a core each, a step's data should stay in the second-level cache. Without, every step costs context
        // switches, so steps should be few.
        let (one_shot_traffic, step_bytes) = if crowded { (64 << 10, 1 << 20) } else { (4 << 10, 256 << 10) };
        let piece = (step_bytes / size).max(16 << 10).min(SLOT_BYTES / size);
        Self {
            one_shot_limit: (one_shot_traffic / (size - 1).max(1)).min(step_bytes),
            chunk: step_bytes,
            piece: piece / CACHE_LINE * CACHE_LINE,
        }
    }
}
