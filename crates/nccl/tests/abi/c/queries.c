/* What a communicator says about itself. */

#include "check.h"

static ncclComm_t comms[3];

static uint64_t stat(ncclCommMemStat_t which) {
  uint64_t value;
  OK(ncclCommMemStats(comms[0], which, &value));
  return value;
}

static void suspend(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  CHECK(stat(ncclStatGpuMemSuspend) > stat(ncclStatGpuMemPersist));
  CHECK(stat(ncclStatGpuMemTotal) == stat(ncclStatGpuMemSuspend) + stat(ncclStatGpuMemPersist));
  REFUSED(ncclCommMemStats(comms[0], (ncclCommMemStat_t)4, &(uint64_t){0}), "stat 4");
  REFUSED(ncclCommMemStats(comms[0], ncclStatGpuMemTotal, NULL), "value is null");
  REFUSED(ncclCommSuspend(comms[0], 2), "flags");
  FAILS(ncclCommResume(comms[0]), ncclInvalidUsage, "not suspended");
  OK(ncclCommSuspend(comms[0], 0));
  CHECK(stat(ncclStatGpuMemSuspended) == 0);

  /* The group's collectives come first. */
  int values[2] = {1, 2};
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclAllReduce(&values[rank], &values[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
    OK(ncclCommSuspend(comms[rank], NCCL_SUSPEND_MEM));
  }
  OK(ncclGroupEnd());
  CHECK(values[0] == 3 && stat(ncclStatGpuMemSuspended) == 1);
  FAILS(oxcclBarrier(comms[0], NULL), ncclInvalidUsage, "suspended");
  TOGETHER(2, ncclCommResume(comms[rank]));

  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclCommSuspend(comms[rank], NCCL_SUSPEND_MEM));
    OK(ncclCommResume(comms[rank]));
  }
  OK(ncclGroupEnd());
  CHECK(stat(ncclStatGpuMemSuspended) == 0);
  check_usable(comms, 2);
}

/* All but the first three fields start as rubbish. */
static ncclCommProperties_t query(ncclComm_t comm, size_t size, unsigned version) {
  ncclCommProperties_t props;
  memset(&props, 0x55, sizeof props);
  props.size = size, props.magic = NCCL_API_MAGIC, props.version = version;
  OK(ncclCommQueryProperties(comm, &props));
  return props;
}

static void properties(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclCommInitAll(comms + 2, 1, NULL));
  ncclCommProperties_t all[3], bad = NCCL_COMM_PROPERTIES_INITIALIZER;
  for (int i = 0; i < 3; i++) all[i] = query(comms[i], sizeof bad, NCCL_VERSION_CODE);
  ncclCommProperties_t props = all[1];
  CHECK(props.rank == 1 && props.nRanks == 2 && props.cudaDev == -1 && props.nLsaTeams == 1 && props.hostRmaSupport);
  CHECK(!props.deviceApiSupport && !props.multimemSupport && !props.ginSupport[63] && !props.cftCountedSupport);
  CHECK(props.ginType == NCCL_GIN_TYPE_NONE && props.railedGinType == NCCL_GIN_TYPE_NONE);
  CHECK(props.commHash == all[0].commHash && props.commHash != all[2].commHash);

  REFUSED(ncclCommQueryProperties(comms[0], NULL), "props is null");
  bad.version++;
  FAILS(ncclCommQueryProperties(comms[0], &bad), ncclInvalidUsage, "version 23208");
  bad.version--, bad.magic = 0;
  FAILS(ncclCommQueryProperties(comms[0], &bad), ncclInvalidUsage, "NCCL_COMM_PROPERTIES_INITIALIZER");
}

static void old_properties(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  /* Up to 2.29.3, the GIN type was the byte at 34. */
  ncclCommProperties_t props = query(comms[1], 40, NCCL_VERSION(2, 29, 2));
  CHECK(props.rank == 1 && ((char*)&props)[34] == 0 && props.nLsaTeams == 0x55555555);
  props = query(comms[1], 56, NCCL_VERSION(2, 29, 7));
  CHECK(props.nLsaTeams == 1 && props.hostRmaSupport && props.commHash == 0x5555555555555555);
  props = query(comms[1], 24, NCCL_VERSION_CODE);
  CHECK(props.nRanks == 2 && props.cudaDev == 0x55555555);
}

static void teams(void) {
  OK(ncclCommInitAll(comms, 3, NULL));
  ncclTeam_t teams[] = {ncclTeamWorld(comms[2]), ncclTeamLsa(comms[2]), ncclTeamRail(comms[2])};
  HOLDS(teams, 3, 2, 1, 3, 2, 1, 1, 0, 3);
  ncclTeam_t evens = {2, 1, 2};
  CHECK(ncclTeamRankToWorld(comms[2], evens, 0) == 0 && ncclTeamRankToLsa(comms[2], evens, 1) == 2);
  CHECK(ncclTeamRankToWorld(NULL, evens, 0) == -1);
}

static void odds_and_ends(void) {
  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  OK(ncclSetEncryption(&encryption));
  REFUSED(ncclSetEncryption(NULL), "config is null");
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK, encryption.psk = "key";
  FAILS(ncclSetEncryption(&encryption), ncclInvalidUsage, "not built");
  encryption.mode = 2;
  REFUSED(ncclSetEncryption(&encryption), "config.mode 2");

  ncclDevCommRequirements_t reqs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  ncclDevComm_t untouched = {.magic = 7, .version = 8};
  OK(ncclCommInitAll(comms, 1, NULL));
  FAILS(ncclDevCommCreate(comms[0], &reqs, &untouched), ncclInvalidUsage, "all ranks are on GPUs");
  reqs.magic = NCCL_API_MAGIC;
  FAILS(ncclDevCommCreate(comms[0], &reqs, &untouched), ncclInvalidUsage, "rebuild");
  HOLDS(&untouched, 7, 8);
  OK(ncclCommDestroy(comms[0]));
  OK(ncclDevCommDestroy(comms[0], &untouched));
}

MAIN(SCENARIO(suspend), SCENARIO(properties), SCENARIO(old_properties), SCENARIO(teams), SCENARIO(odds_and_ends))
