// What a block does with one row. The CPU does the same operations in the same order.
#pragma once

#include "elements.h"
#include "exchange_call.h"

namespace exchange {

constexpr u32 kPerVector = 8;
// A row of 7168 elements is then all in flight.
constexpr u32 kAhead = 4;
constexpr float kLargestE4m3 = 448;
constexpr float kLeastMagnitude = 1e-4f;

struct Floats {
  float at[kPerVector];
};

template <class Element>
DEVICE Floats widen(Vector vector) {
  Floats floats;
  UNROLL for (u32 i = 0; i < kPerVector; ++i) floats.at[i] = Element::widen(u16(vector.words[i / 2] >> i % 2 * 16));
  return floats;
}

template <class Element>
DEVICE Vector narrow(const Floats& floats) {
  Vector vector;
  UNROLL for (u32 i = 0; i < 4; ++i) vector.words[i] = narrow_pair<Element>(floats.at[2 * i], floats.at[2 * i + 1]);
  return vector;
}

template <class Use>
DEVICE void with_type(const Job& job, Use use) {
  job.is_bf16 ? use(Bf16()) : use(F16());
}

// Copies `bytes` to each of `count` places.
template <class Place>
DEVICE void copy_row(const char* from, u32 bytes, u32 count, Place place) {
  const u32 end = bytes / sizeof(Vector);
  NO_UNROLL for (u32 first = threadIdx.x; first < end; first += kAhead * blockDim.x) {
    Vector held[kAhead] = {};
    UNROLL for (u32 i = 0; i < kAhead; ++i) {
      if (first + i * blockDim.x < end) held[i] = load_staged((const Vector*)from + first + i * blockDim.x);
    }
    NO_UNROLL for (u32 nth = 0; nth < count; ++nth) {
      Vector* const to = (Vector*)place(nth);
      UNROLL for (u32 i = 0; i < kAhead; ++i) {
        if (to && first + i * blockDim.x < end) store_staged(to + first + i * blockDim.x, held[i]);
      }
    }
  }
}

DEVICE void copy_row(const char* from, u32 bytes, char* to) {
  copy_row(from, bytes, 1, [=](u32) { return to; });
}

DEVICE void copy_scales(const char* from, u32 groups, char* to) {
  NO_UNROLL for (u32 group = threadIdx.x; group < groups; group += blockDim.x) {
    ((u32*)to)[group] = ((const u32*)from)[group];
  }
}

// Writes a row as e4m3 and then its scales, to each of the `count` `places` that is not null.
template <class Element>
DEVICE void quantize(const char* from, u32 hidden, char* const* places, u32 count) {
  constexpr u32 kLanes = kGroup / kPerVector;
  const u32 end = hidden / kPerVector;
  // Whole waves take part in the shuffles.
  NO_UNROLL for (u32 first = threadIdx.x; first - lane() < end; first += kAhead * blockDim.x) {
    Vector held[kAhead] = {};
    UNROLL for (u32 i = 0; i < kAhead; ++i) {
      if (first + i * blockDim.x < end) held[i] = load_staged((const Vector*)from + first + i * blockDim.x);
    }
    UNROLL for (u32 i = 0; i < kAhead; ++i) {
      const u32 vector = first + i * blockDim.x;
      if (vector - lane() >= end) break;
      const Floats values = widen<Element>(held[i]);
      // Magnitudes are ordered as their bits are, and a NaN has no say.
      u32 bits = bit_cast<u32>(kLeastMagnitude);
      UNROLL for (const float value : values.at) {
        const u32 magnitude = bit_cast<u32>(value) & 0x7fffffff;
        if (magnitude <= 0x7f800000 && magnitude > bits) bits = magnitude;
      }
      UNROLL for (u32 step = 1; step < kLanes; step *= 2) {
        const u32 other = shuffle(lane_range(0, wave_size()), bits, lane() ^ step);
        if (other > bits) bits = other;
      }
      const float largest = bit_cast<float>(bits), factor = kLargestE4m3 / largest, scale = largest / kLargestE4m3;
      Chunk<8> codes = {};
      UNROLL for (u32 j = 0; j < 4; ++j) {
        const u32 two = narrow_pair<F8E4M3>(values.at[2 * j] * factor, values.at[2 * j + 1] * factor);
        codes.words[j / 2] |= two << j % 2 * 16;
      }
      NO_UNROLL for (u32 nth = 0; nth < count && vector < end; ++nth) {
        if (!places[nth]) continue;
        ((Chunk<8>*)places[nth])[vector] = codes;
        if (vector % kLanes == 0) ((float*)(places[nth] + hidden))[vector / kLanes] = scale;
      }
    }
  }
}

// The reverse, to one place.
template <class Element>
DEVICE void dequantize(const char* from, u32 hidden, char* to) {
  for (u32 vector = threadIdx.x; vector < hidden / kPerVector; vector += blockDim.x) {
    const Chunk<8> codes = ((const Chunk<8>*)from)[vector];
    const float scale = ((const float*)(from + hidden))[vector * kPerVector / kGroup];
    Floats values;
    UNROLL for (u32 i = 0; i < kPerVector; ++i) {
      values.at[i] = F8E4M3::widen(u8(codes.words[i / 4] >> i % 4 * 8)) * scale;
    }
    ((Vector*)to)[vector] = narrow<Element>(values);
  }
}

// One vector of the sum of the `count` `rows` that are not null, each times its weight.
template <class Element>
DEVICE Vector weighted_sum(const char* const* rows, const float* weights, u32 count, u32 vector) {
  Floats sums = {};
  NO_UNROLL for (u32 first = 0; first < count; first += kInFlight) {
    Vector held[kInFlight] = {};
    UNROLL for (u32 i = 0; i < kInFlight; ++i) {
      if (first + i < count && rows[first + i]) held[i] = load_staged((const Vector*)rows[first + i] + vector);
    }
    UNROLL for (u32 i = 0; i < kInFlight; ++i) {
      if (first + i >= count || !rows[first + i]) continue;
      const Floats values = widen<Element>(held[i]);
      UNROLL for (u32 j = 0; j < kPerVector; ++j) sums.at[j] += weights[first + i] * values.at[j];
    }
  }
  return narrow<Element>(sums);
}

}  // namespace exchange
