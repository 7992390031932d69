#include "test/parameters.h"

// Reverses the thread numbers in the block, then rotates them in each wave. `value` turns the first barrier off.
extern "C" __global__ void __launch_bounds__(128) permute(const __grid_constant__ Parameters p) {
    __shared__ unsigned reversed[128], rotated[128];
    const unsigned thread = threadIdx.x;
    reversed[blockDim.x - 1 - thread] = 1000 * blockIdx.x + thread;
    if (!p.value) __syncthreads();
    rotated[thread] = reversed[thread];
    __syncwarp();
    p.first[blockIdx.x * blockDim.x + thread] = rotated[thread - thread % warpSize + (thread + 1) % warpSize];
    if (thread % 2) return;
    const int some = __syncthreads_or(thread == 2), none = __syncthreads_or(thread == 1);
    if (thread == 0) p.second[blockIdx.x] = some && !none ? VOTED : 0;
}

// Each block counts to `value` in step with the same block of another kernel.
extern "C" __global__ void rally(Parameters p) {
    for (unsigned turn = 1; turn <= p.value; turn++) {
        if (threadIdx.x == 0) __atomic_store_n(p.first + blockIdx.x, turn, __ATOMIC_RELEASE);
        while (__atomic_load_n(p.second + blockIdx.x, __ATOMIC_ACQUIRE) < turn) __nanosleep(20);
        __syncthreads();
    }
}

extern "C" __global__ void add(Parameters p) { __atomic_fetch_add(p.first, p.value, __ATOMIC_RELAXED); }
