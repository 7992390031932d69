// The arithmetic of the norm, and the normalisation of some tokens by one block.
//
// A token's squares are added in runs of 256, each folded in half until one number is left. A group of 32 lanes takes a
// run, with 8 elements in each lane. Run j's sum goes to partial sum j mod 32, and those are folded in half too.
#pragma once

#include "rmsnorm_lanes.h"

constexpr u32 kOctet = kNormRun / kLanes;

template <class Element>
struct Tokens {
  typedef Lanes<Element, 16> Values;
  static constexpr u32 kElementBytes = sizeof(typename Element::Stored), kVectors = kOctet / Values::kCount;

  // One lane's share of a run.
  struct Octet {
    Vector vectors[kVectors];
  };

  const Launch& launch;
  const Norm& norm;

  DEVICE u32 token_bytes() const { return norm.hidden * kElementBytes; }

  // Whether `normalize_tiles` can be used. Of fp8's two encodings it has only the GPU's own.
  DEVICE bool fit_tiles() const { return norm.tile_tokens != 0 && norm.is_aligned && !is_foreign_fp8(); }

  // Writes both outputs of `count` tokens from `first`, a tile of whole tokens at a time. A group of lanes holds kRuns
  // runs of one token in registers, its *span*, so each is read once. `open(token, span)` returns what starts to load
  // that span's v-th vector, and `finish` makes the sum of what was loaded. If kLooksAhead, the next tile's are under
  // way meanwhile.
  template <u32 kRuns, bool kLooksAhead, class Open, class Finish>
  DEVICE void normalize_tiles(u64 first, u32 count, bool writes_sums, Open open, Finish finish) const {
    __shared__ float run_sums[2][kRuns * kMaxThreads / kLanes];
    const u32 lane = threadIdx.x % kLanes, group = threadIdx.x / kLanes;
    const u32 row = group * norm.spans_reciprocal >> 16, span = group - row * norm.spans;
    const u32 octets = norm.hidden / kOctet, column = span * kRuns * kLanes + lane;
    const auto exists = [&](u32 done, u32 run) {
      return row < norm.tile_tokens && done + row < count && column + run * kLanes < octets;
    };
    decltype(open(0, 0)(0)) loaded[kRuns][kVectors] = {};
    const auto start_loads = [&](u32 done) {
      const auto load = open(exists(done, 0) ? done + row : 0, span);
      UNROLL for (u32 n = 0; n < kRuns * kVectors; ++n) {
        const u32 run = n / kVectors, v = n % kVectors;
        if (exists(done, run)) loaded[run][v] = load((run * kLanes + lane) * kVectors + v);
      }
    };
    start_loads(0);
    Octet weights[kRuns] = {};
    UNROLL for (u32 run = 0; run < kRuns; ++run) {
      if (exists(0, run)) weights[run] = ((const Octet*)norm.weight)[column + run * kLanes];
    }
    const float scale = load_scale();
    NO_UNROLL for (u32 done = 0, turn = 0;; turn ^= 1) {
      const u64 index = (first + done + row) * octets + column;
      Octet sums[kRuns];
      UNROLL for (u32 n = 0; n < kRuns * kVectors; ++n) {
        sums[n / kVectors].vectors[n % kVectors] = finish(loaded[n / kVectors][n % kVectors]);
      }
      if (kLooksAhead) start_loads(done + norm.tile_tokens);
      UNROLL for (u32 run = 0; run < kRuns; ++run) {
        if (exists(done, run) && writes_sums) store_octet((Octet*)launch.recv + index + run * kLanes, sums[run]);
        const float sum = fold_run(sums[run]);
        if (lane == 0) run_sums[turn][group * kRuns + run] = sum;
      }
      __syncthreads();
      float partial = 0;
      UNROLL for (u32 pass = 0; pass < kRuns * kMaxThreads / kLanes / kLanes; ++pass) {
        const u32 run = pass * kLanes + lane;
        if (run < norm.runs && row < norm.tile_tokens) partial += run_sums[turn][(group - span) * kRuns + run];
      }
      const float by = factor(partial);
      if (is_fp8()) {
        UNROLL for (u32 run = 0; run < kRuns; ++run) {
          const Chunk<8> codes = to_fp8<kFp8IsFnuz>(sums[run], weights[run], by, scale);
          if (exists(done, run)) ((Chunk<8>*)norm.output)[index + run * kLanes] = codes;
        }
      } else {
        UNROLL for (u32 run = 0; run < kRuns; ++run) {
          const Octet octet = to_elements(sums[run], weights[run], by);
          if (exists(done, run)) store_octet((Octet*)norm.output + index + run * kLanes, octet);
        }
      }
      if (!kLooksAhead || (done += norm.tile_tokens) >= count) return;
    }
  }

