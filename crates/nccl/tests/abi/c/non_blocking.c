/* Communicators whose calls go on in the background. One thread makes all ranks' calls, mostly with no group. */

#include <dirent.h>

#include "check.h"

#define STARTS(call) CHECK((call) == ncclInProgress)

static ncclComm_t comms[2];

static ncclResult_t join(ncclComm_t* comm, ncclUniqueId id, int rank, int size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return ncclCommInitRankConfig(comm, size, id, rank, &config);
}

static ncclResult_t outcome(ncclComm_t comm) {
  while (state_of(comm) == ncclInProgress) sched_yield();
  return state_of(comm);
}

static void await_both(void) {
  for (int rank = 0; rank < 2; rank++) OK(outcome(comms[rank]));
}

static void start(void) {
  ncclUniqueId id = new_id();
  for (int rank = 0; rank < 2; rank++) STARTS(join(&comms[rank], id, rank, 2));
  await_both();
}

static void check_in_progress(ncclComm_t comm) {
  usleep(100000);
  STARTS(state_of(comm));
  REFUSED(ncclCommCount(comm, &(int){0}), "in progress");
  REFUSED(oxcclBarrier(comm, NULL), "in progress");
  REFUSED(ncclCommFinalize(comm), "in progress");
  REFUSED(ncclCommDestroy(comm), "in progress");
}

static int threads(void) {
  int count = 0;
  DIR* tasks = opendir("/proc/self/task");
  for (struct dirent* task; (task = readdir(tasks));) count += task->d_name[0] != '.';
  return closedir(tasks), count;
}

static void init(void) {
  ncclUniqueId id = new_id();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  STARTS(join(&comms[0], id, 0, 2));
  check_in_progress(comms[0]);
  STARTS(ncclCommInitRankScalable(&comms[1], 2, 1, 1, &id, &config));
  await_both();
  check_usable(comms, 2);
  for (int rank = 0; rank < 2; rank++) STARTS(ncclCommFinalize(comms[rank]));
  await_both();
  destroy_all(comms, 2);
}

/* Polling one is enough for all. */
static void in_a_group(void) {
  ncclUniqueId id = new_id();
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) OK(join(&comms[rank], id, rank, 2));
  STARTS(ncclGroupEnd());
  OK(outcome(comms[0]));
  check_usable(comms, 2);
}

static void abort_init(void) {
  int before = threads();
  ncclUniqueId id = new_id();
  /* The first rank to use the id holds its matchmaker, and keeps that thread for latecomers unless it aborts. */
  STARTS(join(&comms[0], id, 0, 3));
  check_in_progress(comms[0]);
  usleep(200000);
  STARTS(join(&comms[1], id, 1, 3));
  usleep(400000);
  double start = now();
  OK(ncclCommAbort(comms[0]));
  CHECK(now() - start < 1);
  REFUSED(ncclCommGetAsyncError(comms[0], &(ncclResult_t){0}), "destroyed or aborted");
  FAILS(outcome(comms[1]), ncclRemoteError, "rank 0");
  OK(ncclCommAbort(comms[1]));
  while (threads() > before) usleep(1000);
}

static void failed_init(void) {
  setenv("OXCCL_TIMEOUT", "0.2", 1);
  REFUSED(join(comms, new_id(), 2, 2), "rank 2");
  CHECK(comms[0] == NULL);
  STARTS(join(comms, new_id(), 0, 2));
  FAILS(outcome(comms[0]), ncclRemoteError, "rank 1");
  CHECK(strstr(ncclGetLastError(comms[0]), "past its timeout"));
  FAILS(oxcclBarrier(comms[0], NULL), ncclRemoteError, "past its timeout");
  OK(ncclCommDestroy(comms[0]));
}

/* PyTorch polls the parent. XLA copies the child's handle at once, and polls that. */
static void split(void) {
  start();
  for (int round = 0; round < 10; round++) {
    ncclComm_t children[2];
    STARTS(ncclCommSplit(comms[0], 0, 0, &children[0], NULL));
    if (round == 0) check_in_progress(comms[0]), check_in_progress(children[0]);
    STARTS(ncclCommSplit(comms[1], 0, 0, &children[1], NULL));
    for (int rank = 0; rank < 2; rank++) OK(outcome(round % 2 ? comms[rank] : children[rank]));
    check_usable(round % 2 ? children : comms, 2);
    destroy_all(children, 2);
  }
}

static void abort_split(void) {
  ncclComm_t child;
  start();
  STARTS(ncclCommSplit(comms[0], 0, 0, &child, NULL));
  OK(ncclCommAbort(comms[0]));
  FAILS(outcome(child), ncclRemoteError, "rank 0 aborted");
  OK(ncclCommAbort(child));

  start();
  STARTS(ncclCommSplit(comms[0], 0, 0, &child, NULL));
  OK(ncclCommAbort(child));
  FAILS(outcome(comms[0]), ncclRemoteError, "rank 0 aborted");
}

static void other_waits(void) {
  void *buffers[2], *found;
  ncclWindow_t windows[2];
  start();
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclMemAlloc(&buffers[rank], 64));
    OK(ncclCommWindowRegister(comms[rank], buffers[rank], 64, &windows[rank], NCCL_WIN_COLL_SYMMETRIC));
    CHECK(windows[rank]);
    if (rank == 0) check_in_progress(comms[0]);
  }
  await_both();
  CHECK(ncclWinGetUserPtr(comms[1], windows[1], &found) == ncclSuccess && found == buffers[1]);
  for (int rank = 0; rank < 2; rank++) STARTS(ncclCommSuspend(comms[rank], NCCL_SUSPEND_MEM));
  await_both();
  for (int rank = 0; rank < 2; rank++) STARTS(ncclCommResume(comms[rank]));
  await_both();
  check_usable(comms, 2);

  /* An error in the background has no call to return it. */
  STARTS(ncclCommResume(comms[0]));
  FAILS(outcome(comms[0]), ncclInvalidUsage, "not suspended");
}

static void mixed_group(void) {
  ncclComm_t blocking, never;
  start();
  OK(ncclCommInitAll(&blocking, 1, NULL));
  for (int with_init = 0; with_init < 2; with_init++) {
    OK(ncclGroupStart());
    OK(oxcclBarrier(blocking, NULL));
    REFUSED(with_init ? join(&never, new_id(), 0, 1) : oxcclBarrier(comms[0], NULL), "cannot share a group");
    REFUSED(ncclGroupEnd(), "cannot share a group");
  }
  CHECK(never == NULL);
  check_usable(comms, 2);
}

static void from_env(void) {
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  OK(join(comms, new_id(), 0, 1));
  OK(ncclCommFinalize(comms[0]));
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  STARTS(ncclCommInitRankConfig(comms, 1, new_id(), 0, NULL));
  OK(outcome(comms[0]));
  OK(ncclCommInitRank(comms, 1, new_id(), 0));
  check_usable(comms, 1);
  STARTS(ncclCommFinalize(comms[0]));
}

MAIN(SCENARIO(init), SCENARIO(in_a_group), SCENARIO(abort_init), SCENARIO(failed_init), SCENARIO(split),
     SCENARIO(abort_split), SCENARIO(other_waits), SCENARIO(mixed_group), SCENARIO(from_env))
