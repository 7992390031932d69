//! The arguments of the calls on pointers, and their checks.

use std::ptr::{null, null_mut};

use oxccl::Device;
use oxccl_core::{Result, ensure};

use super::ExchangeConfig;
use super::layout::{CARRIES_ROWS, CARRIES_VALUES, IS_COMBINE, IS_FP8, IS_ROUTED_AFRESH};
use crate::buffer::Arguments;

/// What travels in a call. All ranks must give the same, also those whose buffers are empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carries {
    /// The tokens, or the experts' results.
    #[default]
    Rows,
    /// One `f32` for each slot, such as its route weight or the gradient of that.
    Values,
    /// Both.
    Both,
}

impl Carries {
    fn bits(self) -> u32 {
        match self {
            Self::Rows => CARRIES_ROWS,
            Self::Values => CARRIES_VALUES,
            Self::Both => CARRIES_ROWS | CARRIES_VALUES,
        }
    }

    pub(super) fn rows(self) -> bool {
        self != Self::Values
    }

    pub(super) fn values(self) -> bool {
        self != Self::Rows
    }
}

/// What a rank gives to a dispatch.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    /// How many it has.
    pub tokens: usize,
    /// What travels.
    pub carries: Carries,
    /// Whether the tokens travel as e4m3, with a scale for each 128 elements.
    pub fp8: bool,
    /// `[tokens, hidden]`.
    pub input: *const u8,
    /// Null, or with `fp8` the `[tokens, ceil(hidden / 128)]` scales of an input that is e4m3 already.
    pub input_scales: *const f32,
    /// `[tokens, topk]` experts, with -1 for a dropped slot. Not read if it reuses a routing.
    pub ids: *const i64,
    /// `[tokens, topk]`, if it carries values.
    pub values: *const f32,
    /// [`routing_bytes`](super::Exchange::routing_bytes) of memory, in which it leaves the way of every slot.
    pub routing: *mut u8,
    /// Whether it follows what an earlier dispatch left there instead. All ranks must name the same one.
    pub reuses_routing: bool,
}

/// Where a dispatch delivers. Each slot that names one of this rank's experts gives a row. Rows are packed, and ordered
/// by expert, source rank, token and slot. The rest of each buffer is left alone.
#[derive(Clone, Copy, Debug)]
pub struct Arrivals {
    /// The rows that the buffers hold. If more arrive, none is written and the communicator fails.
    pub capacity: usize,
    /// `[capacity, hidden]`.
    pub rows: *mut u8,
    /// For tokens that travel as fp8: `[capacity, ceil(hidden / 128)]` to have them stay so, or null to have them
    /// multiplied by their scales and rounded to the exchange's type.
    pub scales: *mut f32,
    /// `[capacity]`, if it carries values.
    pub values: *mut f32,
    /// Null, or `[local experts + 1]`: each expert's first row, and then the number of rows. A failure on a GPU leaves
    /// zeros.
    pub offsets: *mut i32,
}

/// A rank's part in a combine.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// How many it dispatched.
    pub tokens: usize,
    /// What travels.
    pub carries: Carries,
    /// What that dispatch left. All ranks must name the same one.
    pub routing: *const u8,
    /// The rows that `rows` and `row_values` hold, if that is to be checked against those that arrived.
    pub capacity: Option<usize>,
    /// A result for each row that arrived, in the same place.
    pub rows: *const u8,
    /// `[tokens, topk]`, or null for a plain sum.
    pub weights: *const f32,
    /// `[tokens, hidden]`. It must not overlap `rows`.
    pub output: *mut u8,
    /// One for each row that arrived, if it carries values.
    pub row_values: *const f32,
    /// `[tokens, topk]`, which get those. A dropped slot gets 0.
    pub values: *mut f32,
}

impl Default for Dispatch {
    fn default() -> Self {
        let (tokens, carries, fp8, reuses_routing) = Default::default();
        let (input, input_scales, ids, values, routing) = (null(), null(), null(), null(), null_mut());
        Self { tokens, carries, fp8, input, input_scales, ids, values, routing, reuses_routing }
    }
}

impl Default for Arrivals {
    fn default() -> Self {
        Self { capacity: 0, rows: null_mut(), scales: null_mut(), values: null_mut(), offsets: null_mut() }
    }
}

impl Default for Combine {
    fn default() -> Self {
        let (tokens, carries, capacity) = Default::default();
        let (routing, rows, weights, row_values) = (null(), null(), null(), null());
        Self { tokens, carries, routing, capacity, rows, weights, output: null_mut(), row_values, values: null_mut() }
    }
}

