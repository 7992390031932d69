// What the experts need of each target besides its matrix unit.
#pragma once

#include "experts_layout.h"
#include "platform.h"

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }

// `uniform` tells the compiler that all of a wave's lanes have the same value. `add_in_block` returns what was there.
#if defined(OXCCL_TARGET_CUDA)
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }
DEVICE u32 add_in_block(u32& counter, u32 amount) { return atomicAdd(&counter, amount); }
DEVICE float power_of_two(float exponent) { return exp2f(exponent); }
#elif defined(OXCCL_TARGET_HIP)
DEVICE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE u32 add_in_block(u32& counter, u32 amount) {
  return __hip_atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}
DEVICE float power_of_two(float exponent) { return __builtin_amdgcn_exp2f(exponent); }
#else
DEVICE u32 uniform(u32 value) { return value; }
DEVICE u32 add_in_block(u32& counter, u32 amount) { return fetch_add(&counter, amount); }
DEVICE float power_of_two(float exponent) { return __builtin_exp2f(exponent); }
#endif

// Loads of memory that the kernel does not write. Unless it `is_there`, a vector is zeros and is not read.
#if defined(OXCCL_TARGET_CUDA) && __CUDA_ARCH__ >= 800

// The compiler would make a branch of the condition.
#define LOAD_VECTOR(name, instruction)                                                    \
  DEVICE Vector name(const u16* at, bool is_there) {                                      \
    Vector v = {};                                                                        \
    asm volatile("{.reg .pred there; setp.ne.u32 there, %5, 0;"                           \
                 "@there " instruction ".v4.u32 {%0, %1, %2, %3}, [%4];}"                 \
                 : "+r"(v.words[0]), "+r"(v.words[1]), "+r"(v.words[2]), "+r"(v.words[3]) \
                 : "l"(at), "r"(u32(is_there)));                                          \
    return v;                                                                             \
  }
// It passes the first-level cache by, and the second fetches 256 bytes at a time.
LOAD_VECTOR(load_once, "ld.global.nc.L1::no_allocate.L2::256B")
LOAD_VECTOR(load_cached, "ld.global.nc")
#undef LOAD_VECTOR

// A vector on its way to shared memory. That may be written at any time from `start` to `finish`.
struct Delivery {
  DEVICE void start(Vector& to, const u16* from, bool is_there) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(u32(__cvta_generic_to_shared(&to))), "l"(from),
                 "r"(is_there ? 16 : 0)
                 : "memory");
  }
  DEVICE void finish(Vector&) { asm volatile("cp.async.wait_all;" ::: "memory"); }
};

#else

DEVICE Vector load_cached(const u16* at, bool is_there) { return is_there ? load_staged((const Vector*)at) : Vector{}; }
DEVICE Vector load_once(const u16* at, bool is_there) { return load_cached(at, is_there); }

struct Delivery {
  Vector held = {};
  DEVICE void start(Vector&, const u16* from, bool is_there) { held = load_cached(from, is_there); }
  DEVICE void finish(Vector& to) { to = held; }
};

#endif
