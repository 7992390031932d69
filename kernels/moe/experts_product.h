// One of the experts' two products: for each tile, its rows times the transpose of its expert's weights.
//
// The runs of a long row are dealt to several *splits*, whose sums are then added in order. Both ways of running a tile
// keep to that, so a row's bits do not depend on the other rows.
//
// - With few rows the time is that of reading the weights, so all of the GPU must be loading. Each split of a strip has
//   a wave of its own, which reads its tokens through the caches and meets no barrier.
// - With many rows that would read more of tokens than of weights. A wave takes a strip's splits in turn, and the
//   block's waves share each chunk of the tokens.
#pragma once

#include "experts_output.h"

constexpr u32 kFewRows = 32;
constexpr u32 kChunkVectors = kChunkElements / kVectorElements;
constexpr u32 kRunElements = 2 * kChunkElements;

// The chunk of the same split that follows the one at `at`.
DEVICE u32 next_chunk(const Product& product, u32 at) {
  at += kChunkElements;
  return at % kRunElements ? at : at + (product.splits - 1) * kRunElements;
}

// The input's row for a tile's nth. Those past its last repeat that.
DEVICE u32 input_row(const Product& product, const Tile& tile, u32 nth) {
  const u32 row = tile.first_row + least(nth, tile.rows - 1);
  return product.input_rows ? ((const u32*)product.input_rows)[row] : row;
}

template <class Element, u32 kTokens>
DEVICE void run_few_rows(const Product& product, const Tile& tile, u32 block, Rounds& rounds) {
  constexpr u32 kGroups = Sums<kTokens>::kGroups;
  // The chunks that are in flight together, if the registers hold two.
  constexpr u32 kAtOnce = sizeof(WeightChunk) <= 128 ? 2 : 1;
  const u32 part = block * kBlockWaves + own_wave();
  const Strip strip(product, tile.expert, part / product.splits);
  const u16* starts[kGroups];
  UNROLL for (u32 group = 0; group < kGroups; ++group) {
    const u32 row = input_row(product, tile, group * Unit::kColumns + Unit::tokens_of(own_lane(), 0).row);
    starts[group] = (const u16*)product.input + u64(row) * product.depth;
  }
  const auto load_tokens = [&](Vector(&tokens)[kGroups][Unit::kTokenVectors], u32 at, u32 step) {
    UNROLL for (u32 nth = 0; nth < Unit::kTokenVectors; ++nth) {
      const u32 column = at + Unit::tokens_of(own_lane(), nth).column, further = step * Unit::kDepth;
      UNROLL for (u32 group = 0; group < kGroups; ++group) {
        tokens[group][nth] = load_cached(starts[group] + column + further, column + further < product.depth);
      }
    }
  };

  Sums<kTokens> sums;
  NO_UNROLL for (u32 at = part % product.splits * kRunElements; at < product.depth;) {
    WeightChunk weights[kAtOnce];
    Vector tokens[kAtOnce][kChunkSteps][kGroups][Unit::kTokenVectors];
    UNROLL for (u32 chunk = 0; chunk < kAtOnce; ++chunk, at = next_chunk(product, at)) {
      weights[chunk] = strip.load(at, product.depth);
      UNROLL for (u32 step = 0; step < kChunkSteps; ++step) load_tokens(tokens[chunk][step], at, step);
    }
    UNROLL for (u32 chunk = 0; chunk < kAtOnce; ++chunk) {
      UNROLL for (u32 step = 0; step < kChunkSteps; ++step) {
        UNROLL for (u32 group = 0; group < kGroups; ++group) {
          sums.template add_step<Element>(group, weights[chunk], step, tokens[chunk][step][group]);
        }
      }
    }
  }
  write_sums<Element>(product, tile, block, product.splits, sums, rounds);
}

// One chunk of each of a tile's rows, in shared memory.
template <u32 kTokens>
struct TokenChunk {
  Vector vectors[kTokens][kChunkVectors];

  // Each row has its own order, which spreads any unit's reads over the banks.
  DEVICE Vector& at(u32 row, u32 nth) { return vectors[row][nth ^ (row % 2 * 4 + row / 2 % 4)]; }

