// What every kernel does around its data: counters, the signature, waiting and failing.
//
// A collective is a series of steps, and only a step's start ever waits for peers. One launch usually runs them all,
// but the host may launch them one by one. Peers cannot tell the difference.
#pragma once

#include "buffers.h"
#include "layout.h"

// From Hopper on, the host may let a kernel start before the one ahead of it has ended. This comes before any access.
DEVICE void await_kernel_before() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// `blocks` of it fit in one multiprocessor.
#if defined(OXCCL_TARGET_HIP)
// Once a parameter's address is taken, each thread copies all of it. So the kernel looks where the host has put it.
#define DENSE_KERNEL(blocks, name, Argument, argument)                         \
  DEVICE void name##_body(const Argument&);                                    \
  extern "C" __global__ void __launch_bounds__(kMaxThreads) name(Argument) {   \
    name##_body(*(const Argument*)__builtin_amdgcn_kernarg_segment_ptr());     \
  }                                                                            \
  DEVICE void name##_body(const Argument& argument)
#else
#define DENSE_KERNEL(blocks, name, Argument, argument)                                                             \
  DEVICE void name##_body(const Argument&);                                                                        \
  extern "C" __global__ void __launch_bounds__(kMaxThreads, blocks) name(const __grid_constant__ Argument given) { \
    await_kernel_before();                                                                                         \
    name##_body(given);                                                                                            \
  }                                                                                                                \
  DEVICE void name##_body(const Argument& argument)
#endif
#define KERNEL(name, Argument, argument) DENSE_KERNEL(1, name, Argument, argument)

// The rank `turn` places after this one. Ranks start with different peers, which spreads the load on the links.
DEVICE u32 peer_at(const Launch& launch, u32 turn) {
  return launch.rank + turn < launch.size ? launch.rank + turn : launch.rank + turn - launch.size;
}

// Sets of collectives.
constexpr u32 kReduces = 1 << kAllReduce | 1 << kReduceScatter | 1 << kReduce;
constexpr u32 kSendsParts = 1 << kReduceScatter | 1 << kAllToAll | 1 << kScatter;
constexpr u32 kReceivesParts = 1 << kAllGather | 1 << kAllToAll | 1 << kGather;
constexpr u32 kToRoot = 1 << kReduce | 1 << kGather;
constexpr u32 kFromRoot = 1 << kBroadcast | 1 << kScatter;

DEVICE bool is_one_of(const Launch& launch, u32 collectives) { return collectives >> launch.collective & 1; }

// What a rank tells its peers besides its signature: its scalar, or the places of its buffers.
struct Extras {
  u64 first, second;
};

// Parts that are not evenly spaced have no stride, and a table of their addresses. NVIDIA's always are.
DEVICE u64 part_of(u32 rank, u64 parts, u32 stride) {
#if !defined(__CUDA_ARCH__)
  if (stride == 0) return ((const u64*)parts)[rank];
#endif
  return parts + u64(rank) * stride;
}

struct Call {
  const Launch& launch;
  // From 1. It lives on the device so that each replay of a graph gets a new one. Only collectives use one up.
  u64 number;
  // How many steps earlier calls have signalled.
  u64 steps_before;

  DEVICE explicit Call(const Launch& launch)
      : launch(launch), number(state().calls + 1), steps_before(launch.adds_only ? 0 : state().steps) {}

  DEVICE State& state() const { return *(State*)launch.state; }
  DEVICE Board& board(u32 rank) const { return ((Board*)launch.boards)[rank]; }
  DEVICE Control& control(u32 rank) const { return *(Control*)part_of(rank, launch.inboxes, launch.inbox_bytes); }
  DEVICE u64 scratch(u32 rank) const { return part_of(rank, launch.scratches, launch.scratch_bytes); }

  // Every thread calls this first, and does nothing but `end_launch` if it is false.
  DEVICE bool may_start() const {
    const u32 halt = state().halt;
    if (halt == kHaltSuspended && threadIdx.x == 0) fail(kFaultSuspended, launch.rank, 0, 0);
    return !__syncthreads_or(halt);
  }

