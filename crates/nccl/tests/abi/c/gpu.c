/* One thread drives ranks on simulated GPUs. */

#include <oxccl_moe.h>

#include "gpu.h"

/* In rccl.h, whose streams are HIP's. */
ncclResult_t rcclGetCollImplInfo(ncclComm_t, int, uint64_t, ncclDataType_t, ncclRedOp_t, const void*, void*, int, int*,
                                 int*, int*);
ncclResult_t rcclGetAlgoName(int, const char**);

static void start(void) {
  open_gpus();
  OK(ncclCommInitAll(comms, RANKS, ordinals));
}

static void exercise(ncclComm_t* comms) {
  reset();
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    Gpu gpu = gpus[rank];
    int ordinal;
    CHECK(ncclCommCuDevice(comms[rank], &ordinal) == ncclSuccess && ordinal == ordinals[rank]);
    OK(ncclAllReduce(gpu.values, gpu.values, COUNT, ncclFloat, ncclSum, comms[rank], gpu.stream));
    OK(ncclAllGather(gpu.values, gpu.gathered, COUNT, ncclFloat, comms[rank], gpu.stream));
    OK(oxcclBarrier(comms[rank], gpu.stream));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++)
    for (int part = 0; part < RANKS; part++) check_line(rank, gpus[rank].gathered + part * COUNT, 3, 3);
}

static void one_thread(void) {
  start();
  REFUSED(ncclCommInitAll((ncclComm_t[2]){NULL}, 2, (int[]){0, 2}), "devlist[1] 2");
  exercise(comms);
  TOGETHER(RANKS, ncclCommFinalize(comms[rank]));
  destroy_all(comms, RANKS);

  /* A deferred init takes the GPU that was current at its call. */
  OK(join(NULL));
  exercise(comms);

  /* An abort frees a stream that waits for ranks that never come. */
  OK(oxcclBarrier(comms[1], gpus[1].stream));
  for (int rank = 0; rank < RANKS; rank++) OK(ncclCommAbort(comms[rank]));
  enter(&gpus[1]);
  CUDA(cuStreamSynchronize, (cudaStream_t), gpus[1].stream);
}

static ncclResult_t add(int rank, ncclRedOp_t op, const ncclCollConfig_t* config) {
  Gpu gpu = gpus[rank];
  return ncclAllReduceConfig(gpu.values, gpu.gathered, COUNT, ncclFloat, op, comms[rank], gpu.stream, config);
}

/* A second stream that waits for rank 1's event is held for as long as the other ranks stay away from its call. */
static void events(void) {
  start();
  Gpu watcher = open_gpu(ordinals[1]);
  int (*query)(cudaStream_t) = (int (*)(cudaStream_t))dlsym(driver, "cuStreamQuery");
  enter(&watcher);
  for (int in_group = 0; in_group < 2; in_group++) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    CUDA(cuEventCreate, (cudaEvent_t*, unsigned), &config.launchCompletionEvent, 2);
    if (in_group) OK(ncclGroupStart());
    OK(add(1, ncclSum, &config));
    if (in_group) OK(ncclGroupEnd());
    CUDA(cuStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned), watcher.stream, config.launchCompletionEvent, 0);
    usleep(100000);
    CHECK(query(watcher.stream) != 0);
    TOGETHER(2, add(2 * rank, ncclSum, NULL));
    CUDA(cuStreamSynchronize, (cudaStream_t), watcher.stream);
    for (int rank = 0; rank < RANKS; rank++) check_line(rank, gpus[rank].gathered, 3, 3);
  }
}

