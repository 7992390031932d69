/* A bad argument is refused by name, and spoils nothing. */

#include "check.h"

static ncclComm_t comms[2];
static float data[8];

static void communicators(void) {
  ncclComm_t destroyed, aborted;
  OK(ncclCommInitAll(&destroyed, 1, NULL));
  OK(ncclCommInitAll(&aborted, 1, NULL));
  OK(ncclCommDestroy(destroyed));
  OK(ncclCommAbort(aborted));
  /* These take over the two places. */
  OK(ncclCommInitAll(comms, 2, NULL));

  ncclComm_t bad[] = {NULL, destroyed, aborted, (ncclComm_t)1, (ncclComm_t)data, (ncclComm_t)~(uintptr_t)0};
  for (size_t i = 0; i < LENGTH(bad); i++) {
    int number;
    ncclResult_t state;
    void* handle;
    REFUSED(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, bad[i], NULL), "ncclAllReduce: comm ");
    REFUSED(oxcclBarrier(bad[i], NULL), "oxcclBarrier: comm ");
    REFUSED(ncclCommCount(bad[i], &number), "ncclCommCount: comm ");
    REFUSED(ncclCommUserRank(bad[i], &number), "ncclCommUserRank: comm ");
    REFUSED(ncclCommCuDevice(bad[i], &number), "ncclCommCuDevice: comm ");
    REFUSED(ncclCommGetAsyncError(bad[i], &state), "ncclCommGetAsyncError: comm ");
    REFUSED(ncclCommRegister(bad[i], data, 4, &handle), "ncclCommRegister: comm ");
    REFUSED(ncclCommDeregister(bad[i], NULL), "ncclCommDeregister: comm ");
    REFUSED(ncclSend(data, 1, ncclFloat, 0, bad[i], NULL), "ncclSend: comm ");
    REFUSED(ncclSignal(0, 0, 0, 0, bad[i], NULL), "ncclSignal: comm ");
    REFUSED(ncclRedOpDestroy(ncclMaxRedOp, bad[i]), "ncclRedOpDestroy: comm ");
    REFUSED(ncclCommSplit(bad[i], 0, 0, &(ncclComm_t){NULL}, NULL), "ncclCommSplit: comm ");
    REFUSED(ncclCommWindowRegister(bad[i], data, 4, &(ncclWindow_t){NULL}, 0), "ncclCommWindowRegister: comm ");
    REFUSED(ncclCommWindowDeregister(bad[i], NULL), "ncclCommWindowDeregister: comm ");
    REFUSED(ncclCommMemStats(bad[i], ncclStatGpuMemTotal, &(uint64_t){0}), "ncclCommMemStats: comm ");
    REFUSED(ncclCommSuspend(bad[i], NCCL_SUSPEND_MEM), "ncclCommSuspend: comm ");
    REFUSED(ncclCommResume(bad[i]), "ncclCommResume: comm ");
    CHECK(strstr(ncclGetLastError(bad[i]), "ncclCommResume"));
    CHECK(ncclTeamWorld(bad[i]).nRanks == 0 && strstr(ncclGetLastError(NULL), "ncclTeamWorld: comm "));
    if (bad[i] == NULL) continue;
    REFUSED(ncclCommFinalize(bad[i]), "ncclCommFinalize: comm ");
    REFUSED(ncclCommDestroy(bad[i]), "ncclCommDestroy: comm ");
    REFUSED(ncclCommAbort(bad[i]), "ncclCommAbort: comm ");
  }
  OK(ncclCommFinalize(NULL));
  OK(ncclCommDestroy(NULL));
  OK(ncclCommAbort(NULL));
  check_usable(comms, 2);
}

