// Kernels that use each GIN call, and check what they receive before they end.
#pragma once

#include "gin_job.h"

constexpr uint32_t kManyBarriers = 4096;

// Every rank puts to every rank, at odd places and in one piece or several.
template <class Coop>
__device__ void exchange(Coop coop, const Job& job) {
  const struct { size_t to, from, bytes; } cases[] = {{0, 0, 0}, {0, 0, 1}, {3, 6, 13}, {32, 16, 4096}, {9, 2, 40001}};
  const ncclGin gin(job.comm, 1);
  const ncclTeam world = ncclTeamWorld(job.comm);
  // The signal has lasted since the launch before.
  uint64_t arrivals = job.round * 5 * world.nRanks;
  EXPECT(gin.readSignal(0) == arrivals);
  fill(coop, job, job.round, 41000);
  for (const auto& it : cases) {
    meet(coop, job);
    for (int peer = 0; peer < world.nRanks; ++peer) {
      gin.put(world, peer, job.recv, world.rank * kArea + it.to, job.send, it.from, it.bytes, ncclGin_WeakSignalInc{0},
              ncclGin_None(), coop);
    }
    gin.waitSignal(coop, 0, arrivals += world.nRanks);
    for (int peer = 0; peer < world.nRanks; ++peer) consume(coop, job, peer, job.round, it.to, it.from, it.bytes);
  }
  gin.flush(coop);
}

// A group that is none of ours.
struct FirstTwoLanes {
  __device__ int thread_rank() const { return threadIdx.x % 2; }
  __device__ int size() const { return 2; }
  __device__ void sync() const { ncclCoopTile<2>().sync(); }
};

// Only the last wave takes part. The others wait for it without a barrier, so one within a call would never open.
template <class Coop>
__global__ void exchange_in_last_wave(Job job) {
  __shared__ volatile int is_over;
  is_over = 0;
  __syncthreads();
  const int lane = int(threadIdx.x) - int(blockDim.x - warpSize);
  if (lane >= 0 && lane < Coop().size()) {
    exchange(Coop(), job);
    is_over = 1;
  }
  while (lane < 0 && !is_over) oxccl::nap();
}

__global__ void exchange_in_block(Job job) { exchange(ncclCoopCta(), job); }

// Half of the coop's threads have returned.
template <class Coop>
__global__ void receive_shorthanded(Job job) {
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  fill(ncclCoopCta(), job, job.round, 20001);
  __syncthreads();
  if (int(threadIdx.x) >= Coop().size() / 2) return;
  gin.put(world, world.rank, job.recv, world.rank * kArea, job.send, 0, 20001, ncclGin_WeakSignalInc{6}, ncclGin_None(),
          Coop());
  gin.waitSignal(Coop(), 6, job.round + 1);
  if (threadIdx.x == 0) consume(ncclCoopThread(), job, world.rank, job.round, 0, 0, 20001);
}

// A strong signal covers the puts before it, whichever way it is sent.
__global__ void strong_signals(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  const int next = (world.rank + 1) % world.nRanks, last = (world.rank + world.nRanks - 1) % world.nRanks;
  constexpr size_t kPart = 300, kParts = 200, kWord = kArea - 8;
  const ncclSymPtr<uint8_t> to(job.recv, world.rank * kArea), from(job.send);
  fill(block, job, 0, kParts * kPart);
  for (int way = 0; way < 4; ++way) {
    meet(block, job);
    for (size_t part = threadIdx.x + 1; part < kParts; part += blockDim.x) {
      gin.put(world, next, to + part * kPart, from + part * kPart, kPart);
    }
    if (way == 0) gin.put(world, next, to, from, kPart, ncclGin_StrongSignalInc{1}, ncclGin_None(), block);
    if (way == 1) gin.put(world, next, to, from, kPart, ncclGin_SignalAdd{1, 1ull << 40}, ncclGin_None(), block);
    if (way >= 2) gin.put(world, next, to, from, kPart, ncclGin_None(), ncclGin_None(), block);
    if (way == 2) gin.signal(world, next, ncclGin_StrongSignalAdd{2, 7}, block);
    if (way == 3) gin.signal(world, next, ncclGin_StrongVASignalAdd{job.recv, kWord, 9}, block);
    if (way < 2) gin.waitSignal(block, 1, way == 0 ? 1 : (1ull << 40) + 1);
    if (way == 2) gin.waitSignal(block, 2, 7);
    if (way == 3) gin.waitSignal(block, job.recv, kWord, 9);
    consume(block, job, last, 0, 0, 0, kParts * kPart);
  }
  EXPECT(gin.readSignal(1) == (1ull << 40) + 1 && gin.readSignal(1, 32) == 1 && gin.readSignal(job.recv, kWord) == 9);
  block.sync();
  gin.resetSignal(job.recv, kWord);
  EXPECT(gin.readSignal(job.recv, kWord) == 0);
  gin.flush(block);
}

