// CDNA's MFMA, at wave 64. A step is two instructions of depth 16, or four of depth 8 for gfx908's bf16.
#pragma once

struct Unit {
  static constexpr u32 kLanes = 64, kColumns = 16, kDepth = 32;
  static constexpr u32 kWeightVectors = 1, kTokenVectors = 1, kSums = 4;
  static constexpr u32 kWidest = 64;

  static DEVICE Spot weights_of(u32 lane, u32) { return {lane % 16, lane / 16 * 8}; }
  static DEVICE Spot tokens_of(u32 lane, u32 nth) { return weights_of(lane, nth); }
  static DEVICE Spot sum_of(u32 lane, u32 nth) { return {lane / 16 * 4 + nth, lane % 16}; }

  template <class Element>
  static DEVICE void step(float (&sums)[kSums], const Vector (&weights)[1], const Vector (&tokens)[1]) {
#if defined(MATRIX_CDNA1)
    constexpr u32 kWords = kIsBf16<Element> ? 1 : 2;
#else
    constexpr u32 kWords = 2;
#endif
    UNROLL for (u32 word = 0; word < 4; word += kWords) {
      instruction<Element, kWords>(sums, weights[0].words + word, tokens[0].words + word);
    }
  }

  template <class Element, u32 kWords>
  static DEVICE void instruction(float (&sums)[kSums], const u32* a, const u32* b) {
#if defined(OXCCL_TARGET_SIM)
    sim::multiply<sim::Mfma<8 * kWords>, Element>(sums, a, b);
#else
    typedef float Sums __attribute__((ext_vector_type(kSums)));
    typedef _Float16 F16s __attribute__((ext_vector_type(2 * kWords), aligned(4)));
    typedef short Bf16s __attribute__((ext_vector_type(2 * kWords), aligned(4)));
    Sums all = __builtin_bit_cast(Sums, sums);
    if constexpr (!kIsBf16<Element>) {
      all = __builtin_amdgcn_mfma_f32_16x16x16f16(*(const F16s*)a, *(const F16s*)b, all, 0, 0, 0);
    } else if constexpr (kWords == 1) {
      all = __builtin_amdgcn_mfma_f32_16x16x8bf16(*(const Bf16s*)a, *(const Bf16s*)b, all, 0, 0, 0);
    } else {
      all = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(*(const Bf16s*)a, *(const Bf16s*)b, all, 0, 0, 0);
    }
    UNROLL for (u32 nth = 0; nth < kSums; ++nth) sums[nth] = all[nth];
#endif
  }
};
