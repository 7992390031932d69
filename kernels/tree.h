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
    constexpr int kBits = 8 * sizeof(typename Element::Stored);
    if constexpr (kCallsRarePaths && kBits < 8 * sizeof(typename Element::Wide)) {
      Chunk<kBytes> chunk = {};
      UNROLL for (int i = 0; i < kCount; i += 2) {
        chunk.words[i * kBits / 32] |= narrow_pair<Element>(at[i], at[i + 1]) << i * kBits % 32;
      }
      return chunk;
    } else {
      Stored stored;
      UNROLL for (int i = 0; i < kCount; ++i) stored.at[i] = Element::narrow(at[i]);
      return bit_cast<Chunk<kBytes>>(stored);
    }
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

// Combines `leaf(rank)` of any number of ranks, taking them in turn. The stack holds one finished subtree for each set
// bit of the count so far, so they merge as a binary counter carries.
template <class Leaf, class Combine>
DEVICE auto fold_in_turn(u32 n, Leaf leaf, Combine combine) {
  decltype(leaf(0)) stack[6], value;
  static_assert(kMaxRanks <= 1 << 6, "the stack must be as deep as the tree");
  int depth = 0;
  NO_UNROLL for (u32 rank = 0; rank < n; ++rank) {
    value = leaf(rank);
    const bool is_last = rank + 1 == n;
    NO_UNROLL for (u32 carry = is_last ? ~0u : rank; (carry & 1) && depth > 0; carry >>= 1) {
      value = combine(stack[--depth], value);
    }
    if (!is_last) stack[depth++] = value;
  }
  return value;
}

template <class Element, int kBytes, class Input>
DEVICE Lanes<Element, kBytes> reduce_in_turn(u32 op, u32 n, const Extras* scalars, Input input) {
  typedef Lanes<Element, kBytes> Value;
  const auto leaf = [&](u32 rank) {
    Value value = Value::widen(input(rank));
    if (scalars) value.scale(scalars[rank].first);
    return value;
  };
  return fold_in_turn(n, leaf, [&](const Value& left, const Value& right) { return Value::combine(op, left, right); });
}

// The same for a sum of at most eight ranks. It needs no stack, for which each launch on AMD would set up memory.
template <class Element, int kBytes, class Input>
DEVICE Lanes<Element, kBytes> sum_in_registers(u32 n, Input input) {
  Chunk<kBytes> inputs[kUnrolledRanks] = {};
  NO_UNROLL for (u32 rank = n; rank-- > 0;) {
    UNROLL for (u32 nth = kUnrolledRanks - 1; nth > 0; --nth) inputs[nth] = inputs[nth - 1];
    inputs[0] = input(rank);
  }
  return sum_tree<Element, kUnrolledRanks>(inputs, n);
}

// The Lanes of a vector of any type. Where rare paths are calls, the kernels for any element share these steps, in the
// place of a loop for each type. The largest argument comes first, which keeps it in registers.
struct AnyLanes {
  u32 words[16];

  static RARE AnyLanes widen(Vector vector, u32 dtype, u32 op) {
    AnyLanes any = {};
    with_element_type(dtype, op, [&](auto element) { any.set(Lanes<decltype(element), 16>::widen(vector)); });
    return any;
  }

  // A vector with the element in `scalar`'s low bytes in every lane.
  static DEVICE Vector repeat(u64 scalar, u32 element_bytes) {
    NO_UNROLL for (u32 bits = 8 * element_bytes; bits < 64; bits *= 2) {
      scalar = (scalar & ((1ull << bits) - 1)) | scalar << bits;
    }
    return {{u32(scalar), u32(scalar >> 32), u32(scalar), u32(scalar >> 32)}};
  }

  static RARE AnyLanes combine(AnyLanes right, const AnyLanes* left, u32 dtype, u32 op) {
    with_element_type<true>(dtype, op, [&](auto element) {
      typedef decltype(element) Element;
      right.set(Lanes<Element, 16>::combine(op, left->as<Element>(), right.as<Element>()));
    });
    return right;
  }

  static RARE AnyLanes divide(AnyLanes total, u32 dtype, u32 n) {
    with_element_type<true>(dtype, kAvg, [&](auto element) {
      auto lanes = total.as<decltype(element)>();
      UNROLL for (auto& lane : lanes.at) lane = element.divide(lane, n);
      total.set(lanes);
    });
    return total;
  }

  static RARE Vector narrow(AnyLanes total, u32 dtype, u32 op) {
    Vector vector = {};
    with_element_type(dtype, op, [&](auto element) { vector = total.as<decltype(element)>().finish(kSum, 1); });
    return vector;
  }

 private:
  template <class Value>
  DEVICE void set(const Value& value) {
    copy_bytes(words, &value, sizeof(Value));
  }

  template <class Element>
  DEVICE Lanes<Element, 16> as() const {
    Lanes<Element, 16> value;
    copy_bytes(&value, words, sizeof(value));
    return value;
  }
};

template <int kTo, int kFrom>
DEVICE Chunk<kTo> resized(Chunk<kFrom> from) {
  Chunk<kTo> to = {};
  copy_bytes(&to, &from, kTo < kFrom ? kTo : kFrom);
  return to;
}

template <int kBytes, class Input>
DEVICE Chunk<kBytes> reduce_by_calls(const Launch& launch, const Extras* scalars, Chunk<kBytes> bias, Input input) {
  const u32 dtype = launch.dtype, op = launch.op;
  const auto widen = [&](auto chunk) { return AnyLanes::widen(resized<16>(chunk), dtype, op); };
  const auto leaf = [&](u32 rank) {
    const AnyLanes value = widen(input(rank));
    if (!scalars) return value;
    const AnyLanes left = value;
    return AnyLanes::combine(widen(AnyLanes::repeat(scalars[rank].first, launch.element_bytes)), &left, dtype, kProd);
  };
  const auto combine = [&](const AnyLanes& left, AnyLanes right) { return AnyLanes::combine(right, &left, dtype, op); };
  AnyLanes total = fold_in_turn(launch.size, leaf, combine);
  if (op == kAvg) total = AnyLanes::divide(total, dtype, launch.size);
  if (launch.bias) {
    const AnyLanes left = total;
    total = AnyLanes::combine(widen(bias), &left, dtype, kSum);
  }
  return resized<kBytes>(AnyLanes::narrow(total, dtype, op));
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
    if constexpr (kCallsRarePaths) {
      result = reduce_by_calls(launch, scalars, result, input);
    } else {
      with_element_type(launch.dtype, launch.op, [&](auto element) {
        auto total = reduce_in_turn<decltype(element), kBytes>(launch.op, launch.size, scalars, input);
        result = total.finish(launch.op, launch.size, launch.bias != 0, result);
      });
    }
    return result;
  } else if constexpr (kCallsRarePaths) {
    return sum_in_registers<Element, kBytes>(launch.size, input).finish(launch.op, launch.size);
  } else {
    return reduce_in_turn<Element, kBytes>(kSum, launch.size, nullptr, input).finish(launch.op, launch.size);
  }
}
