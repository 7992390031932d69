// Calls on symmetric windows. Ranks read and write each other's buffers, so every byte moves once.
//
// In step 0 a rank says where its buffers are, which also says that they are ready. In step 1 it does its share of the
// work, and in step 2 it waits until no peer needs its buffers any more.
#pragma once

#include "vectors.h"

template <class Element>
struct Direct {
  const Call& call;
  const Launch& launch;
  // The addresses of each rank's input and output. Those of a peer are zero unless they are in a window.
  const Extras* buffers = nullptr;

  DEVICE void run() {
    const auto runs = [&](u32 step) { return launch.first_step <= step && step < launch.end_step; };
    if (runs(0)) call.send_signature(true);
    if (runs(1)) {
      buffers = call.receive_extras([&](u32 rank, Extras& places) {
        return call.stands_by(rank) && resolve(rank, places);
      });
      if (!buffers) return;
      NO_UNROLL for (u32 channel = blockIdx.x; channel < launch.channels; channel += gridDim.x) {
        const u32 jobs = has_job_for_each() ? launch.size : 1;
        NO_UNROLL for (u32 turn = 0; turn < jobs; ++turn) work(job(peer_at(launch, turn)), channel);
        call.signal_peers(channel, 2);
      }
    }
    NO_UNROLL for (u32 channel = blockIdx.x; runs(2) && channel < launch.channels; channel += gridDim.x) {
      if (!call.await_peers(channel, 2)) return;
    }
    if (runs(2) && threadIdx.x < launch.size) call.stands_by(threadIdx.x);
  }

  // Turns the places that `rank` has named into addresses.
  DEVICE bool resolve(u32 rank, Extras& places) const {
    u64 unknown = 0;
    const auto address = [&](u64 place) -> u64 {
      if (place == 0) return 0;
      const u64 view = call.control(launch.rank).windows[((place >> kPlaceOffsetBits) - 1) * launch.size + rank];
      if (view == 0) unknown = place;
      return view + place % (u64(1) << kPlaceOffsetBits);
    };
    const bool is_own = rank == launch.rank;
    places = {is_own ? launch.send : address(places.first), is_own ? launch.recv : address(places.second)};
    if (unknown != 0) call.fail(kFaultWindow, rank, unknown, 0);
    return unknown == 0;
  }

 private:
  // With fewer for each channel, blocks end too close together for claims to pay.
  static constexpr u32 kLeastTiles = 16;

  // The same stretch of one rank's buffer, or of every rank's.
  struct Side {
    u32 first, ranks;
    u64 offset;
  };

  struct Job {
    Side inputs, outputs;
    u64 bytes;
  };

  // What this rank does, for `peer` if it has a job for each.
  DEVICE Job job(u32 peer) const {
    const u32 rank = launch.rank, root = launch.root, n = launch.size;
    const u64 part = launch.shard_stride;
    switch (launch.collective) {
      case kReduceScatter: return {{0, n, rank * part}, {rank, 1, 0}, part};
      case kAllGather: return {{rank, 1, 0}, {0, n, rank * part}, part};
      case kAllToAll: return {{peer, 1, rank * part}, {rank, 1, peer * part}, part};
      case kGather: return {{peer, 1, 0}, {rank, 1, peer * part}, rank == root ? part : 0};
      case kScatter: return {{rank, 1, peer * part}, {peer, 1, 0}, rank == root ? part : 0};
    }
    // Each rank takes a shard, unless only the root can reach the buffer that it alone has.
    const bool from_root = launch.collective == kBroadcast, to_root = launch.collective == kReduce;
    const Extras of_root = rank == root ? Extras{launch.extras[0], launch.extras[1]} : buffers[root];
    const bool is_shared = from_root ? of_root.first != 0 : !to_root || of_root.second != 0;
    const u64 total = launch.total_bytes, start = is_shared ? rank * part : rank == root ? 0 : total;
    const u64 left = start < total ? total - start : 0;
    const Side all = {0, n, start}, one = {root, 1, start};
    return {from_root ? one : all, to_root ? one : all, is_shared && part < left ? part : left};
  }

