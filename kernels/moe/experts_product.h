// One of the experts' two products: for each tile, its rows times the transpose of its expert's weights.
//
// With few rows to an expert, the time is that of reading the weights. So they go from memory straight to the registers
// of the one wave that needs them, several *chunks* ahead of their use, and the main loop has no barrier. A wave takes a
// *strip* of 32 rows of weights: for the first product, 16 gate rows and their up rows. Tokens come through the caches.
//
// Where an expert has too few strips to fill a GPU, the chunks of a strip are dealt to `splits` waves in turn, whose sums
// are then added in order. That depends on the weights' shape alone, so a row's bits do not depend on the other rows.
#pragma once

#include "experts_layout.h"
#include "experts_platform.h"
#include "matrix.h"

constexpr u32 kHalves = kStripRows / kUnitRows;
constexpr u32 kChunkSteps = kChunkElements / Unit::kDepth;
// The tokens whose sums pass through shared memory at a time.
constexpr u32 kRound = Unit::kWidest < 16 ? Unit::kWidest : 16;

// The padding spreads the tokens over the banks.
typedef float Partials[kProductWaves][kRound][kStripRows + 4];

// What a block does: some rows of one expert, by the strips from `first_strip` on.
struct Job {
  u32 expert, first_row, rows, first_strip;
};

// One wave's sums for up to kTokens rows.
template <class Element, u32 kTokens>
struct Strip {
  static constexpr u32 kGroups = kTokens / Unit::kColumns;
  typedef Vector Weights[kHalves][Unit::kWeightVectors];
  typedef Vector Tokens[kGroups][Unit::kTokenVectors];

  // The chunks that are in flight together, and whether their tokens are too. That is what the registers hold.
  static constexpr u32 kInFlight = kTokens <= 32 && sizeof(Weights) * kChunkSteps <= 128 ? 2 : 1;
  static constexpr bool kFetchesTokens = kTokens <= 16;

  struct Chunk {
    Weights weights[kChunkSteps];
    Tokens tokens[kChunkSteps];
  };

  const u32 lane;
  // Where this lane's vectors of the first step are. Rows past the end repeat the last, and their sums are dropped.
  const u16* weight_starts[kHalves][Unit::kWeightVectors];
  const u16* token_starts[kGroups];
  float sums[kHalves][kGroups][Unit::kSums] = {};

  DEVICE Strip(const Product& product, const Job& job, u32 strip) : lane(threadIdx.x % Unit::kLanes) {
    const u32 width = product.width, depth = product.depth;
    const u16* weights = (const u16*)product.weights + u64(job.expert) * (width << product.is_gated) * depth;
    UNROLL for (u32 half = 0; half < kHalves; ++half) {
      UNROLL for (u32 nth = 0; nth < Unit::kWeightVectors; ++nth) {
        const Spot spot = Unit::weights_of(lane, nth);
        const u32 row = product.is_gated ? least(strip * kUnitRows + spot.row, width - 1) + half * width
                                         : least(strip * kStripRows + half * kUnitRows + spot.row, width - 1);
        weight_starts[half][nth] = weights + u64(row) * depth + spot.column;
      }
    }
    UNROLL for (u32 group = 0; group < kGroups; ++group) {
      u32 row = job.first_row + least(group * Unit::kColumns + Unit::tokens_of(lane, 0).row, job.rows - 1);
      if (product.input_rows) row = ((const u32*)product.input_rows)[row];
      token_starts[group] = (const u16*)product.input + u64(row) * depth + Unit::tokens_of(lane, 0).column;
    }
  }

  // Elements from `end` on are zeros.
  DEVICE void load(Weights& weights, u32 at, u32 end = ~0u) const {
    UNROLL for (u32 half = 0; half < kHalves; ++half) {
      UNROLL for (u32 nth = 0; nth < Unit::kWeightVectors; ++nth) {
        const bool is_there = end == ~0u || at + Unit::weights_of(lane, nth).column < end;
        weights[half][nth] = is_there ? load_once(weight_starts[half][nth] + at) : Vector{};
      }
    }
  }

  DEVICE void load_tokens(Tokens& tokens, u32 at, u32 end = ~0u) const {
    UNROLL for (u32 group = 0; group < kGroups; ++group) {
      UNROLL for (u32 nth = 0; nth < Unit::kTokenVectors; ++nth) {
        const u32 column = Unit::tokens_of(lane, nth).column, further = column - Unit::tokens_of(lane, 0).column;
        const bool is_there = end == ~0u || at + column < end;
        tokens[group][nth] = is_there ? load_shared_by_waves(token_starts[group] + at + further) : Vector{};
      }
    }
  }

  DEVICE void step(const Weights& weights, const Tokens& tokens) {
    UNROLL for (u32 group = 0; group < kGroups; ++group) {
      UNROLL for (u32 half = 0; half < kHalves; ++half) {
        Unit::step<Element>(sums[half][group], weights[half], tokens[group]);
      }
    }
  }

  DEVICE void fetch(Chunk& chunk, u32 at) const {
    UNROLL for (u32 nth = 0; nth < kChunkSteps; ++nth) load(chunk.weights[nth], at + nth * Unit::kDepth);
    if (kFetchesTokens) {
      UNROLL for (u32 nth = 0; nth < kChunkSteps; ++nth) load_tokens(chunk.tokens[nth], at + nth * Unit::kDepth);
    }
  }

