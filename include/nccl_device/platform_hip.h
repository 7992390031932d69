// platform.h for AMD's GPUs. It uses clang's builtins, and none of HIP's headers or device libraries.

#ifndef OXCCL_NCCL_DEVICE_PLATFORM_HIP_H_
#define OXCCL_NCCL_DEVICE_PLATFORM_HIP_H_

#include "nccl_device/platform_builtins.h"

namespace oxccl {

// A flag can change the width, which no macro tells, and the host's pass must see the same types for every GPU.
typedef uint64_t LaneMask;
constexpr int kWidestWave = 64;
#define OXCCL_WAVE_CONSTEXPR
OXCCL_DEVICE int wave_size() { return __builtin_amdgcn_wavefrontsize(); }

OXCCL_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
OXCCL_DEVICE int block_size() { return __builtin_amdgcn_workgroup_size_x(); }
OXCCL_DEVICE int lane() {
  const int low = __builtin_amdgcn_mbcnt_lo(~0u, 0);
  return wave_size() == 32 ? low : __builtin_amdgcn_mbcnt_hi(~0u, low);
}
OXCCL_DEVICE int count_lanes(LaneMask lanes) { return __builtin_popcountll(lanes); }
OXCCL_DEVICE LaneMask active_lanes() { return __builtin_amdgcn_read_exec(); }

OXCCL_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// A wave's lanes run in step, so only the compiler has to be held back.
OXCCL_DEVICE void sync_lanes(LaneMask) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
OXCCL_DEVICE uint32_t shuffle(LaneMask, uint32_t value, int source) {
  return __builtin_amdgcn_ds_bpermute(4 * source, value);
}

OXCCL_DEVICE uint64_t cycles() { return __builtin_readcyclecounter(); }
OXCCL_DEVICE void spin_hint() { __builtin_amdgcn_s_sleep(1); }
OXCCL_DEVICE void nap() { __builtin_amdgcn_s_sleep(127); }
constexpr uint32_t kSpinsPerCheck = 2048;

OXCCL_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

// These GPUs have no multicast, and the host gives them no such address.
OXCCL_DEVICE void multimem_add(uint32_t*, uint32_t) { __builtin_trap(); }
OXCCL_DEVICE float multimem_load_sum(const float*) { __builtin_trap(); }
OXCCL_DEVICE void multimem_store(float*, float) { __builtin_trap(); }

#define OXCCL_HAS_F16_INSTRUCTIONS 1
OXCCL_DEVICE float f16_to_float(uint16_t bits) { return bit_cast<_Float16>(bits); }
OXCCL_DEVICE uint16_t float_to_f16(float value) { return bit_cast<uint16_t>(_Float16(value)); }

}  // namespace oxccl

#endif
