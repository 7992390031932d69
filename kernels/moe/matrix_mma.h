// NVIDIA's tensor cores, from Ampere on. A step is two of mma.m16n8k16.
#pragma once

struct Unit {
  static constexpr u32 kLanes = 32, kColumns = 8, kDepth = 32;
  static constexpr u32 kWeightVectors = 2, kTokenVectors = 1, kSums = 4;
  static constexpr u32 kWidest = kTileRows;

  static DEVICE Spot weights_of(u32 lane, u32 nth) { return {lane / 4 + 8 * nth, lane % 4 * 8}; }
  static DEVICE Spot tokens_of(u32 lane, u32) { return {lane / 4, lane % 4 * 8}; }
  static DEVICE Spot sum_of(u32 lane, u32 nth) { return {lane / 4 + nth / 2 * 8, lane % 4 * 2 + nth % 2}; }

  template <class Element>
  static DEVICE void step(float (&sums)[kSums], const Vector (&weights)[2], const Vector (&tokens)[1]) {
    UNROLL for (u32 word = 0; word < 4; word += 2) {
      const u32 *upper = weights[0].words + word, *lower = weights[1].words + word, *b = tokens[0].words + word;
      const u32 a[4] = {upper[0], lower[0], upper[1], lower[1]};
#if defined(OXCCL_TARGET_SIM)
      sim::multiply<sim::MmaM16N8K16, Element>(sums, a, b);
#else
#define MMA(type)                                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " \
               "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
      if constexpr (kIsBf16<Element>) MMA("bf16");
      else MMA("f16");
#undef MMA
#endif
    }
  }
};