  DEVICE void use(Chunk& chunk, u32 at) {
    if (!kFetchesTokens) {
      UNROLL for (u32 nth = 0; nth < kChunkSteps; ++nth) load_tokens(chunk.tokens[nth], at + nth * Unit::kDepth);
    }
    UNROLL for (u32 nth = 0; nth < kChunkSteps; ++nth) step(chunk.weights[nth], chunk.tokens[nth]);
  }

  DEVICE void multiply(u32 depth, u32 split, u32 splits) {
    const u32 whole = depth / kChunkElements * kChunkElements, stride = splits * kChunkElements;
    NO_UNROLL for (u32 at = split * kChunkElements; at < whole; at += kInFlight * stride) {
      Chunk chunks[kInFlight] = {};
      UNROLL for (u32 nth = 0; nth < kInFlight; ++nth) {
        if (at + nth * stride < whole) fetch(chunks[nth], at + nth * stride);
      }
      UNROLL for (u32 nth = 0; nth < kInFlight; ++nth) {
        if (at + nth * stride < whole) use(chunks[nth], at + nth * stride);
      }
    }
    NO_UNROLL for (u32 at = whole; at < depth && split == splits - 1; at += Unit::kDepth) {
      Weights weights;
      Tokens tokens;
      load(weights, at, depth);
      load_tokens(tokens, at, depth);
      step(weights, tokens);
    }
  }

  // Those of one round of tokens.
  DEVICE void share(float (&partials)[kRound][kStripRows + 4], u32 round) const {
    constexpr u32 kRoundGroups = (kTokens < kRound ? kTokens : kRound) / Unit::kColumns;
    UNROLL for (u32 group = 0; group < kGroups; ++group) {
      if (group / kRoundGroups != round) continue;
      UNROLL for (u32 half = 0; half < kHalves; ++half) {
        UNROLL for (u32 nth = 0; nth < Unit::kSums; ++nth) {
          const Spot spot = Unit::sum_of(lane, nth);
          partials[group % kRoundGroups * Unit::kColumns + spot.column][half * kUnitRows + spot.row] = sums[half][group][nth];
        }
      }
    }
  }
};

// It goes to zero from below, where the exponential becomes infinite.
DEVICE float silu(float value) { return value / (1 + power_of_two(-1.44269504f * value)); }

// Adds up the splits of `rows` rows from `first_row` on, and writes them. A thread takes two neighbouring columns.
template <class Element>
DEVICE void write_round(const Product& product, const Partials& partials, u32 first_strip, u32 first_row, u32 rows) {
  const u32 splits = product.splits, strips = blockDim.x / Unit::kLanes / splits;
  const u32 strip_columns = kStripRows >> product.is_gated, pairs = strips * strip_columns / 2;
  NO_UNROLL for (u32 item = threadIdx.x; item < rows * pairs; item += blockDim.x) {
    const u32 token = item / pairs, in_block = item % pairs * 2, column = first_strip * strip_columns + in_block;
    if (column >= product.width) continue;
    const u32 first_wave = in_block / strip_columns * splits, in_strip = in_block % strip_columns;
    const auto total = [&](u32 row) {
      float sum = partials[first_wave][token][row];
      NO_UNROLL for (u32 split = 1; split < splits; ++split) sum += partials[first_wave + split][token][row];
      return sum;
    };
    float pair[2];
    UNROLL for (u32 nth = 0; nth < 2; ++nth) {
      pair[nth] = total(in_strip + nth);
      if (product.is_gated) pair[nth] = silu(pair[nth]) * total(kUnitRows + in_strip + nth);
    }
    const u32 row = product.output_rows ? ((const u32*)product.output_rows)[first_row + token] : first_row + token;
    *(u32*)((u16*)product.output + u64(row) * product.width + column) = narrow_pair<Element>(pair[0], pair[1]);
  }
}

template <class Element, u32 kTokens>
DEVICE void run_job(const Product& product, const Job& job, Partials& partials) {
  const u32 wave = uniform(threadIdx.x / Unit::kLanes), strip = job.first_strip + wave / product.splits;
  Strip<Element, kTokens> own(product, job, strip);
  if (strip * (kStripRows >> product.is_gated) < product.width) own.multiply(product.depth, wave % product.splits, product.splits);
  NO_UNROLL for (u32 first = 0; first < job.rows; first += kRound) {
    own.share(partials[wave], first / kRound);
    __syncthreads();
    write_round<Element>(product, partials, job.first_strip, job.first_row + first, least(job.rows - first, kRound));
    __syncthreads();
  }
}

template <class Element>
DEVICE void run_product(const Product& product) {
  __shared__ Partials partials;
  const u32 first_strip = blockIdx.x % product.blocks_per_tile * (blockDim.x / Unit::kLanes / product.splits);
  // An expert's tiles are neighbours, so that they run together and share its weights in the cache.
  NO_UNROLL for (u32 nth = blockIdx.x / product.blocks_per_tile; nth < product.most_tiles; nth += product.grid_tiles) {
    const Tile tile = ((const Tile*)product.tiles)[nth];
    if (tile.rows == 0) return;
    const Job job = {tile.expert, tile.first_row, tile.rows, first_strip};
    if constexpr (Unit::kWidest == kTileRows) {
      if (tile.rows > 32) run_job<Element, 64>(product, job, partials);
      else if (tile.rows > 16) run_job<Element, 32>(product, job, partials);
      else run_job<Element, 16>(product, job, partials);
    } else {
      NO_UNROLL for (u32 first = 0; first < tile.rows; first += Unit::kWidest) {
        const Job part = {tile.expert, tile.first_row + first, least(tile.rows - first, Unit::kWidest), first_strip};
        run_job<Element, Unit::kWidest>(product, part, partials);
      }
    }
  }
}
