// The CUDA dialect as host C++, included before every program. Like NVRTC it brings no system header, so a program
// may define its own uint64_t, or a function named `wait`.
#pragma once

#define __OXCCL_SIM__ 1

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block has an OS thread to itself.
#define __shared__ thread_local

using size_t = __SIZE_TYPE__;

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern __thread dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = __OXCCL_SIM_WAVE__;

// A block's threads take turns, and only these calls end a turn: a spin loop without one never ends.
void __syncthreads();
int __syncthreads_or(int predicate);
void __barrier_sync_count(unsigned name, unsigned threads);
void __syncwarp(unsigned long long lanes = ~0ull);
unsigned __shfl_sync(unsigned long long lanes, unsigned value, int source);
void __nanosleep(unsigned nanoseconds);

// No two threads ever run together.
inline unsigned long long __activemask() { return 1ull << threadIdx.x % warpSize; }

// A cycle is a nanosecond.
long long clock64();

// What multimem instructions are made of: the nth GPU's memory behind a multicast address, or null after the last.
void* __oxccl_sim_multicast(const void* address, int nth);
