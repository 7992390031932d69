// All-reduce and RMSNorm in one kernel, by loads and stores within a host and by puts between hosts.
//
// A rail has one rank of each host. On its own host, each rank acts for all the owners on its rail: it adds up their
// rows there, and hands their results round. So a row crosses the network once for each host, and not for each rank.

#include "rmsnorm.h"

__global__ void rmsnorm_hybrid(Job job) {
  const ncclCoopCta block;
  const ncclTeam host = ncclTeamLsa(job.comm), rail = ncclTeamRail(job.comm);
  const ncclGin gin(job.comm, 0);
  // A block meets, and hears from, only the same block of the other ranks.
  ncclBarrierSession<ncclCoopCta> barrier(block, ncclTeamTagWorld(), gin, blockIdx.x);
  const ncclGinSignal_t scattered = 2 * blockIdx.x, gathered = scattered + 1;
  const auto row_of = [&](int owner, int nth) {
    return job.rows + job.start_of(ncclTeamRankToWorld(job.comm, rail, owner), nth);
  };

  // Once a peer's kernel has started, its input is in place.
  barrier.sync(block, cuda::memory_order_acquire, ncclGinFenceLevel::None);

  // The host's sum of each row goes to its owner, whose inbox has a run of rows for each host.
  int rows = 0;
  for (int nth = blockIdx.x; nth < job.rows_per_rank(); nth += gridDim.x, ++rows) {
    const ncclSymPtr<float> place = job.inbox + job.start_of(rail.rank, nth);
    for (int owner = 0; owner < rail.nRanks; ++owner) {
      const ncclSymPtr<float> row = row_of(owner, nth);
      float* const sums = (owner == rail.rank ? place : row).localPtr();
      for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) {
        float sum = 0;
        for (int peer = 0; peer < host.nRanks; ++peer) sum += row.lsaPtr(peer)[i];
        sums[i] = sum;
      }
      if (owner == rail.rank) continue;
      gin.put(rail, owner, place, row, job.hidden, ncclGin_WeakSignalInc{scattered}, ncclGin_None(), block);
    }
  }
  // Signals go on counting from launch to launch, and their shadows keep what is expected of them.
  if (threadIdx.x < 2) gin.increaseSignalShadow(scattered + threadIdx.x, rows * (rail.nRanks - 1));
  gin.waitSignalMeetShadow(block, scattered);

  for (int nth = blockIdx.x; nth < job.rows_per_rank(); nth += gridDim.x) {
    const ncclSymPtr<float> row = row_of(rail.rank, nth);
    float* const own = row.localPtr();
    for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) {
      float sum = 0;
      for (int peer = 0; peer < rail.nRanks; ++peer) sum += job.inbox.localPtr()[job.start_of(peer, nth) + i];
      own[i] = sum;
    }

    normalize_row(own, job.hidden);

    for (int peer = threadIdx.x; peer < rail.nRanks; peer += blockDim.x) {
      if (peer != rail.rank) gin.put(rail, peer, row, row, job.hidden, ncclGin_WeakSignalInc{gathered});
    }
  }
  gin.waitSignalMeetShadow(block, gathered);

  for (int nth = blockIdx.x; nth < job.rows_per_rank(); nth += gridDim.x) {
    for (int owner = 0; owner < rail.nRanks; ++owner) {
      const ncclSymPtr<float> row = row_of(owner, nth);
      for (int turn = 1; turn < host.nRanks; ++turn) {
        float* const theirs = row.lsaPtr((host.rank + turn) % host.nRanks);
        for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) theirs[i] = row.localPtr()[i];
      }
    }
  }

  // The next round's input will overwrite what the puts read, and no kernel may end before it has its results.
  gin.flush(block);
  barrier.lsaBarrier().sync(block, cuda::memory_order_acq_rel);
}

const char* require(const ncclCommProperties_t& properties, int blocks, ncclDevCommRequirements_t& requirements) {
  requirements.ginConnectionType = NCCL_GIN_CONNECTION_RAIL;
  requirements.ginSignalCount = 2 * blocks;
  requirements.barrierCount = blocks;
  return properties.railedGinType != NCCL_GIN_TYPE_NONE ? nullptr : "the communicator has no GIN";
}

int main(int argc, char** argv) { return run_rmsnorm(rmsnorm_hybrid, require, argc, argv); }