  // The same for a put or a signal. If a call of the copy engines was given up, no kernel has seen that.
  DEVICE bool may_start_one_sided() const {
    if (launch.extras[0] != 0 && __syncthreads_or(threadIdx.x == 0 && is_released())) return false;
    return may_start();
  }

  // The device's one wait for a peer. False if the host has given up on the call, and then nothing more may be sent.
  template <class Ready>
  DEVICE bool wait(u32 peer, Ready ready) const {
    NO_UNROLL for (u32 spins = 1; !ready(); ++spins) {
      spin_hint();
      if (spins % kSpinsPerCheck == 0 && !keep_waiting(peer, ready)) return false;
    }
    return true;
  }

  // A wait for the proxy, which reports late and lost peers itself.
  template <class Ready>
  DEVICE bool wait_for_host(Ready ready) const {
    NO_UNROLL for (u32 spins = 1; !ready(); ++spins) {
      spin_hint();
      if (spins % kSpinsPerCheck == 0 && is_released()) return false;
    }
    return true;
  }

  // The slow part of a wait, in which it talks to the host. `ready` must not use anything up.
  template <class Ready>
  DEVICE bool keep_waiting(u32 peer, Ready ready) const {
    if (is_released()) return false;
    if (awaits_in_vain(peer)) {
      // Pairs with the host's store to `gone`. A peer may do its part and then exit, so look once more.
      fence_system();
      if (!ready()) report(kFaultLost, peer, 0, 0);
    }
    return true;
  }

  // One thread calls this as a call begins.
  DEVICE void claim_communicator() const {
    if (swap(&state().running, 1)) fail(kFaultOverlap, launch.rank, 0, 0);
  }

  // Fails the call if `peer` has given up on one. Its stream has then gone on, so its buffers may hold anything, and
  // are no longer this rank's to write. It vouches for the reads before this thread's last fence.
  DEVICE bool stands_by(u32 peer) const {
    const bool has_withdrawn = load_relaxed(control(launch.rank).withdrawn + peer);
    if (has_withdrawn) fail(kFaultLost, peer, 0, 0);
    return !has_withdrawn;
  }

  // In step 0. Signatures have their own slots, so that they meet even if the ranks chose different kernels.
  DEVICE void send_signature(bool with_extras) const {
    const u32 peer = signature_duty();
    if (blockIdx.x != 0 || peer >= launch.size) return;
    if (peer == launch.rank) return claim_communicator();
    if (with_extras) {
      const Extras extras = own_extras();
      store_pair(control(peer).extras + pair_index(launch.rank), extras.first, extras.second);
      // Pairs with the acquire in `receive_extras`.
      fence_system();
    }
    store_pair(control(peer).signatures + pair_index(launch.rank), tagged(launch.shape), tagged(launch.count));
  }

  // In step 1, before any other wait. Having seen them all also proves that every peer has finished the call before.
  DEVICE void check_signatures() const {
    const u32 peer = signature_duty();
    if (blockIdx.x == 0 && peer < launch.size && peer != launch.rank) check_signature(peer);
  }

  // In the place of `check_signatures`, and again in each later launch. Every thread calls it, and gets every rank's
  // extras, as `adapt(rank, extras)` has left them. Null if the call has failed.
  template <class Adapt>
  DEVICE const Extras* receive_extras(Adapt adapt) const {
    __shared__ Extras all[kMaxRanks];
    const u32 peer = signature_duty();
    bool failed = false;
    if (peer < launch.size) {
      Extras extras = own_extras();
      if (peer != launch.rank && launch.adds_only) {
        extras.first = load_relaxed(&control(peer).scalar);
      } else if (peer != launch.rank) {
        failed = !check_signature(peer);
        // Pairs with the fence in `send_signature`, and the barrier below extends it to the whole block.
        load_acquire(control(launch.rank).signatures + pair_index(peer));
        load_pair(control(launch.rank).extras + pair_index(peer), extras.first, extras.second);
      }
      failed = failed || !adapt(peer, extras);
      all[peer] = extras;
    }
    return __syncthreads_or(failed) ? nullptr : all;
  }

