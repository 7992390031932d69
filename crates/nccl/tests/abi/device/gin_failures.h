// Kernels that misuse GIN, or wait in it for a rank that never comes.
#pragma once

#include "gin_kernels.h"

enum Mistake {
  kPastTheDestination, kPastTheSource, kOverflow, kNoWindow, kNoPeer, kGetPastTheSource, kSignalOutside, kSignalAskew,
  kSendsNoSignal, kAwaitsNoSignal, kAwaitsOutside, kNoCounter, kNoBarrier, kMistakes
};

// The others wait for a signal that never comes.
__global__ void make_mistake(Job job) {
  if (threadIdx.x != 0) return;
  const ncclCoopThread me;
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  const size_t size = world.nRanks * kArea;
  const ncclGin_SignalInc raise{0};
  const uint32_t signals = job.comm.ginSignalCount;
  fill(me, job, 0, 64);
  switch (world.rank == 0 ? job.round : kMistakes) {
    case kPastTheDestination: gin.put(world, 1, job.recv, 1, job.send, 0, size, raise); break;
    case kPastTheSource: gin.put(world, 1, job.recv, 0, job.send, size - 8, 9, raise); break;
    case kOverflow: gin.put(world, 1, job.recv, size_t(-4), job.send, 0, 8, raise); break;
    case kNoWindow: gin.putValue(world, 1, ncclWindow_t(nullptr), 0, 1, raise); break;
    case kNoPeer: gin.signal(world, world.nRanks, raise); break;
    case kGetPastTheSource: gin.get(world, 1, job.send, size, job.recv, 0, 1); break;
    case kSignalOutside: gin.put(world, 1, job.recv, 0, job.send, 0, 8, ncclGin_VASignalInc{job.recv, size}); break;
    case kSignalAskew: gin.put(world, 1, job.recv, 0, job.send, 0, 8, ncclGin_VASignalInc{job.recv, 12}); break;
    case kSendsNoSignal: gin.put(world, 1, job.recv, 0, job.send, 0, 8, ncclGin_SignalInc{signals}); break;
    case kAwaitsNoSignal: gin.waitSignal(me, signals, 1); break;
    case kAwaitsOutside: gin.waitSignal(me, job.recv, size - 4, 1); break;
    case kNoCounter: gin.put(world, 1, job.recv, 0, job.send, 0, 8, raise, ncclGin_CounterInc{2}); break;
    case kNoBarrier: ncclGinBarrier(me, gin, ncclTeamTagWorld(), 2); break;
  }
  EXPECT(gin.waitSignal(me, 0, 1) == ncclRemoteError);
}

enum Wait { kSignal, kBarrier, kHybridBarrier, kGet, kFullQueue, kCounter, kRetries, kAmidTraffic };

// The last rank never comes.
__global__ void wait_in_vain(Job job) {
  const ncclCoopCta block;
  const ncclGin gin(job.comm, 0);
  const ncclTeam world = ncclTeamWorld(job.comm);
  if (job.round == kSignal) gin.waitSignal(block, 0, 1);
  if (job.round == kBarrier) meet(block, job);
  if (job.round == kHybridBarrier) ncclBarrier(block, ncclTeamTagWorld(), gin, 0);
  if (job.round == kCounter) gin.waitCounter(block, 0, 1);
  while (job.round == kRetries && gin.waitSignal(block, 0, 1, 64, cuda::memory_order_acquire, 1) == ncclTimeout) {}
  if (job.round == kAmidTraffic && int(threadIdx.x) < warpSize) gin.waitSignal(ncclCoopWarp(), 0, 1);
  while (job.round == kAmidTraffic && int(threadIdx.x) == warpSize && !oxcclHasFailed(job.comm)) {
    gin.put(world, world.rank, job.recv, 0, job.send, 0, kArea);
    oxccl::spin_hint();
  }
  if (job.round == kGet) gin.get(world, world.nRanks - 1, job.send, 0, job.recv, 0, 8, block), gin.flush(block);
  for (uint32_t nth = threadIdx.x; job.round == kFullQueue && nth < kFlood; nth += blockDim.x) {
    gin.signal(world, world.nRanks - 1, ncclGin_SignalInc{0});
  }
}
