// Calls of any size, on any pointer, through staging buffers that are small enough to stay in the cache.
//
// Each rank owns one shard of the buffer. A round takes one piece of every shard through up to three stages, a step
// apart, so that three rounds are in flight:
//
// 1. Scatter: write the piece of each peer's shard into that peer's inbox.
// 2. Combine: reduce the pieces of the own shard in the fixed order, and publish the result in the own inbox.
// 3. Gather: read the peers' results.
//
// An all-gather starts at stage 2 and a reduce-scatter ends there. In a broadcast only the root scatters, and in a
// reduce only the root gathers. Of S bytes, stages 1 and 3 each put (n-1)/n S on a rank's link, the least possible.
//
// The work is dealt out to channels, which never wait for each other. A step ends with a flag to the same channel of
// every peer, and writes the other half of the staging buffers than it reads. A block may run several channels, so each
// rank is free to choose its own grid.
#pragma once

#include "buffers.h"
#include "call.h"
#include "tree.h"

// Loads that each thread has in flight.
constexpr u32 kInFlight = 8;

template <class Element>
struct Staged {
  const Call& call;
  const Launch& launch;
  u32 step = 0;
  u32 channel = 0;

  DEVICE void run() {
    NO_UNROLL for (step = launch.first_step; step < launch.end_step; ++step) {
      if (step == 0) call.send_signature();
      if (step == 1) call.check_signatures();
      NO_UNROLL for (channel = blockIdx.x; channel < launch.channels; channel += gridDim.x) {
        if (step > 0 && !await_peers()) return;
        run_stages();
        if (step + 1 < launch.steps) signal_peers();
      }
    }
  }

 private:
  // A stretch of the caller's buffer.
  struct Span {
    u64 start;
    u32 bytes;
  };

  DEVICE void run_stages() const {
    const u32 combine_lag = launch.collective == kAllGather ? 0 : 1;
    const auto is_round = [&](u32 lag) { return step >= lag && step - lag < launch.rounds; };
    if (combine_lag == 1 && launch.send && is_round(0)) scatter(step);
    if (is_round(combine_lag)) combine(step - combine_lag);
    if (launch.collective == kReduceScatter || !launch.recv || !is_round(combine_lag + 1)) return;
    if (launch.collective != kBroadcast || launch.rank != launch.root || launch.send != launch.recv) {
      gather(step - combine_lag - 1);
    }
  }

  DEVICE u64* flag(u32 owner, u32 source) const {
    return (u64*)(call.inbox(owner) + kFlagsOffset) + channel * kMaxRanks + source;
  }

  DEVICE bool await_peers() const {
    const u32 peer = threadIdx.x;
    // The acquire pairs with the release in `signal_peers`, and the barrier extends it to the whole block.
    const auto has_signalled = [&] { return load_acquire(flag(launch.rank, peer)) >= call.steps_before + step; };
    return !__syncthreads_or(peer < launch.size && peer != launch.rank && !call.wait(peer, has_signalled));
  }

  DEVICE void signal_peers() const {
    __syncthreads();
    const u32 peer = threadIdx.x;
    if (peer < launch.size && peer != launch.rank) store_release(flag(peer, launch.rank), call.steps_before + step + 1);
  }

  // What `source` writes to `owner`'s inbox in step `written`. A rank publishes in the slot that bears its own number.
  DEVICE Vector* slot(u32 owner, u32 source, u32 written) const {
    const u32 half = u32(call.steps_before + written) % 2 * launch.staging_half_bytes;
    const u32 offset = launch.staging_offset + half + (source * launch.channels + channel) * launch.piece_bytes;
    return (Vector*)(call.inbox(owner) + offset);
  }

  DEVICE u64 offset_in_shard(u32 round) const { return (u64(round) * launch.channels + channel) * launch.piece_bytes; }

