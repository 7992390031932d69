// The entry points. Sums of the common types over a few ranks have kernels of their own; all else shares one.
#include "packets.h"
#include "staged.h"

#define KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) name(const __grid_constant__ Launch launch)

#define COLLECTIVE_KERNELS(suffix, Element)                                     \
  KERNEL(oxccl_packets_##suffix) {                                              \
    const Call call(launch);                                                    \
    if (!call.is_broken) Packets<Element>{call, launch}.run();                  \
    call.end_launch(0);                                                         \
  }                                                                             \
  KERNEL(oxccl_staged_##suffix) {                                               \
    const Call call(launch);                                                    \
    if (!__syncthreads_or(call.is_broken)) Staged<Element>{call, launch}.run(); \
    call.end_launch(launch.steps - 1);                                          \
  }

COLLECTIVE_KERNELS(any, AnyElement)
COLLECTIVE_KERNELS(f32, F32)
COLLECTIVE_KERNELS(f16, F16)
COLLECTIVE_KERNELS(bf16, Bf16)

// Tests peer access, which some machines grant but do not deliver. In step 0 each rank leaves a token in every inbox.
// Step 1 counts those that it can read back, in its own inbox and its peers'.
KERNEL(oxccl_probe) {
  const Call call(launch);
  const auto token = [&](u32 owner, u32 source) { return (u32*)(call.inbox(owner) + kTokensOffset) + source; };
  u32 seen = 0;
  for (u32 peer = 0; peer < launch.size; ++peer) {
    if (launch.first_step == 0) store_relaxed(token(peer, launch.rank), launch.rank + 1);
    seen += load_relaxed(token(launch.rank, peer)) == peer + 1 && load_relaxed(token(peer, peer)) == peer + 1;
  }
  store_relaxed(&call.board(launch.rank).tokens_seen, seen);
}
