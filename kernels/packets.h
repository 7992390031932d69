// Small calls: every 4 bytes of data travel in one atomic word with a flag, so that no fence is needed.
//
// In step 0 a rank writes its input to every rank that needs it; in step 1 it polls for its own packets and combines
// or places them. An all-reduce of S bytes puts 2(n-1)S on each rank's link, for one one-way latency.
#pragma once

#include "buffers.h"
#include "call.h"
#include "tree.h"

typedef Chunk<8> Payload;

template <class Element>
struct Packets {
  const Call& call;
  const Launch& launch;
  const Extras* scalars = nullptr;

  DEVICE void run() {
    const u32 count = u32((launch.shard_stride + sizeof(Payload) - 1) / sizeof(Payload));
    // Block 0 takes the last packets, so that the threads left over are those that handle the signatures.
    const u32 first = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    if (launch.first_step == 0) {
      call.send_signature(is_scaled<Element>(launch));
      NO_UNROLL for (u32 index = first; index < count && launch.send; index += threads) send(index);
    }
    if (launch.end_step == 2) {
      if (!is_scaled<Element>(launch)) {
        call.check_signatures();
      } else if (!(scalars = call.receive_scalars())) {
        return;
      }
      NO_UNROLL for (u32 index = first; index < count && launch.recv && receive(index); index += threads) {
      }
    }
  }

 private:
  DEVICE u64 offset(u32 index) const { return u64(index) * sizeof(Payload); }

  // What this rank contributes to `owner`'s result.
  DEVICE Payload input(u32 owner, u32 index) const {
    const u64 shard = is_one_of(launch, kSendsParts) ? owner * launch.shard_stride : 0;
    return load_input<8>(launch.send + shard + offset(index), launch.shard_stride - offset(index));
  }

  DEVICE void output(u32 shard, u32 index, Payload payload) const {
    const u64 start = shard * launch.shard_stride + offset(index);
    store_output(launch.recv + start, launch.shard_stride - offset(index), payload);
  }

  DEVICE void send(u32 index) const {
    const u64 flag = call.number << 32;
    Payload payload = input(launch.rank, index);
    // Read before any step 1 writes it: in an all-gather the input may be where another rank's part goes.
    if (kIsAny<Element> && !is_one_of(launch, kReduces) && launch.recv) {
      output(is_one_of(launch, kReceivesParts) ? launch.rank : 0, index, payload);
    }
    NO_UNROLL for (u32 turn = 1; turn < launch.size; ++turn) {
      const u32 owner = peer_at(launch, turn);
      if (is_one_of(launch, kToRoot) && owner != launch.root) continue;
      if (is_one_of(launch, kSendsParts)) payload = input(owner, index);
      store_pair(call.packets(owner, launch.rank) + 2 * index, flag | payload.words[0], flag | payload.words[1]);
    }
  }

  DEVICE bool poll(u32 source, u32 index, Payload& payload) const {
    u64 low, high;
    load_pair(call.packets(launch.rank, source) + 2 * index, low, high);
    payload = {{u32(low), u32(high)}};
    return u32(low >> 32) == u32(call.number) && u32(high >> 32) == u32(call.number);
  }

  DEVICE bool take(u32 source, u32 index, Payload& payload) const {
    return call.wait(source, [&] { return poll(source, index, payload); });
  }

  DEVICE bool receive(u32 index) const {
    if constexpr (!kIsAny<Element>) {
      return sum(index);
    } else {
      return is_one_of(launch, kReduces) ? combine(index) : place(index);
    }
  }

  DEVICE bool place(u32 index) const {
    const bool gathers = is_one_of(launch, kReceivesParts);
    NO_UNROLL for (u32 turn = 1; turn < launch.size; ++turn) {
      const u32 source = peer_at(launch, turn);
      if (!gathers && source != launch.root) continue;
      Payload payload;
      if (!take(source, index, payload)) return false;
      output(gathers ? source : 0, index, payload);
    }
    return true;
  }

  // All sources are polled at once, so that their latencies overlap.
  DEVICE bool sum(u32 index) const {
    Payload inputs[kUnrolledRanks];
    const Payload own = input(launch.rank, index);
    UNROLL for (u32 source = 0; source < kUnrolledRanks; ++source) inputs[source] = own;
    u32 missing = ((1u << launch.size) - 1) & ~(1u << launch.rank);
    const auto poll_all = [&] {
      bool arrived[kUnrolledRanks];
      UNROLL for (u32 source = 0; source < kUnrolledRanks; ++source) {
        arrived[source] = (missing >> source & 1) && poll(source, index, inputs[source]);
      }
      UNROLL for (u32 source = 0; source < kUnrolledRanks; ++source) missing &= ~(u32(arrived[source]) << source);
    };
    NO_UNROLL for (u32 source = 0; missing != 0; ++source) {
      if ((missing >> source & 1) && !call.wait(source, [&] { return poll_all(), !(missing >> source & 1); })) {
        return false;
      }
    }
    output(0, index, sum_tree<Element, kUnrolledRanks>(inputs, launch.size).finish(launch.op, launch.size));
    return true;
  }

  DEVICE bool combine(u32 index) const {
    Payload payload;
    NO_UNROLL for (u32 turn = 1; turn < launch.size; ++turn) {
      if (!take(peer_at(launch, turn), index, payload)) return false;
    }
    const Payload own = input(launch.rank, index);
    const auto arrived = [&](u32 source) {
      return source == launch.rank ? own : (poll(source, index, payload), payload);
    };
    output(0, index, reduce<Element, 8>(launch, scalars, offset(index), launch.shard_stride - offset(index), arrived));
    return true;
  }
};
