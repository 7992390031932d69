// All-reduce and RMSNorm in one kernel, by loads from and stores to the peers' memory.

#include "rmsnorm.h"

__global__ void rmsnorm_lsa(Job job) {
  const ncclCoopCta block;
  const ncclTeam team = ncclTeamLsa(job.comm);
  // A block meets only the same block of the other ranks.
  ncclLsaBarrierSession<ncclCoopCta> barrier(block, job.comm, ncclTeamTagLsa(), blockIdx.x);

  // Once a peer's kernel has started, its input is in place.
  barrier.sync(block, cuda::memory_order_acquire);

  for (int nth = blockIdx.x; nth < job.rows_per_rank(); nth += gridDim.x) {
    const ncclSymPtr<float> row = job.rows + job.start_of(team.rank, nth);
    float* const own = row.localPtr();
    for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) {
      float sum = 0;
      for (int peer = 0; peer < team.nRanks; ++peer) sum += row.lsaPtr(peer)[i];
      own[i] = sum;
    }

    normalize_row(own, job.hidden);

    // Only its owner reads a row, so the result can take the input's place.
    for (int turn = 1; turn < team.nRanks; ++turn) {
      float* const theirs = row.lsaPtr((team.rank + turn) % team.nRanks);
      for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) theirs[i] = own[i];
    }
  }

  // No kernel may end before the peers have written its result.
  barrier.sync(block, cuda::memory_order_acq_rel);
}

const char* require(const ncclCommProperties_t& properties, int blocks, ncclDevCommRequirements_t& requirements) {
  requirements.lsaBarrierCount = blocks;
  return properties.nLsaTeams == 1 ? nullptr : "the ranks cannot all reach each other's memory";
}

int main(int argc, char** argv) { return run_rmsnorm(rmsnorm_lsa, require, argc, argv); }