static void outputs(void) {
  ncclUniqueId id = new_id();
  OK(ncclCommInitAll(comms, 2, NULL));
  REFUSED(ncclGetVersion(NULL), "version is null");
  REFUSED(ncclGetUniqueId(NULL), "uniqueId is null");
  REFUSED(ncclCommInitRank(NULL, 1, id, 0), "comm is null");
  REFUSED(ncclCommInitRankScalable(NULL, 1, 0, 1, &id, NULL), "newcomm is null");
  REFUSED(ncclCommInitAll(NULL, 1, NULL), "ncclCommInitAll: comm is null");
  REFUSED(oxcclCommInitFromEnv(NULL), "oxcclCommInitFromEnv: comm is null");
  REFUSED(ncclCommCount(comms[0], NULL), "count is null");
  REFUSED(ncclCommUserRank(comms[0], NULL), "rank is null");
  REFUSED(ncclCommCuDevice(comms[0], NULL), "device is null");
  REFUSED(ncclCommGetAsyncError(comms[0], NULL), "asyncError is null");
  REFUSED(ncclCommRegister(comms[0], data, 4, NULL), "handle is null");
  check_usable(comms, 2);
}

static void calls(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  ncclComm_t comm = comms[0];
  REFUSED(ncclAllReduce(NULL, data, 1, ncclFloat, ncclSum, comm, NULL), "sendbuff is null");
  REFUSED(ncclAllGather(data, NULL, 1, ncclFloat, comm, NULL), "recvbuff is null");
  REFUSED(ncclBcast(NULL, 1, ncclFloat, 1, comm, NULL), ": buff is null");
  REFUSED(ncclAllReduce(data, data + 1, 2, ncclFloat, ncclSum, comm, NULL), "overlap");
  REFUSED(ncclAllReduce(data, data, SIZE_MAX, ncclFloat, ncclSum, comm, NULL), "count");
  REFUSED(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, NULL), "datatype 12");
  REFUSED(ncclAllGather(data, data, 1, (ncclDataType_t)-1, comm, NULL), "datatype -1");
  REFUSED(ncclReduceScatter(data, data, 1, ncclFloat, ncclNumOps, comm, NULL), "op 5");
  REFUSED(ncclReduce(data, data, 1, ncclFloat, (ncclRedOp_t)256, 0, comm, NULL), "op 256");
  REFUSED(ncclReduce(data, data, 1, ncclFloat, ncclSum, -1, comm, NULL), "root -1");
  REFUSED(ncclBroadcast(data, data, 1, ncclFloat, 2, comm, NULL), "root 2");
  REFUSED(oxcclBarrier(comm, (cudaStream_t)data), "stream");
  check_usable(comms, 2);
}

/* The call gets `comm` with something in it, and must leave it null. */
#define NO_COMM(call, code, words)      \
  do {                                  \
    ncclComm_t comm = (ncclComm_t)data; \
    FAILS(call, code, words);           \
    CHECK(comm == NULL);                \
  } while (0)

static void inits(void) {
  ncclUniqueId id = new_id(), unset = {{0}}, ids[] = {id, id};
  ids[1].internal[40] ^= 1;
  NO_COMM(ncclCommInitRank(&comm, 0, id, 0), ncclInvalidArgument, "nranks 0");
  NO_COMM(ncclCommInitRank(&comm, -2, id, 0), ncclInvalidArgument, "nranks -2");
  NO_COMM(ncclCommInitRank(&comm, INT_MAX, id, 0), ncclInvalidArgument, "nranks 2147483647");
  NO_COMM(ncclCommInitRank(&comm, 2, id, -1), ncclInvalidArgument, "rank -1");
  NO_COMM(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "rank 2");
  NO_COMM(ncclCommInitRank(&comm, 2, unset, 0), ncclInvalidArgument, "commId");
  NO_COMM(ncclCommInitRank(&comm, 1, ids[1], 0), ncclInvalidArgument, "(commId) is damaged");
  NO_COMM(ncclCommInitRankScalable(&comm, 2, 2, 1, ids, NULL), ncclInvalidArgument, "myrank 2");
  NO_COMM(ncclCommInitRankScalable(&comm, 2, 0, 0, ids, NULL), ncclInvalidArgument, "nId 0");
  NO_COMM(ncclCommInitRankScalable(&comm, 1, 0, 2, ids, NULL), ncclInvalidArgument, "nId 2");
  NO_COMM(ncclCommInitRankScalable(&comm, 2, 0, 1, NULL, NULL), ncclInvalidArgument, "commIds is null");
  NO_COMM(ncclCommInitRankScalable(&comm, 2, 0, 2, ids, NULL), ncclInvalidArgument, "commIds[1]");
  REFUSED(ncclCommInitAll(comms, 0, NULL), "ndev 0");
  REFUSED(ncclCommInitAll(comms, -1, NULL), "ndev -1");
  REFUSED(ncclCommInitAll(comms, 2, (int[]){0, -1}), "devlist[1] -1");
  CHECK(comms[0] == NULL && comms[1] == NULL);
  setenv("OXCCL_TIMEOUT", "soon", 1);
  NO_COMM(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidUsage, "OXCCL_TIMEOUT");
}

