/* The mixture of experts, with numbers that bf16 holds exactly. */

#include <oxccl_moe.h>

#include "check.h"

#define HIDDEN 16
#define INTER 8
#define EXPERTS 3

typedef uint16_t Row[HIDDEN];

static uint16_t bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static void fill(Row row, float value) {
  for (int i = 0; i < HIDDEN; i++) row[i] = bf16(value);
}

static int is_all(const Row row, float value) {
  Row expected;
  fill(expected, value);
  return !memcmp(row, expected, sizeof expected);
}

/* The gate is 32 x, which SiLU leaves as it is from x = 1 on, and the other factor is x. Expert e gives (e + 1) x^2. */
static uint16_t gate_up[EXPERTS][2 * INTER][HIDDEN], down[EXPERTS][HIDDEN][INTER];

static void make_weights(void) {
  for (int e = 0; e < EXPERTS; e++) {
    gate_up[e][0][3] = bf16(32), gate_up[e][INTER][5] = bf16(1);
    for (int i = 0; i < HIDDEN; i++) down[e][i][0] = bf16((e + 1) / 32.0f);
  }
}

static oxcclMoeConfig_t config_with(size_t inter) {
  oxcclMoeConfig_t config = OXCCL_MOE_CONFIG_INITIALIZER;
  config.experts = EXPERTS, config.hidden = HIDDEN, config.inter = inter, config.topk = 2, config.maxTokens = 2;
  return config;
}

static const int64_t ids[2][2] = {{2, 0}, {-1, 1}};
static const float route_weights[2][2] = {{0.5f, 2}, {9, 0.25f}};

static void experts_alone(void) {
  oxcclExperts_t experts;
  Row rows[3];
  make_weights();
  oxcclMoeConfig_t config = config_with(INTER);
  config.maxRows = 4;
  OK(oxcclExpertsCreate(&experts, OXCCL_CPU, &config));
  fill(rows[0], 1), fill(rows[1], 2), fill(rows[2], 7);
  OK(oxcclExpertsRouted(experts, gate_up, down, rows, ids[0], route_weights[0], rows, 2, 2, NULL));
  CHECK(is_all(rows[0], 3.5f) && is_all(rows[1], 2));
  OK(oxcclExpertsGrouped(experts, gate_up, down, rows, (int32_t[]){0, 1, 1, 2}, rows, 3, NULL));
  CHECK(is_all(rows[0], 12.25f) && is_all(rows[1], 12) && is_all(rows[2], 7));
  OK(oxcclExpertsCheck(experts));

  REFUSED(oxcclExpertsRouted(experts, gate_up, down, rows, (int64_t[]){3}, route_weights[0], rows, 1, 1, NULL), "id 3");
  REFUSED(oxcclExpertsGrouped(experts, gate_up, NULL, rows, NULL, rows, 3, NULL), "down is null");
  OK(oxcclExpertsDestroy(experts));
  REFUSED(oxcclExpertsCheck(experts), "has been destroyed");
  config.datatype = ncclFloat;
  REFUSED(oxcclExpertsCreate(&experts, OXCCL_CPU, &config), "f16 or bf16");
  config.size = 0;
  REFUSED(oxcclExpertsCreate(&experts, OXCCL_CPU, &config), "OXCCL_MOE_CONFIG_INITIALIZER");
  CHECK(experts == NULL);
  OK(oxcclExpertsDestroy(NULL));
}

static void run_layer(ncclComm_t comm, int rank, int size) {
  oxcclMoe_t moe;
  size_t first, count;
  Row tokens[2], output[2];
  oxcclMoeConfig_t config = config_with(INTER), differing = config_with(rank * INTER);
  FAILS(oxcclMoeCreate(&moe, comm, &differing), ncclInvalidUsage, "rank 0 has inter 0, but rank 1 8");
  OK(oxcclMoeCreate(&moe, comm, &config));
  OK(oxcclMoeExpertsOf(moe, rank, &first, &count));
  CHECK(first == (size_t)rank && count == (size_t)rank + 1);
  fill(tokens[0], rank + 1), fill(tokens[1], 4);
  for (int flags = 0; flags <= OXCCL_MOE_FP8; flags++) {
    memset(output, 0, sizeof output);
    OK(oxcclMoeForward(moe, gate_up[first], down[first], tokens, ids[0], route_weights[0], output, 2, flags, NULL));
    CHECK(is_all(output[0], rank ? 14 : 3.5f) && is_all(output[1], 8));
  }
  /* The last error is the process's, so only one thread can read its own. */
  if (rank == 0) {
    REFUSED(oxcclMoeForward(moe, gate_up, down, tokens, ids[0], route_weights[0], output, 3, 0, NULL), "max_tokens 2");
    REFUSED(oxcclMoeForward(moe, gate_up, down, tokens, ids[0], route_weights[0], output, 2, 2, NULL), "flags has 0x2");
    REFUSED(oxcclMoeExpertsOf(moe, size, &first, &count), "rank 2 is out of range");
    REFUSED(oxcclExpertsCheck((oxcclExperts_t)moe), "never created");
  }
  OK(oxcclMoeDestroy(moe));
}

