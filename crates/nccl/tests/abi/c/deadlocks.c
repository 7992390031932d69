/* Processes that wait for each other for ever, and some that only seem to. */

#include <semaphore.h>

#include "check.h"

static ncclUniqueId second_id;

static ncclResult_t add(ncclComm_t comm) {
  int value = 1;
  ncclResult_t result = ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL);
  CHECK(result != ncclSuccess || value == 2);
  return result;
}

/* A rank that hears of its peer's failure first quotes it. */
static void check_deadlock(ncclResult_t result, ncclComm_t comm, const char* words) {
  CHECK(result == ncclInvalidUsage || result == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comm), "deadlock: ") && strstr(ncclGetLastError(comm), words));
}

static void run(void (*body)(ncclComm_t, int, int)) {
  second_id = new_id();
  start_processes(2, body);
  CHECK(failed_children() == 0);
}

/* Gives the two communicators, in opposite orders on the two ranks. */
static void cross(ncclComm_t first, int rank, ncclComm_t* comms) {
  comms[rank] = first;
  OK(ncclCommInitRank(&comms[1 - rank], 2, second_id, rank));
}

static void receive(ncclComm_t comm, int rank, int size) {
  check_deadlock(ncclRecv(&size, 1, ncclInt, 1 - rank, comm, NULL), comm,
                 "rank 0 waits in recv #1 for rank 1; rank 1 waits in recv #1 for rank 0");
}

static void both_receive_first(void) { run(receive); }

static void add_crosswise(ncclComm_t first, int rank, int size) {
  ncclComm_t comms[size];
  cross(first, rank, comms);
  check_deadlock(add(comms[0]), comms[0], "rank 0 waits in all_reduce #1 for rank 1, whose process is blocked");
}

static void opposite_order(void) { run(add_crosswise); }

static void no_group(void) {
  ncclComm_t comms[2];
  OK(ncclCommInitAll(comms, 2, NULL));
  check_deadlock(add(comms[0]), comms[0], "for rank 1, which no other thread can drive");
}

static void* idle(void* never) { return sem_wait(never), NULL; }

static void add_crosswise_beside_a_pool(ncclComm_t first, int rank, int size) {
  static sem_t never;
  pthread_t thread;
  sem_init(&never, 0, 0);
  for (int i = 0; i < 3; i++) CHECK(pthread_create(&thread, NULL, idle, &never) == 0);
  add_crosswise(first, rank, size);
}

static void idle_threads(void) { run(add_crosswise_beside_a_pool); }

static sem_t bell;

static void* ring_later(void* unused) { return usleep(1800000), sem_post(&bell), unused; }

static void* add_when_rung(void* comm) {
  sem_wait(&bell);
  OK(add(comm));
  return NULL;
}

/* The thread that makes the missing call sleeps just as an idle one does. */
static void add_with_a_helper(ncclComm_t first, int rank, int size) {
  ncclComm_t comms[size];
  pthread_t timer, helper;
  cross(first, rank, comms);
  sem_init(&bell, 0, 0);
  if (rank == 1) CHECK(!pthread_create(&timer, NULL, ring_later, NULL));
  if (rank == 1) CHECK(!pthread_create(&helper, NULL, add_when_rung, comms[1]));
  OK(add(comms[0]));
  if (rank == 0) OK(add(comms[1]));
  if (rank == 1) pthread_join(timer, NULL), pthread_join(helper, NULL);
}

static void late_thread(void) { run(add_with_a_helper); }

/* Rank 0's group waits on both communicators, for a rank that is merely slow. */
static void group_crosswise(ncclComm_t first, int rank, int size) {
  ncclComm_t comms[size];
  int values[] = {1, 1};
  cross(first, rank, comms);
  if (rank == 0) OK(ncclGroupStart());
  for (int i = 0; i < size; i++) {
    if (rank == 1) usleep(900000);
    OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, comms[i], NULL));
  }
  if (rank == 0) OK(ncclGroupEnd());
  HOLDS(values, 2, 2);
}

static void opposite_groups(void) { run(group_crosswise); }

MAIN(SCENARIO(both_receive_first), SCENARIO(opposite_order), SCENARIO(idle_threads), SCENARIO(late_thread),
     SCENARIO(opposite_groups), SCENARIO(no_group))