  DEVICE Span piece(u32 owner, u32 round) const {
    const u64 shard = owner * launch.shard_stride, start = shard + offset_in_shard(round);
    const u64 next = shard + launch.shard_stride, end = next < launch.total_bytes ? next : launch.total_bytes;
    return {start, start >= end ? 0 : end - start < launch.piece_bytes ? u32(end - start) : launch.piece_bytes};
  }

  // Copies each peer's piece of the caller's buffer to `staged(peer)`, or from there if kToBuffer.
  template <bool kToBuffer, class Slot>
  DEVICE void copy_pieces(u64 buffer, u32 round, Slot staged) const {
    const bool is_aligned = (buffer | launch.shard_stride) % sizeof(Vector) == 0;
    if (is_aligned) copy_whole_vectors<kToBuffer>(buffer, round, staged);
    if (is_aligned && launch.total_bytes % sizeof(Vector) == 0) return;
    NO_UNROLL for (u32 turn = 1; turn < launch.size; ++turn) {
      const u32 peer = peer_at(launch, turn);
      const Span span = piece(peer, round);
      for_each_leftover(span.bytes, is_aligned, [&](u32 v, u32 skipped) {
        const u64 address = buffer + span.start + skipped;
        if constexpr (kToBuffer) {
          store_output(address, span.bytes - skipped, load_staged(staged(peer) + v));
        } else {
          store_staged(staged(peer) + v, load_input<16>(address, span.bytes - skipped));
        }
      });
    }
  }

  // Peers and vectors share one index, so that small pieces too keep every thread busy.
  template <bool kToBuffer, class Slot>
  DEVICE void copy_whole_vectors(u64 buffer, u32 round, Slot staged) const {
    const u32 end = (launch.size - 1) << launch.piece_shift, vectors = piece(0, round).bytes / sizeof(Vector);
    const u64 start = buffer + offset_in_shard(round), limit = buffer + launch.total_bytes;
    NO_UNROLL for (u32 first = threadIdx.x; first < end; first += kInFlight * blockDim.x) {
      Vector held[kInFlight] = {};
      Vector* to[kInFlight];
      UNROLL for (u32 i = 0; i < kInFlight; ++i) {
        const u32 index = first + i * blockDim.x, v = index & ((1u << launch.piece_shift) - 1);
        const u32 peer = peer_at(launch, 1 + (index >> launch.piece_shift));
        Vector* const own = (Vector*)(start + peer * launch.shard_stride) + v;
        to[i] = nullptr;
        if (index >= end || v >= vectors || u64(own + 1) > limit) continue;
        held[i] = kToBuffer ? load_staged(staged(peer) + v) : load_streaming(own);
        to[i] = kToBuffer ? own : staged(peer) + v;
      }
      UNROLL for (u32 i = 0; i < kInFlight; ++i) {
        if (to[i]) kToBuffer ? store_streaming(to[i], held[i]) : store_staged(to[i], held[i]);
      }
    }
  }

  // Does `use(v, its offset)` for the vectors of `bytes` that the fast loops leave: the partial last one if the buffer
  // is aligned, and else all.
  template <class Use>
  DEVICE void for_each_leftover(u32 bytes, bool is_aligned, Use use) const {
    const u32 done = is_aligned ? bytes / sizeof(Vector) : 0;
    NO_UNROLL for (u32 v = done + threadIdx.x; v * sizeof(Vector) < bytes; v += blockDim.x) use(v, v * sizeof(Vector));
  }

  DEVICE void scatter(u32 round) const {
    copy_pieces<false>(launch.send, round, [&](u32 peer) { return slot(peer, launch.rank, step); });
  }

  DEVICE void gather(u32 round) const {
    copy_pieces<true>(launch.recv, round, [&](u32 peer) { return slot(peer, peer, step - 1); });
  }

  // The places that the combine stage reads and writes. Those that this call does not use are null.
  struct Operands {
    const Vector* own;
    // What rank 0 staged, and the vectors from there to the next rank's.
    const Vector* staged;
    u32 stride;
    Vector* published;
    Vector* output;
  };

