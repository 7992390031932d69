// For a GPU with no matrix unit for these types, such as gfx1030 or sm_75. Each lane makes one sum by itself.
#pragma once

struct Unit {
#if defined(__GFX9__)
  static constexpr u32 kLanes = 64;
#elif defined(OXCCL_TARGET_HIP)
  static constexpr u32 kLanes = 32;
#else
  static constexpr u32 kLanes = kWidestWave;
#endif
  static constexpr u32 kColumns = kLanes / kUnitRows, kDepth = kVectorElements;
  static constexpr u32 kWeightVectors = 1, kTokenVectors = 1, kSums = 1;
  static constexpr u32 kWidest = 8;

  static DEVICE Spot weights_of(u32 lane, u32) { return {lane % 16, 0}; }
  static DEVICE Spot tokens_of(u32 lane, u32) { return {lane / 16, 0}; }
  static DEVICE Spot sum_of(u32 lane, u32) { return {lane % 16, lane / 16}; }

  template <class Element>
  static DEVICE void step(float (&sums)[1], const Vector (&weights)[1], const Vector (&tokens)[1]) {
    UNROLL for (u32 nth = 0; nth < kVectorElements; ++nth) {
      sums[0] += element_of<Element>(weights[0], nth) * element_of<Element>(tokens[0], nth);
    }
  }
};
