// platform.h for oxccl's simulated GPU, which compiles kernels as host C++.

#ifndef OXCCL_NCCL_DEVICE_PLATFORM_SIM_H_
#define OXCCL_NCCL_DEVICE_PLATFORM_SIM_H_

#include "nccl_device/platform_builtins.h"

namespace oxccl {

typedef uint64_t LaneMask;
constexpr int kWidestWave = warpSize;
#define OXCCL_WAVE_CONSTEXPR constexpr
OXCCL_DEVICE constexpr int wave_size() { return warpSize; }

OXCCL_DEVICE int thread_index() { return threadIdx.x; }
OXCCL_DEVICE int block_size() { return blockDim.x; }
OXCCL_DEVICE int lane() { return threadIdx.x % warpSize; }
OXCCL_DEVICE int count_lanes(LaneMask lanes) { return __builtin_popcountll(lanes); }
OXCCL_DEVICE LaneMask active_lanes() { return __activemask(); }

OXCCL_DEVICE void sync_block() { __syncthreads(); }
OXCCL_DEVICE void sync_lanes(LaneMask lanes) { __syncwarp(lanes); }
#define OXCCL_HAS_NAMED_BARRIERS 1
OXCCL_DEVICE void sync_named(int name, int threads) { __barrier_sync_count(name, threads); }
OXCCL_DEVICE uint32_t shuffle(LaneMask lanes, uint32_t value, int source) { return __shfl_sync(lanes, value, source); }

OXCCL_DEVICE uint64_t cycles() { return clock64(); }
// The threads of a simulated block take turns, so a spin has to give way.
OXCCL_DEVICE void spin_hint() { __nanosleep(0); }
OXCCL_DEVICE void nap() { __nanosleep(100000); }
constexpr uint32_t kSpinsPerCheck = 32;

OXCCL_DEVICE void fence_device() { fence_system(); }

OXCCL_DEVICE void multimem_add(uint32_t* at, uint32_t value) {
  for (int nth = 0; void* copy = __oxccl_sim_multicast(at, nth); ++nth) fetch_add_system((uint32_t*)copy, value);
}
OXCCL_DEVICE float multimem_load_sum(const float* at) {
  float sum = -0.0f;
  for (int nth = 0; void* copy = __oxccl_sim_multicast(at, nth); ++nth) sum += *(float*)copy;
  return sum;
}
OXCCL_DEVICE void multimem_store(float* at, float value) {
  for (int nth = 0; void* copy = __oxccl_sim_multicast(at, nth); ++nth) *(float*)copy = value;
}

}  // namespace oxccl

#endif