  // Rows from `rows` on are passed over in batches, so a few may be multiplied. Their sums are dropped.
  template <class Element>
  DEVICE void multiply(Sums<kTokens>& sums, const WeightChunk& weights, u32 rows) {
    constexpr u32 kBatch = kTokens % 32 ? 16 : 32;
    UNROLL for (u32 first = 0; first < kTokens; first += kBatch) {
      if (first >= rows) break;
      UNROLL for (u32 step = 0; step < kChunkSteps; ++step) {
        UNROLL for (u32 row = first; row < first + kBatch; row += Unit::kColumns) {
          Vector tokens[Unit::kTokenVectors];
          UNROLL for (u32 nth = 0; nth < Unit::kTokenVectors; ++nth) {
            const Spot spot = Unit::tokens_of(own_lane(), nth);
            tokens[nth] = at(row + spot.row, (step * Unit::kDepth + spot.column) / kVectorElements);
          }
          sums.template add_step<Element>(row / Unit::kColumns, weights, step, tokens);
        }
      }
    }
  }
};

template <class Element, u32 kTokens>
DEVICE void run_many_rows(const Product& product, const Tile& tile, u32 block, Rounds& rounds) {
  // They take turns, since slower waves may still be reading the last.
  __shared__ TokenChunk<kTokens> chunks[2];
  // A thread fetches the same vector of every kApart-th row.
  constexpr u32 kApart = kBlockThreads / kChunkVectors, kFetches = kTokens / kApart;
  const u32 own_row = threadIdx.x / kChunkVectors, own_vector = threadIdx.x % kChunkVectors, depth = product.depth;
  const Strip strip(product, tile.expert, block * kBlockWaves + own_wave());
  u32 rows[kFetches], turn = 0;
  UNROLL for (u32 nth = 0; nth < kFetches; ++nth) rows[nth] = input_row(product, tile, nth * kApart + own_row);

  WeightChunk next_weights;
  Delivery deliveries[kFetches];
  const auto place = [&](u32 nth) -> Vector& { return chunks[turn].at(nth * kApart + own_row, own_vector); };
  const auto fetch = [&](u32 at) {
    const u32 column = at + own_vector * kVectorElements;
    const u16* start = (const u16*)product.input + least(column, depth - kVectorElements);
    UNROLL for (u32 nth = 0; nth < kFetches; ++nth) {
      if (nth * kApart < tile.rows) deliveries[nth].start(place(nth), start + u64(rows[nth]) * depth, column < depth);
    }
    next_weights = strip.load(at, depth);
  };

  // Where the registers do not hold these too, little is lost: they are used once for each split.
  Sums<kTokens> totals;
  fetch(0);
  NO_UNROLL for (u32 split = 0; split < product.splits; ++split) {
    const u32 next_split = split + 1 < product.splits ? (split + 1) * kRunElements : depth;
    Sums<kTokens> sums;
    NO_UNROLL for (u32 at = split * kRunElements; at < depth;) {
      UNROLL for (u32 nth = 0; nth < kFetches; ++nth) deliveries[nth].finish(place(nth));
      const WeightChunk weights = next_weights;
      __syncthreads();
      turn ^= 1;
      at = next_chunk(product, at);
      if (const u32 next = at < depth ? at : next_split; next < depth) fetch(next);
      chunks[turn ^ 1].template multiply<Element>(sums, weights, tile.rows);
    }
    totals.add(sums);
  }
  write_sums<Element>(product, tile, block, 1, totals, rounds);
}

// The tile has at most kWidest rows.
template <class Element, u32 kWidest>
DEVICE void run_tile(const Product& product, const Tile& tile, u32 block, Rounds& rounds) {
  if constexpr (kWidest > kFewRows) {
    if (tile.rows <= kFewRows) return run_tile<Element, kFewRows>(product, tile, block, rounds);
    // The grid is made for few rows, which need more blocks.
    if (block * kBlockWaves * columns_of_strip(product) >= product.width) return;
    run_many_rows<Element, kWidest>(product, tile, block, rounds);
  } else {
    if constexpr (kWidest > kRound) {
      if (tile.rows <= kRound) return run_few_rows<Element, kRound>(product, tile, block, rounds);
    }
    run_few_rows<Element, kWidest>(product, tile, block, rounds);
  }
}

template <class Element>
DEVICE void run_product(const Product& product) {
  __shared__ Rounds rounds;
  // An expert's tiles are neighbours, so that they run together and share its weights in the cache.
  NO_UNROLL for (u32 nth = blockIdx.x / product.blocks_per_tile; nth < product.most_tiles; nth += product.grid_tiles) {
    const Tile tile = ((const Tile*)product.tiles)[nth];
    if (tile.rows == 0) return;
    NO_UNROLL for (u32 done = 0; done < tile.rows; done += Unit::kWidest) {
      const Tile part = {tile.expert, tile.first_row + done, least(tile.rows - done, Unit::kWidest)};
      run_tile<Element, Unit::kWidest>(product, part, blockIdx.x % product.blocks_per_tile, rounds);
      if (Unit::kWidest == kTileRows) break;
    }
  }
}
