// An all-reduce with RMSNorm of any size: the staged all-reduce, with a gather that normalises.
//
// In each round a channel takes a batch of whole tokens. Those are cut into spans, of which a group of lanes moves one
// at a time, and each rank owns a piece of consecutive spans:
//
// 1. Scatter: write each peer's piece into its inbox. Inputs in symmetric windows need none.
// 2. Combine: add up the own piece and that of the residual, and publish the sum in the own inbox.
// 3. Gather: normalise the batch, straight from the ranks' inboxes.
//
// So the links carry what they do in an all-reduce, and a rank reads 1/n of the residual. A step signals before its
// gather, which then hides the flag's latency. That takes a second slot for the sums, since peers may be a step behind.
#pragma once

#include "direct.h"
#include "rmsnorm_tokens.h"

template <class Element>
struct NormedStaged {
  const Call& call;
  const Launch& launch;
  const Tokens<Element> tokens;
  u32 step = 0;
  u32 channel = 0;
  // The address of each rank's input, if they are in windows.
  const Extras* inputs = nullptr;

  DEVICE void run() {
    const bool is_direct = launch.extras[0] != 0;
    const auto is_round = [&](u32 lag) { return step >= lag && step - lag < launch.rounds; };
    const auto resolve = [&](u32 rank, Extras& places) {
      return call.stands_by(rank) && Direct<Element>{call, launch}.resolve(rank, places);
    };
    NO_UNROLL for (step = launch.first_step; step < launch.end_step; ++step) {
      if (step == 0) call.send_signature(is_direct);
      if (step == 1 && !is_direct) call.check_signatures();
      if (step > 0 && is_direct && !inputs && !(inputs = call.receive_extras(resolve))) return;
      // After the last signal a peer may begin its next call, and write to the half that this gather reads.
      const bool signals_early = step + 2 < launch.steps;
      const bool signals = step + 1 < launch.steps && step >= is_direct;
      NO_UNROLL for (channel = blockIdx.x; channel < launch.channels; channel += gridDim.x) {
        if (step > is_direct && !call.await_peers(channel, step)) return;
        if (is_round(0) && !is_direct) scatter(batch(step));
        if (is_round(1)) combine(batch(step - 1));
        if (signals && signals_early) call.signal_peers(channel, step + 1);
        if (is_round(2)) gather(batch(step - 2));
        if (signals && !signals_early) call.signal_peers(channel, step + 1);
      }
    }
    if (is_direct && launch.end_step == launch.steps && threadIdx.x < launch.size) call.stands_by(threadIdx.x);
  }

 private:
  static constexpr u32 kSpanBytes = kSpanRuns * kNormRun * Tokens<Element>::kElementBytes;
  static constexpr u32 kSpanVectors = kSpanBytes / sizeof(Vector), kEach = kSpanVectors / kLanes;

  struct Batch {
    u64 first;
    u32 count;
  };

  // Where it lies in the caller's buffers.
  struct Span {
    u64 start;
    u32 bytes;

    DEVICE bool has(u32 v) const { return v * sizeof(Vector) < bytes; }
  };

  DEVICE Batch batch(u32 round) const {
    const u32 most = tokens.norm.batch_tokens;
    const u64 first = (u64(round) * launch.channels + channel) * most, all = tokens.norm.tokens;
    return {first, first >= all ? 0 : all - first < most ? u32(all - first) : most};
  }

  DEVICE u32 piece_spans() const { return launch.piece_bytes / kSpanBytes; }

  // It is empty beyond the batch's end.
  DEVICE Span span(const Batch& batch, u32 nth) const {
    const u32 token = nth / tokens.norm.spans, skipped = (nth - token * tokens.norm.spans) * kSpanBytes;
    const u32 left = token < batch.count ? tokens.token_bytes() - skipped : 0;
    return {(batch.first + token) * tokens.token_bytes() + skipped, left < kSpanBytes ? left : kSpanBytes};
  }

  // The `nth` span that `source` writes to `owner`'s inbox in step `written`.
  DEVICE Vector* slot(u32 owner, u32 source, u32 written, u32 nth) const {
    const u32 half = u32(call.steps_before + written) % 2 * launch.staging_half_bytes;
    const u32 offset = launch.staging_offset + half + (source * launch.channels + channel) * launch.piece_bytes;
    return (Vector*)(call.scratch(owner) + (offset + nth * kSpanBytes));
  }

  // A rank publishes in the slot that bears its own number, and two steps later in one after all the ranks'.
  DEVICE Vector* published(u32 owner, u32 written, u32 nth) const {
    return slot(owner, written / 2 % 2 ? launch.size : owner, written, nth);
  }

  // Peers and spans share one index, so that small pieces too keep every thread busy.
  DEVICE void scatter(const Batch batch) const {
    const u32 lane = threadIdx.x % kLanes, end = (launch.size - 1) * piece_spans();
    NO_UNROLL for (u32 index = threadIdx.x / kLanes; index < end; index += blockDim.x / kLanes) {
      const u32 turn = index / piece_spans(), nth = index - turn * piece_spans(), owner = peer_at(launch, 1 + turn);
      const Span it = span(batch, owner * piece_spans() + nth);
      const Vector* const from = (const Vector*)(launch.send + it.start);
      Vector* const to = slot(owner, launch.rank, step, nth);
      if (!tokens.norm.is_aligned) {
        NO_UNROLL for (u32 v = lane; it.has(v); v += kLanes) store_staged(to + v, load_any(launch.send, it, v));
        continue;
      }
      Vector held[kEach] = {};
      UNROLL for (u32 i = 0; i < kEach; ++i) {
        if (it.has(lane + i * kLanes)) held[i] = load_streaming(from + lane + i * kLanes);
      }
      UNROLL for (u32 i = 0; i < kEach; ++i) {
        if (it.has(lane + i * kLanes)) store_staged(to + lane + i * kLanes, held[i]);
      }
    }
  }