static void transfers(void) {
  start();
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    Gpu gpu = gpus[rank];
    OK(ncclRecv(gpu.gathered, COUNT, ncclFloat, (rank + 1) % RANKS, comms[rank], gpu.stream));
    OK(ncclSend(gpu.values, COUNT, ncclFloat, (rank + RANKS - 1) % RANKS, comms[rank], gpu.stream));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) check_line(rank, gpus[rank].gathered, 1, (rank + 1) % RANKS);
  TOGETHER(RANKS,
           ncclGather(gpus[rank].values, gpus[rank].gathered, COUNT, ncclFloat, 2, comms[rank], gpus[rank].stream));
  for (int part = 0; part < RANKS; part++) check_line(2, gpus[2].gathered + part * COUNT, 1, part);
}

/* Each rank's scalar is in device memory, and is its own number. */
static void scalars(void) {
  start();
  ncclRedOp_t ops[RANKS];
  for (int rank = 0; rank < RANKS; rank++)
    OK(ncclRedOpCreatePreMulSum(&ops[rank], gpus[rank].values, ncclFloat, ncclScalarDevice, comms[rank]));
  TOGETHER(RANKS, add(rank, ops[rank], NULL));
  for (int rank = 0; rank < RANKS; rank++) OK(ncclRedOpDestroy(ops[rank], comms[rank]));
  for (int rank = 0; rank < RANKS; rank++) check_line(rank, gpus[rank].gathered, 3, 5);
}

static void windows(void) {
  start();
  float* buffers[RANKS];
  ncclWindow_t windows[RANKS];
  for (int rank = 0; rank < RANKS; rank++) {
    enter(&gpus[rank]);
    OK(ncclMemAlloc((void**)&buffers[rank], COUNT * sizeof(float)));
    leave(&gpus[rank]);
  }
  REFUSED(ncclCommWindowRegister(comms[0], gpus[0].values, 4, windows, 0), "buff");
  TOGETHER(RANKS, ncclCommWindowRegister(comms[rank], buffers[rank], COUNT * sizeof(float), &windows[rank],
                                         NCCL_WIN_COLL_SYMMETRIC));
  ncclCommProperties_t props = NCCL_COMM_PROPERTIES_INITIALIZER;
  OK(ncclCommQueryProperties(comms[0], &props));
  CHECK(props.hostRmaSupport && props.cudaDev == ordinals[0]);

  OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 2, 31, 3}, comms[1], gpus[1].stream));
  OK(ncclPutSignal(gpus[2].values, COUNT, ncclFloat, 1, windows[2], 0, 31, 3, 0, comms[2], gpus[2].stream));
  check_line(1, buffers[1], 1, 2);

  /* PyTorch deregisters before it aborts a call that is stuck, so that must not wait. The call keeps its window. */
  OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1, 0, 0}, comms[0], gpus[0].stream));
  OK(ncclPutSignal(gpus[0].values, COUNT, ncclFloat, 1, windows[0], 0, 0, 0, 0, comms[0], gpus[0].stream));
  OK(ncclCommWindowDeregister(comms[0], windows[0]));
  OK(ncclSignal(0, 0, 0, 0, comms[1], gpus[1].stream));
  OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 0, 0, 0}, comms[1], gpus[1].stream));
  check_line(1, buffers[1], 1, 0);

  /* Once nothing is queued, the memory goes with the last window that maps it. */
  size_t before, after, total;
  enter(&gpus[1]);
  CUDA(cuMemGetInfo_v2, (size_t*, size_t*), &before, &total);
  OK(ncclCommFinalize(comms[0]));
  for (int rank = 1; rank < RANKS; rank++) OK(ncclCommWindowDeregister(comms[rank], windows[rank]));
  for (int rank = 0; rank < RANKS; rank++) OK(ncclMemFree(buffers[rank]));
  CUDA(cuMemGetInfo_v2, (size_t*, size_t*), &after, &total);
  CHECK(after > before);
}

#define GRANULE ((size_t)2 << 20)

