// A small all-reduce with RMSNorm: every rank sends its input to all as packets.
//
// One multiprocessor would take microseconds over a token, so its runs are dealt out to the groups of lanes of the
// whole grid. They tell each other the runs' sums of squares in packets too, which a rank has to spare in those to
// itself. A thread touches the same elements in every pass, so the buffers may coincide.
#pragma once

#include "rmsnorm_tokens.h"

template <class Element>
struct NormedPackets {
  typedef typename Tokens<Element>::Octet Octet;
  typedef Lanes<Element, 16> Values;
  static constexpr u32 kVectors = Tokens<Element>::kVectors;

  const Call& call;
  const Launch& launch;
  const Tokens<Element> tokens;
  // The host has given up. A thread then waits no more, but goes on beside the others of its group.
  bool is_lost = false;

  DEVICE void run() {
    if (launch.first_step == 0) {
      call.send_signature(false);
      for_each_run([&](const Run& run) { send(run); });
    }
    if (launch.end_step < 2) return;
    call.check_signatures();
    for_each_run([&](const Run& run) { add(run); });
    for_each_run([&](const Run& run) { normalize(run); });
  }

 private:
  // The sources whose packets are polled together, so that their latencies overlap.
  static constexpr u32 kTogether = 4;

  // This lane's part in one. Beyond the end of a token or of the call it has nothing.
  struct Run {
    u32 index, token, column;
    bool is_in_call, exists;
  };

  template <class Use>
  DEVICE void for_each_run(Use use) const {
    const Norm& norm = tokens.norm;
    const u32 groups = blockDim.x / kLanes, all = norm.tokens * norm.runs;
    NO_UNROLL for (u32 first = blockIdx.x * groups; first < all; first += gridDim.x * groups) {
      const u32 index = first + threadIdx.x / kLanes, token = index / norm.runs;
      const u32 column = (index - token * norm.runs) * kNormRun + threadIdx.x % kLanes * kOctet;
      use(Run{index, token, column, index < all, index < all && column < norm.hidden});
    }
  }

  // The words before the first of a vector's two packets. Neighbouring lanes have neighbouring packets.
  static DEVICE u32 words_before(const Run& run, u32 v) {
    return 2 * ((run.index * kVectors + v) * 2 * kLanes + threadIdx.x % kLanes);
  }

  DEVICE bool is_new(u64 word) const { return u32(word >> 32) == u32(call.number); }

  DEVICE void send(const Run& run) const {
    if (!run.exists) return;
    const Octet own = tokens.load_octet(launch.send, run.token, run.column);
    const u64 flag = call.number << 32;
    NO_UNROLL for (u32 turn = 1; turn < launch.size; ++turn) {
      u64* const packets = call.packets(peer_at(launch, turn), launch.rank);
      UNROLL for (u32 n = 0; n < 2 * kVectors; ++n) {
        const u32* const words = own.vectors[n / 2].words + n % 2 * 2;
        store_pair(packets + words_before(run, n / 2) + n % 2 * 2 * kLanes, flag | words[0], flag | words[1]);
      }
    }
  }

  // Leaves the sum in the call's `recv`, and tells the grid that of its squares.
  DEVICE void add(const Run& run) {
    Octet sums = {};
    if (run.exists) {
      const Octet own = tokens.load_octet(launch.send, run.token, run.column);
      const Octet residual = launch.bias ? tokens.load_octet(launch.bias, run.token, run.column) : Octet{};
      UNROLL for (u32 v = 0; v < kVectors; ++v) {
        sums.vectors[v] = add_residual(receive(words_before(run, v), own.vectors[v]), launch.bias, residual.vectors[v]);
      }
    }
    const float squares = tokens.fold_run(sums);
    if (run.is_in_call && threadIdx.x % kLanes == 0) {
      store_relaxed(call.packets(launch.rank, launch.rank) + run.index, call.number << 32 | bit_cast<u32>(squares));
    }
    if (run.exists) tokens.store_octet(launch.recv, run.token, run.column, sums);
  }

