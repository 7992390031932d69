/* Pre-multiplied sums, and their handles. */

#include "check.h"

static ncclComm_t comms[2];
static ncclRedOp_t ops[2];
static int in[2][2] = {{1, 2}, {10, 20}}, out[2][2];

static ncclResult_t create(int rank, int* scalar, ncclScalarResidence_t residence) {
  return ncclRedOpCreatePreMulSum(&ops[rank], scalar, ncclInt, residence, comms[rank]);
}

static ncclResult_t add(int rank, ncclRedOp_t op) {
  return ncclAllReduce(in[rank], out[rank], 2, ncclInt, op, comms[rank], NULL);
}

/* Rank 0's is read when it is created, and rank 1's at each call. */
static void scalars(void) {
  int scalars[2] = {2, 0};
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(create(0, &scalars[0], ncclScalarHostImmediate));
  OK(create(1, &scalars[1], ncclScalarDevice));
  CHECK(ops[0] >= ncclNumOps && ops[1] >= ncclNumOps);
  scalars[0] = 100, scalars[1] = 3;
  TOGETHER(2, add(rank, ops[rank]));
  HOLDS(out, 32, 64, 32, 64);
  scalars[1] = 4;
  TOGETHER(2, ncclReduceScatter(in[rank], out[rank], 1, ncclInt, ops[rank], comms[rank], NULL));
  CHECK(out[0][0] == 42 && out[1][0] == 84);
  TOGETHER(2, ncclReduce(in[rank], out[rank], 2, ncclInt, ops[rank], 1, comms[rank], NULL));
  HOLDS(out[1], 42, 84);
}

static void lifetime(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    OK(create(rank, &(int){rank + 2}, ncclScalarHostImmediate));
    OK(add(rank, ops[rank]));
    OK(ncclRedOpDestroy(ops[rank], comms[rank]));
  }
  OK(ncclGroupEnd());
  HOLDS(out, 32, 64, 32, 64);

  ncclRedOp_t stale = ops[0];
  OK(create(0, &(int){1}, ncclScalarHostImmediate));
  REFUSED(add(0, stale), "is destroyed");
  REFUSED(ncclRedOpDestroy(stale, comms[0]), "is destroyed");
}

static void refusals(void) {
  int scalar = 1;
  OK(ncclCommInitAll(comms, 2, NULL));
  REFUSED(ncclRedOpCreatePreMulSum(NULL, &scalar, ncclInt, ncclScalarDevice, comms[0]), "op is null");
  REFUSED(ncclRedOpCreatePreMulSum(ops, &scalar, ncclNumTypes, ncclScalarDevice, comms[0]), "datatype 12");
  REFUSED(create(0, NULL, ncclScalarDevice), "scalar is null");
  REFUSED(create(0, &scalar, (ncclScalarResidence_t)2), "residence 2");
  for (int rank = 0; rank < 2; rank++) OK(create(rank, &scalar, ncclScalarHostImmediate));
  REFUSED(add(1, ops[0]), "not an operator of this communicator");
  REFUSED(ncclRedOpDestroy(ops[0], comms[1]), "not an operator of this communicator");
  REFUSED(ncclAllReduce(in, out, 1, ncclFloat, ops[0], comms[0], NULL), "was created for");
  REFUSED(ncclRedOpDestroy(ncclSum, comms[0]), "built in");
  REFUSED(ncclRedOpDestroy((ncclRedOp_t)-1, comms[0]), "op -1");
  check_usable(comms, 2);
}

MAIN(SCENARIO(scalars), SCENARIO(lifetime), SCENARIO(refusals))
