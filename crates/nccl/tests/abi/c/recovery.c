/* Revoking, shrinking and growing. */

#include <signal.h>

#include "check.h"

#define STARTS(call) CHECK((call) == ncclInProgress)

static ncclComm_t comms[MAX_RANKS], children[MAX_RANKS], grown[MAX_RANKS];

static ncclResult_t outcome(ncclComm_t comm) {
  while (state_of(comm) == ncclInProgress) usleep(200);
  return state_of(comm);
}

static ncclConfig_t* non_blocking(void) {
  static ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return &config;
}

static void start_non_blocking(int size) {
  ncclUniqueId id = new_id();
  for (int rank = 0; rank < size; rank++) STARTS(ncclCommInitRankConfig(&comms[rank], size, id, rank, non_blocking()));
  for (int rank = 0; rank < size; rank++) OK(outcome(comms[rank]));
}

static void check_seats(ncclComm_t* all, int size) {
  for (int rank = 0, seen; rank < size; rank++) {
    OK(ncclCommUserRank(all[rank], &seen));
    CHECK(seen == rank);
  }
  check_usable(all, size);
}

static void* blocked_barrier(void* comm) {
  FAILS(oxcclBarrier(comm, NULL), ncclInvalidUsage, "rank 0 revoked the communicator");
  return NULL;
}

static void revoking(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
  REFUSED(ncclCommRevoke(comms[0], 1), "revokeFlags");
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, blocked_barrier, comms[0]) == 0);
  usleep(50000);
  OK(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT));
  pthread_join(thread, NULL);
  /* Rank 0 may have done its part of one. */
  oxcclBarrier(comms[1], NULL);
  FAILS(oxcclBarrier(comms[1], NULL), ncclRemoteError, "rank 0, which revoked");
  TOGETHER(1, ncclCommRevoke(comms[1], NCCL_REVOKE_DEFAULT));
  for (int rank = 0; rank < 2; rank++) {
    OK(state_of(comms[rank]));
    CHECK(strstr(ncclGetLastError(comms[rank]), "revoked"));
    REFUSED(ncclCommRevoke(comms[rank], NCCL_REVOKE_DEFAULT), "revoked already");
    REFUSED(ncclCommFinalize(comms[rank]), "revoked");
  }
  TOGETHER(2, ncclCommSplit(comms[rank], 0, -rank, &children[1 - rank], NULL));
  destroy_all(comms, 2);
  check_seats(children, 2);

  STARTS(ncclCommInitRankConfig(comms, 2, new_id(), 0, non_blocking()));
  OK(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT));
  CHECK(outcome(comms[0]) == ncclRemoteError);
  OK(ncclCommDestroy(comms[0]));
}

static void in_a_group(void) {
  OK(ncclCommInitAll(comms, 4, NULL));
  int excluded[][2] = {{2, 0}, {0, 2}};
  TOGETHER(2, ncclCommShrink(comms[2 * rank + 1], excluded[rank], 2, &children[rank], NULL, NCCL_SHRINK_DEFAULT));
  HOLDS(excluded[0], 2, 0);
  check_usable(comms, 4);
  check_seats(children, 2);

  /* The rank that made the id need not pass it. */
  ncclUniqueId id;
  OK(ncclCommGetUniqueId(children[1], &id));
  TOGETHER(4, rank < 2 ? ncclCommGrow(children[rank], 4, NULL, -1, &grown[rank], NULL)
                       : ncclCommGrow(NULL, 4, &id, rank, &grown[rank], NULL));
  check_usable(children, 2);
  destroy_all(children, 2);
  check_seats(grown, 4);

  /* Down to one rank, and up again. */
  OK(ncclCommShrink(grown[3], (int[]){0, 1, 2}, 3, children, NULL, NCCL_SHRINK_ABORT));
  OK(state_of(grown[3]));
  OK(ncclCommFinalize(grown[3]));
  destroy_all(grown, 4);
  OK(ncclCommGetUniqueId(children[0], &id));
  TOGETHER(2, ncclCommGrow(rank ? NULL : children[0], 2, &id, rank ? 1 : -1, &grown[rank], NULL));
  check_seats(grown, 2);
}

