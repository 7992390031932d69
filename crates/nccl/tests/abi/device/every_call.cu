// Uses each part of the header once, with nothing else included, for every compiler to compile.

#include <nccl_device.h>

// Clang has this name only with HIP's headers.
#ifndef __global__
#define __global__ __attribute__((global))
#endif

struct Arguments {
  ncclDevComm comm;
  ncclSymPtr<float> values;
  ncclLLA2AHandle slots;
};

template <class Coop>
OXCCL_DEVICE void use(Coop coop, const Arguments& arguments) {
  const ncclDevComm& comm = arguments.comm;
  const ncclSymPtr<float> values = arguments.values + coop.thread_rank();
  const ncclTeam lsa = ncclTeamLsa(comm), world = ncclTeamWorld(comm);

  ncclLsaBarrierSession<Coop> barrier(coop, comm, ncclTeamTagLsa(), 0, true);
  barrier.sync(coop, cuda::memory_order_acq_rel);
  float value = ncclCoopBcast(coop, *values.peerPtr(0) + oxcclMultimemLoadSum(values.lsaMultimemPtr(comm)), 0);
  if (barrier.sync(coop, cuda::memory_order_relaxed, 1000) == ncclTimeout || oxcclHasFailed(comm)) value = 0;

  ncclLLA2ASession<Coop> exchange(coop, comm, lsa, arguments.slots, 0, lsa.nRanks);
  exchange.bcast(lsa.rank, value);
  oxcclMultimemStore(values.lsaMultimemPtr(comm), exchange.template recv<float>(0));
  exchange.endEpoch(coop);

  const ncclGin gin(comm, 0);
  ncclBarrierSession<Coop>(coop, ncclTeamTagWorld(), gin, 0).sync(coop, cuda::memory_order_acq_rel);
  gin.put(world, 0, values.window, 0, ncclFindWindow(coop, comm, &value), 0, 4, ncclGin_SignalInc{0});
  gin.waitSignal(coop, 0, 1);
  gin.flush(coop);
}

// The code of this one must have no barrier of the block.
extern "C" __global__ void within_a_wave(Arguments arguments) {
  use(ncclCoopThread(), arguments);
  use(ncclCoopWarp(), arguments);
  use(ncclCoopCoalesced(), arguments);
}

#ifndef WITHIN_A_WAVE
extern "C" __global__ void in_a_block(Arguments arguments) {
  use(ncclCoopCta(), arguments);
  ncclCoopAny(ncclCoopWarp()).sync();
}
#endif