__global__ void values(Job job) {
  if (threadIdx.x != 0) return;
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  for (int peer = 0; peer < world.nRanks; ++peer) {
    const size_t start = world.rank * kArea;
    gin.putValue(world, peer, job.recv, start + 1, uint8_t(world.rank + 1));
    gin.putValue(world, peer, job.recv, start + 2, uint16_t(0xbeef));
    gin.putValue(world, peer, ncclSymPtr<float>(job.recv, start) + 1, 2.5f, ncclGin_WeakVASignalInc{job.send, 8});
    gin.putValue(world, peer, job.recv, start + 13, 0x0807060504030201ull, ncclGin_SignalInc{3});
  }
  // Reading alone makes progress.
  while (int(gin.readSignal(3)) < world.nRanks || int(gin.readSignal(job.send, 8)) < world.nRanks) {}
  for (int peer = 0; peer < world.nRanks; ++peer) {
    const uint8_t* const got = area(job.recv, peer);
    EXPECT(got[0] == 0 && got[1] == peer + 1 && *(uint16_t*)(got + 2) == 0xbeef && *(float*)(got + 4) == 2.5f);
    for (int at = 8; at < 32; ++at) EXPECT(got[at] == (at >= 13 && at < 21 ? at - 12 : 0));
  }
}

// Once a counter or a flush says so, the source may be overwritten.
__global__ void sources_are_reused(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 2);
  const ncclTeam world = ncclTeamWorld(job.comm);
  const int next = (world.rank + 1) % world.nRanks, last = (world.rank + world.nRanks - 1) % world.nRanks;
  constexpr size_t kBytes = 50000;
  fill(block, job, 0, kBytes);
  for (int way = 0; way < 3; ++way) {
    meet(block, job);
    gin.put(world, next, job.recv, world.rank * kArea, job.send, 0, kBytes, ncclGin_WeakSignalInc{0},
            ncclGin_WeakCounterInc{1}, block);
    ncclGinRequest_t request;
    if (way == 0) gin.waitCounter(block, 1, 1);
    if (way == 1) gin.flush(block);
    if (way == 2) gin.flushAsync(world, next, &request, block), gin.wait(request, block);
    fill(block, job, way + 1, kBytes);
    EXPECT(int(gin.readCounter(1)) == way + 1 && gin.readCounter(0) == 0 && ncclGin(job.comm, 0).readCounter(1) == 0);
    gin.waitSignal(block, 0, way + 1);
    consume(block, job, last, way, 0, 0, kBytes);
  }
  block.sync();
  gin.resetCounter(1);
  EXPECT(gin.readCounter(1) == 0);
}

__global__ void gets(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  fill(block, job, 0, 41000);
  meet(block, job);
  for (int peer = threadIdx.x; peer < world.nRanks; peer += blockDim.x) {
    gin.get(world, peer, job.send, 7, job.recv, peer * kArea + 2, 40000);
    gin.get(world, peer, job.send, 0, job.recv, 0, 0);
    gin.get(world, peer, job.send, 40007, job.recv, peer * kArea + 40002, 3);
  }
  gin.flush(block);
  for (int peer = 0; peer < world.nRanks; ++peer) consume(block, job, peer, 0, 2, 7, 40003);
  meet(block, job);
}

