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
constexpr u32 kInFlight = K_INFLIGHT;

template <class Element>
struct Staged {
  const Call& call;
  const Launch& launch;
  u32 step = 0;
  u32 channel = 0;

  DEVICE void run() {
    for (step = launch.first_step; step < launch.end_step; ++step) {
      if (step == 0) call.send_signature();
      if (step == 1) call.check_signatures();
      for (channel = blockIdx.x; channel < launch.channels; channel += gridDim.x) {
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
    const u64 end = shard + launch.shard_stride < launch.total_bytes ? shard + launch.shard_stride : launch.total_bytes;
    return {start, start >= end ? 0 : end - start < launch.piece_bytes ? u32(end - start) : launch.piece_bytes};
  }

  // Does `store(peer, v, span, load(peer, v, span))` for vector v of each peer's piece. Peers and vectors share one
  // index, so that small pieces too keep every thread busy.
  template <class Load, class Store>
  DEVICE void copy_pieces(u32 round, Load load, Store store) const {
    const u32 end = (launch.size - 1) << launch.piece_shift;
    const auto with_vector = [&](u32 index, auto use) {
      const u32 peer = peer_at(launch, 1 + (index >> launch.piece_shift)), v = index & ((1u << launch.piece_shift) - 1);
      const Span whole = piece(peer, round);
      const u32 skipped = v * sizeof(Vector);
      if (index < end && skipped < whole.bytes) use(peer, v, Span{whole.start + skipped, whole.bytes - skipped});
    };
    for (u32 first = threadIdx.x; first < end; first += kInFlight * blockDim.x) {
      Vector held[kInFlight];
      UNROLL for (u32 i = 0; i < kInFlight; ++i) {
        with_vector(first + i * blockDim.x, [&](u32 peer, u32 v, Span span) { held[i] = load(peer, v, span); });
      }
      UNROLL for (u32 i = 0; i < kInFlight; ++i) {
        with_vector(first + i * blockDim.x, [&](u32 peer, u32 v, Span span) { store(peer, v, span, held[i]); });
      }
    }
  }

  DEVICE void scatter(u32 round) const {
    copy_pieces(
        round, [&](u32, u32, Span span) { return load_input<16>(launch.send + span.start, span.bytes); },
        [&](u32 peer, u32 v, Span, Vector vector) { slot(peer, launch.rank, step)[v] = vector; });
  }

  DEVICE void gather(u32 round) const {
    copy_pieces(
        round, [&](u32 peer, u32 v, Span) { return load_staged(slot(peer, peer, step - 1) + v); },
        [&](u32, u32, Span span, Vector vector) { store_output(launch.recv + span.start, span.bytes, vector); });
  }

  DEVICE void combine(u32 round) const {
    const Span own = piece(launch.rank, round);
    const u32 vectors = (own.bytes + sizeof(Vector) - 1) / sizeof(Vector);
    const u64 from = launch.send + (launch.collective == kAllGather ? offset_in_shard(round) : own.start);
    const u64 to = launch.recv + (launch.collective == kReduceScatter ? offset_in_shard(round) : own.start);
    const auto input = [&](u32 source, u32 v) {
      if (source != launch.rank) return load_staged(slot(launch.rank, source, step - 1) + v);
      return load_input<16>(from + v * sizeof(Vector), own.bytes - v * sizeof(Vector));
    };
    const auto output = [&](u32 v, Vector result) {
      if (launch.collective != kReduceScatter) slot(launch.rank, launch.rank, step)[v] = result;
      if (launch.recv) store_output(to + v * sizeof(Vector), own.bytes - v * sizeof(Vector), result);
    };

    if constexpr (!kIsAny<Element>) {
      if (launch.size <= 2) return sum<2>(vectors, input, output);
      if (launch.size <= 4) return sum<4>(vectors, input, output);
      return sum<kUnrolledRanks>(vectors, input, output);
    } else if (launch.collective == kAllGather || launch.collective == kBroadcast) {
      const u32 source = launch.collective == kAllGather ? launch.rank : launch.root;
      const auto only_input = [&](u32, u32 v) { return input(source, v); };
      map_vectors<1>(vectors, 1, only_input, [&](u32 v, const Vector* inputs) { output(v, inputs[0]); });
    } else {
      for (u32 v = threadIdx.x; v < vectors; v += blockDim.x) {
        const Vector mine = input(launch.rank, v);
        const auto of_rank = [&](u32 source) {
          return source == launch.rank ? mine : load_staged(slot(launch.rank, source, step - 1) + v);
        };
        Vector result = {};
        with_element_type(launch.dtype, [&](auto element) {
          result = reduce_any<decltype(element), 16>(launch.op, launch.size, of_rank);
        });
        output(v, result);
      }
    }
  }

  template <u32 kWidth, class Input, class Output>
  DEVICE void sum(u32 vectors, Input input, Output output) const {
    map_vectors<kWidth>(vectors, launch.size, input, [&](u32 v, const Vector* inputs) {
      output(v, sum_tree<Element, kWidth>(inputs, launch.size).finish(launch.op, launch.size));
    });
  }

  // Does `use(v, inputs)` with vector v of the first `sources` (at most kWidth) inputs, loading well ahead of the uses.
  template <u32 kWidth, class Input, class Use>
  DEVICE void map_vectors(u32 vectors, u32 sources, Input input, Use use) const {
    constexpr u32 kAhead = kWidth < kInFlight ? kInFlight / kWidth : 1;
    for (u32 first = threadIdx.x; first < vectors; first += kAhead * blockDim.x) {
      Vector held[kAhead][kWidth];
      UNROLL for (u32 i = 0; i < kAhead; ++i) {
        const u32 v = first + i * blockDim.x;
        UNROLL for (u32 source = 0; source < kWidth; ++source) {
          if (v < vectors && source < sources) held[i][source] = input(source, v);
        }
      }
      UNROLL for (u32 i = 0; i < kAhead; ++i) {
        if (first + i * blockDim.x < vectors) use(first + i * blockDim.x, held[i]);
      }
    }
  }
};