static void accept_config(ncclConfig_t* config) {
  OK(ncclCommInitRankConfig(comms, 1, new_id(), 0, config));
  check_usable(comms, 1);
  destroy_all(comms, 1);
}

static void configs(void) {
  const ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = {0};
  NO_COMM(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
  config = unset, config.magic++;
  NO_COMM(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
  struct { size_t offset; int value; const char* words; } bad[] = {
      {offsetof(ncclConfig_t, maxCTAs), 0, "config.maxCTAs"},
      {offsetof(ncclConfig_t, CTAPolicy), 4, "config.CTAPolicy"},
      {offsetof(ncclConfig_t, numRmaCtx), 5, "config.numRmaCtx"},
      {offsetof(ncclConfig_t, numRmaCtx), -1, "numRmaCtx -1"},
      {offsetof(ncclConfig_t, numRmaSig), 33, "config.numRmaSig"},
  };
  for (size_t i = 0; i < LENGTH(bad); i++) {
    config = unset, memcpy((char*)&config + bad[i].offset, &bad[i].value, sizeof(int));
    NO_COMM(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), ncclInvalidArgument, bad[i].words);
    config.version = NCCL_VERSION(2, 16, 0);
    accept_config(&config);
  }
  config = unset, config.numRmaCtx = 4, config.numRmaSig = 32, config.maxCTAs = 1000;
  accept_config(&config);
  config = unset, config.blocking = 7;
  NO_COMM(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), ncclInvalidArgument, "config.blocking");

  /* The same bytes are no field to an older or a shorter struct. */
  config.version = NCCL_VERSION(2, 13, 0);
  accept_config(&config);
  config.version = NCCL_VERSION_CODE, config.size = offsetof(ncclConfig_t, blocking);
  accept_config(&config);

  struct { ncclConfig_t known; int more[8]; } newer = {unset, {1}};
  newer.known.size = sizeof newer, newer.known.version = NCCL_VERSION(2, 99, 0);
  accept_config(&newer.known);
  accept_config(NULL);
}

static void last_error(void) {
  CHECK(!strcmp(ncclGetLastError(NULL), ""));
  REFUSED(ncclGetVersion(NULL), "version");
  const char* first = ncclGetLastError(NULL);
  REFUSED(ncclGetUniqueId(NULL), "uniqueId");
  OK(ncclCommInitAll(comms, 1, NULL));
  CHECK(strstr(ncclGetLastError(comms[0]), "uniqueId"));
  CHECK(!strcmp(first, "ncclGetVersion: version is null"));
  for (int code = -1; code < ncclNumResults - 1; code++)
    CHECK(strcmp(ncclGetErrorString((ncclResult_t)code), ncclGetErrorString((ncclResult_t)(code + 1))));
}

MAIN(SCENARIO(communicators), SCENARIO(outputs), SCENARIO(calls), SCENARIO(inits), SCENARIO(configs),
     SCENARIO(last_error))
