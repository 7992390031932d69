// The matrix unit: all that differs between targets in the experts' products.
//
// In one *step* a wave multiplies 16 rows of weights by kColumns tokens, over kDepth elements, and adds that to sums in
// f32. Each lane holds whole 16-byte vectors of both, just as they lie in memory. A `Unit` says which those are, which
// sums the lane gets, and for how many tokens its registers suffice: kWidest. The instructions number a step's elements
// in other orders, which does not matter, since weights and tokens are shuffled alike.
#pragma once

#include "elements.h"
#include "experts_layout.h"

constexpr u32 kUnitRows = 16;

// Of a vector: its row or token, and its first element. Of a sum: its row, and its token.
struct Spot {
  u32 row, column;
};

template <class Element>
constexpr bool kIsBf16 = false;
template <>
constexpr bool kIsBf16<Bf16> = true;

template <class Element>
DEVICE float element_of(const Vector& vector, u32 nth) {
  return Element::widen(u16(vector.words[nth / 2] >> nth % 2 * 16));
}

template <class Element>
DEVICE Vector vector_of(const float (&values)[kVectorElements]) {
  Vector vector;
  UNROLL for (u32 nth = 0; nth < kVectorElements; nth += 2) {
    vector.words[nth / 2] = narrow_pair<Element>(values[nth], values[nth + 1]);
  }
  return vector;
}

#if defined(OXCCL_TARGET_SIM)
// Its compiler names the unit.
#include "matrix_instructions.h"
#elif defined(OXCCL_TARGET_CUDA) && __CUDA_ARCH__ >= 800
#define MATRIX_MMA 1
// It is of the twelfth generation too, but lacks RDNA 4's instruction.
#elif defined(__gfx1250__)
#define MATRIX_GFX1250 1
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define MATRIX_RDNA4 1
#elif defined(__GFX11__)
#define MATRIX_RDNA3 1
#elif defined(__gfx908__)
#define MATRIX_CDNA1 1
#elif defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define MATRIX_CDNA 1
#endif

#if defined(MATRIX_MMA)
#include "matrix_mma.h"
#elif defined(MATRIX_RDNA3) || defined(MATRIX_RDNA4) || defined(MATRIX_GFX1250)
#include "matrix_wmma.h"
#elif defined(MATRIX_CDNA) || defined(MATRIX_CDNA1)
#include "matrix_mfma.h"
#else
#include "matrix_plain.h"
#endif
