// All-reduce and RMSNorm in one kernel, by puts. The ranks may be on any hosts.
//
// It needs no barrier. A result goes to a rank only after that rank's own row has come, so its kernel has started and
// has sent the row. And no rank starts the next round before it has its results, so the inboxes have been read.

#include "rmsnorm.h"

__global__ void rmsnorm_gin(Job job) {
  const ncclCoopCta block;
  const ncclTeam world = ncclTeamWorld(job.comm);
  const ncclGin gin(job.comm, 0);
  // A block hears only from the same block of the other ranks.
  const ncclGinSignal_t scattered = 2 * blockIdx.x, gathered = scattered + 1;

  // Each row goes to its owner, this rank included, whose inbox has a run of rows for each sender.
  int rows = 0;
  for (int nth = blockIdx.x; nth < job.rows_per_rank(); nth += gridDim.x, ++rows) {
    for (int owner = threadIdx.x; owner < world.nRanks; owner += blockDim.x) {
      gin.put(world, owner, job.inbox + job.start_of(world.rank, nth), job.rows + job.start_of(owner, nth), job.hidden,
              ncclGin_WeakSignalInc{scattered});
    }
  }
  // Signals go on counting from launch to launch, and their shadows keep what is expected of them.
  if (threadIdx.x == 0) {
    gin.increaseSignalShadow(scattered, rows * world.nRanks);
    gin.increaseSignalShadow(gathered, rows * (world.nRanks - 1));
  }
  gin.waitSignalMeetShadow(block, scattered);

  for (int nth = blockIdx.x; nth < job.rows_per_rank(); nth += gridDim.x) {
    const ncclSymPtr<float> row = job.rows + job.start_of(world.rank, nth);
    float* const own = row.localPtr();
    for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) {
      float sum = 0;
      for (int peer = 0; peer < world.nRanks; ++peer) sum += job.inbox.localPtr()[job.start_of(peer, nth) + i];
      own[i] = sum;
    }

    normalize_row(own, job.hidden);

    for (int peer = threadIdx.x; peer < world.nRanks; peer += blockDim.x) {
      if (peer != world.rank) gin.put(world, peer, row, row, job.hidden, ncclGin_WeakSignalInc{gathered});
    }
  }

  gin.waitSignalMeetShadow(block, gathered);
  // The next round's input will overwrite what these puts read.
  gin.flush(block);
}

const char* require(const ncclCommProperties_t& properties, int blocks, ncclDevCommRequirements_t& requirements) {
  requirements.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
  requirements.ginSignalCount = 2 * blocks;
  return properties.ginType != NCCL_GIN_TYPE_NONE ? nullptr : "the communicator has no GIN";
}

int main(int argc, char** argv) { return run_rmsnorm(rmsnorm_gin, require, argc, argv); }
