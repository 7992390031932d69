/* What a group defers, and what becomes of it. */

#include "check.h"

static ncclComm_t comms[2];
static int values[2] = {1, 2};

static ncclResult_t add(int rank) {
  return ncclAllReduce(&values[rank], &values[rank], 1, ncclInt, ncclSum, comms[rank], NULL);
}

static void nested(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclGroupStart());
    OK(add(rank));
    OK(ncclGroupEnd());
  }
  CHECK(values[0] == 1 && values[1] == 2);
  OK(ncclGroupEnd());
  CHECK(values[0] == 3 && values[1] == 3);
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no ncclGroupStart");
  check_usable(comms, 2);
}

static void count_ranks(ncclComm_t comm, int rank, int size) {
  int one = 1, total = rank;
  OK(ncclAllReduce(&one, &total, 1, ncclInt, ncclSum, comm, NULL));
  CHECK(total == size);
}

static void per_thread(void) {
  OK(ncclGroupStart());
  as_threads(2, count_ranks);
  OK(ncclGroupEnd());
}

static void refusal_cancels_all(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclGroupStart());
  OK(add(0));
  OK(ncclGroupStart());
  REFUSED(ncclAllReduce(NULL, values, 1, ncclInt, ncclSum, comms[1], NULL), "sendbuff");
  OK(ncclGroupEnd());
  OK(add(1));
  REFUSED(ncclBcast(values, 1, ncclInt, 2, comms[1], NULL), "root");
  REFUSED(ncclGroupEnd(), "sendbuff");

  OK(ncclGroupStart());
  OK(add(0));
  FAILS(ncclDevCommCreate(comms[0], NULL, NULL), ncclInvalidArgument, "reqs is null");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "reqs is null");

  check_usable(comms, 2);
  CHECK(values[0] == 1 && values[1] == 2);
}

static float simulate(size_t count) {
  static float data[1 << 20];
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclAllReduce(data, data, count, ncclFloat, ncclSum, comms[0], NULL));
  OK(ncclGroupSimulateEnd(&info));
  CHECK(info.estimatedTime == NCCL_UNDEF_FLOAT);
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

/* Rank 1 takes no part, so a call that was really made would hang. */
static void simulated(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  float small = simulate(1), large = simulate(1 << 20);
  CHECK(simulate(0) == 0 && 0.01 < small && small < 100 && 10 * small < large && large < 1e5);

  ncclSimInfo_t good = NCCL_SIM_INFO_INITIALIZER, wrong = good;
  wrong.magic = NCCL_API_MAGIC;
  FAILS(ncclGroupSimulateEnd(&good), ncclInvalidUsage, "no ncclGroupStart");
  ncclSimInfo_t* bad[] = {NULL, &wrong};
  for (size_t i = 0; i < LENGTH(bad); i++) {
    OK(ncclGroupStart());
    OK(add(0));
    REFUSED(ncclGroupSimulateEnd(bad[i]), "simInfo");
  }
  check_usable(comms, 2);
  CHECK(values[0] == 1);
}

static void inits(void) {
  ncclComm_t all[2][3];
  ncclUniqueId id = new_id(), ids[] = {new_id(), new_id()};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.nvlinkCentricSched = 1;
  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) {
    OK(ncclCommInitRankConfig(&all[0][rank], 3, id, rank, &config));
    OK(ncclCommInitRankScalable(&all[1][rank], 3, rank, 2, ids, NULL));
  }
  ncclComm_t early_copy = all[0][1];
  int rank;
  REFUSED(ncclCommUserRank(early_copy, &rank), "has not ended");
  OK(ncclGroupEnd());
  CHECK(ncclCommUserRank(early_copy, &rank) == ncclSuccess && rank == 1);
  for (int i = 0; i < 2; i++) check_usable(all[i], 3), destroy_all(all[i], 3);
}

static void failed_inits(void) {
  ncclUniqueId id = new_id();
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comms[0], 2, id, 0));
  REFUSED(ncclCommInitRank(&comms[1], 2, id, 2), "rank 2");
  REFUSED(ncclGroupEnd(), "rank 2");
  CHECK(comms[0] == NULL && comms[1] == NULL);

  /* The second rank 1 comes after the communicator is complete, so that the outcome does not depend on a race. */
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) OK(ncclCommInitRank(&comms[rank], 2, id, rank));
  OK(ncclGroupEnd());
  ncclComm_t twin;
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&twin, 2, id, 1));
  REFUSED(ncclGroupEnd(), "rank 1 is claimed twice");
  CHECK(twin == NULL);
  check_usable(comms, 2);
}

static void destroy_before_end(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) OK(add(rank));
  destroy_all(comms, 2);
  OK(ncclGroupEnd());
  CHECK(values[0] == 3 && values[1] == 3);
}

static void last_calls(void) {
  check_usable(comms, 2);
  destroy_all(comms, 2);
}

/* Exit handlers run after the destructors of the thread's own variables. */
static void at_exit(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  check_usable(comms, 2);
  CHECK(atexit(last_calls) == 0);
}

MAIN(SCENARIO(nested), SCENARIO(per_thread), SCENARIO(refusal_cancels_all), SCENARIO(inits), SCENARIO(failed_inits),
     SCENARIO(destroy_before_end), SCENARIO(at_exit), SCENARIO(simulated))
