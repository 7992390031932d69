/* Splitting a communicator. */

#include "check.h"

static ncclComm_t comms[3];

/* Rank 4 stays out, and the others part by parity, in reverse order. */
static void by_parity(ncclComm_t comm, int rank, int size) {
  ncclComm_t child = comm;
  OK(ncclCommSplit(comm, rank == size - 1 ? NCCL_SPLIT_NOCOLOR : rank % 2, -rank, &child, NULL));
  CHECK((child == NULL) == (rank == size - 1));
  if (!child) return;
  int members[2];
  OK(ncclAllGather(&rank, members, 1, ncclInt, child, NULL));
  HOLDS(members, rank % 2 + 2, rank % 2);
  OK(ncclCommDestroy(child));
}

static void colors(void) {
  start_processes(5, by_parity);
  CHECK(failed_children() == 0);
}

static void in_a_group(void) {
  ncclComm_t whole[3], pair[3];
  OK(ncclCommInitAll(comms, 3, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) {
    OK(ncclCommSplit(comms[rank], INT_MAX, 0, &whole[rank], NULL));
    OK(ncclCommSplit(comms[rank], rank / 2, 0, &pair[rank], NULL));
  }
  OK(ncclGroupEnd());
  check_usable(whole, 3), check_usable(pair, 2), check_usable(pair + 2, 1);

  OK(ncclGroupStart());
  OK(ncclCommSplit(comms[0], 0, 0, &pair[0], NULL));
  ncclComm_t cancelled = pair[0];
  REFUSED(ncclCommSplit(comms[1], 0, 0, &pair[1], &(ncclConfig_t){0}), "NCCL_CONFIG_INITIALIZER");
  REFUSED(ncclCommSplit(comms[2], 0, 0, NULL, NULL), "newcomm is null");
  REFUSED(ncclGroupEnd(), "NCCL_CONFIG_INITIALIZER");
  CHECK(!pair[0] && !pair[1]);
  REFUSED(ncclCommAbort(cancelled), "destroyed or aborted");
  check_usable(comms, 3);
}

static ncclComm_t split_alone(ncclComm_t comm, ncclConfig_t* config, ncclResult_t expected) {
  ncclComm_t child;
  CHECK(ncclCommSplit(comm, 0, 0, &child, config) == expected);
  while (state_of(child) == ncclInProgress) usleep(1000);
  return child;
}

/* Each split's result shows its parent's mode. */
static void inheritance(void) {
  ncclConfig_t unset = NCCL_CONFIG_INITIALIZER, config = unset;
  config.blocking = 0;
  OK(ncclCommInitAll(comms, 1, NULL));
  ncclComm_t comm = split_alone(comms[0], &config, ncclSuccess);
  comm = split_alone(comm, NULL, ncclInProgress);
  comm = split_alone(comm, &unset, ncclInProgress);
  split_alone(comm, NULL, ncclSuccess);
}

MAIN(SCENARIO(colors), SCENARIO(in_a_group), SCENARIO(inheritance))
