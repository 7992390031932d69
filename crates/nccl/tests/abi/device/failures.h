// Bad requests, and waits for ranks that are late or gone.
#pragma once

#include "expect.h"

inline void refusals(Rank& rank) {
  union { ncclDevComm comm; unsigned char bytes[512]; } out;
  std::memset(&out, 0x55, sizeof out);
  const auto create = [&](ncclDevCommRequirements_t requirements) {
    return ncclDevCommCreate(rank.comm, &requirements, &out.comm);
  };

  // As from NVIDIA's headers, from those of its 2.28, which have no size or magic, and from another release of ours.
  ncclDevCommRequirements_t requirements = lsa_barriers(1);
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  for (unsigned magic : {unsigned(NCCL_API_MAGIC), unsigned(OXCCL_DEVICE_MAGIC + 1)}) {
    requirements.magic = properties.magic = magic;
    FAILS(create(requirements), ncclInvalidUsage, "rebuild");
    CHECK(ncclCommQueryProperties(rank.comm, &properties) == ncclSuccess && !properties.deviceApiSupport);
    CHECK(properties.ginType == NCCL_GIN_TYPE_NONE && properties.nRanks == rank.size);
  }
  for (void* first_list : {(void*)nullptr, (void*)&properties}) {
    void* old[7] = {first_list};
    FAILS(ncclDevCommCreate(rank.comm, (ncclDevCommRequirements_t*)old, &out.comm), ncclInvalidUsage, "rebuild");
  }

  FAILS(create(lsa_barriers(-1)), ncclInvalidArgument, "lsaBarrierCount -1");
  FAILS(create(lsa_barriers(rank.rank + 1)), ncclInvalidUsage, "with lsaBarrierCount 1, but rank 1 with 2");
  requirements = lsa_barriers(1);
  FAILS(ncclDevCommCreate(rank.comm, &requirements, nullptr), ncclInvalidArgument, "outDevComm is null");
  requirements.lsaMultimem = true;
  CHECK(!rank.properties.multimemSupport);
  FAILS(create(requirements), ncclInvalidUsage, "multimem is not supported");
  ncclDevResourceRequirements entry = {};
  requirements = lsa_barriers(1), requirements.resourceRequirementsList = &entry;
  entry.bufferAlign = 3;
  FAILS(create(requirements), ncclInvalidArgument, "bufferAlign 3");
  entry.bufferAlign = 0, entry.bufferSize = ~size_t(0);
  FAILS(create(requirements), ncclInvalidArgument, "need over");
  entry.bufferSize = 1, entry.next = &entry;
  FAILS(create(requirements), ncclInvalidArgument, "has no end");
  ncclLsaBarrierHandle handle;
  FAILS(ncclLsaBarrierCreateRequirement({0, 0, 1}, 1, &handle, &entry), ncclInvalidArgument, "team.nRanks 0");
  FAILS(ncclLsaBarrierCreateRequirement({2, 0, 1}, 1, nullptr, &entry), ncclInvalidArgument, "outHandle is null");
  CHECK(ncclLLA2ACalcSlots(3, 9) == 6 && ncclLLA2ACalcSlots(INT_MAX, 16) == -1);

  for (unsigned char byte : out.bytes) CHECK(byte == 0x55);
  NCCL(ncclDevCommDestroy(rank.comm, &out.comm));
  NCCL(create(lsa_barriers(1)));
}

// One thread makes the calls of both ranks, and polls.
inline void in_the_background() {
  ncclUniqueId id;
  ncclComm_t comms[2];
  ncclDevComm made[2] = {};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const auto settle = [&] {
    for (ncclComm_t comm : comms) {
      ncclResult_t state = ncclInProgress;
      for (; state == ncclInProgress; usleep(1000)) NCCL(ncclCommGetAsyncError(comm, &state));
      CHECK(state == ncclSuccess);
    }
  };
  CUDA(cudaSetDevice(0));
  NCCL(ncclGetUniqueId(&id));
  for (int rank : {0, 1}) CHECK(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config) == ncclInProgress);
  settle();
  const ncclDevCommRequirements_t requirements = lsa_barriers(1);
  for (int rank : {0, 1}) CHECK(ncclDevCommCreate(comms[rank], &requirements, &made[rank]) == ncclInProgress);
  settle();
  CHECK(made[0].nRanks == 2 && made[1].rank == 1);
  FAILS(ncclDevCommDestroy(comms[0], &made[1]), ncclInvalidArgument, "another communicator's");
  for (ncclComm_t comm : comms) NCCL(ncclCommAbort(comm));
}