// All of it on this rank's own signals.
__global__ void signal_arithmetic(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 3), same(job.comm, 3 + job.comm.ginContextCount), other(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  const auto add = [&](uint64_t amount) { gin.signal(world, world.rank, ncclGin_WeakSignalAdd{5, amount}, block); };
  const auto waits_in_vain = [&](uint64_t least, int bits) {
    return gin.waitSignal(block, 5, least, bits, cuda::memory_order_acquire, 1000000) == ncclTimeout;
  };
  add(250);
  gin.waitSignal(block, 5, 250);
  EXPECT(same.readSignal(5) == 250 && other.readSignal(5) == 0 && gin.readSignal(4) == 0);
  // In 8 bits, 4 comes after 250.
  const bool is_ahead = waits_in_vain(4, 8), is_behind = !waits_in_vain(4, 64);
  EXPECT(is_ahead && is_behind);
  add(10);
  gin.waitSignal(block, 5, 4, 8);
  EXPECT(gin.readSignal(5, 8) == 4);

  uint32_t before, delta;
  gin.waitSignalFollowShadow(block, 5, 1u, &before, &delta);
  EXPECT(before == 0 && delta == 260 && *gin.getSignalShadowPtr(5) == 260);
  block.sync();
  if (threadIdx.x < 3) gin.increaseSignalShadow(5, 2);
  add(6);
  gin.waitSignalMeetShadow(block, 5);
  EXPECT(gin.readSignal(5) == 266 && *gin.getSignalShadowPtr(5) == 266);
  block.sync();
  gin.resetSignal(5);
  EXPECT(gin.readSignal(5) == 0 && *gin.getSignalShadowPtr(5) == 0);
}

// Puts with no signal, to the ranks of `team`, are there after `barrier`, which is passed twice.
template <class Barrier>
__device__ void check_fence(const Job& job, ncclTeam team, int round, Barrier barrier) {
  const ncclCoopCta block;
  fill(block, job, round, 20000);
  block.sync();
  for (int peer = threadIdx.x; peer < team.nRanks; peer += blockDim.x) {
    ncclGin(job.comm, peer).put(team, peer, job.recv, job.comm.rank * kArea, job.send, 0, 20000);
  }
  barrier();
  for (int peer = 0; peer < team.nRanks; ++peer) {
    consume(block, job, ncclTeamRankToWorld(job.comm, team, peer), round, 0, 0, 20000);
  }
  barrier();
}

__global__ void fences(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm), rail = ncclTeamRail(job.comm);
  const ncclGinAllContexts all(job.comm);
  const int round = 5 * job.round;
  check_fence(job, world, round, [&] { ncclGinBarrier(block, all, ncclTeamTagWorld(), 1); });
  check_fence(job, world, round + 1, [&] { ncclGinBarrier(block, all, world, job.listed, 1); });
  check_fence(job, rail, round + 2, [&] { ncclGinBarrier(block, all, ncclTeamTagRail(), 0); });
  check_fence(job, rail, round + 3, [&] { ncclBarrier(block, ncclTeamTagRail(), gin, 0); });
  meet(block, job);
  check_fence(job, world, round + 4, [&] { ncclBarrier(block, ncclTeamTagWorld(), gin, 0); });
}

// Each rank in turn is late, and tells all others just before it comes. So none may have passed without that news.
__global__ void hybrid_barrier(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  ncclBarrierSession<ncclCoopCta> barrier{block, ncclTeamTagWorld(), gin, 1u};
  for (int late = 0; late < world.nRanks; ++late) {
    if (world.rank == late && threadIdx.x == 0) {
      gin.waitSignal(ncclCoopThread(), 7, 1, 64, cuda::memory_order_acquire, 5000000);
      for (int peer = 0; peer < world.nRanks; ++peer) {
        gin.putValue(world, peer, job.recv, late * kArea, uint8_t(job.round + 1));
        // It follows the put.
        gin.get(world, peer, job.recv, 0, job.send, peer, 1);
      }
      gin.flush(ncclCoopThread());
    }
    barrier.sync(block, cuda::memory_order_acq_rel, ncclGinFenceLevel::None);
    EXPECT(*(volatile uint8_t*)area(job.recv, late) == job.round + 1);
    barrier.lsaBarrier().sync(block, cuda::memory_order_relaxed);
    barrier.ginBarrier().sync(block, cuda::memory_order_relaxed, ncclGinFenceLevel::None);
  }
}

