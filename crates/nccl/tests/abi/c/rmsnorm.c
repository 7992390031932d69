/* The all-reduce with RMSNorm. */

#include "check.h"

static ncclComm_t comms[2];
/* With the residual the sum is {1, -7, 2, 2}, whose tokens have mean squares of 25 and 4. */
static float data[2][4] = {{1, -3, 0, 1}, {-1, -3, 1, 1}}, residual[2][4] = {{1, -1, 1, 0}, {1, -1, 1, 0}};
static const float weight[2] = {5, 10}, sums[4] = {1, -7, 2, 2}, half = 0.5f;

static void in_place(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  TOGETHER(2, oxcclAllReduceRmsNorm(data[rank], data[rank], residual[rank], residual[rank], weight, NULL, 2, 2, 0,
                                    ncclFloat, ncclFloat, comms[rank], NULL));
  CHECK(!memcmp(data, (float[]){1, -14, 5, 10, 1, -14, 5, 10}, sizeof data));
  CHECK(!memcmp(residual[0], sums, sizeof sums) && !memcmp(residual[1], sums, sizeof sums));
}

static void to_fp8(void) {
  unsigned char codes[2][4];
  float kept[2][4];
  OK(ncclCommInitAll(comms, 2, NULL));
  TOGETHER(2, oxcclAllReduceRmsNorm(data[rank], codes[rank], residual[rank], kept[rank], weight, &half, 2, 2, 0,
                                    ncclFloat, ncclFloat8e4m3, comms[rank], NULL));
  /* 2, -28, 10 and 20. */
  CHECK(!memcmp(codes, "\x40\xde\x52\x5a\x40\xde\x52\x5a", sizeof codes));
  CHECK(!memcmp(kept[1], sums, sizeof sums) && data[1][0] == -1 && residual[1][1] == -1);
}

static ncclResult_t call(void* output, void* kept, size_t tokens, size_t hidden, float epsilon, int type, int to) {
  return oxcclAllReduceRmsNorm(data, output, NULL, kept, weight, NULL, tokens, hidden, epsilon, (ncclDataType_t)type,
                               (ncclDataType_t)to, comms[0], NULL);
}

static void refusals(void) {
  OK(ncclCommInitAll(comms, 2, NULL));
  REFUSED(call(NULL, NULL, 2, 2, 0, ncclFloat, ncclFloat), "output is null");
  REFUSED(call(data, data, 2, 2, 0, ncclFloat, ncclFloat), "the output and residual_out");
  REFUSED(call(data, NULL, 2, 0, 0, ncclFloat, ncclFloat), "hidden is 0");
  REFUSED(call(data, NULL, (size_t)-1, 2, 0, ncclFloat, ncclFloat), "tokens");
  REFUSED(call(data, NULL, 2, 2, -1, ncclFloat, ncclFloat), "epsilon is -1");
  REFUSED(call(data, NULL, 2, 2, 0, ncclInt, ncclInt), "the type is i32");
  REFUSED(call(data, NULL, 2, 2, 0, ncclFloat, 99), "outputType 99");
  REFUSED(call(residual, NULL, 2, 2, 0, ncclFloat, ncclFloat8e5m2), "needs a residual_out");
  OK(call(NULL, NULL, 0, 2, 0, ncclFloat, ncclFloat));
  check_usable(comms, 2);
}

MAIN(SCENARIO(in_place), SCENARIO(to_fp8), SCENARIO(refusals))