static void in_the_background(void) {
  start_non_blocking(4);
  OK(ncclCommAbort(comms[3]));
  STARTS(ncclCommShrink(comms[0], (int[]){3}, 1, &children[0], NULL, NCCL_SHRINK_ABORT));
  usleep(50000);
  STARTS(state_of(comms[0]));
  STARTS(state_of(children[0]));
  STARTS(ncclCommShrink(comms[1], (int[]){3, 2}, 2, &children[1], NULL, NCCL_SHRINK_ABORT));
  for (int rank = 0; rank < 2; rank++) {
    FAILS(outcome(comms[rank]), ncclInvalidUsage, "ranks disagree");
    CHECK(outcome(children[rank]) == ncclInvalidUsage);
  }
  STARTS(ncclCommShrink(comms[2], (int[]){3}, 1, &children[2], NULL, NCCL_SHRINK_ABORT));
  FAILS(outcome(children[2]), ncclInvalidUsage, "ranks disagree");
  destroy_all(children, 3);
  for (int rank = 0; rank < 3; rank++) STARTS(ncclCommShrink(comms[rank], (int[]){3}, 1, &children[rank], NULL, 1));
  for (int rank = 0; rank < 3; rank++) OK(outcome(comms[rank]));
  destroy_all(comms, 3);
  check_seats(children, 3);

  /* The old communicator works while a grow waits, and after it has been given up. */
  ncclUniqueId id;
  for (int comes = 0; comes < 2; comes++) {
    OK(ncclCommGetUniqueId(children[0], &id));
    for (int rank = 0; rank < 3; rank++) STARTS(ncclCommGrow(children[rank], 4, NULL, -1, &grown[rank], NULL));
    check_usable(children, 3);
    STARTS(state_of(grown[0]));
    if (comes) break;
    usleep(100000);
    OK(ncclCommAbort(grown[0]));
    for (int rank = 1; rank < 3; rank++) FAILS(outcome(grown[rank]), ncclRemoteError, "rank 0");
    destroy_all(grown + 1, 2);
  }
  STARTS(ncclCommGrow(NULL, 4, &id, 3, &grown[3], non_blocking()));
  for (int rank = 0; rank < 4; rank++) OK(outcome(grown[rank]));
  check_seats(grown, 4);
}

static void giving_up(void) {
  start_non_blocking(3);
  STARTS(ncclCommShrink(comms[0], (int[]){2}, 1, &children[0], NULL, NCCL_SHRINK_DEFAULT));
  OK(ncclCommAbort(children[0]));
  OK(outcome(comms[0]));
  STARTS(ncclCommShrink(comms[1], (int[]){2}, 1, &children[1], NULL, NCCL_SHRINK_DEFAULT));
  FAILS(outcome(children[1]), ncclRemoteError, "rank 0");
  OK(outcome(comms[1]));
  OK(ncclCommDestroy(children[1]));
  check_usable(comms, 3);
  destroy_all(comms, 3);

  /* The revoke may come before the grow's thread has started. */
  start_non_blocking(2);
  for (int rank = 0; rank < 2; rank++) {
    STARTS(ncclCommGrow(comms[rank], 3, NULL, -1, &grown[rank], NULL));
    if (rank == 0) OK(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT));
    FAILS(outcome(grown[rank]), rank ? ncclRemoteError : ncclInvalidUsage, "rank 0 revoked");
  }
  destroy_all(grown, 2);
  destroy_all(comms, 2);

  /* The error of one call is not that of the next. */
  start_non_blocking(2);
  for (int rank = 0; rank < 2; rank++) OK(ncclCommRevoke(comms[rank], NCCL_REVOKE_DEFAULT));
  STARTS(ncclCommSplit(comms[0], 0, 0, &children[0], NULL));
  OK(ncclCommAbort(children[0]));
  CHECK(outcome(comms[0]) == ncclRemoteError);
  STARTS(ncclCommSplit(comms[1], 0, 0, &children[1], NULL));
  FAILS(outcome(comms[1]), ncclRemoteError, "rank 0");
  OK(ncclCommDestroy(children[1]));
  for (int rank = 0; rank < 2; rank++) STARTS(ncclCommSplit(comms[rank], 0, 0, &children[rank], NULL));
  for (int rank = 0; rank < 2; rank++) OK(outcome(comms[rank]));
  check_seats(children, 2);
}

