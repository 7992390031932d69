/* The collectives that take a config. */

#include "check.h"

static const ncclCollConfig_t unset = NCCL_COLLCONFIG_INITIALIZER;
static ncclComm_t comms[2];
static int in[2][2] = {{1, 2}, {10, 20}}, out[2][2];

/* Calls a twin on both ranks with the arguments that lie between the datatype and the communicator. */
#define TWIN(function, count, ...) \
  memset(out, 0, sizeof out);      \
  TOGETHER(2, function(in[rank], out[rank], count, __VA_ARGS__, comms[rank], NULL, config))

static void check_twins(const ncclCollConfig_t* config) {
  TWIN(ncclAllReduceConfig, 2, ncclInt, ncclProd);
  HOLDS(out, 10, 40, 10, 40);
  TWIN(ncclReduceScatterConfig, 1, ncclInt, ncclMax);
  HOLDS(out, 10, 0, 20, 0);
  TWIN(ncclReduceConfig, 2, ncclInt, ncclSum, 1);
  HOLDS(out, 0, 0, 11, 22);
  TWIN(ncclAllGatherConfig, 1, ncclInt);
  HOLDS(out, 1, 10, 1, 10);
  TWIN(ncclAlltoAllConfig, 1, ncclInt);
  HOLDS(out, 1, 10, 2, 20);
  TWIN(ncclBroadcastConfig, 2, ncclInt, 1);
  HOLDS(out, 10, 20, 10, 20);
  TWIN(ncclGatherConfig, 1, ncclInt, 1);
  HOLDS(out, 0, 0, 1, 10);
  TWIN(ncclScatterConfig, 1, ncclInt, 1);
  HOLDS(out, 10, 0, 20, 0);
}

static void twins(void) {
  ncclCollConfig_t config = unset;
  OK(ncclCommInitAll(comms, 2, NULL));
  check_twins(NULL);
  check_twins(&config);
  config.maxCTAs = 1 << 20, config.CTAPolicy = NCCL_CTA_POLICY_ZERO, config.ext = &(ncclConfigExt_t){0};
  check_twins(&config);
}

/* A call of count 0 is checked like any other, and needs no other rank. */
static ncclResult_t try(ncclCollConfig_t config) {
  return ncclAllReduceConfig(NULL, NULL, 0, ncclInt, ncclSum, comms[0], NULL, &config);
}

static void selections(void) {
  ncclCollConfig_t config = unset;
  OK(ncclCommInitAll(comms, 2, NULL));
  const char *honoured[] = {"", "^symk", "^RING_SIMPLE, Tree", "^nvls,^pat"}, *others[] = {"ring", "symk", "^", "^é"};
  for (size_t i = 0; i < LENGTH(honoured); i++) {
    config.algSelection = honoured[i], config.forceAlgSelection = 1;
    OK(try(config));
    config.algSelection = others[i];
    REFUSED(try(config), "config.algSelection");
    config.forceAlgSelection = 0;
    OK(try(config));
  }

  /* Why XLA asks for it: a large buffer may be in a window on only some ranks. */
  enum { COUNT = 1 << 20 };
  int* buffers[2];
  ncclWindow_t windows[2];
  for (int rank = 0; rank < 2; rank++) OK(ncclMemAlloc((void**)&buffers[rank], COUNT * sizeof(int)));
  TOGETHER(2, ncclCommWindowRegister(comms[rank], buffers[rank], COUNT * sizeof(int), &windows[rank], 1));
  buffers[1] = malloc(COUNT * sizeof(int));
  for (int i = 0; i < COUNT; i++) buffers[0][i] = i, buffers[1][i] = 1;
  config.algSelection = "^symk";
  TOGETHER(2, ncclAllReduceConfig(buffers[rank], buffers[rank], COUNT, ncclInt, ncclSum, comms[rank], NULL, &config));
  for (int i = 0; i < COUNT; i++) CHECK(buffers[0][i] == i + 1 && buffers[1][i] == i + 1);
}

static void refusals(void) {
  ncclCollConfig_t config = {0};
  OK(ncclCommInitAll(comms, 2, NULL));
  REFUSED(try(config), "NCCL_COLLCONFIG_INITIALIZER");
  config = unset, config.maxCTAs = 0;
  REFUSED(try(config), "config.maxCTAs");
  config = unset, config.CTAPolicy = -1;
  REFUSED(try(config), "config.CTAPolicy");
  config = unset, config.forceAlgSelection = 2;
  REFUSED(try(config), "config.forceAlgSelection");
  config = unset, config.launchCompletionEvent = (cudaEvent_t)in;
  REFUSED(try(config), "config.launchCompletionEvent");

  /* The same bytes are no field to an older or a shorter struct. */
  config.version = NCCL_VERSION(2, 31, 0);
  OK(try(config));
  config.version = NCCL_VERSION_CODE, config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
  OK(try(config));
  check_usable(comms, 2);
}

MAIN(SCENARIO(twins), SCENARIO(selections), SCENARIO(refusals))
