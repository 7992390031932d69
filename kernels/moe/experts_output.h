// The end of a product. A block's sums pass through shared memory, where the splits meet, gates meet their up rows,
// and the lanes' order becomes that of the output.
#pragma once

#include "experts_strip.h"

// The tokens that pass at a time.
constexpr u32 kRound = Unit::kWidest < 16 ? Unit::kWidest : 16;

// The padding spreads the tokens over the banks.
struct alignas(16) Round {
  float sums[kRound][kStripRows + 4];
};
typedef Round Rounds[kBlockWaves];

// Far below zero the exponential is infinite, which gives zero.
DEVICE float silu(float value) { return value / (1 + power_of_two(-1.44269504f * value)); }

template <u32 kTokens>
DEVICE void share(const Sums<kTokens>& sums, u32 first_token, Round& round) {
  UNROLL for (u32 token = 0; token < kTokens; token += Unit::kColumns) {
    if (token / kRound * kRound != first_token) continue;
    UNROLL for (u32 half = 0; half < kHalves; ++half) {
      UNROLL for (u32 nth = 0; nth < Unit::kSums; ++nth) {
        const Spot spot = Unit::sum_of(own_lane(), nth);
        const float sum = sums.values[token / Unit::kColumns][half][nth];
        round.sums[token % kRound + spot.column][half * kUnitRows + spot.row] = sum;
      }
    }
  }
}

// A vector's worth of one token's sums from `row` on, added over `splits` waves.
DEVICE void add_splits(float (&totals)[kVectorElements], const Round* rounds, u32 splits, u32 token, u32 row) {
  NO_UNROLL for (u32 split = 0; split < splits; ++split) {
    const Vector* sums = (const Vector*)&rounds[split].sums[token][row];
    const Vector both[2] = {sums[0], sums[1]};
    UNROLL for (u32 nth = 0; nth < kVectorElements; ++nth) totals[nth] += bit_cast<float>(both[nth / 4].words[nth % 4]);
  }
}

// Each `splits` neighbouring waves have the same strip. A thread writes the same vector of several rows.
template <class Element, u32 kTokens>
DEVICE void write_sums(const Product& product, const Tile& tile, u32 block, u32 splits, const Sums<kTokens>& sums,
                       Rounds& rounds) {
  const u32 strip_columns = columns_of_strip(product), vectors = kBlockWaves / splits * strip_columns / kVectorElements;
  const u32 in_block = threadIdx.x % vectors * kVectorElements, column = block * vectors * kVectorElements + in_block;
  const Round* of_strip = rounds + in_block / strip_columns * splits;
  const u32 in_strip = in_block % strip_columns, wave = own_wave();
  NO_UNROLL for (u32 first = 0; first < tile.rows; first += kRound) {
    share(sums, first, rounds[wave]);
    __syncthreads();
    const u32 tokens = column < product.width ? least(tile.rows - first, kRound) : 0;
    NO_UNROLL for (u32 token = threadIdx.x / vectors; token < tokens; token += kBlockThreads / vectors) {
      u32 row = tile.first_row + first + token;
      if (product.output_rows) row = ((const u32*)product.output_rows)[row];
      float values[kVectorElements] = {}, ups[kVectorElements] = {};
      add_splits(values, of_strip, splits, token, in_strip);
      if (product.is_gated) {
        add_splits(ups, of_strip, splits, token, kUnitRows + in_strip);
        UNROLL for (u32 nth = 0; nth < kVectorElements; ++nth) values[nth] = silu(values[nth]) * ups[nth];
      }
      store_staged((Vector*)((u16*)product.output + u64(row) * product.width + column), vector_of<Element>(values));
    }
    __syncthreads();
  }
}
