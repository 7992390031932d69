// Each coop waits for its own threads and no others, and hands them what their peers have sent.
#pragma once

#include "expect.h"

// Each has the threads of a block of two waves that are its members, and its size.
struct OneThread {
  __device__ static bool has(int thread) { return thread == warpSize + 5; }
  __device__ static ncclCoopThread coop() { return {}; }
};
struct EightLanes {
  __device__ static bool has(int thread) { return thread / 8 == warpSize / 8 - 1; }
  __device__ static ncclCoopTile<8> coop() { return {}; }
};
struct EveryThirdLane {
  __device__ static bool has(int thread) { return thread >= warpSize && thread % warpSize % 3 == 1; }
  __device__ static ncclCoopLanes coop() { return decltype(ncclCoopLanes::lmask)(0x2492492492492492); }
};
struct SecondWave {
  __device__ static bool has(int thread) { return thread >= warpSize; }
  __device__ static ncclCoopWarp coop() { return {}; }
};
struct WholeBlock {
  __device__ static bool has(int) { return true; }
  __device__ static ncclCoopCta coop() { return {}; }
};
struct AnyOfEightLanes : EightLanes {
  __device__ static ncclCoopAny coop() { return EightLanes::coop(); }
};
#ifndef __HIP__
struct SpanOfOneWave : SecondWave {
  __device__ static ncclCoopWarpSpan coop() { return {1, 1, 3}; }
};
#endif

// The other threads wait at the block's barrier all the while. Had a coop's sync used that, they would pass too soon.
template <class Members>
__global__ void exchange(int* verdict, ncclDevComm comm, ncclSymPtr<int> inbox, int salt) {
  __shared__ int rounds_done;
  if (threadIdx.x == 0) rounds_done = 0;
  __syncthreads();
  if (Members::has(threadIdx.x)) {
    auto coop = Members::coop();
    int place = 0, size = 0;
    for (int thread = 0; thread < int(blockDim.x); ++thread) {
      size += Members::has(thread);
      place += Members::has(thread) && thread < int(threadIdx.x);
    }
    EXPECT(coop.thread_rank() == place && coop.size() == size && coop.num_threads() == size);

    const auto value = [=](int rank, int round, int from) { return ((salt + round) * 16 + rank) * 256 + from; };
    const int next = (comm.rank + 1) % comm.nRanks, previous = (comm.rank + comm.nRanks - 1) % comm.nRanks;
    for (int round = 0; round < 3; ++round) {
      ncclLsaBarrierSession<decltype(coop)> barrier(coop, comm, ncclTeamTagLsa(), 0);
      inbox.lsaPtr(next)[place] = value(comm.rank, round, place);
      barrier.sync(coop, cuda::memory_order_acq_rel);
      // What another thread of the peer has sent.
      const int received = inbox.localPtr()[size - 1 - place];
      EXPECT(received == value(previous, round, size - 1 - place));
      barrier.arrive(coop, cuda::memory_order_release);
      const int root = (size - 1) / (round + 1);
      struct Wide { int received; char pad[7]; };
      const Wide wide = ncclCoopBcast(coop, Wide{received, {1, 2, 3, 4, 5, 6, 7}}, root);
      EXPECT(wide.received == value(previous, round, size - 1 - root) && wide.pad[6] == 7);
      barrier.wait(coop, cuda::memory_order_acquire);
      if (place == 0) rounds_done = round + 1;
    }
  }
  __syncthreads();
  EXPECT(rounds_done == 3);
}

inline void coops(Rank& rank) {
  const int threads = 2 * rank.attribute(cudaDevAttrWarpSize);
  const Window<int> verdicts = rank.window<int>(1), inbox = rank.window<int>(threads);
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(1));
  PASSES(rank, verdicts, exchange<OneThread>, 1, threads, comm, inbox.start, 10);
  PASSES(rank, verdicts, exchange<EightLanes>, 1, threads, comm, inbox.start, 20);
  PASSES(rank, verdicts, exchange<EveryThirdLane>, 1, threads, comm, inbox.start, 30);
  PASSES(rank, verdicts, exchange<SecondWave>, 1, threads, comm, inbox.start, 40);
  PASSES(rank, verdicts, exchange<WholeBlock>, 1, threads, comm, inbox.start, 50);
  PASSES(rank, verdicts, exchange<AnyOfEightLanes>, 1, threads, comm, inbox.start, 70);
