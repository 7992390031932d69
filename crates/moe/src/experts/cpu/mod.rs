//! The experts on the CPU.
//!
//! Rows are sorted by expert and cut into *blocks*. A first pass gives every row its middle, and a second its result.
//! In each, threads take *tasks*: one block times some hundred rows of its expert's weights. A result's bits depend
//! only on its own row and the weights, and not on which rows or threads it meets.

mod lanes;
mod product;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{slice, thread};

use oxccl_core::{Result, Settings, error};
use oxccl_reduce::DefaultFloatMode;

use self::product::{Kernels, Matrix, Room};
use super::call::{ExpertShape, Grouped, Routed, Weights, bad_id, bad_offsets};

/// Of a block. Widened, they stay in the last cache.
const BLOCK_ROWS: usize = 96;
/// The results that a task makes of each row. It widens its rows first, which this makes up for.
const TASK_COLUMNS: usize = 384;
/// A thread's start is worth it for this many weights.
const THREAD_WEIGHTS: usize = 1 << 20;

pub struct CpuExperts {
    shape: ExpertShape,
    kernels: &'static Kernels,
    pub threads: usize,
    rooms: Vec<Room>,
    middles: Vec<u16>,
    results: Vec<u16>,
}

/// Rows of one expert, by their places in the sorted order.
struct Block {
    expert: usize,
    rows: Range<usize>,
}

/// An address that threads share. They write to different elements.
#[derive(Clone, Copy)]
struct Shared(*mut u16);

// SAFETY: it is only an address, and its users answer for their accesses.
unsafe impl Sync for Shared {}

impl Shared {
    fn new(pointer: *const u8) -> Self {
        Self(pointer.cast_mut().cast())
    }

    fn at(&self, index: usize) -> *mut u16 {
        self.0.wrapping_add(index)
    }
}

impl CpuExperts {
    pub fn new(shape: ExpertShape) -> Result<Self> {
        let kernels = lanes::kernels(Settings::from_env()?.simd, shape.dtype)?;
        Ok(Self { shape, kernels, threads: 1, rooms: Vec::new(), middles: Vec::new(), results: Vec::new() })
    }

