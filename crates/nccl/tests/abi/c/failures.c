/* Ranks that disagree, die, lag or are aborted. */

#include <signal.h>
#include <sys/mman.h>

#include "check.h"

static ncclComm_t comms[2];

static ncclResult_t add(ncclComm_t comm, size_t count) {
  float data[8] = {0};
  return ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL);
}

/* The first cause stays, whatever happens next. */
static void check_failed(ncclComm_t comm, ncclResult_t code, const char* words) {
  const char* cause = ncclGetLastError(comm);
  ncclResult_t state;
  CHECK(strstr(cause, words));
  CHECK(ncclCommCount(comm, NULL) == ncclInvalidArgument && !strcmp(ncclGetLastError(comm), cause));
  CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == code);
  CHECK(!strcmp(ncclGetLastError(NULL), cause));
  FAILS(add(comm, 1), code, cause);
  FAILS(ncclCommFinalize(comm), code, cause);
}

static void differ_in_count(ncclComm_t comm, int rank, int size) {
  CHECK(add(comm, 5 + size * rank) == ncclInvalidUsage);
  const char* words[] = {"rank 0", "rank 1", "5", "7"};
  for (size_t i = 0; i < LENGTH(words); i++) check_failed(comm, ncclInvalidUsage, words[i]);
}

static void mismatch(void) {
  start_processes(2, differ_in_count);
  CHECK(failed_children() == 0);
}

static volatile double* time_of_death;

static void lose_last_rank(ncclComm_t comm, int rank, int size) {
  OK(oxcclBarrier(comm, NULL));
  if (rank == size - 1) {
    usleep(100000);
    *time_of_death = now();
    raise(SIGKILL);
  }
  CHECK(add(comm, 1) == ncclRemoteError);
  CHECK(now() - *time_of_death < 1);
  check_failed(comm, ncclRemoteError, "rank 2");
}

static void killed_rank(void) {
  time_of_death = mmap(NULL, sizeof(double), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  start_processes(3, lose_last_rank);
  CHECK(failed_children() == 1);
}

static void timeout(void) {
  setenv("OXCCL_TIMEOUT", "1", 1);
  OK(ncclCommInitAll(comms, 2, NULL));
  CHECK(add(comms[0], 1) == ncclRemoteError);
  check_failed(comms[0], ncclRemoteError, "rank 1");
  destroy_all(comms, 2);
}

/* A group holds its communicator from the call on, which lets this thread say that it has got that far. */
static void* call_on_rank_0(void* held) {
  float value = 1;
  OK(ncclGroupStart());
  OK(ncclAllReduce(&value, &value, 1, ncclFloat, ncclSum, comms[0], NULL));
  pthread_barrier_wait(held);
  return (void*)(intptr_t)ncclGroupEnd();
}

static pthread_t block_rank_0(void) {
  static pthread_barrier_t held;
  pthread_t thread;
  OK(ncclCommInitAll(comms, 2, NULL));
  pthread_barrier_init(&held, NULL, 2);
  CHECK(pthread_create(&thread, NULL, call_on_rank_0, &held) == 0);
  pthread_barrier_wait(&held);
  usleep(100000);
  return thread;
}

static ncclResult_t result_of(pthread_t thread) {
  void* result;
  pthread_join(thread, &result);
  return (ncclResult_t)(intptr_t)result;
}

static void abort_from_another_thread(void) {
  pthread_t blocked = block_rank_0();
  double start = now();
  OK(ncclCommAbort(comms[0]));
  FAILS(result_of(blocked), ncclRemoteError, "rank 0 aborted");
  CHECK(now() - start < 1);
  REFUSED(add(comms[0], 1), "destroyed or aborted");

  /* Rank 0 sent its part of the first call, so only the second is sure to fail. */
  add(comms[1], 1);
  FAILS(add(comms[1], 1), ncclRemoteError, "rank 0");
  OK(ncclCommDestroy(comms[1]));
}

static void destroy_from_another_thread(void) {
  pthread_t blocked = block_rank_0();
  OK(ncclCommDestroy(comms[0]));
  OK(add(comms[1], 1));
  OK(result_of(blocked));
  FAILS(add(comms[1], 1), ncclRemoteError, "rank 0");
  OK(ncclCommDestroy(comms[1]));
}

MAIN(SCENARIO(mismatch), SCENARIO(killed_rank), SCENARIO(timeout), SCENARIO(abort_from_another_thread),
     SCENARIO(destroy_from_another_thread))
