// The fixed order of a reduction: n values are split after the largest power of two below n, and so on down.
#pragma once

#include "call.h"
#include "elements.h"

// The elements of one chunk, in the combining width.
template <class Element, int kBytes>
struct Lanes {
  static constexpr int kCount = kBytes / sizeof(typename Element::Stored);
  struct Stored {
    typename Element::Stored at[kCount];
  };
  typename Element::Wide at[kCount];

  static DEVICE Lanes widen(Chunk<kBytes> chunk) {
    const Stored stored = bit_cast<Stored>(chunk);
    Lanes lanes;
    UNROLL for (int i = 0; i < kCount; ++i) lanes.at[i] = Element::widen(stored.at[i]);
    return lanes;
  }

  static DEVICE Lanes combine(u32 op, Lanes a, const Lanes& b) {
    UNROLL for (int i = 0; i < kCount; ++i) a.at[i] = Element::combine(op, a.at[i], b.at[i]);
    return a;
  }

  // `scalar` has an element in its low bytes.
  DEVICE void scale(u64 scalar) {
    struct Elements {
      typename Element::Stored at[sizeof(u64) / sizeof(typename Element::Stored)];
    };
    const typename Element::Wide factor = Element::widen(bit_cast<Elements>(scalar).at[0]);
    UNROLL for (int i = 0; i < kCount; ++i) at[i] = Element::combine(kProd, at[i], factor);
  }

  DEVICE Chunk<kBytes> finish(u32 op, u32 n, bool has_bias = false, Chunk<kBytes> bias = {}) {
    if (op == kAvg) {
      UNROLL for (int i = 0; i < kCount; ++i) at[i] = Element::divide(at[i], n);
    }
    if (has_bias) *this = combine(kSum, *this, widen(bias));
    Stored stored;
    UNROLL for (int i = 0; i < kCount; ++i) stored.at[i] = Element::narrow(at[i]);
    return bit_cast<Chunk<kBytes>>(stored);
  }
};

// The sum of those of inputs[0, kWidth) that are among the first n, all in registers.
template <class Element, int kWidth, int kBytes>
DEVICE Lanes<Element, kBytes> sum_tree(const Chunk<kBytes>* inputs, int n) {
  typedef Lanes<Element, kBytes> Sum;
  if constexpr (kWidth == 1) {
    return Sum::widen(inputs[0]);
  } else {
    constexpr int kHalf = kWidth / 2;
    const Sum left = sum_tree<Element, kHalf>(inputs, n);
    return n > kHalf ? Sum::combine(kSum, left, sum_tree<Element, kHalf>(inputs + kHalf, n - kHalf)) : left;
  }
}

// Any operator over any number of ranks, taking `input(rank)` in turn. The stack holds one finished subtree for each
// set bit of the count so far, so they merge as a binary counter carries.
template <class Element, int kBytes, class Input>
DEVICE Lanes<Element, kBytes> reduce_in_turn(u32 op, u32 n, const Extras* scalars, Input input) {
  typedef Lanes<Element, kBytes> Value;
  Value stack[6];
  static_assert(kMaxRanks <= 1 << 6, "the stack must be as deep as the tree");
  Value value;
  int depth = 0;
  NO_UNROLL for (u32 rank = 0; rank < n; ++rank) {
    value = Value::widen(input(rank));
    if (scalars) value.scale(scalars[rank].first);
    const bool is_last = rank + 1 == n;
    NO_UNROLL for (u32 carry = is_last ? ~0u : rank; (carry & 1) && depth > 0; carry >>= 1) {
      value = Value::combine(op, stack[--depth], value);
    }
    if (!is_last) stack[depth++] = value;
  }
  return value;
}

// In place of an element type: the kernel serves every type, operator and number of ranks.
struct AnyElement {};

template <class Element>
constexpr bool kIsAny = false;
template <>
constexpr bool kIsAny<AnyElement> = true;

// Only the kernels for any element take a scale or a bias.
template <class Element>
DEVICE bool is_scaled(const Launch& launch) {
  return kIsAny<Element> && launch.scale != kUnscaled;
}

// The call's reduction of `input(rank)` of every rank, for the `available` bytes from `offset` in the output.
template <class Element, int kBytes, class Input>
DEVICE Chunk<kBytes> reduce(const Launch& launch, const Extras* scalars, u64 offset, u64 available, Input input) {
  if constexpr (kIsAny<Element>) {
    Chunk<kBytes> result = launch.bias ? load_input<kBytes>(launch.bias + offset, available) : Chunk<kBytes>{};
    with_element_type(launch.dtype, launch.op, [&](auto element) {
      auto total = reduce_in_turn<decltype(element), kBytes>(launch.op, launch.size, scalars, input);
      result = total.finish(launch.op, launch.size, launch.bias != 0, result);
    });
    return result;
  } else {
    return reduce_in_turn<Element, kBytes>(kSum, launch.size, nullptr, input).finish(launch.op, launch.size);
  }
}
