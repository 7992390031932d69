/* Which compiler this is. Only what a compiler defines by itself is asked, so no build needs a flag. */

#ifndef OXCCL_NCCL_DEVICE_TARGET_H_
#define OXCCL_NCCL_DEVICE_TARGET_H_

#if defined(__OXCCL_SIM__)
#define OXCCL_TARGET_SIM 1
#elif defined(__HIP__) || defined(__HIPCC_RTC__)
#define OXCCL_TARGET_HIP 1
#elif defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define OXCCL_TARGET_CUDA 1
#endif

#if defined(OXCCL_TARGET_CUDA)
#define OXCCL_DEVICE_COMPILER 1
#define OXCCL_DEVICE __device__ __forceinline__
#define OXCCL_HOST_DEVICE __host__ __device__ __forceinline__
#define OXCCL_DEVICE_NOINLINE __device__ __noinline__ inline
#define OXCCL_SHARED __shared__
#elif defined(OXCCL_TARGET_HIP)
/* As attributes, which need none of HIP's headers. */
#define OXCCL_DEVICE_COMPILER 1
#define OXCCL_DEVICE __attribute__((device, always_inline)) inline
#define OXCCL_HOST_DEVICE __attribute__((host, device, always_inline)) inline
#define OXCCL_DEVICE_NOINLINE __attribute__((device, noinline)) inline
#define OXCCL_SHARED __attribute__((shared))
#elif defined(OXCCL_TARGET_SIM)
#define OXCCL_DEVICE_COMPILER 1
#define OXCCL_DEVICE __forceinline__
#define OXCCL_HOST_DEVICE __forceinline__
#define OXCCL_DEVICE_NOINLINE __attribute__((noinline)) inline
#define OXCCL_SHARED __shared__
#else
#define OXCCL_HOST_DEVICE inline
#endif

#if defined(OXCCL_TARGET_CUDA) || defined(OXCCL_TARGET_HIP)
#define OXCCL_UNROLL _Pragma("unroll")
#define OXCCL_NO_UNROLL _Pragma("unroll 1")
#else
#define OXCCL_UNROLL
#define OXCCL_NO_UNROLL
#endif

#endif