/// An empty buffer is not used, and may be anywhere.
impl Arguments {
    fn require<T>(self, name: &str, pointer: *const T, is_used: bool) -> Result<()> {
        if is_used { self.pointer(name, pointer) } else { Ok(()) }
    }

    fn require_rows(self, name: &str, pointer: *const u8, is_used: bool) -> Result<()> {
        if is_used { self.elements(name, pointer) } else { Ok(()) }
    }

    fn require_basics(self, tokens: usize, routing: *const u8, config: &ExchangeConfig) -> Result<()> {
        let (call, most) = (self.call, config.max_tokens);
        ensure!(
            tokens <= most,
            InvalidArgument,
            "{call}: {tokens} tokens are more than the exchange's max_tokens {most}"
        );
        self.pointer("routing", routing.cast::<u64>()).and_then(|()| self.elements("routing", routing))
    }
}

impl Dispatch {
    /// What all ranks must agree on.
    pub(super) fn form(&self) -> u32 {
        let fp8 = if self.fp8 && self.carries.rows() { IS_FP8 } else { 0 };
        self.carries.bits() | fp8 | if self.reuses_routing { 0 } else { IS_ROUTED_AFRESH }
    }

    pub(super) fn validate(&self, config: &ExchangeConfig, device: Device) -> Result<()> {
        let (check, any, hidden) = (Arguments { call: "dispatch", device }, self.tokens > 0, config.hidden);
        check.require_basics(self.tokens, self.routing, config)?;
        ensure!(
            !self.fp8 || hidden % 16 == 0,
            InvalidArgument,
            "dispatch: for fp8, hidden {hidden} must be a multiple of 16"
        );
        ensure!(
            self.fp8 || self.input_scales.is_null(),
            InvalidArgument,
            "dispatch: input_scales is given without fp8"
        );
        check.require_rows("input", self.input, any && self.carries.rows())?;
        check.require("input_scales", self.input_scales, any && !self.input_scales.is_null())?;
        check.require("ids", self.ids, any && !self.reuses_routing)?;
        check.require("values", self.values, any && self.carries.values())
    }
}

impl Arrivals {
    pub(super) fn validate(&self, sent: &Dispatch, device: Device) -> Result<()> {
        let (check, any) = (Arguments { call: "dispatch", device }, self.capacity > 0);
        ensure!(sent.fp8 || self.scales.is_null(), InvalidArgument, "dispatch: scales are asked for without fp8");
        check.require_rows("rows", self.rows, any && sent.carries.rows())?;
        check.require("scales", self.scales, any && !self.scales.is_null())?;
        check.require("the arrivals' values", self.values, any && sent.carries.values())?;
        check.require("offsets", self.offsets, !self.offsets.is_null())
    }
}

impl Combine {
    /// What all ranks must agree on.
    pub(super) fn form(&self) -> u32 {
        self.carries.bits() | IS_COMBINE
    }

    /// Only the routing knows whether rows arrived, so a null pointer to them is a capacity of 0.
    pub(super) fn rows_held(&self) -> usize {
        let lacks = self.carries.rows() && self.rows.is_null() || self.carries.values() && self.row_values.is_null();
        if lacks { 0 } else { self.capacity.unwrap_or(usize::MAX) }
    }

    pub(super) fn validate(&self, config: &ExchangeConfig, device: Device) -> Result<()> {
        let (check, any, has_rows) = (Arguments { call: "combine", device }, self.tokens > 0, self.rows_held() > 0);
        check.require_basics(self.tokens, self.routing, config)?;
        check.require_rows("rows", self.rows, has_rows && self.carries.rows())?;
        check.require("weights", self.weights, any && !self.weights.is_null())?;
        check.require_rows("output", self.output, any && self.carries.rows())?;
        check.require("row_values", self.row_values, has_rows && self.carries.values())?;
        check.require("values", self.values, any && self.carries.values())?;
        // Without a capacity, only the first row is known to be there.
        let held = if has_rows { self.capacity.unwrap_or(1) } else { 0 };
        let overlap = |rows: usize, output: usize, (row, token): (usize, usize)| {
            let (rows_end, output_end) = (rows.saturating_add(held.saturating_mul(row)), output + self.tokens * token);
            rows.max(output) < rows_end.min(output_end)
        };
        let (row, value) = (2 * config.hidden, size_of::<f32>());
        let rows_overlap = self.carries.rows() && overlap(self.rows.addr(), self.output.addr(), (row, row));
        ensure!(!rows_overlap, InvalidArgument, "combine: output must not overlap rows");
        let values_overlap = overlap(self.row_values.addr(), self.values.addr(), (value, value * config.topk));
        ensure!(
            !self.carries.values() || !values_overlap,
            InvalidArgument,
            "combine: values must not overlap row_values"
        );
        Ok(())
    }
}
