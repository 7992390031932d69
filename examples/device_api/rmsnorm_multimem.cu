// All-reduce and RMSNorm in one kernel, by multicast: the switch adds up a value's copies, and spreads the result.

#include "rmsnorm.h"

__global__ void rmsnorm_multimem(Job job) {
  const ncclCoopCta block;
  // The barrier is by multicast too: one instruction tells all ranks.
  ncclLsaBarrierSession<ncclCoopCta> barrier(block, job.comm, ncclTeamTagLsa(), blockIdx.x, /*multimem=*/true);

  // Once a peer's kernel has started, its input is in place.
  barrier.sync(block, cuda::memory_order_acquire);

  for (int nth = blockIdx.x; nth < job.rows_per_rank(); nth += gridDim.x) {
    const size_t start = job.start_of(job.comm.rank, nth);
    float* const everyones = (job.rows + start).lsaMultimemPtr(job.comm);
    // A GPU need not see its own stores through a second address of the same memory, so the sum is kept apart.
    float* const sums = (job.inbox + start).localPtr();
    for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) sums[i] = oxcclMultimemLoadSum(everyones + i);
    normalize_row(sums, job.hidden);
    for (int i = threadIdx.x; i < job.hidden; i += blockDim.x) oxcclMultimemStore(everyones + i, sums[i]);
  }

  // No kernel may end before the peers have written its result.
  barrier.sync(block, cuda::memory_order_acq_rel);
}

const char* require(const ncclCommProperties_t& properties, int blocks, ncclDevCommRequirements_t& requirements) {
  requirements.lsaBarrierCount = blocks;
  requirements.lsaMultimem = true;
  if (properties.nLsaTeams != 1) return "the ranks cannot all reach each other's memory";
  return properties.multimemSupport ? nullptr : "multimem needs a GPU for each rank, and a switch that can multicast";
}

int main(int argc, char** argv) { return run_rmsnorm(rmsnorm_multimem, require, argc, argv); }
