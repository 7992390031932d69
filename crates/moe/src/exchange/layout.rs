//! What ranks write to each other, and what a routing holds. The CPU's code and the kernels share all of it.
//!
//! A rank's window has two *halves*, which calls use in turn. Each half has a [`Header`] from every rank, and then:
//! - in a dispatch, a *message* from every rank: a count for each local expert, an [`Entry`] for each slot that names
//!   one, and each of those tokens once;
//! - in a combine, a row and a value for each of this rank's slots, at the slot's *position*: its place among them when
//!   they are sorted by expert. So each rank's results are one run, which one put can fill.

use std::fmt::Write;

use bytemuck::{Pod, Zeroable};
use oxccl_gpu::device_api::DevComm;
use oxccl_gpu::{CType, shared_structs};

use super::{ExchangeConfig, fault};

pub const MAX_TOPK: usize = 64;
/// The elements that share a scale.
pub const GROUP: usize = 128;
pub const ALIGNMENT: usize = 128;
/// A dropped slot's expert.
pub const DROPPED: u32 = u32::MAX;

/// The bits of a call's form.
pub const CARRIES_ROWS: u32 = 1;
pub const CARRIES_VALUES: u32 = 2;
pub const IS_FP8: u32 = 4;
pub const IS_ROUTED_AFRESH: u32 = 8;
pub const IS_COMBINE: u32 = 16;

shared_structs! {
    /// Sizes, and offsets in bytes.
    #[derive(Clone, Copy, Debug, Default)]
    struct Layout {
        rank: u32,
        ranks: u32,
        experts: u32,
        topk: u32,
        hidden: u32,
        groups: u32,
        max_tokens: u32,
        max_rows: u32,
        first_expert: u32,
        local_experts: u32,
        /// Tells this rank's routings from those of other ranks and exchanges.
        mark: u64,
        /// In a half.
        body: u64,
        values: u64,
        half_bytes: u64,
        /// In a message.
        entries: u64,
        message_bytes: u64,
        /// In a routing, after the [`Summary`]: the position of each expert's first slot, and the end of the last.
        starts: u64,
        /// How many tokens go to each rank.
        sent: u64,
        /// A [`Share`] for each rank, and one for the end.
        shares: u64,
        slots: u64,
        /// An [`Origin`] for each row that arrived, ordered by source and position.
        origins: u64,
        routing_bytes: u64,
    }

    #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
    struct Header {
        /// The exchange's calls count from 1. It is written last.
        number: u64,
        /// The number of the dispatch that made the routing.
        routing: u64,
        form: u32,
        /// In a dispatch: the message's entries, the position of the first, and its tokens.
        entries: u32,
        position: u32,
        tokens: u32,
    }

    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    struct Entry {
        /// Among the receiver's.
        expert: u32,
        /// Among the sender's slots for that expert.
        nth: u32,
        /// Among the message's tokens.
        place: u32,
        value: f32,
    }

    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    struct Summary {
        mark: u64,
        number: u64,
        tokens: u32,
        rows: u32,
    }

    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    struct Slot {
        expert: u32,
        nth: u32,
        place: u32,
        /// Whether it is the first of its token for that rank, and so brings the token there.
        leads: u32,
    }

    /// The rows that came from one rank.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    struct Share {
        /// Among the origins.
        first: u32,
        /// That of the first on that rank.
        position: u32,
    }

    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    struct Origin {
        row: u32,
        rank: u32,
    }

    /// A GPU rank's own, at the start of its memory. It lives there so that each replay of a graph is a new call.
    struct Progress {
        sent: u64,
        awaited: u64,
        finished_blocks: u32,
        has_reported: u32,
        has_held: u32,
    }

    /// The argument of every kernel. An address that the call lacks is 0.
    #[derive(Clone, Copy, Debug, Default)]
    struct Job {
        comm: DevComm,
        layout: Layout,
        /// Offsets in the resource window. The runs are the first row of each local expert and rank, and the end.
        progress: u64,
        runs: u64,
        halves: u64,
        /// Headers and bodies that wait for their puts, and there the values of a combine.
        staging: u64,
        staged_values: u64,
        form: u32,
        is_bf16: u32,
        tokens: u32,
        capacity: u32,
        routing: u64,
        ids: u64,
        weights: u64,
        input: u64,
        input_scales: u64,
        input_values: u64,
        output: u64,
        output_scales: u64,
        output_values: u64,
        offsets: u64,
    }
}

