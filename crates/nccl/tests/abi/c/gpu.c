/* One thread drives three ranks on two simulated GPUs, with device memory and streams of its own. */

#include <dlfcn.h>

#include "check.h"

#define RANKS 3
#define COUNT 1001

static void* driver;

/* Calls a driver function, whose parameter types come first. */
#define CUDA(name, types, ...) CHECK(((int(*) types)dlsym(driver, #name))(__VA_ARGS__) == 0)

typedef struct {
  void* context;
  cudaStream_t stream;
  float *values, *gathered;
} Gpu;

static void enter(Gpu* gpu) { CUDA(cuCtxPushCurrent_v2, (void*), gpu->context); }

static void leave(Gpu* gpu) { CUDA(cuCtxPopCurrent_v2, (void**), &gpu->context); }

static void copy(Gpu* gpu, float* to, float* from, size_t count) {
  enter(gpu);
  CUDA(cuMemcpyAsync, (float*, float*, size_t, cudaStream_t), to, from, count * sizeof(float), gpu->stream);
  CUDA(cuStreamSynchronize, (cudaStream_t), gpu->stream);
  leave(gpu);
}

static Gpu open_gpu(int ordinal) {
  Gpu gpu;
  CUDA(cuDevicePrimaryCtxRetain, (void**, int), &gpu.context, ordinal);
  enter(&gpu);
  CUDA(cuStreamCreate, (cudaStream_t*, unsigned), &gpu.stream, 1);
  CUDA(cuMemAlloc_v2, (float**, size_t), &gpu.values, COUNT * sizeof(float));
  CUDA(cuMemAlloc_v2, (float**, size_t), &gpu.gathered, RANKS * COUNT * sizeof(float));
  leave(&gpu);
  return gpu;
}

static const int ordinals[RANKS] = {1, 0, 1};

static void exercise(ncclComm_t* comms, Gpu* gpus) {
  static float host[RANKS * COUNT];
  for (int rank = 0; rank < RANKS; rank++) {
    int ordinal;
    CHECK(ncclCommCuDevice(comms[rank], &ordinal) == ncclSuccess && ordinal == ordinals[rank]);
    for (int i = 0; i < COUNT; i++) host[i] = i + rank;
    copy(&gpus[rank], gpus[rank].values, host, COUNT);
  }
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    Gpu gpu = gpus[rank];
    OK(ncclAllReduce(gpu.values, gpu.values, COUNT, ncclFloat, ncclSum, comms[rank], gpu.stream));
    OK(ncclAllGather(gpu.values, gpu.gathered, COUNT, ncclFloat, comms[rank], gpu.stream));
    OK(oxcclBarrier(comms[rank], gpu.stream));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) {
    copy(&gpus[rank], host, gpus[rank].gathered, RANKS * COUNT);
    for (int i = 0; i < RANKS * COUNT; i++) CHECK(host[i] == i % COUNT * RANKS + RANKS * (RANKS - 1) / 2);
    OK(ncclCommFinalize(comms[rank]));
  }
}

int main(void) {
  alarm(5 * TIME_LIMIT_SECONDS);
  CHECK((driver = dlopen(getenv("OXCCL_CUDA_LIBRARY"), RTLD_NOW)));
  CUDA(cuInit, (unsigned), 0);
  ncclComm_t comms[RANKS];
  Gpu gpus[RANKS];
  for (int rank = 0; rank < RANKS; rank++) gpus[rank] = open_gpu(ordinals[rank]);

  REFUSED(ncclCommInitAll(comms, 2, (int[]){0, 2}), "devlist[1] 2");
  OK(ncclCommInitAll(comms, RANKS, ordinals));
  exercise(comms, gpus);
  destroy_all(comms, RANKS);

  /* A deferred init takes the GPU that was current at its call. */
  ncclUniqueId id = new_id();
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    enter(&gpus[rank]);
    OK(ncclCommInitRank(&comms[rank], RANKS, id, rank));
    leave(&gpus[rank]);
  }
  OK(ncclGroupEnd());
  exercise(comms, gpus);

  /* An abort frees a stream that waits for ranks that never come. */
  OK(oxcclBarrier(comms[1], gpus[1].stream));
  for (int rank = 0; rank < RANKS; rank++) OK(ncclCommAbort(comms[rank]));
  enter(&gpus[1]);
  CUDA(cuStreamSynchronize, (cudaStream_t), gpus[1].stream);
}
