// AMD's WMMA, at wave 32. A step is one instruction.
#pragma once

#if defined(MATRIX_RDNA3)
// Both halves of the wave hold all of a step's elements, and their sums alternate.
#define WMMA_VECTORS 2
#define WMMA_DEPTH 16
#define WMMA_MODEL sim::WmmaRdna3
#define WMMA_BF16_AS short
#define WMMA(type, a, b, sums) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32(a, b, sums)
#elif defined(MATRIX_RDNA4)
#define WMMA_VECTORS 1
#define WMMA_DEPTH 16
#define WMMA_MODEL sim::WmmaRdna4
#define WMMA_BF16_AS short
#define WMMA(type, a, b, sums) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12(a, b, sums)
#else
#define WMMA_VECTORS 2
#define WMMA_DEPTH 32
#define WMMA_MODEL sim::WmmaGfx1250
#define WMMA_BF16_AS __bf16
#define WMMA(type, a, b, sums) __builtin_amdgcn_wmma_f32_16x16x32_##type(false, a, false, b, 0, sums, false, false)
#endif

struct Unit {
  static constexpr u32 kLanes = 32, kColumns = 16, kDepth = WMMA_DEPTH;
  static constexpr u32 kWeightVectors = WMMA_VECTORS, kTokenVectors = WMMA_VECTORS, kSums = 8;
  static constexpr bool kHalvesAreAlike = kWeightVectors * kVectorElements == kDepth;
  static constexpr u32 kWidest = kHalvesAreAlike ? 32 : 48;

  static DEVICE Spot weights_of(u32 lane, u32 nth) {
    return {lane % 16, kHalvesAreAlike ? 8 * nth : 16 * nth + lane / 16 * 8};
  }
  static DEVICE Spot tokens_of(u32 lane, u32 nth) { return weights_of(lane, nth); }
  static DEVICE Spot sum_of(u32 lane, u32 nth) {
    return {kHalvesAreAlike ? 2 * nth + lane / 16 : lane / 16 * 8 + nth, lane % 16};
  }

  template <class Element>
  static DEVICE void step(float (&sums)[kSums], const Vector (&a)[kWeightVectors], const Vector (&b)[kTokenVectors]) {
#if defined(OXCCL_TARGET_SIM)
    sim::multiply<WMMA_MODEL, Element>(sums, a, b);
#else
    typedef float Sums __attribute__((ext_vector_type(kSums)));
    typedef _Float16 F16s __attribute__((ext_vector_type(sizeof a / 2)));
    typedef WMMA_BF16_AS Bf16s __attribute__((ext_vector_type(sizeof a / 2)));
    Sums all = __builtin_bit_cast(Sums, sums);
    if constexpr (kIsBf16<Element>) all = WMMA(bf16, __builtin_bit_cast(Bf16s, a), __builtin_bit_cast(Bf16s, b), all);
    else all = WMMA(f16, __builtin_bit_cast(F16s, a), __builtin_bit_cast(F16s, b), all);
    UNROLL for (u32 nth = 0; nth < kSums; ++nth) sums[nth] = all[nth];
#endif
  }
};