  static DEVICE Vector load_any(u64 buffer, const Span& span, u32 v) {
    return load_vector_out_of_line(buffer + span.start + v * sizeof(Vector), span.bytes - v * sizeof(Vector));
  }

  DEVICE void combine(const Batch batch) const {
    const u32 n = launch.size;
    u64 low_bits = !tokens.norm.is_aligned;
    NO_UNROLL for (u32 source = 0; inputs && source < n; ++source) low_bits |= inputs[source].first;
    if (low_bits % sizeof(Vector) == 0 && n <= kUnrolledRanks) {
      return n <= 2 ? add<2>(batch) : n <= 4 ? add<4>(batch) : add<8>(batch);
    }
    NO_UNROLL for (u32 index = threadIdx.x; index < piece_spans() * kSpanVectors; index += blockDim.x) {
      const u32 nth = index / kSpanVectors, v = index % kSpanVectors;
      const Span it = span(batch, launch.rank * piece_spans() + nth);
      if (!it.has(v)) continue;
      const auto load = [&](u32 source) { return load_any(input(source, it, nth) - it.start, it, v); };
      const Vector residual = launch.bias ? load_any(launch.bias, it, v) : Vector{};
      const auto total = reduce_in_turn<Element, 16>(kSum, n, nullptr, load);
      store_staged(published(launch.rank, step, nth) + v, add_residual(total, launch.bias, residual));
    }
  }

  // Where `source`'s input for the `nth` span of the own piece is.
  DEVICE u64 input(u32 source, const Span& span, u32 nth) const {
    if (inputs) return inputs[source].first + span.start;
    return source == launch.rank ? launch.send + span.start : u64(slot(launch.rank, source, step - 1, nth));
  }

  // The fast loop, over whole aligned vectors of at most kWidth ranks. With more ranks, more groups share a span.
  template <u32 kWidth>
  DEVICE void add(const Batch batch) const {
    constexpr u32 kAhead = 8 / kWidth, kParts = kEach / kAhead;
    NO_UNROLL for (u32 index = threadIdx.x / kLanes; index < piece_spans() * kParts; index += blockDim.x / kLanes) {
      const u32 nth = index / kParts, first = index % kParts * kAhead * kLanes + threadIdx.x % kLanes;
      const Span it = span(batch, launch.rank * piece_spans() + nth);
      Vector held[kAhead][kWidth] = {}, residuals[kAhead] = {};
      UNROLL for (u32 i = 0; i < kAhead; ++i) {
        const Vector* const from = (const Vector*)(launch.bias + it.start) + first + i * kLanes;
        if (it.has(first + i * kLanes) && launch.bias) residuals[i] = load_streaming(from);
      }
      UNROLL for (u32 source = 0; source < kWidth; ++source) {
        const bool exists = source < launch.size, is_staged = !inputs && source != launch.rank;
        const Vector* const from = (const Vector*)input(exists ? source : 0, it, nth) + first;
        UNROLL for (u32 i = 0; i < kAhead; ++i) {
          if (exists && is_staged && it.has(first + i * kLanes)) held[i][source] = load_staged(from + i * kLanes);
          if (exists && !is_staged && it.has(first + i * kLanes)) held[i][source] = load_streaming(from + i * kLanes);
        }
      }
      Vector* const to = published(launch.rank, step, nth) + first;
      UNROLL for (u32 i = 0; i < kAhead; ++i) {
        const Vector sum = add_residual(sum_tree<Element, kWidth>(held[i], launch.size), launch.bias, residuals[i]);
        if (it.has(first + i * kLanes)) store_staged(to + i * kLanes, sum);
      }
    }
  }

  DEVICE void gather(const Batch batch) const {
    const auto open = [&](u32 token, u32 span) {
      const u32 nth = token * tokens.norm.spans + span, owner = nth / piece_spans();
      const Vector* const sums = published(owner, step - 1, nth - owner * piece_spans());
      return [=](u32 v) { return load_staged(sums + v); };
    };
    if (tokens.fit_tiles()) {
      const bool writes_sums = launch.recv != tokens.norm.output;
      const auto as_it_is = [](Vector sum) { return sum; };
      return tokens.template normalize_tiles<kSpanRuns, true>(batch.first, batch.count, writes_sums, open, as_it_is);
    }
    const u32 end = batch.count * tokens.norm.spans * kSpanVectors;
    NO_UNROLL for (u32 index = threadIdx.x; index < end; index += blockDim.x) {
      const u32 nth = index / kSpanVectors, v = index % kSpanVectors, at = v * sizeof(Vector);
      const Span it = span(batch, nth);
      if (it.has(v)) store_vector_out_of_line(launch.recv + it.start + at, it.bytes - at, open(0, nth)(v));
    }
    tokens.normalize_in_place(batch.first, batch.count);
  }
};