  DEVICE bool has_job_for_each() const { return is_one_of(launch, 1 << kAllToAll | 1 << kGather | 1 << kScatter); }

  // Does `use(first, stride, end)` for this thread's vectors. Some multiprocessors are nearer to memory than others, so
  // a long job is cut into tiles, and a block claims its next one while it works on the last.
  template <class Use>
  DEVICE void for_each_share(const Job& job, u32 channel, u64 vectors, Use use) const {
    __shared__ u64 next_tile[2];
    const u32 inputs = job.inputs.ranks;
    const u64 tile_vectors = blockDim.x * (inputs == 1 ? kInFlight : inputs == 2 ? kInFlight / 2 : kInFlight / 4);
    const bool is_tiled = !has_job_for_each() && vectors >= kLeastTiles * tile_vectors * launch.channels;
    NO_UNROLL for (u64 tile = channel, turn = 0;; turn ^= 1) {
      const u64 claim = is_tiled && threadIdx.x == 0 ? fetch_add_system(&call.state().claimed_tiles, u64(1)) : 0;
      const u64 start = tile * (is_tiled ? tile_vectors : blockDim.x);
      const u64 end = is_tiled && start + tile_vectors < vectors ? start + tile_vectors : vectors;
      use(start + threadIdx.x, is_tiled ? blockDim.x : launch.channels * blockDim.x, end);
      if (!is_tiled) return;
      if (threadIdx.x == 0) next_tile[turn] = launch.channels + claim;
      __syncthreads();
      tile = next_tile[turn];
      if (tile * tile_vectors >= vectors) return;
    }
  }

  DEVICE void work(const Job job, u32 channel) const {
    const auto input = [&](u32 nth) { return buffers[job.inputs.first + nth].first + job.inputs.offset; };
    const auto output = [&](u32 nth) { return buffers[job.outputs.first + nth].second + job.outputs.offset; };
    u64 low_bits = 0;
    NO_UNROLL for (u32 nth = 0; nth < job.inputs.ranks; ++nth) low_bits |= input(nth);
    NO_UNROLL for (u32 nth = 0; nth < job.outputs.ranks; ++nth) low_bits |= output(nth);

    const bool moves = kIsAny<Element> && !is_one_of(launch, kReduces);
    const bool is_fast = low_bits % sizeof(Vector) == 0 && (moves || !kIsAny<Element>);
    const u64 first = channel * blockDim.x + threadIdx.x, stride = launch.channels * blockDim.x;
    const u64 vectors = is_fast ? job.bytes / sizeof(Vector) : 0;
    const auto load = [&](u32 nth, u64 v) { return load_streaming((const Vector*)input(nth) + v); };
    const auto store = [&](u64 v, Vector result) {
      NO_UNROLL for (u32 nth = 0; nth < job.outputs.ranks; ++nth) store_streaming((Vector*)output(nth) + v, result);
    };
    for_each_share(job, channel, vectors, [&](u64 first, u64 stride, u64 end) {
      if constexpr (kIsAny<Element>) {
        copy_vectors<u64>(first, stride, end, load, store);
      } else {
        sum_vectors<Element, u64>(launch, first, stride, end, load, store);
      }
    });

    NO_UNROLL for (u64 at = (vectors + first) * sizeof(Vector); at < job.bytes; at += stride * sizeof(Vector)) {
      const u64 available = job.bytes - at;
      const auto piece = [&](u32 nth) { return load_vector_out_of_line(input(nth) + at, available); };
      const Vector result = moves ? piece(0) : reduce<Element, 16>(launch, nullptr, 0, 0, piece);
      NO_UNROLL for (u32 nth = 0; nth < job.outputs.ranks; ++nth) store_output(output(nth) + at, available, result);
    }
  }
};
