// One wave's part of a product: a *strip* of 32 rows of weights, times some tokens. In the first product those are 16
// gate rows and their up rows. Weights go from memory straight to the registers of the one wave that needs them.
#pragma once

#include "experts_platform.h"
#include "matrix.h"

constexpr u32 kBlockThreads = kBlockWaves * Unit::kLanes;
constexpr u32 kHalves = kStripRows / kUnitRows;
// A *chunk* is the part of a row that is loaded together.
constexpr u32 kChunkElements = 64;
constexpr u32 kChunkSteps = kChunkElements / Unit::kDepth;

struct WeightChunk {
  Vector vectors[kChunkSteps][kHalves][Unit::kWeightVectors];
};

DEVICE u32 own_lane() { return threadIdx.x % Unit::kLanes; }
DEVICE u32 own_wave() { return uniform(threadIdx.x / Unit::kLanes); }
DEVICE u32 columns_of_strip(const Product& product) { return kStripRows >> product.is_gated; }

class Strip {
 public:
  // Rows past the last repeat it, and their sums are dropped.
  DEVICE Strip(const Product& product, u32 expert, u32 strip) {
    const u32 width = product.width, first = strip * columns_of_strip(product);
    const u16* weights = (const u16*)product.weights + u64(expert) * (width << product.is_gated) * product.depth;
    UNROLL for (u32 half = 0; half < kHalves; ++half) {
      UNROLL for (u32 nth = 0; nth < Unit::kWeightVectors; ++nth) {
        const Spot spot = Unit::weights_of(own_lane(), nth);
        const u32 row = product.is_gated ? least(first + spot.row, width - 1) + half * width
                                         : least(first + half * kUnitRows + spot.row, width - 1);
        starts[half][nth] = weights + u64(row) * product.depth + spot.column;
      }
    }
  }

  // Elements from `end` on are zeros.
  DEVICE WeightChunk load(u32 at, u32 end) const {
    WeightChunk chunk;
    UNROLL for (u32 step = 0; step < kChunkSteps; ++step) {
      UNROLL for (u32 nth = 0; nth < Unit::kWeightVectors; ++nth) {
        const bool is_there = at + step * Unit::kDepth + Unit::weights_of(own_lane(), nth).column < end;
        UNROLL for (u32 half = 0; half < kHalves; ++half) {
          chunk.vectors[step][half][nth] = load_once(starts[half][nth] + at + step * Unit::kDepth, is_there);
        }
      }
    }
    return chunk;
  }

 private:
  const u16* starts[kHalves][Unit::kWeightVectors];
};

// A strip's sums, for *groups* of as many tokens as the unit takes.
template <u32 kTokens>
struct Sums {
  static constexpr u32 kGroups = kTokens / Unit::kColumns;
  float values[kGroups][kHalves][Unit::kSums] = {};

  template <class Element>
  DEVICE void add_step(u32 group, const WeightChunk& weights, u32 step, const Vector (&tokens)[Unit::kTokenVectors]) {
    UNROLL for (u32 half = 0; half < kHalves; ++half) {
      Unit::step<Element>(values[group][half], weights.vectors[step][half], tokens);
    }
  }

  DEVICE void add(const Sums& other) {
    UNROLL for (u32 group = 0; group < kGroups; ++group) {
      UNROLL for (u32 half = 0; half < kHalves; ++half) {
        UNROLL for (u32 nth = 0; nth < Unit::kSums; ++nth) values[group][half][nth] += other.values[group][half][nth];
      }
    }
  }
};
