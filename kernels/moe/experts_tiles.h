// Cuts a call's rows into *tiles*, each of at most kTileRows rows of one expert. One block does it.
//
// Counters deal out the places, so the order of the experts, and of an expert's rows, may change from run to run. No
// result does: a row's sums do not depend on its place.
#pragma once

#include "experts_layout.h"
#include "experts_platform.h"

// The first stays until the host has taken it.
DEVICE void report(const Tiling& tiling, u32 kind, u32 index, i64 first, i64 second) {
  Fault* fault = (Fault*)tiling.fault;
  // Pairs with the host's release, once it has read the last.
  if (load_acquire(&fault->kind) != kNoFault) return;
  fault->index = index;
  fault->rows = tiling.rows;
  fault->values[0] = first;
  fault->values[1] = second;
  // Pairs with the acquire in `GpuExperts::check`.
  store_release(&fault->kind, kind);
}

DEVICE void add_tiles(const Tiling& tiling, u32& tiles, u32 expert, u32 first_row, u32 rows) {
  Tile* next = (Tile*)tiling.tiles + add_in_block(tiles, (rows + kTileRows - 1) / kTileRows);
  for (u32 done = 0; done < rows; done += kTileRows) {
    *next++ = {expert, first_row + done, least(rows - done, kTileRows)};
  }
}

// The grids are made for the most tiles that there could be.
DEVICE void empty_the_rest(const Tiling& tiling, u32 tiles) {
  for (u32 nth = tiles + threadIdx.x; nth < tiling.most_tiles; nth += blockDim.x) ((Tile*)tiling.tiles)[nth] = {};
}

DEVICE bool is_bad(i64 id, u32 experts) { return id < -1 || id >= experts; }

// Gives each slot that names an expert a row, beside the expert's others.
DEVICE void sort_slots(const Tiling& tiling) {
  // First each expert's count of rows, and then its next free row.
  __shared__ u32 counters[kMaxExperts], rows, tiles;
  const i64* ids = (const i64*)tiling.routing;
  for (u32 expert = threadIdx.x; expert < tiling.experts; expert += blockDim.x) counters[expert] = 0;
  if (threadIdx.x == 0) rows = tiles = 0;
  __syncthreads();

  bool has_bad = false;
  for (u32 slot = threadIdx.x; slot < tiling.rows; slot += blockDim.x) {
    const i64 id = ids[slot];
    has_bad |= is_bad(id, tiling.experts);
    if (u64(id) < tiling.experts) add_in_block(counters[id], 1);
  }
  if (__syncthreads_or(has_bad) && threadIdx.x == 0) {
    u32 slot = 0;
    while (slot + 1 < tiling.rows && !is_bad(ids[slot], tiling.experts)) ++slot;
    report(tiling, kBadId, slot / tiling.topk, slot % tiling.topk, ids[slot]);
  }

  for (u32 expert = threadIdx.x; expert < tiling.experts; expert += blockDim.x) {
    const u32 count = counters[expert];
    counters[expert] = add_in_block(rows, count);
    add_tiles(tiling, tiles, expert, counters[expert], count);
  }
  __syncthreads();

  for (u32 slot = threadIdx.x; slot < tiling.rows; slot += blockDim.x) {
    const u64 id = ids[slot];
    if (id >= tiling.experts) continue;
    const u32 row = add_in_block(counters[id], 1);
    ((u32*)tiling.slot_of_row)[row] = slot;
    ((u32*)tiling.token_of_row)[row] = slot / tiling.topk;
  }
  empty_the_rest(tiling, tiles);
}

// For rows that are grouped already. With any bad offset there are no tiles, and all of the output is NaNs.
DEVICE void tile_groups(const Tiling& tiling) {
  __shared__ u32 tiles;
  const i32* offsets = (const i32*)tiling.routing;
  const auto is_range = [&](u32 expert) {
    return 0 <= offsets[expert] && offsets[expert] <= offsets[expert + 1] && u32(offsets[expert + 1]) <= tiling.rows;
  };
  if (threadIdx.x == 0) tiles = 0;
  bool has_bad = false;
  for (u32 expert = threadIdx.x; expert < tiling.experts; expert += blockDim.x) has_bad |= !is_range(expert);
  if (!__syncthreads_or(has_bad)) {
    for (u32 expert = threadIdx.x; expert < tiling.experts; expert += blockDim.x) {
      add_tiles(tiling, tiles, expert, offsets[expert], offsets[expert + 1] - offsets[expert]);
    }
  } else {
    u32 expert = 0;
    while (expert + 1 < tiling.experts && is_range(expert)) ++expert;
    if (threadIdx.x == 0) report(tiling, kBadOffsets, expert, offsets[expert], offsets[expert + 1]);
    for (u64 nth = threadIdx.x; nth < u64(tiling.rows) * tiling.vectors; nth += blockDim.x) {
      ((Vector*)tiling.output)[nth] = {{~0u, ~0u, ~0u, ~0u}};
    }
  }
  __syncthreads();
  empty_the_rest(tiling, tiles);
}
