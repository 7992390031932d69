/* What RCCL adds. */

#include <rccl/rccl.h>

#include "check.h"

static ncclComm_t comms[2];
static int in[2][4] = {{1, 2, 3, 4}, {10, 20, 30, 40}}, out[2][4];

static void all_to_all(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  TOGETHER(2, ncclAllToAll(in[rank], out[rank], 2, ncclInt, comms[rank], NULL));
  HOLDS(out, 1, 2, 10, 20, 3, 4, 30, 40);

  /* An empty part's displacement means nothing. */
  size_t sent[2][2] = {{1, 3}, {2, 0}}, from[2][2] = {{3, 0}, {1, SIZE_MAX}};
  size_t received[2][2] = {{1, 2}, {3, 0}}, to[2][2] = {{0, 2}, {1, 0}};
  for (int old = 0; old < 2; old++) {
    memset(out, 0, sizeof out);
    TOGETHER(2, (old ? ncclAllToAllv : ncclAlltoAllv)(in[rank], sent[rank], from[rank], out[rank], received[rank],
                                                      to[rank], ncclInt, comms[rank], NULL));
    HOLDS(out, 4, 0, 20, 30, 0, 1, 2, 3);
  }
  REFUSED(ncclAlltoAllv(in, NULL, *from, out, *received, *to, ncclInt, comms[0], NULL), "sendcounts is null");
  REFUSED(ncclAlltoAllv(in, *sent, *from, out, *received, NULL, ncclInt, comms[0], NULL), "rdispls is null");
  REFUSED(ncclAlltoAllv(NULL, *sent, *from, out, *received, *to, ncclInt, comms[0], NULL), "sendbuff is null");
  REFUSED(ncclAlltoAllv(in, *sent, from[1], out, *received, *to, ncclInt, comms[0], NULL), "sdispls[1]");
  check_usable(comms, 2);
}

static void bias(void) {
  int biases[2][2] = {{100, 200}, {300, 400}};
  OK(ncclCommInitAll(comms, 2, NULL));
  TOGETHER(2, ncclAllReduceWithBias(in[rank], out[rank], 2, ncclInt, ncclSum, comms[rank], NULL, biases[rank]));
  HOLDS(out, 111, 222, 0, 0, 311, 422);
  REFUSED(ncclAllReduceWithBias(in, out, 2, ncclInt, ncclSum, comms[0], NULL, NULL), "the bias, is null");
}

static int algo, protocol, channels;

static ncclResult_t ask(int coll, size_t count, void* buffer) {
  return rcclGetCollImplInfo(comms[0], coll, count, ncclInt, ncclSum, buffer, buffer, 0, &algo, &protocol, &channels);
}

static void check_route(int coll, size_t count, void* buffer, const char* expected) {
  const char* name;
  OK(ask(coll, count, buffer));
  CHECK(rcclGetAlgoName(algo, &name) == ncclSuccess && !strcmp(name, expected) && protocol == 2 && channels == 0);
}

static void routes(void) {
  enum { LARGE = 1 << 20 };
  void* buffers[2];
  ncclWindow_t windows[2];
  OK(ncclCommInitAll(comms, 2, NULL));
  for (int rank = 0; rank < 2; rank++) OK(ncclMemAlloc(&buffers[rank], 4 * LARGE));
  check_route(4, 0, NULL, "Local");
  check_route(4, 1, NULL, "OneShot");
  check_route(4, LARGE, buffers[0], "TwoShot");
  check_route(8, LARGE, NULL, "OneShot");
  TOGETHER(2, ncclCommWindowRegister(comms[rank], buffers[rank], 4 * LARGE, &windows[rank], NCCL_WIN_COLL_SYMMETRIC));
  check_route(4, LARGE, buffers[0], "Direct");

  REFUSED(ask(5, 1, NULL), "coll 5");
  REFUSED(ask(4, SIZE_MAX, NULL), "count");
  REFUSED(rcclGetCollImplInfo(comms[0], 4, 1, ncclInt, ncclSum, NULL, NULL, 0, &algo, NULL, &channels), "protocol");
  REFUSED(rcclGetAlgoName(-1, &(const char*){NULL}), "algo -1");
  REFUSED(rcclGetAlgoName(algo, NULL), "algoName is null");
}

MAIN(SCENARIO(all_to_all), SCENARIO(bias), SCENARIO(routes))