  DEVICE const Extras* receive_scalars() const {
    return receive_extras([](u32, Extras&) { return true; });
  }

  // Every thread calls these two. Channels never wait for each other, only for their twins on the other ranks.
  DEVICE void signal_peers(u32 channel, u32 next_step) const {
    __syncthreads();
    const u32 peer = threadIdx.x;
    if (peer >= launch.size || peer == launch.rank) return;
    // Pairs with the acquire in `await_peers`, and for `stands_by` with the fence in `withdraw_if_released`.
    fence_system();
    store_relaxed(control(peer).flags + channel * kMaxRanks + launch.rank, steps_before + next_step);
  }

  DEVICE bool await_peers(u32 channel, u32 step) const {
    const u32 peer = threadIdx.x;
    const u64* const flag = control(launch.rank).flags + channel * kMaxRanks + peer;
    // The acquire pairs with the fence in `signal_peers`, and the barrier extends it to the whole block.
    const auto has_signalled = [&] { return load_acquire(flag) >= steps_before + step; };
    return !__syncthreads_or(peer < launch.size && peer != launch.rank && !wait(peer, has_signalled));
  }

  // Every thread calls this last. `steps` is what the call adds to the count of signalled steps.
  DEVICE void end_launch(u32 steps) const {
    __syncthreads();
    if (threadIdx.x == 0) rarely([*this, steps] { end_block(steps); });
  }

  // The packets that `source` sends to `owner` in this call. Calls take turns on two sets.
  DEVICE u64* packets(u32 owner, u32 source) const {
    const u64 index = (number % 2 * launch.size + source) * launch.packets_per_source;
    return (u64*)(scratch(owner) + index * kPacketBytes);
  }

  // Holds the stream until the host lets go, so that later work cannot consume an unfinished result.
  DEVICE void fail(u32 fault, u32 peer, u64 peer_shape, u64 peer_count) const {
    report(fault, peer, peer_shape, peer_count);
    while (!is_released()) nap();
  }

 private:
  DEVICE bool is_collective() const { return launch.shape < kTransfersShape || launch.shape > kSignalShape; }

  // The peer whose signature this thread handles, if below `size`. The block's last threads have the least other work.
  DEVICE u32 signature_duty() const { return blockDim.x - 1 - threadIdx.x; }

  DEVICE u32 pair_index(u32 source) const { return 2 * (u32(number % 2) * kMaxRanks + source); }

  DEVICE Extras own_extras() const {
    if (launch.scale != kScaleAtAddress) return {launch.extras[0], launch.extras[1]};
    const Chunk<8> scalar = load_input<8>(launch.extras[0], launch.element_bytes);
    return {bit_cast<u64>(scalar), 0};
  }

  DEVICE bool check_signature(u32 peer) const {
    u64 shape, count;
    const bool arrived = wait(peer, [&] {
      load_pair(control(launch.rank).signatures + pair_index(peer), shape, count);
      return u8(shape) == u8(number) && u8(count) == u8(number);
    });
    const bool agrees = shape == tagged(launch.shape) && count == tagged(launch.count);
    if (arrived && !agrees) fail(kFaultMismatch, peer, shape >> 8, count >> 8);
    return arrived && agrees;
  }

  // A slot is rewritten every second call, so a byte of the number is enough to tell new from old.
  DEVICE u64 tagged(u64 value) const { return value << 8 | u8(number); }

