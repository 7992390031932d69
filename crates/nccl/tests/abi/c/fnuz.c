/* fp8 on two gfx942, which are GPUs 0 and 1, and on two gfx950. */

#include "check.h"

static ncclComm_t comms[2];
static unsigned char codes[2][4];

static ncclResult_t add(ncclDataType_t type, const ncclRedOp_t* ops) {
  /* In gfx942's e4m3 these are 1, 128, NaN and 240. In OCP's they are 2, 256, -0 and NaN. */
  for (int rank = 0; rank < 2; rank++) memcpy(codes[rank], "\x40\x78\x80\x7f", 4);
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++)
    OK(ncclAllReduce(codes[rank], codes[rank], 4, type, ops ? ops[rank] : ncclSum, comms[rank], NULL));
  return ncclGroupEnd();
}

static int gave(const char* wanted, size_t count) {
  return !memcmp(codes[0], wanted, count) && !memcmp(codes[1], wanted, count);
}

static void encodings(void) {
  OK(ncclCommInitAll(comms, 2, (int[]){0, 1}));
  CHECK(add(ncclFloat8e4m3, NULL) == ncclSuccess && gave("\x48\x7f\x80\x7f", 4));
  CHECK(add(ncclFloat8e5m2, NULL) == ncclSuccess && gave("\x44\x7c\x80\x7f", 4));
  ncclRedOp_t halves[2];
  unsigned char half = 0x38;
  for (int rank = 0; rank < 2; rank++)
    OK(ncclRedOpCreatePreMulSum(&halves[rank], &half, ncclFloat8e4m3, ncclScalarHostImmediate, comms[rank]));
  CHECK(add(ncclFloat8e4m3, halves) == ncclSuccess && gave("\x40\x78\x80\x7f", 4));

  /* A token of ones is its own norm. */
  float ones[2][8], sums[2][8], weight[8];
  unsigned char normed[2][8];
  for (int i = 0; i < 8; i++) ones[0][i] = ones[1][i] = weight[i] = 1;
  TOGETHER(2, oxcclAllReduceRmsNorm(ones[rank], normed[rank], NULL, sums[rank], weight, NULL, 1, 8, 1e-6f, ncclFloat,
                                    ncclFloat8e4m3, comms[rank], NULL));
  CHECK(normed[0][0] == 0x40 && normed[1][7] == 0x40);
  destroy_all(comms, 2);

  OK(ncclCommInitAll(comms, 2, (int[]){2, 3}));
  CHECK(add(ncclFloat8e4m3, NULL) == ncclSuccess && gave("\x48\x7e\x80", 3));
  destroy_all(comms, 2);

  /* Bytes may move between the encodings, but not be added. */
  OK(ncclCommInitAll(comms, 2, (int[]){1, 2}));
  TOGETHER(2, ncclBcast(codes[rank], 4, ncclFloat8e4m3, 0, comms[rank], NULL));
  FAILS(add(ncclFloat8e4m3, NULL), ncclInvalidUsage, "with type f8e4m3fnuz, but rank 1 with type f8e4m3");
  for (int rank = 0; rank < 2; rank++) OK(ncclCommAbort(comms[rank]));
}

MAIN(SCENARIO(encodings))
