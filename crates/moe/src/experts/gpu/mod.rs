//! The experts on a GPU. `kernels/moe/experts.cu` has the algorithm.

pub mod layout;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use oxccl_core::{Result, StreamHandle, ensure, error, log};
use oxccl_gpu::{Allocation, Function, Gpu, Pinned, Program, Succession};

use self::layout::*;
use super::call::{ExpertShape, Grouped, Routed, Weights, bad_id, bad_offsets};

/// A wave that shares a strip has at least this many elements of each row, or adding up would cost more than it saves.
const LEAST_SPLIT_DEPTH: usize = 512;
/// Blocks for each multiprocessor, beyond a tile for each expert, after which they take several tiles each. A call's
/// rows are only a bound, and a block that finds no tile still costs time.
const SPARE_BLOCKS: usize = 16;

pub struct GpuExperts {
    gpu: Gpu,
    shape: ExpertShape,
    program: &'static Program,
    kernels: Kernels,
    /// Calls share the scratch.
    order: Succession,
    /// Freeing it waits for the kernels, so it is dropped before the fault that they may write.
    scratch: Scratch,
    fault: Pinned,
}

struct Kernels {
    sort: Function,
    tile: Function,
    product: Function,
    mix: Function,
}

/// Addresses in one allocation.
struct Scratch {
    _memory: Allocation,
    tiles: u64,
    slot_of_row: u64,
    token_of_row: u64,
    /// Each row between the products, and each slot's result.
    middle: u64,
    results: u64,
}

impl GpuExperts {
    pub fn new(gpu: Gpu, shape: ExpertShape, max_rows: usize) -> Result<Self> {
        let ExpertShape { experts, hidden, inter, dtype } = shape;
        for (name, size) in [("hidden", hidden), ("inter", inter)] {
            ensure!(
                size.is_multiple_of(VECTOR_ELEMENTS),
                InvalidArgument,
                "experts: {name} is {size}, but on a GPU must be a multiple of {VECTOR_ELEMENTS}"
            );
        }
        ensure!(
            experts <= MAX_EXPERTS,
            InvalidArgument,
            "experts: experts is {experts}, but a GPU takes at most {MAX_EXPERTS}"
        );
        let program = crate::kernels::load(gpu, "experts.cu")?;
        let find = |name: &str| program.function(&format!("oxccl_experts_{name}"));
        let kernels = Kernels {
            sort: find("sort")?,
            tile: find("tile")?,
            product: find(&format!("product_{dtype}"))?,
            mix: find(&format!("mix_{dtype}"))?,
        };
        let (scratch, fault) = (Scratch::new(gpu, shape, max_rows)?, Pinned::new(gpu, size_of::<Fault>())?);
        Ok(Self { gpu, shape, program, kernels, order: Succession::new(gpu)?, scratch, fault })
    }

    /// # Safety
    /// The call has passed the checks of `Experts::routed_raw`, whose caller has made its promises.
    pub unsafe fn routed(&mut self, weights: Weights, call: Routed, stream: StreamHandle) -> Result<()> {
        let (ids, route_weights) = (self.reach("ids", call.ids)?, self.reach("route_weights", call.route_weights)?);
        let (tokens, output) = (self.reach("tokens", call.tokens)?, self.reach("output", call.output)?);
        let (tiling, results) = (self.tiling(ids, call.count * call.topk, call.topk, output), self.scratch.results);
        let [gate_up, down] = self.products(weights, &tiling, (tokens, results))?;
        let mixture = Mixture {
            results,
            ids,
            route_weights,
            output,
            tokens: call.count as u32,
            topk: tiling.topk,
            vectors: tiling.vectors,
            experts: tiling.experts,
        };
        let gate_up = self.with_grid(Product { input_rows: tiling.token_of_row, ..gate_up });
        let down = self.with_grid(Product { output_rows: tiling.slot_of_row, ..down });
        let (kernels, threads) = (&self.kernels, self.threads(MIXTURE_THREADS));
        let (one_block, blocks) = (self.one_block(), (call.count * tiling.vectors as usize).div_ceil(threads));
        // SAFETY: the caller's promise. Each kernel gets its own struct, and the scratch holds the call's rows.
        unsafe {
            self.order.queue_raw(stream, || {
                kernels.sort.launch(one_block, &tiling, stream)?;
                [gate_up, down]
                    .iter()
                    .try_for_each(|(grid, product)| kernels.product.launch(*grid, product, stream))?;
                kernels.mix.launch((blocks, threads), &mixture, stream)
            })
        }
    }

    /// # Safety
    /// As for [`Self::routed`].
    pub unsafe fn grouped(&mut self, weights: Weights, call: Grouped, stream: StreamHandle) -> Result<()> {
        let (rows, output) = (self.reach("rows", call.rows)?, self.reach("output", call.output)?);
        let tiling = self.tiling(self.reach("offsets", call.offsets)?, call.count, 1, output);
        let products = self.products(weights, &tiling, (rows, output))?.map(|product| self.with_grid(product));
        let (kernels, one_block) = (&self.kernels, self.one_block());
        // SAFETY: as above.
        unsafe {
            self.order.queue_raw(stream, || {
                kernels.tile.launch(one_block, &tiling, stream)?;
                products.iter().try_for_each(|(grid, product)| kernels.product.launch(*grid, product, stream))
            })
        }
    }

