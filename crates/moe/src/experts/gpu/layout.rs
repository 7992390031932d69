//! What the experts' kernels and the host both know.

use std::fmt::Write;
use std::sync::atomic::{AtomicU32, AtomicU64};

use oxccl_gpu::{CType, shared_structs};

/// The elements of a 16-byte load.
pub const VECTOR_ELEMENTS: usize = 8;
/// The rows of weights that one wave multiplies.
pub const STRIP_ROWS: usize = 32;
pub const TILE_ROWS: usize = 96;
/// The sort has a counter for each in shared memory.
pub const MAX_EXPERTS: usize = 4096;

/// Those of a product's block.
pub const BLOCK_WAVES: usize = 4;
/// The largest blocks of the other kernels.
pub const TILING_THREADS: usize = 512;
pub const MIXTURE_THREADS: usize = 128;

pub const NO_FAULT: u32 = 0;
pub const BAD_ID: u32 = 1;
pub const BAD_OFFSETS: u32 = 2;

shared_structs! {
    /// Consecutive rows of one expert. The list ends with tiles that have none.
    struct Tile {
        expert: u32,
        first_row: u32,
        rows: u32,
    }

    /// In host memory. For a bad id it has the token, the slot and the id; for bad offsets, the expert and its two.
    struct Fault {
        kind: AtomicU32,
        index: AtomicU32,
        values: [AtomicU64; 2],
        /// Those of the call.
        rows: AtomicU32,
    }

    #[derive(Clone, Copy, Debug)]
    struct Tiling {
        /// The ids of all slots, or the experts' offsets.
        routing: u64,
        tiles: u64,
        slot_of_row: u64,
        token_of_row: u64,
        fault: u64,
        /// The call's, and the vectors of one of its rows.
        output: u64,
        vectors: u32,
        rows: u32,
        topk: u32,
        experts: u32,
        most_tiles: u32,
    }

    #[derive(Clone, Copy, Debug, Default)]
    struct Product {
        weights: u64,
        input: u64,
        output: u64,
        tiles: u64,
        /// Where each row is in the input, and in the output. Zero if it is in its own place.
        input_rows: u64,
        output_rows: u64,
        /// The elements of a row of the output, and of the input.
        width: u32,
        depth: u32,
        /// 1 if the weights have gate rows and up rows, and else 0.
        is_gated: u32,
        /// The waves that share a strip.
        splits: u32,
        blocks_per_tile: u32,
        /// The tiles that the grid takes at a time.
        grid_tiles: u32,
        most_tiles: u32,
    }

    #[derive(Clone, Copy, Debug)]
    struct Mixture {
        /// A row for each slot.
        results: u64,
        ids: u64,
        route_weights: u64,
        output: u64,
        tokens: u32,
        topk: u32,
        /// Those of a token.
        vectors: u32,
        experts: u32,
    }
}

/// The same in C++.
pub fn header() -> String {
    let mut out = String::from("#pragma once\n#include \"platform.h\"\n");
    for (name, value) in [
        ("VectorElements", VECTOR_ELEMENTS),
        ("StripRows", STRIP_ROWS),
        ("TileRows", TILE_ROWS),
        ("MaxExperts", MAX_EXPERTS),
        ("TilingThreads", TILING_THREADS),
        ("BlockWaves", BLOCK_WAVES),
        ("MixtureThreads", MIXTURE_THREADS),
        ("NoFault", NO_FAULT as usize),
        ("BadId", BAD_ID as usize),
        ("BadOffsets", BAD_OFFSETS as usize),
    ] {
        let _ = writeln!(out, "constexpr u32 k{name} = {value};");
    }
    declare_structs(&mut out);
    out
}