impl CType for Layout {
    fn declare(name: &str) -> String {
        format!("Layout {name}")
    }
}

/// All of this in C++.
pub fn header() -> String {
    let mut out = String::from("#pragma once\n#include \"platform.h\"\nnamespace exchange {\n");
    let constants = [
        ("MaxTopk", MAX_TOPK as u64),
        ("Group", GROUP as u64),
        ("Alignment", ALIGNMENT as u64),
        ("Dropped", DROPPED.into()),
        ("CarriesRows", CARRIES_ROWS.into()),
        ("CarriesValues", CARRIES_VALUES.into()),
        ("IsFp8", IS_FP8.into()),
        ("IsRoutedAfresh", IS_ROUTED_AFRESH.into()),
        ("IsCombine", IS_COMBINE.into()),
        ("BadId", fault::BAD_ID),
        ("OverCapacity", fault::OVER_CAPACITY),
        ("OverMaxRows", fault::OVER_MAX_ROWS),
        ("FewRows", fault::FEW_ROWS),
        ("NoRouting", fault::NO_ROUTING),
        ("OtherTokens", fault::OTHER_TOKENS),
        ("Disagreement", fault::DISAGREEMENT),
        ("Garbled", fault::GARBLED),
        ("OutOfTurn", fault::OUT_OF_TURN),
    ];
    constants.iter().for_each(|(name, value)| _ = writeln!(out, "constexpr u32 k{name} = {value};"));
    declare_structs(&mut out);
    out + "}\n"
}

impl Layout {
    pub fn new(config: &ExchangeConfig, (rank, size): (usize, usize), mark: u64) -> Self {
        let ExchangeConfig { hidden, experts, topk, max_tokens, .. } = *config;
        let (slots, max_rows, own) = (max_tokens * topk, config.rows(size), config.experts_of(rank, size));
        let padded = |bytes: usize| bytes.next_multiple_of(ALIGNMENT) as u64;

        let entries = padded(experts.div_ceil(size) * size_of::<u32>());
        let token_bytes = token_bytes(hidden, false).max(token_bytes(hidden, true));
        let message_bytes = entries + padded(slots * size_of::<Entry>()) + padded(max_tokens * token_bytes);
        let body = padded(size * size_of::<Header>());
        let values = body + padded(slots * 2 * hidden);
        let half_bytes = (body + size as u64 * message_bytes).max(values + padded(slots * size_of::<f32>()));

        let starts = padded(size_of::<Summary>());
        let sent = starts + padded((experts + 1) * size_of::<u32>());
        let shares = sent + padded(size * size_of::<u32>());
        let slots_at = shares + padded((size + 1) * size_of::<Share>());
        let origins = slots_at + padded(slots * size_of::<Slot>());
        Self {
            rank: rank as u32,
            ranks: size as u32,
            experts: experts as u32,
            topk: topk as u32,
            hidden: hidden as u32,
            groups: hidden.div_ceil(GROUP) as u32,
            max_tokens: max_tokens as u32,
            max_rows: max_rows as u32,
            first_expert: own.start as u32,
            local_experts: own.len() as u32,
            mark,
            body,
            values,
            half_bytes,
            entries,
            message_bytes,
            starts,
            sent,
            shares,
            slots: slots_at,
            origins,
            routing_bytes: origins + padded(max_rows * size_of::<Origin>()),
        }
    }

    pub fn first_expert_of(&self, rank: usize) -> usize {
        rank * self.experts as usize / self.ranks as usize
    }

    pub fn owner(&self, expert: usize) -> usize {
        ((expert + 1) * self.ranks as usize - 1) / self.experts as usize
    }

    pub fn row_bytes(&self) -> usize {
        2 * self.hidden as usize
    }

    /// Where the tokens start in a message that has so many entries.
    pub fn tokens_after(&self, entries: usize) -> usize {
        self.entries as usize + (entries * size_of::<Entry>()).next_multiple_of(ALIGNMENT)
    }

    /// What a token takes in a message of a call with this form.
    pub fn token_bytes(&self, form: u32) -> usize {
        if form & CARRIES_ROWS == 0 { 0 } else { token_bytes(self.hidden as usize, form & IS_FP8 != 0) }
    }
}

/// As fp8, its scales follow it.
fn token_bytes(hidden: usize, is_fp8: bool) -> usize {
    if is_fp8 { (hidden + hidden.div_ceil(GROUP) * size_of::<f32>()).next_multiple_of(16) } else { 2 * hidden }
}
