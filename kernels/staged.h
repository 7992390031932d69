// Calls of any size, on any pointer, through staging buffers that are small enough to stay in the cache.
//
// Each rank owns one shard of the buffer. A round takes one piece of every shard through up to three stages, a step
// apart, so that three rounds are in flight:
//
// 1. Scatter: write the piece of each peer's shard into that peer's inbox.
// 2. Combine: reduce the pieces of the own shard in the fixed order, and publish the result in the own inbox.
// 3. Gather: read the peers' results.
//
// The gathers start at stage 2. The scatters and the all-to-all end there, and so does a one-shot all-reduce, in which
// every rank's shard is the whole buffer. Where there is a root, only it scatters or only it gathers. Of S bytes,
// stages 1 and 3 each put (n-1)/n S on a rank's link, the least possible. The one-shot puts (n-1)S there.
//
// The work is dealt out to channels, which never wait for each other. A step ends with a flag to the same channel of
// every peer, and writes the other half of the staging buffers than it reads. A block may run several channels, so each
// rank is free to choose its own grid.
#pragma once

#include "vectors.h"

template <class Element>
struct Staged {
  const Call& call;
  const Launch& launch;
  u32 step = 0;
  u32 channel = 0;
  const Extras* scalars = nullptr;

  // With `adds_only` the copy engines do all else, and order the steps.
  DEVICE void run() {
    const bool is_linked = !launch.adds_only;
    NO_UNROLL for (step = launch.first_step; step < launch.end_step; ++step) {
      if (step == 0) call.send_signature(is_scaled<Element>(launch));
      if (is_scaled<Element>(launch)) {
        if (step > 0 && !scalars && !(scalars = call.receive_scalars())) return;
      } else if (step == 1 && is_linked) {
        call.check_signatures();
      }
      NO_UNROLL for (channel = blockIdx.x; channel < launch.channels; channel += gridDim.x) {
        if (step > 0 && is_linked && !call.await_peers(channel, step)) return;
        run_stages();
        if (step + 1 < launch.steps && is_linked) call.signal_peers(channel, step + 1);
      }
    }
  }

 private:
  // A stretch of the caller's buffer.
  struct Span {
    u64 start;
    u32 bytes;
  };

  DEVICE bool starts_at_combine() const { return is_one_of(launch, kReceivesParts & ~kSendsParts); }
  DEVICE bool is_one_shot() const { return launch.shard_stride == 0; }
  DEVICE bool ends_at_combine() const { return is_one_of(launch, kSendsParts) || is_one_shot(); }

  DEVICE void run_stages() const {
    const u32 combine_lag = starts_at_combine() ? 0 : 1;
    const auto is_round = [&](u32 lag) { return step >= lag && step - lag < launch.rounds; };
    // First, while what the peers have scattered is still in the cache.
    if (is_round(combine_lag)) combine(step - combine_lag);
    if (combine_lag == 1 && launch.send && is_round(0) && !launch.adds_only) scatter(step);

    // An all-to-all has nothing to combine, so it gathers what was scattered.
    const bool swaps = kIsAny<Element> && launch.collective == kAllToAll;
    const u32 gather_lag = swaps ? 1 : combine_lag + 1;
    if (launch.adds_only || (ends_at_combine() && !swaps) || !launch.recv || !is_round(gather_lag)) return;
    if (launch.collective == kBroadcast && launch.rank == launch.root && launch.send == launch.recv) return;
    const auto staged = [&](u32 peer) { return slot(swaps ? launch.rank : peer, peer, step - 1); };
    copy_pieces<true>(launch.recv, step - gather_lag, staged);
  }

  // A rank publishes in the slot that bears its own number. A one-shot publishes nothing, and needs one slot fewer.
  DEVICE u32 slot_number(u32 owner, u32 source) const {
    return source - (source > owner && is_one_shot() && !launch.adds_only);
  }

  // What `source` writes to `owner`'s inbox in step `written`.
  DEVICE Vector* slot(u32 owner, u32 source, u32 written) const {
    const u32 half = u32(call.steps_before + written) % 2 * launch.staging_half_bytes;
    const u32 pieces_before = slot_number(owner, source) * launch.channels + channel;
    return (Vector*)(call.scratch(owner) + launch.staging_offset + half + pieces_before * launch.piece_bytes);
  }

  DEVICE u64 offset_in_shard(u32 round) const { return (u64(round) * launch.channels + channel) * launch.piece_bytes; }

  DEVICE Span piece(u32 owner, u32 round) const {
    const u64 shard = owner * launch.shard_stride, start = shard + offset_in_shard(round);
    const u64 next = shard + launch.shard_bytes, end = next < launch.total_bytes ? next : launch.total_bytes;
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

  DEVICE void combine(u32 round) const {
    const Span span = piece(launch.rank, round);
    const bool scatters = is_one_of(launch, kSendsParts & ~kReceivesParts);
    // Those that this call does not use are null.
    const u64 own = launch.send ? launch.send + (starts_at_combine() ? offset_in_shard(round) : span.start) : 0;
    const u64 output = launch.recv ? launch.recv + (scatters ? offset_in_shard(round) : span.start) : 0;
    Vector* const published = ends_at_combine() ? nullptr : slot(launch.rank, launch.rank, step);
    const Vector* const staged = slot(launch.rank, 0, step - 1);
    const u32 stride = launch.channels * launch.piece_bytes / sizeof(Vector), vectors = span.bytes / sizeof(Vector);
    const auto arrived = [&](u32 source, u32 v) {
      return load_staged(staged + slot_number(launch.rank, source) * stride + v);
    };

    const bool moves = kIsAny<Element> && !is_one_of(launch, kReduces);
    const u32 only_source = is_one_of(launch, kFromRoot) ? launch.root : launch.rank;
    const bool is_fast = (own | output) % sizeof(Vector) == 0 && (moves || !kIsAny<Element>);
    if (is_fast) {
      const auto load = [&](u32 nth, u32 v) {
        const u32 source = kIsAny<Element> ? only_source : nth;
        if (source == launch.rank) return load_streaming((const Vector*)own + v);
        return arrived(source, v);
      };
      const auto store = [&](u32 v, Vector result) {
        if (published) store_staged(published + v, result);
        if (output) store_streaming((Vector*)output + v, result);
      };
      if constexpr (kIsAny<Element>) {
        copy_vectors<u32>(threadIdx.x, blockDim.x, vectors, load, store);
      } else {
        sum_vectors<Element, u32>(launch, threadIdx.x, blockDim.x, vectors, load, store);
      }
    }
    for_each_leftover(span.bytes, is_fast, [&](u32 v, u32 skipped) {
      const u32 available = span.bytes - skipped;
      const Vector mine = own ? load_input<16>(own + skipped, available) : Vector{};
      const auto input = [&](u32 source) { return source == launch.rank ? mine : arrived(source, v); };
      const Vector result =
          moves ? input(only_source) : reduce<Element, 16>(launch, scalars, span.start + skipped, available, input);
      if (published) store_staged(published + v, result);
      if (output) store_output(output + skipped, available, result);
    });
  }
};
