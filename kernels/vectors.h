// The fast loops, over whole aligned vectors.
#pragma once

#include "tree.h"

// Calls `store(v, result(inputs))` for v from `first` below `end` in strides, where the inputs are `load(nth, v)` of
// `sources` ranks (at most kWidth). It loads well ahead of the stores.
template <u32 kWidth, class Index, class Load, class Result, class Store>
DEVICE void combine_vectors(Index first, Index stride, Index end, u32 sources, Load load, Result result, Store store) {
  constexpr u32 kAhead = kWidth < kInFlight ? kInFlight / kWidth : 1;
  NO_UNROLL for (; first < end; first += kAhead * stride) {
    Vector held[kAhead][kWidth] = {};
    UNROLL for (u32 i = 0; i < kAhead; ++i) {
      UNROLL for (u32 nth = 0; nth < kWidth; ++nth) {
        if (first + i * stride < end && nth < sources) held[i][nth] = load(nth, first + i * stride);
      }
    }
    UNROLL for (u32 i = 0; i < kAhead; ++i) {
      if (first + i * stride >= end) break;
      store(first + i * stride, result(held[i]));
    }
  }
}

template <class Index, class Load, class Store>
DEVICE void copy_vectors(Index first, Index stride, Index end, Load load, Store store) {
  combine_vectors<1>(first, stride, end, 1, load, [](const Vector* inputs) { return inputs[0]; }, store);
}

// The call's sum or average of every rank, with all of a tree in registers.
template <class Element, class Index, class Load, class Store>
DEVICE void sum_vectors(const Launch& launch, Index first, Index stride, Index end, Load load, Store store) {
  static_assert(kUnrolledRanks <= 8, "the widest sum must take every rank");
  const u32 n = launch.size;
  if (n <= 2) {
    const auto sum = [&](const Vector* inputs) { return sum_tree<Element, 2>(inputs, n).finish(launch.op, n); };
    combine_vectors<2>(first, stride, end, n, load, sum, store);
  } else if (n <= 4) {
    const auto sum = [&](const Vector* inputs) { return sum_tree<Element, 4>(inputs, n).finish(launch.op, n); };
    combine_vectors<4>(first, stride, end, n, load, sum, store);
  } else {
    const auto sum = [&](const Vector* inputs) { return sum_tree<Element, 8>(inputs, n).finish(launch.op, n); };
    combine_vectors<8>(first, stride, end, n, load, sum, store);
  }
}