static void refusals(void) {
  OK(ncclCommInitAll(comms, 3, NULL));
  ncclComm_t comm = comms[0], child = comm;
  REFUSED(ncclCommShrink(NULL, (int[]){1}, 1, &child, NULL, 0), "comm is null");
  CHECK(child == NULL);
  REFUSED(ncclCommShrink(comm, (int[]){1}, 1, NULL, NULL, 1), "newcomm is null");
  REFUSED(ncclCommShrink(comm, NULL, 1, &child, NULL, 1), "excludeRanksList is null");
  REFUSED(ncclCommShrink(comm, (int[]){1}, 0, &child, NULL, 1), "excludeRanksCount 0");
  REFUSED(ncclCommShrink(comm, (int[]){1}, -1, &child, NULL, 1), "excludeRanksCount -1");
  REFUSED(ncclCommShrink(comm, (int[]){0, 1, 2}, 3, &child, NULL, 1), "excludeRanksCount 3");
  REFUSED(ncclCommShrink(comm, (int[]){-1}, 1, &child, NULL, 1), "excludeRanksList: rank -1");
  REFUSED(ncclCommShrink(comm, (int[]){3}, 1, &child, NULL, 1), "excludeRanksList has rank 3");
  REFUSED(ncclCommShrink(comm, (int[]){0}, 1, &child, NULL, 1), "an excluded rank makes no call");
  REFUSED(ncclCommShrink(comm, (int[]){1, 1}, 2, &child, NULL, 1), "rank 1 twice");
  REFUSED(ncclCommShrink(comm, (int[]){1}, 1, &child, NULL, 2), "shrinkFlags");
  REFUSED(ncclCommShrink(comm, (int[]){1}, 1, &child, &(ncclConfig_t){0}, 1), "config");

  ncclUniqueId id = {{0}};
  REFUSED(ncclCommGetUniqueId(NULL, &id), "comm is null");
  REFUSED(ncclCommGetUniqueId(comm, NULL), "uniqueId is null");
  REFUSED(ncclCommGrow(comm, 4, &id, -1, &child, NULL), "unique id");
  OK(ncclCommGetUniqueId(comm, &id));
  REFUSED(ncclCommGrow(comm, 4, &id, -1, NULL, NULL), "newcomm is null");
  REFUSED(ncclCommGrow(comm, 3, &id, -1, &child, NULL), "nRanks 3");
  REFUSED(ncclCommGrow(comm, -4, &id, -1, &child, NULL), "nRanks -4");
  REFUSED(ncclCommGrow(comm, 4, &id, 0, &child, NULL), "pass -1");
  REFUSED(ncclCommGrow(NULL, 4, NULL, 3, &child, NULL), "uniqueId is null");
  REFUSED(ncclCommGrow(NULL, 4, &id, -1, &child, NULL), "rank -1");
  REFUSED(ncclCommGrow(NULL, 4, &id, 4, &child, NULL), "rank 4");

  int lost[2], count;
  REFUSED(oxcclCommLostRanks(comm, NULL, 2, &count), "ranks is null");
  REFUSED(oxcclCommLostRanks(comm, lost, 2, NULL), "count is null");
  REFUSED(oxcclCommLostRanks(comm, lost, 1, &count), "capacity is 1");
  check_usable(comms, 3);
}

/* Ranks 0 and 2 are killed, the second while the others recover. */
static void survive(ncclComm_t comm, int rank, int size) {
  int lost[MAX_RANKS], count, value = rank;
  ncclComm_t shrunk;
  if (rank == 0) raise(SIGKILL);
  FAILS(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "rank 0");
  OK(oxcclCommLostRanks(comm, lost, size - 1, &count));
  CHECK(count == 1 && lost[0] == 0);
  if (rank == 2) raise(SIGKILL);
  FAILS(ncclCommShrink(comm, lost, count, &shrunk, NULL, NCCL_SHRINK_ABORT), ncclRemoteError, "rank 2");
  CHECK(shrunk == NULL);
  OK(oxcclCommLostRanks(comm, lost, size - 1, &count));
  CHECK(count == 2 && lost[0] == 0 && lost[1] == 2);
  OK(ncclCommShrink(comm, lost, count, &shrunk, NULL, NCCL_SHRINK_ABORT));
  OK(ncclAllReduce(&rank, &value, 1, ncclInt, ncclSum, shrunk, NULL));
  CHECK(value == 1 + 3 + 4);
  OK(ncclCommDestroy(shrunk));
}

static void killed_ranks(void) {
  start_processes(5, survive);
  CHECK(failed_children() == 2);
}

MAIN(SCENARIO(revoking), SCENARIO(in_a_group), SCENARIO(in_the_background), SCENARIO(giving_up), SCENARIO(refusals),
     SCENARIO(killed_ranks))