    pub fn check(&self) -> Result<()> {
        // SAFETY: the memory has that size and lives as long as `self`, and all fields are atomic.
        let fault = unsafe { &*self.fault.as_ptr().cast::<Fault>() };
        // Pairs with the release in the kernels' `report`.
        let kind = fault.kind.load(Acquire);
        if kind == NO_FAULT {
            return Ok(());
        }
        let (index, [first, second]) =
            (fault.index.load(Relaxed) as usize, fault.values.each_ref().map(|value| value.load(Relaxed)));
        let rows = fault.rows.load(Relaxed) as usize;
        // Pairs with the acquire there.
        fault.kind.store(NO_FAULT, Release);
        let cause = match kind {
            BAD_ID => bad_id(index, first as usize, second as i64, self.shape.experts),
            _ => bad_offsets(index, first as i32, second as i32, rows),
        };
        Err(error!(InvalidArgument, "an earlier call gave NaNs: {cause}"))
    }

    fn reach<T>(&self, name: &str, pointer: *const T) -> Result<u64> {
        let is_known = self.gpu.knows_or_knew(pointer as u64)?;
        ensure!(is_known, InvalidArgument, "experts: {name} is pageable host memory, which a GPU cannot reach");
        Ok(pointer as u64)
    }

    fn threads(&self, wanted: usize) -> usize {
        wanted.min(self.program.threads_per_block)
    }

    fn one_block(&self) -> (usize, usize) {
        (1, self.threads(TILING_THREADS))
    }

    fn tiling(&self, routing: u64, rows: usize, topk: usize, output: u64) -> Tiling {
        let Scratch { tiles, slot_of_row, token_of_row, .. } = self.scratch;
        Tiling {
            routing,
            tiles,
            slot_of_row,
            token_of_row,
            fault: self.fault.address(),
            output,
            vectors: (self.shape.hidden / VECTOR_ELEMENTS) as u32,
            rows: rows as u32,
            topk: topk as u32,
            experts: self.shape.experts as u32,
            most_tiles: most_tiles(self.shape.experts, rows) as u32,
        }
    }

    /// The gate and up product, and the down product.
    fn products(&self, weights: Weights, tiling: &Tiling, (input, output): (u64, u64)) -> Result<[Product; 2]> {
        let (hidden, inter, middle) = (self.shape.hidden as u32, self.shape.inter as u32, self.scratch.middle);
        let (gate_up, down) = (self.reach("gate_up", weights.gate_up)?, self.reach("down", weights.down)?);
        let both = Product { tiles: tiling.tiles, most_tiles: tiling.most_tiles, ..Product::default() };
        Ok([
            Product { weights: gate_up, input, output: middle, width: inter, depth: hidden, is_gated: 1, ..both },
            Product { weights: down, input: middle, output, width: hidden, depth: inter, ..both },
        ])
    }

    /// Its blocks and threads, and the product with its work dealt out to them.
    fn with_grid(&self, product: Product) -> ((usize, usize), Product) {
        let splits = 1 << (product.depth as usize / LEAST_SPLIT_DEPTH).clamp(1, BLOCK_WAVES).ilog2();
        let blocks_per_tile =
            (product.width as usize).div_ceil(BLOCK_WAVES / splits * (STRIP_ROWS >> product.is_gated));
        let spare_tiles = (SPARE_BLOCKS * self.program.multiprocessors).div_ceil(blocks_per_tile);
        let grid_tiles = (self.shape.experts + spare_tiles).min(product.most_tiles as usize);
        let product = Product {
            splits: splits as u32,
            blocks_per_tile: blocks_per_tile as u32,
            grid_tiles: grid_tiles as u32,
            ..product
        };
        ((grid_tiles * blocks_per_tile, BLOCK_WAVES * self.program.wave), product)
    }
}

impl Drop for GpuExperts {
    fn drop(&mut self) {
        if let Err(error) = self.check() {
            log::warn(format_args!("{error}"));
        }
    }
}

impl Scratch {
    fn new(gpu: Gpu, shape: ExpertShape, rows: usize) -> Result<Self> {
        const ALIGNMENT: usize = 256;
        let mut bytes = 0;
        let offsets = [
            most_tiles(shape.experts, rows) * size_of::<Tile>(),
            rows * size_of::<u32>(),
            rows * size_of::<u32>(),
            rows * shape.inter * shape.dtype.size(),
            rows * shape.hidden * shape.dtype.size(),
        ]
        .map(|part| {
            let start = bytes;
            bytes = part.next_multiple_of(ALIGNMENT).saturating_add(start).min(isize::MAX as usize);
            start as u64
        });
        let memory = Allocation::private(gpu, bytes)?;
        let [tiles, slot_of_row, token_of_row, middle, results] = offsets.map(|offset| memory.address + offset);
        Ok(Self { _memory: memory, tiles, slot_of_row, token_of_row, middle, results })
    }
}

/// Each expert's last tile may have a single row.
fn most_tiles(experts: usize, rows: usize) -> usize {
    let used = experts.min(rows);
    used + (rows - used) / TILE_ROWS
}
