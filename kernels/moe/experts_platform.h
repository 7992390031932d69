// What the experts need of each target besides its matrix unit.
#pragma once

#include "platform.h"

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }

#if defined(OXCCL_TARGET_CUDA)

#if __CUDA_ARCH__ >= 800
#define WEIGHTS_RUN "256B"
#else
#define WEIGHTS_RUN "128B"
#endif

#define LOAD_VECTOR(name, instruction)                                                                \
  DEVICE Vector name(const u16* at) {                                                                 \
    Vector v;                                                                                         \
    asm volatile(instruction ".v4.u32 {%0, %1, %2, %3}, [%4];"                                        \
                 : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])             \
                 : "l"(at));                                                                          \
    return v;                                                                                         \
  }
// For weights. They pass the first-level cache by, and the second fetches whole runs of them.
LOAD_VECTOR(load_once, "ld.global.nc.L1::no_allocate.L2::" WEIGHTS_RUN)
LOAD_VECTOR(load_shared_by_waves, "ld.global.nc")
#undef LOAD_VECTOR

// Tells the compiler that all of a wave's lanes have the same value.
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }
// Returns what was there.
DEVICE u32 add_in_block(u32& counter, u32 amount) { return atomicAdd(&counter, amount); }
DEVICE float power_of_two(float exponent) { return exp2f(exponent); }

#else

DEVICE Vector load_once(const u16* at) { return load_staged((const Vector*)at); }
DEVICE Vector load_shared_by_waves(const u16* at) { return load_staged((const Vector*)at); }
DEVICE float power_of_two(float exponent) { return __builtin_exp2f(exponent); }
#if defined(OXCCL_TARGET_HIP)
DEVICE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE u32 add_in_block(u32& counter, u32 amount) {
  return __hip_atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}
#else
DEVICE u32 uniform(u32 value) { return value; }
DEVICE u32 add_in_block(u32& counter, u32 amount) { return fetch_add(&counter, amount); }
#endif

#endif
