// CUDA's runtime, or HIP's under CUDA's names, and the device API.
#pragma once

#ifdef __HIP__
#include <rccl/rccl.h>

#define cudaDevAttrMaxThreadsPerBlock hipDeviceAttributeMaxThreadsPerBlock
#define cudaDevAttrMultiProcessorCount hipDeviceAttributeMultiprocessorCount
#define cudaDevAttrWarpSize hipDeviceAttributeWarpSize
#define cudaDeviceAttr hipDeviceAttribute_t
#define cudaDeviceGetAttribute hipDeviceGetAttribute
#define cudaError_t hipError_t
#define cudaGetDeviceCount hipGetDeviceCount
#define cudaGetErrorString hipGetErrorString
#define cudaLaunchKernel(kernel, ...) hipLaunchKernel((const void*)kernel, __VA_ARGS__)
#define cudaMemcpyAsync hipMemcpyAsync
#define cudaMemcpyDefault hipMemcpyDefault
#define cudaSetDevice hipSetDevice
#define cudaStream_t hipStream_t
#define cudaStreamCreateWithFlags hipStreamCreateWithFlags
#define cudaStreamDestroy hipStreamDestroy
#define cudaStreamNonBlocking hipStreamNonBlocking
#define cudaStreamQuery hipStreamQuery
#define cudaStreamSynchronize hipStreamSynchronize
#define cudaSuccess hipSuccess
#else
#include <cuda_runtime.h>
#endif

#include <nccl_device.h>

#include <cstdio>
#include <cstdlib>

// Ends the process at once, since other threads may be waiting for this one.
#define FAIL(...) (std::fprintf(stderr, __VA_ARGS__), std::fputc('\n', stderr), std::fflush(stdout), std::_Exit(1))

#define CUDA(call)                                                                                 \
  do {                                                                                             \
    const cudaError_t error = (call);                                                              \
    if (error != cudaSuccess) FAIL("%s:%d: %s", __FILE__, __LINE__, cudaGetErrorString(error));    \
  } while (0)

#define NCCL(call)                                                                                 \
  do {                                                                                             \
    if ((call) != ncclSuccess) FAIL("%s:%d: %s", __FILE__, __LINE__, ncclGetLastError(nullptr));   \
  } while (0)
