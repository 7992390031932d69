/* Assertions and ways to start ranks, for the test programs. */

#include <nccl_device.h>
#include <oxccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_RANKS 8
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* A hang becomes a failure. */
#ifndef TIME_LIMIT_SECONDS
#define TIME_LIMIT_SECONDS 120
#endif

#define CHECK(condition)                                                                                      \
  do {                                                                                                        \
    if (!(condition)) {                                                                                       \
      fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, ncclGetLastError(NULL)); \
      _exit(1);                                                                                               \
    }                                                                                                         \
  } while (0)

#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
#define REFUSED(call, words) FAILS(call, ncclInvalidArgument, words)

/* Makes the call for each rank, which it knows as `rank`, in one group. */
#define TOGETHER(size, call)                            \
  do {                                                  \
    OK(ncclGroupStart());                               \
    for (int rank = 0; rank < (size); rank++) OK(call); \
    OK(ncclGroupEnd());                                 \
  } while (0)

/* The array starts with these ints. */
#define HOLDS(array, ...) CHECK(!memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})))

/* Defines main, which runs the scenario that the first argument names. */
#define SCENARIO(name) {#name, name}
#define MAIN(...)                                                              \
  int main(int argc, char** argv) {                                            \
    struct { const char* name; void (*run)(void); } all[] = {__VA_ARGS__};     \
    alarm(TIME_LIMIT_SECONDS);                                                 \
    for (size_t i = 0; argc == 2 && i < LENGTH(all); i++)                      \
      if (!strcmp(argv[1], all[i].name)) return all[i].run(), 0;               \
    return fputs("no such scenario\n", stderr), 2;                             \
  }

static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static inline ncclUniqueId new_id(void) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  return id;
}

static inline void destroy_all(ncclComm_t* comms, int size) {
  for (int rank = 0; rank < size; rank++) OK(ncclCommDestroy(comms[rank]));
}

static inline ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  return state;
}

/* Checks that all ranks of a host communicator work, and are in step. */
static inline void check_usable(ncclComm_t* comms, int size) {
  int values[MAX_RANKS];
  OK(ncclGroupStart());
  for (int rank = 0; rank < size; rank++) {
    values[rank] = rank + 1;
    OK(ncclAllReduce(&values[rank], &values[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < size; rank++) CHECK(values[rank] == size * (size + 1) / 2);
}

/* One rank's whole life. */
typedef struct {
  void (*body)(ncclComm_t comm, int rank, int size);
  ncclUniqueId id;
  int rank, size;
} Rank;

static inline void* live(void* argument) {
  Rank* self = argument;
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, self->size, self->id, self->rank));
  self->body(comm, self->rank, self->size);
  OK(ncclCommDestroy(comm));
  return NULL;
}

static inline void as_threads(int size, void (*body)(ncclComm_t, int, int)) {
  pthread_t threads[MAX_RANKS];
  Rank ranks[MAX_RANKS];
  ncclUniqueId id = new_id();
  for (int rank = 0; rank < size; rank++) {
    ranks[rank] = (Rank){body, id, rank, size};
    CHECK(pthread_create(&threads[rank], NULL, live, &ranks[rank]) == 0);
  }
  for (int rank = 0; rank < size; rank++) pthread_join(threads[rank], NULL);
}

/* As fork, with the time limit in the child too. */
static inline pid_t fork_rank(void) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) alarm(TIME_LIMIT_SECONDS);
  return child;
}

/* Waits for all children, and gives the number that did not exit with 0. */
static inline int failed_children(void) {
  int failed = 0, status;
  while (wait(&status) > 0) failed += status != 0;
  return failed;
}

static inline void start_processes(int size, void (*body)(ncclComm_t, int, int)) {
  ncclUniqueId id = new_id();
  for (int rank = 0; rank < size; rank++)
    if (fork_rank() == 0) live(&(Rank){body, id, rank, size}), exit(0);
}
