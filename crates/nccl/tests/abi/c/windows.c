/* Windows, and the one-sided calls. */

#include "check.h"

#define BYTES 4096

static ncclComm_t comms[2];
static int* buffers[2];
static ncclWindow_t windows[2];

static void allocate(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  for (int rank = 0; rank < 2; rank++) OK(ncclMemAlloc((void**)&buffers[rank], 2 * BYTES));
}

static ncclResult_t enrol(int rank, int flags) {
  return ncclCommWindowRegister(comms[rank], buffers[rank], BYTES, &windows[rank], flags);
}

static void start(void) {
  allocate();
  TOGETHER(2, enrol(rank, NCCL_WIN_COLL_SYMMETRIC | NCCL_WIN_STRICT_ORDERING));
}

static ncclResult_t put(int value, ncclWindow_t window, size_t offset, int signal, int context) {
  return ncclPutSignal(&value, 1, ncclInt, 1, window, offset, signal, context, 0, comms[0], NULL);
}

static ncclResult_t await(int count, int signal, int context) {
  return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){count, 0, signal, context}, comms[1], NULL);
}

/* As nccl-tests does it: two for each rank. They are matched in order. */
static void in_a_group(void) {
  ncclWindow_t seconds[2];
  void* start;
  allocate();
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    OK(enrol(rank, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclCommWindowRegister(comms[rank], (char*)buffers[rank] + BYTES, BYTES, &seconds[rank], NCCL_WIN_DEFAULT));
  }
  REFUSED(ncclWinGetUserPtr(comms[0], windows[0], &start), "not registered yet");
  OK(ncclGroupEnd());
  CHECK(ncclWinGetUserPtr(comms[1], seconds[1], &start) == ncclSuccess && start == (char*)buffers[1] + BYTES);
  OK(put(5, windows[0], 0, 0, 0));
  OK(put(6, seconds[0], 0, 0, 0));
  OK(await(2, 0, 0));
  CHECK(buffers[1][0] == 5 && *(int*)start == 6);

  OK(ncclCommWindowDeregister(comms[0], windows[0]));
  REFUSED(ncclCommWindowDeregister(comms[0], windows[0]), "has been deregistered");
  REFUSED(put(5, windows[0], 0, 0, 0), "peerWin");
  OK(ncclCommWindowDeregister(comms[0], NULL));
}

/* Otherwise a new buffer at the same address would pass for the window. */
static void outlast_free(void) {
  start();
  OK(ncclMemFree(buffers[1]));
  OK(put(5, windows[0], 0, 0, 0));
  OK(await(1, 0, 0));
  CHECK(buffers[1][0] == 5);
}

static void refusals(void) {
  static int ordinary[BYTES];
  void* start;
  allocate();
  REFUSED(ncclCommWindowRegister(comms[0], buffers[0], BYTES, NULL, 0), "win is null");
  REFUSED(ncclCommWindowRegister(comms[0], NULL, BYTES, windows, 0), "buff is null");
  REFUSED(ncclCommWindowRegister(comms[0], buffers[0], 0, windows, 0), "size 0");
  REFUSED(ncclCommWindowRegister(comms[0], buffers[0], 1 << 30, windows, 0), "buff");
  REFUSED(enrol(0, 16), "winFlags");
  FAILS(enrol(0, NCCL_WIN_CFT_COUNTED), ncclInvalidUsage, "not built");

  /* One rank's bad buffer must not leave the other waiting. */
  OK(ncclGroupStart());
  OK(enrol(0, 0));
  REFUSED(ncclCommWindowRegister(comms[1], ordinary, BYTES, &windows[1], 0), "buff");
  REFUSED(ncclGroupEnd(), "buff");
  CHECK(!windows[0] && !windows[1]);

  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) OK(enrol(rank, rank));
  REFUSED(ncclGroupEnd(), "ranks disagree");
  CHECK(!windows[0] && !windows[1]);

  TOGETHER(2, enrol(rank, 0));
  REFUSED(ncclWinGetUserPtr(comms[0], windows[1], &start), "not a window of this communicator");
  REFUSED(ncclWinGetUserPtr(comms[0], windows[0], NULL), "outUserPtr is null");
  check_usable(comms, 2);
}

/* PyTorch's way to abort. */
static void after_failure(void) {
  void* hint;
  start();
  OK(ncclCommRegister(comms[0], buffers[0], BYTES, &hint));
  OK(ncclCommAbort(comms[1]));
  CHECK(oxcclBarrier(comms[0], NULL) == ncclRemoteError);
  OK(ncclCommDeregister(comms[0], hint));
  OK(ncclCommWindowDeregister(comms[0], windows[0]));
  OK(ncclCommAbort(comms[0]));
}

static void one_sided(void) {
  setenv("OXCCL_TIMEOUT", "2", 1);
  start();
  ncclWaitSignalDesc_t both[] = {{1, 0, 31, 3}, {2, 0, 1, 0}};
  OK(ncclGroupStart());
  OK(ncclWaitSignal(2, both, comms[1], NULL));
  OK(ncclPutSignal((int[]){7, 8}, 2, ncclInt, 1, windows[0], BYTES - 8, 31, 3, 0, comms[0], NULL));
  for (int i = 0; i < 2; i++) OK(ncclSignal(1, 1, 0, 0, comms[0], NULL));
  OK(ncclGroupEnd());
  HOLDS(buffers[1] + BYTES / sizeof(int) - 2, 7, 8);

  /* No other signal stands in for this one. */
  for (int other = 0; other < 128; other++)
    if (other != 33) OK(ncclSignal(1, other % 32, other / 32, 0, comms[0], NULL));
  CHECK(await(1, 1, 1) == ncclRemoteError);
}

static void bad_signals(void) {
  start();
  REFUSED(put(0, NULL, 0, 0, 0), "peerWin");
  REFUSED(put(0, windows[1], 0, 0, 0), "peerWin");
  REFUSED(put(0, windows[0], BYTES - 3, 0, 0), "do not fit");
  REFUSED(put(0, windows[0], 0, 32, 0), "sigIdx 32");
  REFUSED(put(0, windows[0], 0, 0, 4), "ctx 4");
  REFUSED(ncclSignal(1, -1, 0, 0, comms[0], NULL), "sigIdx -1");
  REFUSED(ncclSignal(2, 0, 0, 0, comms[0], NULL), "peer 2");
  REFUSED(ncclSignal(1, 0, 0, 1, comms[0], NULL), "flags");
  REFUSED(await(0, 0, 0), "opCnt 0");
  REFUSED(ncclWaitSignal(1, NULL, comms[1], NULL), "signalDescs is null");

  /* A refused call uses no signal up. */
  ncclWaitSignalDesc_t both[] = {{1, 0, 0, 0}, {1, 2, 0, 0}};
  OK(ncclSignal(1, 0, 0, 0, comms[0], NULL));
  REFUSED(ncclWaitSignal(0, both, comms[1], NULL), "nDesc 0");
  REFUSED(ncclWaitSignal(2, both, comms[1], NULL), "peer 2");
  OK(await(1, 0, 0));
}

MAIN(SCENARIO(in_a_group), SCENARIO(outlast_free), SCENARIO(refusals), SCENARIO(after_failure), SCENARIO(one_sided),
     SCENARIO(bad_signals))