__global__ void meet(ncclDevComm comm, uint32_t index, int times) {
  for (int time = 0; time < times; ++time) {
    ncclLsaBarrierSession<ncclCoopCta>({}, comm, ncclTeamTagLsa(), index).sync({}, cuda::memory_order_acq_rel);
  }
}

__global__ void only_arrive(ncclDevComm comm) {
  ncclLsaBarrierSession<ncclCoopCta>({}, comm, ncclTeamTagLsa(), 0).arrive({}, cuda::memory_order_release);
}

__global__ void poll_by_hand(ncclDevComm comm) {
  while (!oxcclHasFailed(comm)) continue;
}

__global__ void poll_the_flag(ncclDevComm comm) {
  while (*(volatile uint32_t*)comm.abortFlag == 0) continue;
}

__global__ void try_again_and_again(ncclDevComm comm) {
  ncclLsaBarrierSession<ncclCoopThread> barrier({}, comm, ncclTeamTagLsa(), 0);
  while (barrier.wait({}, cuda::memory_order_acquire, 1) == ncclTimeout) continue;
}

__global__ void receive(ncclDevComm comm, ncclLLA2AHandle handle) {
  ncclLLA2ASession<ncclCoopThread>({}, comm, ncclTeamLsa(comm), handle, 0, 1).recv<int>(0);
}

__global__ void wait_briefly(int* verdict, ncclDevComm comm) {
  ncclLsaBarrierSession<ncclCoopThread> barrier({}, comm, ncclTeamTagLsa(), 0);
  EXPECT(barrier.sync({}, cuda::memory_order_acq_rel, 100000) == ncclTimeout);
}

// Ranks are processes in all that follow. This holds one back until its peer has failed or left.
inline void outlast_peer(Rank& rank) {
  ncclDevComm unmade;
  const ncclDevCommRequirements_t requirements = lsa_barriers(1);
  CHECK(ncclDevCommCreate(rank.comm, &requirements, &unmade) == ncclRemoteError);
}

inline void abort_ends_waits(Rank& rank) {
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(1)), fresh = rank.dev_comm(lsa_barriers(1));
  if (rank.rank == 1) return outlast_peer(rank);
  rank.launch(meet, 1, 32, comm, 0, 100);
  for (auto kernel : {try_again_and_again, poll_by_hand, poll_the_flag}) rank.launch(kernel, 1, 1, fresh);
  usleep(100000);
  CHECK(cudaStreamQuery(rank.stream) != cudaSuccess);
  NCCL(ncclCommAbort(rank.comm));
  rank.comm = nullptr;
  CUDA(cudaStreamSynchronize(rank.stream));
}

inline void a_peer_dies(Rank& rank) {
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(8));
  rank.run(meet, 1, 32, comm, 7, 3);
  if (rank.rank == 1) std::_Exit(0);
  rank.launch(meet, 1, 32, comm, 7, 3);
  FAILS(rank.finish(), ncclRemoteError, "rank 1, whose process has ended");
  CHECK(std::strstr(ncclGetLastError(nullptr), "a kernel's LSA barrier 7"));
  NCCL(ncclDevCommDestroy(rank.comm, &comm));
}

// One thread waits for both peers. The first comes only once this rank has failed.
inline void a_late_peer_hides_no_death(Rank& rank) {
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(1));
  const ncclDevCommRequirements_t requirements = lsa_barriers(1);
  ncclDevComm unmade;
  ncclComm_t survivors;
  NCCL(ncclCommSplit(rank.comm, rank.rank / 2, 0, &survivors, nullptr));
  if (rank.rank == 2) usleep(100000), std::_Exit(0);
  if (rank.rank == 0) {
    rank.launch(meet, 1, 1, comm, 0, 1);
    FAILS(rank.finish(), ncclRemoteError, "needs rank 2");
  }
  NCCL(ncclDevCommCreate(survivors, &requirements, &unmade));
  NCCL(ncclCommDestroy(survivors));
}

