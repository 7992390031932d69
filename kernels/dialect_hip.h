// CUDA's words, for AMD's compilers. They are macros so that they also displace those of hipRTC's own header: then
// clang and hipRTC compile the same text, and neither needs a device library.
#pragma once

#include "nccl_device.h"

#undef __global__
#undef __device__
#undef __shared__
#undef __noinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define __grid_constant__

namespace oxccl {

struct Extent {
  uint32_t x;
};

OXCCL_DEVICE bool sync_block_or(bool vote) {
  __shared__ bool votes_of_waves[1024 / 32];
  votes_of_waves[thread_index() / wave_size()] = __builtin_amdgcn_ballot_w64(vote) != 0;
  sync_block();
  bool any = false;
  OXCCL_NO_UNROLL for (int wave = 0; wave * wave_size() < block_size(); ++wave) any |= votes_of_waves[wave];
  // No wave may vote again before all have counted.
  sync_block();
  return __builtin_amdgcn_readfirstlane(any);
}

}  // namespace oxccl

#undef threadIdx
#undef blockIdx
#undef blockDim
#undef gridDim
#define threadIdx (oxccl::Extent{uint32_t(oxccl::thread_index())})
#define blockIdx (oxccl::Extent{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (oxccl::Extent{uint32_t(oxccl::block_size())})
// The first of the hidden arguments, from version 5 of the code object on.
#define gridDim (oxccl::Extent{*(const __attribute__((address_space(4))) uint32_t*)__builtin_amdgcn_implicitarg_ptr()})
#define __syncthreads() oxccl::sync_block()
#define __syncthreads_or(vote) oxccl::sync_block_or(vote)
#define __syncwarp() oxccl::sync_lanes(~oxccl::LaneMask(0))