  // The sum of all ranks' vectors. Subtrees of kTogether merge as the ranks do in `reduce_in_turn`.
  DEVICE Values receive(u32 offset, Vector own) {
    Values stack[4];
    static_assert(kMaxRanks <= kTogether << 4, "the stack must be as deep as the tree");
    NO_UNROLL for (u32 first = 0, depth = 0;; first += kTogether) {
      Values sum = receive_subtree(first, offset, own);
      const bool is_last = first + kTogether >= launch.size;
      NO_UNROLL for (u32 carry = is_last ? ~0u : first / kTogether; (carry & 1) && depth > 0; carry >>= 1) {
        sum = Values::combine(kSum, stack[--depth], sum);
      }
      if (is_last) return sum;
      stack[depth++] = sum;
    }
  }

  DEVICE Values receive_subtree(u32 first, u32 offset, Vector own) {
    const u64* const packets = call.packets(launch.rank, first) + offset;
    const auto is_sent = [&](u32 nth) { return first + nth < launch.size && first + nth != launch.rank; };
    u64 words[kTogether][4];
    u32 late = 0;
    const auto poll = [&] {
      UNROLL for (u32 nth = 0; nth < kTogether; ++nth) {
        const u64* const at = packets + nth * 2 * launch.packets_per_source;
        UNROLL for (u32 i = 0; i < 4; ++i) words[nth][i] = call.number << 32;
        if (!is_sent(nth)) continue;
        load_pair(at, words[nth][0], words[nth][1]);
        load_pair(at + 2 * kLanes, words[nth][2], words[nth][3]);
      }
      late = kTogether;
      UNROLL for (u32 nth = 0; nth < kTogether; ++nth) {
        const u64* const it = words[nth];
        if (!(is_new(it[0]) & is_new(it[1]) & is_new(it[2]) & is_new(it[3]))) late = nth;
      }
      return late == kTogether;
    };
    NO_UNROLL for (u32 spins = 1; !poll() && !is_lost; ++spins) {
      spin_hint();
      if (spins % kSpinsPerCheck != 0) continue;
      const u64* const at = packets + late * 2 * launch.packets_per_source;
      is_lost = !call.keep_waiting(first + late, [&] {
        bool has_come = true;
        NO_UNROLL for (u32 i = 0; i < 4; ++i) has_come &= is_new(load_relaxed(at + i / 2 * 2 * kLanes + i % 2));
        return has_come;
      });
    }
    Vector inputs[kTogether];
    UNROLL for (u32 n = 0; n < kTogether * 4; ++n) {
      inputs[n / 4].words[n % 4] = first + n / 4 == launch.rank ? own.words[n % 4] : u32(words[n / 4][n % 4]);
    }
    return sum_tree<Element, kTogether>(inputs, launch.size - first);
  }

  DEVICE void normalize(const Run& run) {
    const Norm& norm = tokens.norm;
    Octet sums = {}, weights = {};
    if (run.exists) {
      sums = tokens.load_octet(launch.recv, run.token, run.column);
      weights = tokens.load_octet(norm.weight, 0, run.column);
    }
    const float scale = tokens.load_scale();
    const u64* const run_sums = call.packets(launch.rank, launch.rank) + run.token * norm.runs;
    float partial = 0;
    NO_UNROLL for (u32 nth = threadIdx.x % kLanes; run.is_in_call && nth < norm.runs && !is_lost; nth += kLanes) {
      u64 word;
      // No peer is waited for: whoever does that reports it.
      is_lost = !call.wait_for_host([&] { return is_new(word = load_relaxed(run_sums + nth)); });
      partial += bit_cast<float>(u32(word));
    }
    const float by = tokens.factor(partial);
    if (run.exists) tokens.write_output(run.token, run.column, sums, weights, by, scale);
  }
};
