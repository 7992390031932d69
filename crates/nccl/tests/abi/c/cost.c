/* Calls outside a group allocate nothing, and nor does a group of messages. */

#include <rccl/rccl.h>

#include "check.h"

static _Thread_local int allocations;

/* Stands in for the C library's function, which glibc also exports under a second name. */
#define COUNTED(name, parameters, ...)  \
  void* __libc_##name parameters;       \
  void* name parameters {               \
    allocations++;                      \
    return __libc_##name(__VA_ARGS__);  \
  }

COUNTED(malloc, (size_t bytes), bytes)
COUNTED(calloc, (size_t count, size_t bytes), count, bytes)
COUNTED(realloc, (void* old, size_t bytes), old, bytes)

static void make_calls(ncclComm_t comm, int rank, int size) {
  int in[2] = {0}, out[2];
  size_t ones[] = {1, 1}, places[] = {0, 1};
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = "^symk";
  CHECK(allocations > 0);
  for (int round = 0; round < 3; round++) {
    /* The first round may set things up. */
    if (round == 1) allocations = 0;
    OK(ncclAllReduce(in, out, 2, ncclInt, ncclSum, comm, NULL));
    OK(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, &config));
    OK(ncclAlltoAll(in, out, 1, ncclInt, comm, NULL));
    OK(ncclAlltoAllv(in, ones, places, out, ones, places, ncclInt, comm, NULL));
    OK(ncclSend(in, 2, ncclInt, (rank + 1) % size, comm, NULL));
    OK(ncclRecv(out, 2, ncclInt, (rank + 1) % size, comm, NULL));
    OK(ncclGroupStart());
    OK(ncclRecv(out, 2, ncclInt, (rank + 1) % size, comm, NULL));
    OK(ncclSend(in, 2, ncclInt, (rank + 1) % size, comm, NULL));
    OK(ncclGroupEnd());
  }
  CHECK(allocations == 0);
}

static void no_allocation(void) { as_threads(2, make_calls); }

MAIN(SCENARIO(no_allocation))