// Each thread has barriers and signals of its own.
__global__ void many_barriers(Job job) {
  const ncclGin gin(job.comm, 1);
  const ncclTeam world = ncclTeamWorld(job.comm);
  for (uint32_t index = blockIdx.x * blockDim.x + threadIdx.x; index < kManyBarriers; index += gridDim.x * blockDim.x) {
    gin.signal(world, (world.rank + 1) % world.nRanks, ncclGin_WeakSignalAdd{index, index});
    ncclGinBarrier(ncclCoopThread(), gin, ncclTeamTagWorld(), index);
    EXPECT(gin.readSignal(index) == index);
  }
}

// Far more than the queue, the slots and a link's credit hold, with no flush.
constexpr uint32_t kFlood = 10000;

__global__ void flood(Job job) {
  const ncclGin gin(job.comm, 0);
  for (uint32_t nth = blockIdx.x * blockDim.x + threadIdx.x; nth < kFlood; nth += gridDim.x * blockDim.x) {
    gin.put(ncclTeamWorld(job.comm), 1, job.recv, nth * 4, job.send, nth * 4, 4, ncclGin_WeakSignalInc{0});
  }
}

__global__ void fill_for_flood(Job job) { fill(ncclCoopCta(), job, 0, kFlood * 4); }

__global__ void await_flood(Job job) {
  ncclGin(job.comm, 0).waitSignal(ncclCoopCta(), 0, kFlood);
  consume(ncclCoopCta(), job, 0, 0, 0, 0, kFlood * 4);
}

// Neither end waits in a GIN call.
__global__ void put_and_poll(Job job) {
  const ncclTeam world = ncclTeamWorld(job.comm);
  const int next = (world.rank + 1) % world.nRanks, last = (world.rank + world.nRanks - 1) % world.nRanks;
  fill(ncclCoopCta(), job, 0, 30000);
  ncclGin(job.comm, 0).put(world, next, job.recv, world.rank * kArea, job.send, 0, 30000,
                           ncclGin_WeakVASignalInc{job.recv, kArea - 8}, ncclGin_None(), ncclCoopCta());
  while (*(volatile uint64_t*)(area(job.recv, 0) + kArea - 8) == 0) oxccl::nap();
  oxccl::fence_system();
  consume(ncclCoopCta(), job, last, 0, 0, 0, 30000);
}

// Rank 0 puts, and waits in an LSA barrier for a rank that needs those bytes first.
__global__ void put_before_lsa_barrier(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 0);
  fill(block, job, 0, 1000);
  if (job.comm.rank == 0) {
    gin.put(ncclTeamWorld(job.comm), 1, job.recv, 0, job.send, 0, 1000, ncclGin_SignalInc{0}, ncclGin_None(), block);
  } else if (job.comm.rank == 1) {
    gin.waitSignal(block, 0, 1);
    consume(block, job, 0, 0, 0, 0, 1000);
  }
  ncclBarrierSession<ncclCoopCta>(block, ncclTeamTagLsa(), job.comm, 0).sync(block, cuda::memory_order_relaxed);
}

// The next two repeat as often as `round` says, between two ranks.
template <size_t kBytes>
__global__ void ping_pong(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 0);
  for (int turn = 0; turn < 2 * job.round; ++turn) {
    if (turn % 2 == job.comm.rank) {
      gin.put(ncclTeamWorld(job.comm), 1 - turn % 2, job.recv, 0, job.send, 0, kBytes, ncclGin_WeakSignalInc{0},
              ncclGin_None(), block);
    } else {
      if (threadIdx.x == 0) gin.increaseSignalShadow(0, 1);
      gin.waitSignalMeetShadow(block, 0);
    }
  }
}

__global__ void stream_of_puts(Job job) {
  const ncclGin gin(job.comm, 0);
  for (int nth = threadIdx.x; nth < job.round; nth += blockDim.x) {
    gin.put(ncclTeamWorld(job.comm), 1 - job.comm.rank, job.recv, 0, job.send, 0, kArea);
  }
  meet(ncclCoopCta(), job);
}