#ifndef __HIP__
  PASSES(rank, verdicts, exchange<SpanOfOneWave>, 1, threads, comm, inbox.start, 60);
#endif
}

// Every thread has barriers of its own, so that many are in use at once. Each must hold its word until it is read.
__global__ void use_every_barrier(int* verdict, ncclDevComm comm, ncclSymPtr<int> words, int count, int salt) {
  const int next = (comm.rank + 1) % comm.nRanks;
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
    // One that never waits must leave no trace.
    const ncclLsaBarrierSession<ncclCoopThread> idle({}, comm, ncclTeamTagLsa(), index);
    ncclLsaBarrierSession<ncclCoopThread> barrier({}, comm, ncclTeamTagLsa(), index);
    words.lsaPtr(next)[index] = salt + index;
    barrier.sync({}, cuda::memory_order_acq_rel);
    EXPECT(words.localPtr()[index] == salt + index);
    barrier.sync({}, cuda::memory_order_acq_rel);
  }
}

inline void many_barriers(Rank& rank) {
  const int count = 5000;
  const Window<int> verdicts = rank.window<int>(1), words = rank.window<int>(count);
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(count));
  for (int salt : {1, 100000}) PASSES(rank, verdicts, use_every_barrier, 2, 64, comm, words.start, count, salt);
}

struct Trio {
  int from, epoch, to;
};

__global__ void all_to_all(int* verdict, ncclDevComm comm, ncclLLA2AHandle handle, int first_epoch) {
  const ncclCoopCta block;
  const ncclTeam team = ncclTeamLsa(comm);
  ncclLLA2ASession<ncclCoopCta> session(block, comm, team, handle, blockIdx.x, 2 * team.nRanks);
  const int peer = threadIdx.x;
  for (int epoch = first_epoch; epoch < first_epoch + 5; ++epoch) {
    if (peer < team.nRanks) session.send(peer, team.rank, Trio{team.rank, epoch, peer});
    if (peer == 0) session.bcast(team.nRanks + team.rank, short(epoch + team.rank));
    if (peer < team.nRanks) {
      const Trio trio = session.recv<Trio>(peer);
      EXPECT(trio.from == peer && trio.epoch == epoch && trio.to == team.rank);
      const auto widen = [](short value) { return int(value); };
      const auto add = [](int a, int b) { return a + b; };
      const int sum = session.recvReduce<4, short>(team.nRanks, team.nRanks, 1, widen, add);
      EXPECT(sum == team.nRanks * epoch + team.nRanks * (team.nRanks - 1) / 2);
      short two[4];
      session.recvUnrolled<1>(team.nRanks, 2, 1, two);
      EXPECT(two[0] == epoch && two[1] == epoch + 1);
    }
    session.endEpoch(block);
  }
}

// Brings a block near to the end of its flags' range, with the first flags still in its slots.
__global__ void skip_epochs(int*, ncclDevComm comm, ncclLLA2AHandle handle) {
  *(uint64_t*)ncclGetResourceBufferLocalPointer(comm, handle.bufHandle) = 0xfffffffb;
}

inline void low_latency(Rank& rank) {
  ncclLLA2AHandle handle;
  ncclDevResourceRequirements entry;
  ncclDevCommRequirements_t requirements = lsa_barriers(0);
  NCCL(ncclLLA2ACreateRequirement(2, ncclLLA2ACalcSlots(2 * rank.size, sizeof(Trio)), &handle, &entry));
  requirements.resourceRequirementsList = &entry;
  const Window<int> verdicts = rank.window<int>(1);
  const ncclDevComm comm = rank.dev_comm(requirements);
  PASSES(rank, verdicts, all_to_all, 2, 32, comm, handle, 100);
  PASSES(rank, verdicts, skip_epochs, 1, 1, comm, handle);
  for (int first_epoch : {200, 300}) PASSES(rank, verdicts, all_to_all, 2, 32, comm, handle, first_epoch);
}