// A receive cannot name its sender, but here there is none left.
inline void all_peers_leave(Rank& rank) {
  ncclLLA2AHandle handle;
  ncclDevResourceRequirements entry;
  ncclDevCommRequirements_t requirements = lsa_barriers(0);
  NCCL(ncclLLA2ACreateRequirement(1, 1, &handle, requirements.resourceRequirementsList = &entry));
  const ncclDevComm comm = rank.dev_comm(requirements);
  if (rank.rank != 0) return;
  rank.launch(receive, 1, 1, comm, handle);
  FAILS(rank.finish(), ncclRemoteError, "a kernel's LL all-to-all block 0 on rank 0 needs rank");
}

// Another communicator's call holds a stream, which must not hold up this one's end.
inline void destroy_beside_a_held_stream(Rank& rank) {
  ncclComm_t other;
  NCCL(ncclCommSplit(rank.comm, 0, 0, &other, nullptr));
  int* const value = rank.allocate<int>(1);
  rank.dev_comm(lsa_barriers(1));
  if (rank.rank == 1) usleep(200000), std::_Exit(0);
  NCCL(ncclAllReduce(value, value, 1, ncclInt, ncclSum, other, rank.stream));
  NCCL(ncclCommDestroy(rank.comm));
  rank.comm = nullptr;
  NCCL(ncclCommAbort(other));
}

// For threads on one GPU: rank 1's kernel already waits for rank 0's when that destroys a device communicator.
inline void destroy_beside_a_peers_kernel(Rank& rank) {
  ncclDevComm old = rank.dev_comm(lsa_barriers(1)), comm = rank.dev_comm(lsa_barriers(1));
  uint32_t index = 0;
  int times = 1;
  void* arguments[] = {&comm, &index, &times};
  rank.run(meet, 1, 32, old, index, times);
  if (rank.rank == 0) usleep(200000);
  NCCL(ncclDevCommDestroy(rank.comm, &old));
  CUDA(cudaLaunchKernel(meet, dim3(1), dim3(32), arguments, 0, rank.stream));
  NCCL(rank.finish());
}

// Two hosts of two ranks. The second's ranks have other numbers in their team than in the communicator.
inline void a_peer_dies_in_a_cluster(Rank& rank) {
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(1));
  rank.run(meet, 1, 32, comm, 0, 1);
  if (rank.rank == 3) std::_Exit(0);
  if (rank.rank != 2) return;
  rank.launch(meet, 1, 32, comm, 0, 1);
  FAILS(rank.finish(), ncclRemoteError, "rank 3");
}

// Rank 1 has done its part and left while rank 0 still waits for rank 2, which its caller hears of.
inline void one_leaves_and_one_is_late(Rank& rank) {
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(1));
  if (rank.rank == 1) return rank.run(only_arrive, 1, 32, comm);
  if (rank.rank == 2) usleep(1500000);
  rank.run(meet, 1, 32, comm, 0, 1);
}

// With OXCCL_TIMEOUT set. Rank 0 gives up, and must not go on to tell rank 1 that it has come to the next barriers.
inline void timeout(Rank& rank) {
  const Window<int> verdicts = rank.window<int>(1);
  const ncclDevComm spare = rank.dev_comm(lsa_barriers(1)), comm = rank.dev_comm(lsa_barriers(1));
  if (rank.rank == 0) PASSES(rank, verdicts, wait_briefly, 1, 1, spare);
  if (rank.rank == 1) usleep(2500000);
  rank.launch(meet, 1, 32, comm, 0, 2);
  FAILS(rank.finish(), ncclRemoteError, "for rank 1 in a kernel's LSA barrier 0, past its timeout");
}

inline void a_barrier_too_many(Rank& rank) {
  rank.launch(meet, 1, 32, rank.dev_comm(lsa_barriers(4)), 4, 2);
  FAILS(rank.finish(), ncclInvalidUsage, "used LSA barrier 4, but its device communicator has 4");
}

// Ending the communicator waits for the kernel, which a late peer still needs.
inline void destroy_with_a_kernel_running(Rank& rank) {
  const ncclDevComm comm = rank.dev_comm(lsa_barriers(1));
  if (rank.rank == 0) return rank.launch(meet, 1, 32, comm, 0, 5);
  usleep(800000);
  rank.run(meet, 1, 32, comm, 0, 5);
}