/* Separate allocations side by side, as in PyTorch's expandable segments. */
static char* map_segments(int rank, int segments) {
  struct {
    int pinned, as_file, on_device, ordinal;
    uint64_t reserved[2];
  } properties = {1, 1, 1, ordinals[rank], {0, 0}};
  const int read_and_write[] = {1, ordinals[rank], 3};
  char* start;
  enter(&gpus[rank]);
  CUDA(cuMemAddressReserve, (char**, size_t, size_t, void*, uint64_t), &start, segments * GRANULE, 0, NULL, 0);
  for (int segment = 0; segment < segments; segment++) {
    uint64_t handle;
    CUDA(cuMemCreate, (uint64_t*, size_t, void*, uint64_t), &handle, GRANULE, &properties, 0);
    CUDA(cuMemMap, (char*, size_t, size_t, uint64_t, uint64_t), start + segment * GRANULE, GRANULE, 0, handle, 0);
    CUDA(cuMemRelease, (uint64_t), handle);
  }
  CUDA(cuMemSetAccess, (char*, size_t, const int*, size_t), start, segments * GRANULE, read_and_write, 1);
  leave(&gpus[rank]);
  return start;
}

/* Each window starts inside one allocation and ends in a later one, and each put crosses the last border. */
static void segmented_windows(void) {
  start();
  char* buffers[RANKS];
  ncclWindow_t windows[RANKS];
  for (int rank = 0; rank < RANKS; rank++) buffers[rank] = map_segments(rank, rank + 2) + 4096;
  REFUSED(ncclCommWindowRegister(comms[0], buffers[0], 2 * GRANULE, windows, 0), "buff");
  TOGETHER(RANKS, ncclCommWindowRegister(comms[rank], buffers[rank], (rank + 1) * GRANULE + 4096, &windows[rank], 0));
  for (int rank = 0; rank < RANKS; rank++) {
    int peer = (rank + 1) % RANKS;
    size_t offset = (peer + 1) * GRANULE - 4096 - 2000;
    Gpu gpu = gpus[rank];
    OK(ncclPutSignal(gpu.values, COUNT, ncclFloat, peer, windows[rank], offset, 0, 0, 0, comms[rank], gpu.stream));
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, rank, 0, 0}, comms[peer], gpus[peer].stream));
    check_line(peer, (float*)(buffers[peer] + offset), 1, rank);
  }
}

/* The algorithm of a large all-gather, and the blocks in its kernel. */
static const char* route(ncclComm_t comm, int* blocks) {
  int algo, protocol;
  const char* name;
  OK(rcclGetCollImplInfo(comm, 2, 1 << 24, ncclFloat, ncclSum, NULL, NULL, 0, &algo, &protocol, blocks));
  OK(rcclGetAlgoName(algo, &name));
  return name;
}

static void policies(void) {
  start();
  int blocks;
  CHECK(!strcmp(route(comms[0], &blocks), "Staged") && blocks > 1);
  ncclCollConfig_t call = NCCL_COLLCONFIG_INITIALIZER;
  call.CTAPolicy = NCCL_CTA_POLICY_ZERO, call.maxCTAs = 1;
  TOGETHER(RANKS, add(rank, ncclSum, &call));
  for (int rank = 0; rank < RANKS; rank++) check_line(rank, gpus[rank].gathered, 3, 3);
  destroy_all(comms, RANKS);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.maxCTAs = 1;
  OK(join(&config));
  CHECK(!strcmp(route(comms[0], &blocks), "Staged") && blocks == 1);
  destroy_all(comms, RANKS);

  /* With no config of their own, children have their parents' policy. */
  ncclComm_t children[RANKS];
  config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
  OK(join(&config));
  TOGETHER(RANKS, ncclCommSplit(comms[rank], 0, 0, &children[rank], NULL));
  CHECK(!strcmp(route(children[0], &blocks), "CopyEngines") && blocks == 0);
}