  DEVICE void combine(u32 round) const {
    const Span own = piece(launch.rank, round);
    const bool gathers = launch.collective == kAllGather, scatters = launch.collective == kReduceScatter;
    const Operands at = {
        launch.send ? (const Vector*)(launch.send + (gathers ? offset_in_shard(round) : own.start)) : nullptr,
        slot(launch.rank, 0, step - 1),
        launch.channels * launch.piece_bytes / u32(sizeof(Vector)),
        scatters ? nullptr : slot(launch.rank, launch.rank, step),
        launch.recv ? (Vector*)(launch.recv + (scatters ? offset_in_shard(round) : own.start)) : nullptr,
    };
    const bool moves = kIsAny<Element> && (gathers || launch.collective == kBroadcast);
    const u32 only_source = gathers ? launch.rank : launch.root, vectors = own.bytes / sizeof(Vector);
    const bool is_fast = (u64(at.own) | u64(at.output)) % sizeof(Vector) == 0 && (moves || !kIsAny<Element>);
    if (is_fast) {
      if constexpr (kIsAny<Element>) {
        combine_whole_vectors<1>(at, vectors, only_source, 1, [](const Vector* inputs) { return inputs[0]; });
      } else {
        launch.size <= 2 ? sum<2>(at, vectors) : launch.size <= 4 ? sum<4>(at, vectors) : sum<8>(at, vectors);
      }
    }
    for_each_leftover(own.bytes, is_fast, [&](u32 v, u32 skipped) {
      const Vector mine = at.own ? load_input<16>(u64(at.own) + skipped, own.bytes - skipped) : Vector{};
      const auto input = [&](u32 source) {
        return source == launch.rank ? mine : load_staged(at.staged + source * at.stride + v);
      };
      const Vector result = moves ? input(only_source) : reduce<Element, 16>(launch, input);
      if (at.published) store_staged(at.published + v, result);
      if (at.output) store_output(u64(at.output) + skipped, own.bytes - skipped, result);
    });
  }

  template <u32 kWidth>
  DEVICE void sum(const Operands& at, u32 vectors) const {
    static_assert(kUnrolledRanks <= 8, "the widest sum must take every rank");
    combine_whole_vectors<kWidth>(at, vectors, 0, launch.size, [&](const Vector* inputs) {
      return sum_tree<Element, kWidth>(inputs, launch.size).finish(launch.op, launch.size);
    });
  }

  // Stores `result(inputs)` for each vector of `sources` ranks (at most kWidth), loading well ahead of the stores.
  template <u32 kWidth, class Result>
  DEVICE void combine_whole_vectors(const Operands& at, u32 vectors, u32 first_source, u32 sources,
                                    Result result) const {
    constexpr u32 kAhead = kWidth < kInFlight ? kInFlight / kWidth : 1;
    NO_UNROLL for (u32 first = threadIdx.x; first < vectors; first += kAhead * blockDim.x) {
      Vector held[kAhead][kWidth] = {};
      UNROLL for (u32 i = 0; i < kAhead; ++i) {
        const u32 v = first + i * blockDim.x;
        UNROLL for (u32 nth = 0; nth < kWidth; ++nth) {
          const u32 source = first_source + nth;
          if (v >= vectors || nth >= sources) continue;
          const Vector* const staged = at.staged + source * at.stride + v;
          held[i][nth] = source == launch.rank ? load_streaming(at.own + v) : load_staged(staged);
        }
      }
      UNROLL for (u32 i = 0; i < kAhead; ++i) {
        const u32 v = first + i * blockDim.x;
        if (v >= vectors) break;
        const Vector combined = result(held[i]);
        if (at.published) store_staged(at.published + v, combined);
        if (at.output) store_streaming(at.output + v, combined);
      }
    }
  }
};