  DEVICE void end_block(u32 steps) const {
    // Outsiders take the ticket and the doorbells to mean that all blocks' work is visible. The first fence pairs with
    // the second, in the last block, and that one with the stream waits that they release.
    const bool is_watched = launch.ticket != 0 || launch.rings_doorbells;
    if (gridDim.x > 1) {
      if (is_watched) fence_device();
      if (fetch_add(&state().finished_blocks, 1) + 1 != gridDim.x) return;
      state().finished_blocks = 0;
    }
    state().claimed_tiles = 0;
    const bool ends_call = launch.end_step == launch.steps;
    const bool has_met_peers = is_collective() && launch.role != kRoleRelay;
    if (ends_call && !has_met_peers) {
      state().other_calls += 1;
      state().relayed_calls += launch.uncounted_calls;
    }
    if (ends_call && has_met_peers) {
      state().calls = number;
      state().steps = steps_before + steps;
      if (state().halt == 0) refresh_one_packet();
    }
    if (ends_call) state().running = 0;
    if (launch.rings_doorbells) ring_doorbells(ends_call);
    if (ends_call && launch.ticket != 0) {
      fence_device();
      store_relaxed(&state().ticket, launch.ticket);
    }
  }

  // Tells the host of the wait. True if `peer` will send nothing more.
  DEVICE bool awaits_in_vain(u32 peer) const {
    return rarely([*this, peer] {
      announce();
      store_relaxed(&board(launch.rank).awaited[peer], 1);
      return load_relaxed(&board(launch.rank).gone[peer]) != 0;
    });
  }

  DEVICE bool is_released() const {
    return rarely([*this] { return withdraw_if_released(); });
  }

  DEVICE bool withdraw_if_released() const {
    if (!load_relaxed(&board(launch.rank).release)) return false;
    store_relaxed(&state().halt, kHaltBroken);
    NO_UNROLL for (u32 peer = 0; peer < launch.size; ++peer) store_relaxed(control(peer).withdrawn + launch.rank, 1);
    // Pairs with the fence before `stands_by`, for whatever the stream goes on to write.
    fence_system();
    return true;
  }

  // Tells the host which call this is, for its messages.
  DEVICE void announce() const {
    const u64 counted = launch.role == kRoleWhole ? u64(number) : state().relayed_calls;
    const u64 label = is_collective() ? counted + launch.uncounted_calls : ~state().other_calls;
    store_relaxed(&board(launch.rank).call_number, label);
    store_relaxed(&board(launch.rank).call_shape, launch.shape);
    store_relaxed(&board(launch.rank).call_count, launch.count);
    store_relaxed(&board(launch.rank).last_ticket, state().ticket);
  }

  DEVICE void report(u32 fault, u32 peer, u64 peer_shape, u64 peer_count) const {
    rarely([*this, fault, peer, peer_shape, peer_count] {
      if (swap(&state().reported, 1)) return;
      Board& mine = board(launch.rank);
      announce();
      store_relaxed(&mine.peer_shape, peer_shape);
      store_relaxed(&mine.peer_count, peer_count);
      store_relaxed(&mine.peer, peer);
      // Pairs with the host's acquire load of `fault`.
      fence_system();
      store_relaxed(&mine.fault, fault);
    });
  }

  // A packet's flag has 32 bits, so one left alone for 2^32 calls would pass for new. Each call therefore stamps one
  // more as old, in the set that it has just finished with.
  DEVICE void refresh_one_packet() const {
    const u32 index = u32(number / 2) % (launch.size * launch.packets_per_source);
    store_pair(packets(launch.rank, 0) + 2 * index, number << 32, number << 32);
  }

  // A doorbell is a word that a stream waits on until it is not zero, since a graph cannot vary the value it waits for.
  // Rings take turns on its first two bytes: a peer can be one ring ahead, and clearing must not lose that one.
  DEVICE void ring_doorbells(bool ends_call) const {
    const u32 rings = state().rings;
    NO_UNROLL for (u32 peer = 0; peer < launch.size && launch.first_step > 0; ++peer) {
      store_relaxed((u8*)&board(launch.rank).doorbells[peer] + (rings + 1) % 2, 0);
    }
    announce();
    store_relaxed(&board(launch.rank).at_doorbells, !ends_call);
    if (ends_call) return;
    // Pairs with the peers' stream waits, and keeps the clearing above ahead of their next ring.
    fence_system();
    NO_UNROLL for (u32 peer = 0; peer < launch.size; ++peer) {
      store_relaxed((u8*)&board(peer).doorbells[launch.rank] + rings % 2, 1);
    }
    state().rings = rings + 1;
  }
};
