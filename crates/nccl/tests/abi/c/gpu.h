/* Three ranks on two simulated GPUs, with device memory and streams of the program's own. */

#include <dlfcn.h>

/* The first scenario to run compiles the kernels. */
#define TIME_LIMIT_SECONDS 600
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

static inline void enter(Gpu* gpu) { CUDA(cuCtxPushCurrent_v2, (void*), gpu->context); }

static void leave(Gpu* gpu) { CUDA(cuCtxPopCurrent_v2, (void**), &gpu->context); }

static void copy(Gpu* gpu, float* to, const float* from, size_t count) {
  enter(gpu);
  CUDA(cuMemcpyAsync, (float*, const float*, size_t, cudaStream_t), to, from, count * sizeof(float), gpu->stream);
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
static Gpu gpus[RANKS];
static ncclComm_t comms[RANKS];

/* Element i of each rank's values starts as i + rank. */
static void reset(void) {
  float host[COUNT];
  for (int rank = 0; rank < RANKS; rank++) {
    for (int i = 0; i < COUNT; i++) host[i] = i + rank;
    copy(&gpus[rank], gpus[rank].values, host, COUNT);
  }
}

static void open_gpus(void) {
  CHECK((driver = dlopen(getenv("OXCCL_CUDA_LIBRARY"), RTLD_NOW)));
  CUDA(cuInit, (unsigned), 0);
  for (int rank = 0; rank < RANKS; rank++) gpus[rank] = open_gpu(ordinals[rank]);
  reset();
}

/* Has the ranks join, each with its GPU current, and gives the result of their group. */
static ncclResult_t join(ncclConfig_t* config) {
  ncclUniqueId id = new_id();
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    enter(&gpus[rank]);
    OK(ncclCommInitRankConfig(&comms[rank], RANKS, id, rank, config));
    leave(&gpus[rank]);
  }
  return ncclGroupEnd();
}

/* Once the rank's stream has got there, element i of COUNT in device memory is slope * i + first. */
static void check_line(int rank, const float* memory, int slope, int first) {
  float host[COUNT];
  copy(&gpus[rank], host, memory, COUNT);
  for (int i = 0; i < COUNT; i++) CHECK(host[i] == slope * i + first);
}
