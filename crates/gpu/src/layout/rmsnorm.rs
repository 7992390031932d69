//! What the kernels of the all-reduce with RMSNorm and the host both know.

use std::fmt::Write;

use super::Launch;
use super::declare::{CType, shared_structs};

pub const NORM_RUN: usize = oxccl_core::Norm::RUN;
/// The most runs that a group of 32 threads holds in registers.
pub const SPAN_RUNS: usize = 4;

shared_structs! {
    /// What those kernels need besides their [`Launch`], whose bias is the residual.
    #[derive(Clone, Copy, Debug, Default)]
    struct Norm {
        weight: u64,
        output: u64,
        /// Zero if there is none.
        scale: u64,
        /// The bits of an `f32`.
        epsilon: u32,
        output_type: u32,
        hidden: u32,
        tokens: u32,
        /// Every token of every buffer is whole, aligned vectors.
        is_aligned: u32,
        /// The runs of one token, and of a span. Then the spans of one token, and 2^16 over that, rounded up.
        runs: u32,
        span_runs: u32,
        spans: u32,
        spans_reciprocal: u32,
        /// The tokens that fit a block's registers, which may be none, and those that it takes at a time.
        tile_tokens: u32,
        batch_tokens: u32,
    }

    struct Normed {
        launch: Launch,
        norm: Norm,
    }
}
