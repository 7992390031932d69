/* Sends and receives, and the collectives that only move parts. */

#include "check.h"

static ncclComm_t comms[3], others[3];

/* Too large to finish without its receive. */
#define LARGE (1 << 19)

/* Two rings on two communicators, in which odd ranks take the communicators in the other order. */
static void rings(ncclComm_t comm, int rank, int size) {
  static int out[LARGE], in[2][LARGE];
  ncclComm_t both[2] = {comm};
  OK(ncclCommSplit(comm, 0, 0, &both[1], NULL));
  for (int i = 0; i < LARGE; i++) out[i] = i + rank;
  int next = (rank + 1) % size, previous = (rank + size - 1) % size;
  OK(ncclGroupStart());
  for (int turn = 0; turn < 2; turn++) {
    int which = (turn + rank) % 2;
    OK(ncclSend(out, LARGE, ncclInt, which ? previous : next, both[which], NULL));
    OK(ncclRecv(in[which], LARGE, ncclInt, which ? next : previous, both[which], NULL));
  }
  OK(ncclGroupEnd());
  for (int i = 0; i < LARGE; i++) CHECK(in[0][i] == i + previous && in[1][i] == i + next);
  OK(ncclCommDestroy(both[1]));
}

static void any_order(void) {
  start_processes(3, rings);
  CHECK(failed_children() == 0);
}

static void small_send(void) {
  int got[2] = {0};
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclSend((int[]){4, 5}, 2, ncclInt, 1, comms[0], NULL));
  OK(ncclSend(NULL, 0, ncclInt, 1, comms[0], NULL));
  OK(ncclRecv(got, sizeof got, ncclChar, 0, comms[1], NULL));
  OK(ncclRecv(NULL, 0, ncclInt, 0, comms[1], NULL));
  HOLDS(got, 4, 5);
}

static void to_self(void) {
  int sent = 7, got = 0;
  OK(ncclCommInitAll(comms, 1, NULL));
  FAILS(ncclSend(&sent, 1, ncclInt, 0, comms[0], NULL), ncclInvalidUsage, "one group");
  OK(ncclGroupStart());
  OK(ncclRecv(&got, 1, ncclInt, 0, comms[0], NULL));
  OK(ncclSend(&sent, 1, ncclInt, 0, comms[0], NULL));
  OK(ncclGroupEnd());
  CHECK(got == 7);
}

static void parts(void) {
  int in[3][3] = {{0, 1, 2}, {10, 11, 12}, {20, 21, 22}}, out[3][3], all[3], one[3];
  OK(ncclCommInitAll(comms, 3, NULL));
  OK(ncclCommInitAll(others, 3, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) {
    OK(ncclAlltoAll(in[rank], out[rank], 1, ncclInt, comms[rank], NULL));
    OK(ncclGather(in[rank], rank == 1 ? all : NULL, 1, ncclInt, 1, others[rank], NULL));
    OK(ncclScatter(rank == 2 ? in[2] : NULL, &one[rank], 1, ncclInt, 2, comms[rank], NULL));
  }
  OK(ncclGroupEnd());
  HOLDS(out, 0, 10, 20, 1, 11, 21, 2, 12, 22);
  HOLDS(all, 0, 10, 20);
  HOLDS(one, 20, 21, 22);
}

static void refusals(void) {
  int data[4];
  OK(ncclCommInitAll(comms, 2, NULL));
  REFUSED(ncclSend(data, 1, ncclInt, 2, comms[0], NULL), "peer 2");
  REFUSED(ncclRecv(data, 1, ncclInt, -1, comms[0], NULL), "peer -1");
  REFUSED(ncclSend(NULL, 1, ncclInt, 1, comms[0], NULL), "sendbuff is null");
  REFUSED(ncclRecv(NULL, 1, ncclInt, 1, comms[0], NULL), "recvbuff is null");
  REFUSED(ncclRecv(data, 1, ncclNumTypes, 1, comms[0], NULL), "datatype 12");
  REFUSED(ncclSend(data, SIZE_MAX, ncclInt, 1, comms[0], NULL), "count");
  REFUSED(ncclSend(data, 1, ncclInt, 1, comms[0], (cudaStream_t)data), "stream");
  REFUSED(ncclGather(data, NULL, 1, ncclInt, 0, comms[0], NULL), "recvbuff is null");
  REFUSED(ncclScatter(data, data, 1, ncclInt, 2, comms[0], NULL), "root 2");
  REFUSED(ncclAlltoAll(data, data + 1, 1, ncclInt, comms[0], NULL), "overlap");
  check_usable(comms, 2);
}

static void disagreement(void) {
  int data[2] = {0};
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclSend(data, 2, ncclInt, 1, comms[0], NULL));
  FAILS(ncclRecv(data, 1, ncclInt, 0, comms[1], NULL), ncclInvalidUsage, "ranks disagree");
}

MAIN(SCENARIO(any_order), SCENARIO(small_send), SCENARIO(to_self), SCENARIO(parts), SCENARIO(refusals),
     SCENARIO(disagreement))
