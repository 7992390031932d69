// What every collective kernel does around its data: counters, the signature, waiting and failing.
//
// A call is a series of steps, and only a step's start ever waits for peers. One launch usually runs them all, but the
// host may launch them one by one. Peers cannot tell the difference.
#pragma once

#include "layout.h"
#include "platform.h"

// The rank `turn` places after this one. Ranks start with different peers, which spreads the load on the links.
DEVICE u32 peer_at(const Launch& launch, u32 turn) {
  return launch.rank + turn < launch.size ? launch.rank + turn : launch.rank + turn - launch.size;
}

struct Call {
  const Launch& launch;
  // From 1. It lives on the device so that each replay of a graph gets a new one.
  u64 number;
  // How many steps earlier staged calls have signalled.
  u64 steps_before;
  bool is_broken;

  DEVICE explicit Call(const Launch& launch)
      : launch(launch), number(state().calls + 1), steps_before(state().steps), is_broken(state().broken) {}

  DEVICE State& state() const { return *(State*)launch.state; }
  DEVICE Board& board(u32 rank) const { return ((Board*)launch.boards)[rank]; }
  DEVICE u64 inbox(u32 rank) const { return launch.inboxes + u64(rank) * launch.inbox_bytes; }

  // The device's one wait. False if the host has given up on the call, and then nothing more may be sent.
  template <class Ready>
  DEVICE bool wait(u32 peer, Ready ready) const {
    NO_UNROLL for (u32 spins = 1; !ready(); ++spins) {
      spin_hint();
      if (spins % kSpinsPerCheck != 0) continue;
      if (is_released()) return false;
      announce();
      store_relaxed(&board(launch.rank).awaited[peer], 1);
      if (load_relaxed(&board(launch.rank).gone[peer])) {
        // Pairs with the host's store to `gone`. A peer may do its part and then exit, so look once more.
        fence_system();
        if (ready()) break;
        report(kFaultLost, peer, 0, 0);
      }
    }
    return true;
  }

  // In step 0. Signatures have their own slots, so that they meet even if the ranks chose different kernels.
  DEVICE void send_signature() const {
    const u32 peer = signature_duty();
    if (peer >= launch.size) return;
    if (peer != launch.rank) {
      store_pair(signature_slot(peer, launch.rank), tagged(launch.shape), tagged(launch.count));
    } else if (swap(&state().running, 1)) {
      fail(kFaultOverlap, peer, 0, 0);
    }
  }

  // In step 1, before any other wait. Having seen them all also proves that every peer has finished the call before.
  DEVICE void check_signatures() const {
    const u32 peer = signature_duty();
    if (peer >= launch.size || peer == launch.rank) return;
    u64 shape, count;
    const bool arrived = wait(peer, [&] {
      load_pair(signature_slot(launch.rank, peer), shape, count);
      return u8(shape) == u8(number) && u8(count) == u8(number);
    });
    if (arrived && (shape != tagged(launch.shape) || count != tagged(launch.count))) {
      fail(kFaultMismatch, peer, shape >> 8, count >> 8);
    }
  }

  // Every thread calls this last. `steps` is what the call adds to the count of signalled steps.
  DEVICE void end_launch(u32 steps) const {
    __syncthreads();
    if (threadIdx.x != 0) return;
    // Outsiders take the ticket and the doorbells to mean that all blocks' work is visible. The first fence pairs with
    // the second, in the last block, and that one with the stream waits that they release.
    const bool is_watched = launch.ticket != 0 || launch.rings_doorbells;
    if (gridDim.x > 1) {
      if (is_watched) fence_device();
      if (fetch_add(&state().finished_blocks, 1) + 1 != gridDim.x) return;
      state().finished_blocks = 0;
    }
    const bool ends_call = launch.end_step == launch.steps;
    if (ends_call) {
      state().calls = number;
      state().steps = steps_before + steps;
      state().running = 0;
      refresh_one_packet();
    }
    if (launch.rings_doorbells) ring_doorbells(ends_call);
    if (ends_call && launch.ticket != 0) {
      fence_device();
      store_relaxed(&state().ticket, launch.ticket);
    }
  }

  // The packets that `source` sends to `owner` in this call. Calls take turns on two sets.
  DEVICE u64* packets(u32 owner, u32 source) const {
    const u64 index = (number % 2 * launch.size + source) * launch.packets_per_source;
    return (u64*)(inbox(owner) + kPacketsOffset + index * kPacketBytes);
  }

 private:
  // The peer whose signature this thread handles, if below `size`. The block's last threads have the least other work.
  DEVICE u32 signature_duty() const { return blockIdx.x == 0 ? blockDim.x - 1 - threadIdx.x : ~0u; }

  DEVICE u64* signature_slot(u32 owner, u32 source) const {
    return (u64*)(inbox(owner) + kSignaturesOffset) + 2 * (number % 2 * kMaxRanks + source);
  }

  // A slot is rewritten every second call, so a byte of the number is enough to tell new from old.
  DEVICE u64 tagged(u64 value) const { return value << 8 | u8(number); }

  DEVICE bool is_released() const {
    if (!load_relaxed(&board(launch.rank).release)) return false;
    store_relaxed(&state().broken, 1);
    return true;
  }

  // Tells the host which call this is, for its messages.
  DEVICE void announce() const {
    store_relaxed(&board(launch.rank).call_number, number);
    store_relaxed(&board(launch.rank).call_shape, launch.shape);
  }

  DEVICE void report(u32 fault, u32 peer, u64 peer_shape, u64 peer_count) const {
    if (swap(&state().reported, 1)) return;
    Board& mine = board(launch.rank);
    announce();
    store_relaxed(&mine.call_count, launch.count);
    store_relaxed(&mine.peer_shape, peer_shape);
    store_relaxed(&mine.peer_count, peer_count);
    store_relaxed(&mine.peer, peer);
    // Pairs with the host's acquire load of `fault`.
    fence_system();
    store_relaxed(&mine.fault, fault);
  }

  // Holds the stream until the host lets go, so that later work cannot consume an unfinished result.
  DEVICE void fail(u32 fault, u32 peer, u64 peer_shape, u64 peer_count) const {
    report(fault, peer, peer_shape, peer_count);
    while (!is_released()) __nanosleep(100000);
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
