//! What the experts are asked to do, and the checks that every device shares.

use oxccl_core::{DataType, Error, Result, ensure, error};

/// The sizes of one rank's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertShape {
    /// How many there are.
    pub experts: usize,
    /// The elements of a token.
    pub hidden: usize,
    /// The elements between an expert's two products.
    pub inter: usize,
    /// Of tokens and weights alike: `f16` or `bf16`.
    pub dtype: DataType,
}

/// The experts' weights, as PyTorch holds them.
#[derive(Clone, Copy, Debug)]
pub struct Weights {
    /// `[experts, 2 * inter, hidden]`, with each expert's gate rows first.
    pub gate_up: *const u8,
    /// `[experts, hidden, inter]`.
    pub down: *const u8,
}

/// Tokens that each go through several experts, whose results are weighted and added.
#[derive(Clone, Copy, Debug)]
pub struct Routed {
    /// `[count, hidden]`.
    pub tokens: *const u8,
    /// How many tokens there are.
    pub count: usize,
    /// The slots of a token.
    pub topk: usize,
    /// `[count, topk]`: each slot's expert, or -1 for a dropped slot.
    pub ids: *const i64,
    /// `[count, topk]`.
    pub route_weights: *const f32,
    /// `[count, hidden]`. It may be `tokens`.
    pub output: *mut u8,
}

/// Rows that are already grouped by expert, as a dispatch delivers them.
#[derive(Clone, Copy, Debug)]
pub struct Grouped {
    /// `[count, hidden]`.
    pub rows: *const u8,
    /// How many rows the buffers have. Those that belong to no expert are left alone.
    pub count: usize,
    /// `[experts + 1]`: expert `e` has the rows from `offsets[e]` up to `offsets[e + 1]`.
    pub offsets: *const i32,
    /// `[count, hidden]`. It may be `rows`.
    pub output: *mut u8,
}

/// Rows and experts are numbered in 32 bits.
const MOST: usize = i32::MAX as usize;

impl ExpertShape {
    /// `experts` of that type and those sizes.
    pub fn new(dtype: DataType, experts: usize, hidden: usize, inter: usize) -> Self {
        Self { experts, hidden, inter, dtype }
    }

    pub(crate) fn check(&self, max_rows: usize) -> Result<()> {
        let Self { experts, hidden, inter, dtype } = *self;
        ensure!(
            matches!(dtype, DataType::F16 | DataType::Bf16),
            InvalidArgument,
            "experts: the type is {dtype}, but must be f16 or bf16"
        );
        for (name, size) in [("experts", experts), ("hidden", hidden), ("inter", inter), ("max_rows", max_rows)] {
            ensure!((1..=MOST).contains(&size), InvalidArgument, "experts: {name} is {size}, but must be 1 to {MOST}");
        }
        let elements = [experts, 2, inter, hidden].into_iter().fold(1, usize::saturating_mul);
        ensure!(
            dtype.bytes_of(elements.max(max_rows.saturating_mul(hidden.max(inter)))).is_ok(),
            InvalidArgument,
            "experts: no memory holds {experts} experts of hidden {hidden} and inter {inter}, with {max_rows} rows"
        );
        Ok(())
    }

    /// The elements of the gate and up weights, and of the down weights.
    pub(crate) fn weight_lens(&self) -> [usize; 2] {
        [2, 1].map(|matrices| matrices * self.experts * self.inter * self.hidden)
    }
}

pub fn bad_id(token: usize, slot: usize, id: i64, experts: usize) -> Error {
    error!(
        InvalidArgument,
        "experts: slot {slot} of token {token} has the expert id {id}, but ids are 0 to {}, or -1 for none",
        experts - 1
    )
}

pub fn bad_offsets(expert: usize, from: i32, to: i32, count: usize) -> Error {
    error!(
        InvalidArgument,
        "experts: offsets give expert {expert} the rows from {from} up to {to}, but must ascend within 0 to {count}"
    )
}