  // Writes the output of `count` tokens from `first`, whose sums this block has put in the call's `recv`. It takes any
  // size and alignment, and reads each token twice.
  DEVICE void normalize_in_place(u64 first, u32 count) const {
    __shared__ float partials[kLanes];
    NO_UNROLL for (u64 token = first; token < first + count; ++token) {
      __syncthreads();
      if (threadIdx.x < kLanes) partials[threadIdx.x] = 0;
      NO_UNROLL for (u32 start = 0; start < norm.hidden; start += blockDim.x * kOctet) {
        const u32 column = start + threadIdx.x * kOctet;
        const float sum = fold_run(load_octet(launch.recv, token, column));
        __syncthreads();
        if (threadIdx.x % kLanes == 0) partials[column / kNormRun % kLanes] += sum;
      }
      __syncthreads();
      const float by = factor(partials[threadIdx.x % kLanes]), scale = load_scale();
      NO_UNROLL for (u32 column = threadIdx.x * kOctet; column < norm.hidden; column += blockDim.x * kOctet) {
        const Octet sums = load_octet(launch.recv, token, column);
        write_output(token, column, sums, load_octet(norm.weight, 0, column), by, scale);
      }
    }
  }

  // The elements from `column` of a token in one of the caller's buffers. Those beyond its end are zeros.
  DEVICE Octet load_octet(u64 buffer, u64 token, u32 column) const {
    Octet octet = {};
    UNROLL for (u32 v = 0; v < kVectors; ++v) {
      const u32 at = column * kElementBytes + v * sizeof(Vector);
      const u64 address = buffer + token * token_bytes() + at;
      if (at >= token_bytes()) break;
      octet.vectors[v] =
          norm.is_aligned ? *(const Vector*)address : load_vector_out_of_line(address, token_bytes() - at);
    }
    return octet;
  }

  DEVICE void store_octet(u64 buffer, u64 token, u32 column, const Octet& octet) const {
    UNROLL for (u32 v = 0; v < kVectors; ++v) {
      const u32 at = column * kElementBytes + v * sizeof(Vector);
      const u64 address = buffer + token * token_bytes() + at;
      if (at >= token_bytes()) break;
      if (norm.is_aligned) {
        *(Vector*)address = octet.vectors[v];
      } else {
        store_vector_out_of_line(address, token_bytes() - at, octet.vectors[v]);
      }
    }
  }

  DEVICE void write_output(u64 token, u32 column, const Octet& sums, const Octet& weights, float by,
                           float scale) const {
    if (!is_fp8()) return store_octet(norm.output, token, column, to_elements(sums, weights, by));
    const Chunk<8> codes = is_fnuz() ? to_fp8<true>(sums, weights, by, scale) : to_fp8<false>(sums, weights, by, scale);
    store_output(norm.output + token * norm.hidden + column, norm.hidden - column, codes);
  }

