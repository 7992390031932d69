// As much of CUDA's runtime as the device API's examples and tests need, so that a whole program can be compiled for
// the simulated GPU. Compile it with `-include simt.h` and block.cpp, and link it with liboxccl_sim.so.
#pragma once

// The C++ library uses this name for the attribute itself.
#undef __noinline__

#include <dlfcn.h>
#include <stdlib.h>

#include <utility>

#define CUDART_VERSION 12000

typedef int cudaError_t;
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;

constexpr cudaError_t cudaSuccess = 0, cudaErrorNotReady = 600;
constexpr unsigned cudaStreamNonBlocking = 1;
enum cudaMemcpyKind { cudaMemcpyDefault = 4 };
enum cudaDeviceAttr {
    cudaDevAttrMaxThreadsPerBlock = 1, cudaDevAttrWarpSize = 10, cudaDevAttrMultiProcessorCount = 16
};

extern "C" {
int cuInit(unsigned);
int cuGetErrorName(int, const char**);
int cuDeviceGetCount(int*);
int cuDeviceGetAttribute(int*, int, int);
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxPushCurrent_v2(void*);
int cuCtxPopCurrent_v2(void**);
int cuStreamCreate(cudaStream_t*, unsigned);
int cuStreamDestroy_v2(cudaStream_t);
int cuStreamQuery(cudaStream_t);
int cuStreamSynchronize(cudaStream_t);
int cuMemcpyAsync(void*, const void*, size_t, cudaStream_t);
int cuLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, cudaStream_t,
                   void**, void**);
int oxccl_sim_linked_function(void** function, void* kernel, const char* (*run_block)(const struct Block*));
const char* oxccl_sim_run_block(const struct Block*);
}

namespace oxccl_sim {

// oxccl must load the driver that this program is linked with.
inline const bool is_chosen = [] {
    Dl_info driver;
    dladdr(dlsym(RTLD_NEXT, "cuInit"), &driver);
    return !setenv("OXCCL_CUDA_LIBRARY", driver.dli_fname, 1) && !setenv("OXCCL_NVRTC_LIBRARY", driver.dli_fname, 1);
}();

// The simulated GPU takes a kernel of one argument that travels in memory.
template <class Call>
struct Packed {
    Call call;
    char beyond_registers[16];

    static void run(Packed packed) { packed.call(); }
};

template <class... Parameters, size_t... kIndex>
auto bind(void (*kernel)(Parameters...), void** arguments, std::index_sequence<kIndex...>) {
    const auto with = [=](Parameters... copies) { return [=] { kernel(copies...); }; };
    return with(*static_cast<Parameters*>(arguments[kIndex])...);
}

}  // namespace oxccl_sim

inline const char* cudaGetErrorString(cudaError_t error) {
    const char* name;
    return cuGetErrorName(error, &name) == 0 ? name : "an unknown error";
}

inline cudaError_t cudaGetDeviceCount(int* count) { return cuInit(0) ?: cuDeviceGetCount(count); }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    return cuInit(0) ?: cuDeviceGetAttribute(value, attribute, device);
}

inline cudaError_t cudaSetDevice(int device) {
    void* context;
    cuCtxPopCurrent_v2(&context);
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxPushCurrent_v2(context);
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    return cuStreamCreate(stream, flags);
}
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cuStreamDestroy_v2(stream); }
inline cudaError_t cudaStreamQuery(cudaStream_t stream) { return cuStreamQuery(stream); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cuStreamSynchronize(stream); }

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    return cuMemcpyAsync(to, from, bytes, stream);
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    const auto call = oxccl_sim::bind(kernel, arguments, std::index_sequence_for<Parameters...>());
    oxccl_sim::Packed<decltype(call)> packed = {call, {}};
    size_t bytes = sizeof packed;
    void *function, *extra[] = {(void*)1, &packed, (void*)2, &bytes, nullptr};
    return oxccl_sim_linked_function(&function, (void*)packed.run, oxccl_sim_run_block)
        ?: cuLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes, stream, nullptr,
                          extra);
}