static void split_and_suspend(void) {
  start();
  ncclComm_t children[RANKS];
  TOGETHER(RANKS, ncclCommSplit(comms[rank], 7, 0, &children[rank], NULL));
  destroy_all(comms, RANKS);
  exercise(children);
  TOGETHER(RANKS, ncclCommSuspend(children[rank], NCCL_SUSPEND_MEM));
  TOGETHER(RANKS, ncclCommResume(children[rank]));
  exercise(children);
}

static void non_blocking(void) {
  open_gpus();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  CHECK(join(&config) == ncclInProgress);
  while (state_of(comms[0]) == ncclInProgress) usleep(1000);
  exercise(comms);

  /* Finalizing waits for a call that the other ranks never make, until an abort. */
  OK(oxcclBarrier(comms[1], gpus[1].stream));
  CHECK(ncclCommFinalize(comms[1]) == ncclInProgress);
  usleep(100000);
  CHECK(state_of(comms[1]) == ncclInProgress);
  for (int rank = 0; rank < RANKS; rank++) OK(ncclCommAbort(comms[rank]));
  enter(&gpus[1]);
  CUDA(cuStreamSynchronize, (cudaStream_t), gpus[1].stream);
}

/* The kernel of rank 1 spins, since rank 0 makes no call. */
static void recovery(void) {
  start();
  ncclComm_t shrunk[RANKS], grown[RANKS];
  OK(oxcclBarrier(comms[1], gpus[1].stream));
  TOGETHER(2, ncclCommShrink(comms[rank], (int[]){2}, 1, &shrunk[rank], NULL, NCCL_SHRINK_ABORT));
  check_line(1, gpus[1].values, 1, 1);
  destroy_all(comms, RANKS);

  ncclUniqueId id;
  OK(ncclCommGetUniqueId(shrunk[0], &id));
  enter(&gpus[2]);
  TOGETHER(RANKS, ncclCommGrow(rank < 2 ? shrunk[rank] : NULL, RANKS, &id, rank < 2 ? -1 : 2, &grown[rank], NULL));
  leave(&gpus[2]);
  exercise(grown);
}

/* The exchange keeps the communicator alive, so its end cannot be what lets the stream go. */
static void destroy_frees_a_failed_exchanges_stream(void) {
  open_gpus();
  Gpu gpu = gpus[0];
  enter(&gpu);
  OK(ncclCommInitAll(comms, 1, ordinals));
  oxcclMoe_t moe;
  oxcclMoeConfig_t config = OXCCL_MOE_CONFIG_INITIALIZER;
  config.experts = 2, config.hidden = 16, config.topk = 1, config.maxTokens = 1;
  OK(oxcclMoeCreate(&moe, comms[0], &config));

  float *id = gpu.values + 64, *rows = gpu.values + 128, *offsets = gpu.values + 256;
  copy(&gpu, id, (const float*)(int64_t[]){7}, 2);
  OK(oxcclMoeDispatchSend(moe, gpu.values, NULL, (int64_t*)id, NULL, gpu.gathered, 1, 0, gpu.stream));
  /* It fails too if the bad id has been seen by then. */
  oxcclMoeDispatchRecv(moe, rows, NULL, NULL, (int32_t*)offsets, 1, gpu.stream);
  for (ncclResult_t state = ncclSuccess; !state; usleep(1000)) OK(ncclCommGetAsyncError(comms[0], &state));
  usleep(100000);
  CHECK(((int (*)(cudaStream_t))dlsym(driver, "cuStreamQuery"))(gpu.stream) != 0);

  OK(ncclCommDestroy(comms[0]));
  CUDA(cuStreamSynchronize, (cudaStream_t), gpu.stream);
  OK(oxcclMoeDestroy(moe));
}

MAIN(SCENARIO(one_thread), SCENARIO(events), SCENARIO(transfers), SCENARIO(scalars), SCENARIO(windows),
     SCENARIO(segmented_windows), SCENARIO(policies), SCENARIO(split_and_suspend), SCENARIO(non_blocking),
     SCENARIO(recovery), SCENARIO(destroy_frees_a_failed_exchanges_stream))