    /// # Safety
    /// The call's buffers are aligned, and the caller's to use.
    pub unsafe fn routed(&mut self, weights: Weights, call: Routed) -> Result<()> {
        let (ExpertShape { experts, hidden, .. }, Routed { count, topk, .. }) = (self.shape, call);
        // SAFETY: the caller's promise.
        let ids = unsafe { slice::from_raw_parts(call.ids, count * topk) };
        let mut order = Vec::new();
        for (slot, &id) in ids.iter().enumerate().filter(|(_, id)| **id != -1) {
            let expert = usize::try_from(id).ok().filter(|&expert| expert < experts);
            order.push((expert.ok_or_else(|| bad_id(slot / topk, slot % topk, id, experts))?, slot));
        }
        order.sort_unstable();
        let (mut blocks, mut places, mut first) = (Vec::new(), vec![None; ids.len()], 0);
        for group in order.chunk_by(|one, other| one.0 == other.0) {
            cut(group[0].0, first..first + group.len(), &mut blocks);
            first += group.len();
        }
        order.iter().enumerate().for_each(|(row, &(_, slot))| places[slot] = Some(row));

        let (tokens, results) = (Shared::new(call.tokens), grow(&mut self.results, order.len() * hidden)?);
        // SAFETY: the rows are the call's tokens, and there is a result for each.
        unsafe { self.run(weights, &blocks, &|row| tokens.at(order[row].1 / topk * hidden), results)? };

        let (_mode, mut terms) = (DefaultFloatMode::enter(), Vec::new());
        for (token, places) in places.chunks(topk).enumerate() {
            terms.clear();
            // SAFETY: the caller's promise, and every place has its result by now.
            unsafe {
                for (slot, row) in places.iter().enumerate().filter_map(|(slot, row)| Some((slot, (*row)?))) {
                    terms.push((*call.route_weights.add(token * topk + slot), results.at(row * hidden).cast_const()));
                }
                (self.kernels.weighted_sum)(&terms, call.output.cast::<u16>().add(token * hidden), hidden);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::routed`].
    pub unsafe fn grouped(&mut self, weights: Weights, call: Grouped) -> Result<()> {
        // SAFETY: the caller's promise.
        let offsets = unsafe { slice::from_raw_parts(call.offsets, self.shape.experts + 1) };
        let mut blocks = Vec::new();
        for (expert, (&from, &to)) in offsets.iter().zip(&offsets[1..]).enumerate() {
            if from < 0 || to < from || to as usize > call.count {
                return Err(bad_offsets(expert, from, to, call.count));
            }
            cut(expert, from as usize..to as usize, &mut blocks);
        }
        let (rows, hidden) = (Shared::new(call.rows), self.shape.hidden);
        // SAFETY: the caller's promise, and the blocks lie within the buffers.
        unsafe { self.run(weights, &blocks, &|row| rows.at(row * hidden), Shared::new(call.output)) }
    }

    /// # Safety
    /// The blocks ascend. For their rows, `input` gives a token, and `results` has a row that may be that token.
    unsafe fn run(
        &mut self,
        weights: Weights,
        blocks: &[Block],
        input: &(dyn Fn(usize) -> *mut u16 + Sync),
        results: Shared,
    ) -> Result<()> {
        let (ExpertShape { hidden, inter, .. }, kernels) = (self.shape, self.kernels);
        let middles = grow(&mut self.middles, blocks.last().map_or(0, |block| block.rows.end) * inter)?;
        let (gate_up, down) = (Shared::new(weights.gate_up), Shared::new(weights.down));
        // SAFETY: the caller's promise, and no two tasks have the same rows and columns.
        self.share(blocks, inter, &|room, block, columns| unsafe {
            room.load(kernels, block.rows.clone().map(input), hidden);
            let [gate, up] = [0, inter].map(|first| Matrix {
                start: gate_up.at((block.expert * 2 * inter + first + columns.start) * hidden),
                rows: columns.len(),
            });
            let (gates, ups) = room.multiply(kernels, &[gate, up]).split_at_mut(block.rows.len() * columns.len());
            gates.iter_mut().zip(ups).for_each(|(gate, up)| *gate = *gate / (1.0 + (-*gate).exp()) * *up);
            for (row, values) in block.rows.clone().zip(gates.chunks(columns.len())) {
                (kernels.narrow)(values, middles.at(row * inter + columns.start));
            }
        });
        // SAFETY: the same, and the first pass has read all the tokens.
        self.share(blocks, hidden, &|room, block, columns| unsafe {
            room.load(kernels, block.rows.clone().map(|row| middles.at(row * inter)), inter);
            let down = Matrix { start: down.at((block.expert * hidden + columns.start) * inter), rows: columns.len() };
            for (row, values) in block.rows.clone().zip(room.multiply(kernels, &[down]).chunks(columns.len())) {
                (kernels.narrow)(values, results.at(row * hidden + columns.start));
            }
        });
        Ok(())
    }

    /// Runs `task` for every block and every part of `columns`.
    fn share(&mut self, blocks: &[Block], columns: usize, task: &(dyn Fn(&mut Room, &Block, Range<usize>) + Sync)) {
        let worth = (blocks.len().saturating_mul(self.shape.hidden * self.shape.inter) / THREAD_WEIGHTS).max(1);
        let threads = self.threads.min(worth);
        // A lone token has few blocks, and every thread should get some tasks.
        let width = (blocks.len() * columns / (4 * threads)).clamp(1, TASK_COLUMNS).next_multiple_of(product::PANEL);
        let (parts, taken) = (columns.div_ceil(width), AtomicUsize::new(0));
        let work = |room: &mut Room| {
            let _mode = DefaultFloatMode::enter();
            loop {
                let nth = taken.fetch_add(1, Ordering::Relaxed);
                let (Some(block), first) = (blocks.get(nth / parts), nth % parts * width) else { break };
                task(room, block, first..columns.min(first + width));
            }
        };
        self.rooms.resize_with(self.rooms.len().max(threads), Room::default);
        let (own, others) = self.rooms[..threads].split_at_mut(1);
        thread::scope(|scope| {
            // A thread that cannot start leaves its tasks to the others.
            others.iter_mut().for_each(|room| drop(thread::Builder::new().spawn_scoped(scope, || work(room))));
            work(&mut own[0]);
        });
    }
}

/// Cuts an expert's rows into blocks of about one size.
fn cut(expert: usize, rows: Range<usize>, blocks: &mut Vec<Block>) {
    let count = rows.len().div_ceil(BLOCK_ROWS);
    let edge = |nth| rows.start + rows.len() * nth / count;
    blocks.extend((0..count).map(|nth| Block { expert, rows: edge(nth)..edge(nth + 1) }));
}

fn grow(scratch: &mut Vec<u16>, len: usize) -> Result<Shared> {
    let more = len.saturating_sub(scratch.len());
    scratch.try_reserve_exact(more).map_err(|_| error!(System, "experts: cannot allocate {} bytes", 2 * len))?;
    scratch.resize(scratch.len() + more, 0);
    Ok(Shared(scratch.as_mut_ptr()))
}