  // The sum of the squares of a run, in every lane. The first five folds are between lanes. In each of the first three,
  // two lanes share out the elements, so that one is left in each, and the folds between elements are between lanes
  // too.
  static DEVICE float fold_run(const Octet& octet) {
    float squares[kOctet];
    widen(octet, squares);
    UNROLL for (u32 i = 0; i < kOctet; ++i) squares[i] *= squares[i];
    UNROLL for (u32 half = kOctet / 2; half > 0; half /= 2) {
      const bool is_upper = threadIdx.x & 4 * half;
      UNROLL for (u32 i = 0; i < half; ++i) {
        const float low = squares[i], high = squares[i + half];
        squares[i] = (is_upper ? high : low) + swap_lanes(is_upper ? low : high, 4 * half);
      }
    }
    float sum = squares[0];
    UNROLL for (u32 distance = 2; distance > 0; distance /= 2) sum += swap_lanes(sum, distance);
    UNROLL for (u32 distance = 16; distance > 2; distance /= 2) sum += swap_lanes(sum, distance);
    return sum;
  }

  // What a token is multiplied by, from each lane's partial sum of its squares.
  DEVICE float factor(float squares) const {
    UNROLL for (u32 distance = kLanes / 2; distance > 0; distance /= 2) squares += swap_lanes(squares, distance);
    return 1 / square_root(squares / float(norm.hidden) + bit_cast<float>(norm.epsilon));
  }

  DEVICE float load_scale() const { return norm.scale ? *(const float*)norm.scale : 1; }

 private:
  DEVICE bool is_fp8() const { return norm.output_type != launch.dtype; }
  DEVICE bool is_fnuz() const { return norm.output_type == kF8e4m3fnuz || norm.output_type == kF8e5m2fnuz; }
  DEVICE bool is_foreign_fp8() const { return kFp8IsFnuz ? is_fp8() && !is_fnuz() : is_fnuz(); }

  static DEVICE void store_octet(Octet* at, const Octet& octet) {
    UNROLL for (u32 v = 0; v < kVectors; ++v) store_streaming(at->vectors + v, octet.vectors[v]);
  }

  static DEVICE void widen(const Octet& octet, float* values) {
    UNROLL for (u32 v = 0; v < kVectors; ++v) {
      const Values wide = Values::widen(octet.vectors[v]);
      UNROLL for (u32 i = 0; i < Values::kCount; ++i) values[v * Values::kCount + i] = wide.at[i];
    }
  }

  static DEVICE void normalize(const Octet& sums, const Octet& weights, float by, float* values) {
    float wide_weights[kOctet];
    widen(sums, values);
    widen(weights, wide_weights);
    UNROLL for (u32 i = 0; i < kOctet; ++i) values[i] = values[i] * by * wide_weights[i];
  }

  static DEVICE Octet to_elements(const Octet& sums, const Octet& weights, float by) {
    float values[kOctet];
    normalize(sums, weights, by, values);
    Octet octet;
    UNROLL for (u32 v = 0; v < kVectors; ++v) {
      Values wide;
      UNROLL for (u32 i = 0; i < Values::kCount; ++i) wide.at[i] = values[v * Values::kCount + i];
      octet.vectors[v] = add_residual(wide, false, {});
    }
    return octet;
  }

  template <bool kIsFnuz>
  DEVICE Chunk<8> to_fp8(const Octet& sums, const Octet& weights, float by, float scale) const {
    float values[kOctet];
    normalize(sums, weights, by, values);
    Chunk<8> codes = {};
    const float inverse = 1 / scale;
    UNROLL for (u32 i = 0; i < kOctet; i += 2) {
      const float a = values[i] * inverse, b = values[i + 1] * inverse;
      const u32 ocp = norm.output_type == kF8e4m3 ? narrow_pair<F8E4M3>(a, b) : narrow_pair<F8E5M2>(a, b);
      const u32 fnuz = norm.output_type == kF8e4m3fnuz ? narrow_pair<F8E4M3Fnuz>(a, b) : narrow_pair<F8E5M2Fnuz>(a, b);
      codes.words[i / 4] |= (kIsFnuz ? fnuz : ocp) << i % 4 * 8;
    }
    return codes;
  }
};
