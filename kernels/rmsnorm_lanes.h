// What the norm's kernels build on. Their threads work in groups of 32 lanes, whatever the width of a wave.
#pragma once

#include "vectors.h"

constexpr u32 kLanes = 32;

// The `value` of the lane whose number differs in the bit `distance`. All threads of the block call it together.
DEVICE float swap_lanes(float value, u32 distance) {
  const LaneMask wave = ~LaneMask(0) >> (8 * sizeof(LaneMask) - wave_size());
  return bit_cast<float>(shuffle(wave, bit_cast<u32>(value), threadIdx.x % wave_size() ^ distance));
}

#if !defined(OXCCL_HAS_SQUARE_ROOT)
DEVICE float square_root(float value) { return __builtin_sqrtf(value); }
#endif

// By words, or the compiler would keep each element of a waiting vector in a register of its own.
template <>
DEVICE Lanes<Bf16, 16> Lanes<Bf16, 16>::widen(Vector vector) {
  Lanes lanes;
  UNROLL for (u32 i = 0; i < kCount; ++i) {
    lanes.at[i] = bit_cast<float>(i % 2 ? vector.words[i / 2] & 0xffff0000 : vector.words[i / 2] << 16);
  }
  return lanes;
}

SHARED_BY_TYPES void store_vector_out_of_line(u64 address, u64 available, Vector vector) {
  store_output(address, available, vector);
}

// The sum of some ranks' vectors and the residual's, rounded once.
template <class Element>
DEVICE Vector add_residual(Lanes<Element, 16> total, bool has_residual, Vector residual) {
  typedef Lanes<Element, 16> Values;
  if (has_residual) total = Values::combine(kSum, total, Values::widen(residual));
  Vector rounded;
  UNROLL for (u32 word = 0; word < 4; ++word) {
    if constexpr (Values::kCount == 4) {
      rounded.words[word] = bit_cast<u32>(total.at[word]);
    } else {
      rounded.words[word] = narrow_pair<Element>(total.at[2 * word], total.at[2 * word + 1]);
    }
  }
  return rounded;
}