static void layer(void) {
  make_weights();
  as_threads(2, run_layer);
}

static void run_exchange(ncclComm_t comm, int rank, int size) {
  oxcclMoe_t moe;
  size_t capacity, routing_bytes;
  Row tokens[2], rows[8], output[2];
  int32_t offsets[3];
  float row_values[8], values[2][2];
  oxcclMoeConfig_t config = config_with(0);
  OK(oxcclMoeCreate(&moe, comm, &config));
  OK(oxcclMoeSizes(moe, &capacity, &routing_bytes));
  CHECK(capacity == (size_t)size * 4);
  void* routing = malloc(routing_bytes);
  fill(tokens[0], 10 * rank + 1), fill(tokens[1], 10 * rank + 2);

  OK(oxcclMoeDispatchSend(moe, tokens, NULL, ids[0], route_weights[0], routing, 2, OXCCL_MOE_VALUES, NULL));
  OK(oxcclMoeDispatchCount(moe, offsets, NULL));
  if (rank == 0) HOLDS(offsets, 0, 2); else HOLDS(offsets, 0, 2, 4);
  OK(oxcclMoeDispatchRecv(moe, rows, NULL, row_values, NULL, capacity, NULL));
  CHECK(is_all(rows[0], 1 + rank) && is_all(rows[1], 11 + rank) && row_values[1] == (rank ? 0.25f : 2));

  OK(oxcclMoeCombineSend(moe, routing, rows, row_values, capacity, route_weights[0], output, values[0], 2,
                         OXCCL_MOE_VALUES, NULL));
  OK(oxcclMoeCombineRecv(moe, NULL));
  CHECK(is_all(output[0], 2.5f * (10 * rank + 1)) && is_all(output[1], 0.25f * (10 * rank + 2)));
  CHECK(!memcmp(values, (float[]){0.5f, 2, 0, 0.25f}, sizeof values));

  OK(oxcclMoeDispatchSend(moe, NULL, NULL, NULL, (float[]){5, 6, 7, 8}, routing, 2,
                          OXCCL_MOE_ONLY_VALUES | OXCCL_MOE_REUSE_ROUTING, NULL));
  OK(oxcclMoeDispatchRecv(moe, NULL, NULL, row_values, NULL, capacity, NULL));
  CHECK(row_values[0] == (rank ? 8 : 6));

  if (rank == 0) {
    REFUSED(oxcclMoeCombineRecv(moe, NULL), "no combine has been sent");
    REFUSED(oxcclMoeForward(moe, gate_up, down, tokens, ids[0], route_weights[0], output, 2, 0, NULL), "inter of 0");
  }
  OK(oxcclMoeDestroy(moe));
  free(routing);
}

static void exchange(void) { as_threads(2, run_exchange); }

static void outlasts_its_communicator(void) {
  ncclComm_t comm;
  oxcclMoe_t moe;
  size_t sizes[2];
  OK(ncclCommInitAll(&comm, 1, NULL));
  oxcclMoeConfig_t config = config_with(INTER);
  OK(oxcclMoeCreate(&moe, comm, &config));
  OK(ncclCommDestroy(comm));
  REFUSED(oxcclMoeSizes(moe, &sizes[0], &sizes[1]), "has been destroyed");
  OK(oxcclMoeDestroy(moe));
  REFUSED(oxcclMoeDestroy(moe), "has been destroyed");
}

MAIN(SCENARIO(experts_alone), SCENARIO(layer), SCENARIO(exchange), SCENARIO(outlasts_its_communicator))
