/* Every collective gives the right result, however the ranks are started. */

#include "check.h"

/* Enough to be cut into pieces, and odd. */
#define COUNT 100003

typedef struct {
  float *input, *sum, *part, *gathered, *copy, *in_place, *largest;
} Buffers;

static float input(int rank, size_t i) { return (float)(i % 251 + rank); }

static float sum(int size, size_t i) { return (float)(i % 251 * size + size * (size - 1) / 2); }

static float* floats(size_t count) { return memset(malloc(count * sizeof(float)), 0xff, count * sizeof(float)); }

static Buffers call_all(ncclComm_t comm, int rank, int size) {
  size_t whole = (size_t)COUNT * size;
  int root = size - 1;
  Buffers b = {floats(whole), floats(COUNT), floats(COUNT), floats(whole), floats(COUNT), floats(COUNT), floats(COUNT)};
  for (size_t i = 0; i < whole; i++) b.input[i] = input(rank, i);
  memcpy(b.in_place, b.input, COUNT * sizeof(float));

  OK(ncclAllReduce(b.input, b.sum, COUNT, ncclFloat, ncclSum, comm, NULL));
  OK(ncclReduceScatter(b.input, b.part, COUNT, ncclFloat, ncclSum, comm, NULL));
  OK(ncclAllGather(b.input, b.gathered, COUNT, ncclFloat, comm, NULL));
  OK(ncclBroadcast(rank == root ? b.input : NULL, b.copy, COUNT, ncclFloat, root, comm, NULL));
  OK(ncclBcast(b.in_place, COUNT, ncclFloat, root, comm, NULL));
  OK(ncclReduce(b.input, rank == root ? b.largest : NULL, COUNT, ncclFloat, ncclMax, root, comm, NULL));
  if (rank == 0) OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, NULL));
  OK(oxcclBarrier(comm, NULL));
  OK(ncclCommFinalize(comm));
  return b;
}

static void check_all(Buffers b, int rank, int size) {
  int root = size - 1;
  for (size_t i = 0; i < COUNT; i++) {
    CHECK(b.sum[i] == sum(size, i));
    CHECK(b.part[i] == sum(size, (size_t)rank * COUNT + i));
    for (int peer = 0; peer < size; peer++) CHECK(b.gathered[peer * COUNT + i] == input(peer, i));
    CHECK(b.copy[i] == input(root, i) && b.in_place[i] == input(root, i));
    CHECK(rank != root || b.largest[i] == input(root, i));
  }
}

static void exercise(ncclComm_t comm, int rank, int size) {
  int answer;
  ncclResult_t state;
  void* registration;
  CHECK(ncclCommCount(comm, &answer) == ncclSuccess && answer == size);
  CHECK(ncclCommUserRank(comm, &answer) == ncclSuccess && answer == rank);
  CHECK(ncclCommCuDevice(comm, &answer) == ncclSuccess && answer == -1);
  OK(ncclCommRegister(comm, &answer, sizeof answer, &registration));
  OK(ncclCommDeregister(comm, registration));
  check_all(call_all(comm, rank, size), rank, size);
  CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclSuccess);
}

static void alone(void) { as_threads(1, exercise); }

static void threads(void) { as_threads(4, exercise); }

static void processes(void) {
  start_processes(3, exercise);
  CHECK(failed_children() == 0);
}

static void one_thread(void) {
  ncclComm_t comms[3];
  Buffers buffers[3];
  OK(ncclCommInitAll(comms, 3, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) buffers[rank] = call_all(comms[rank], rank, 3);
  OK(ncclGroupEnd());
  for (int rank = 0; rank < 3; rank++) check_all(buffers[rank], rank, 3);
  destroy_all(comms, 3);
}

/* Sets what `oxccl run` sets. */
static void from_env(void) {
  ncclComm_t comm;
  FAILS(oxcclCommInitFromEnv(&comm), ncclInvalidUsage, "oxccl run");
  CHECK(comm == NULL);

  ncclUniqueId id = new_id();
  char text[2 * sizeof id + 1];
  for (size_t i = 0; i < sizeof id; i++) sprintf(text + 2 * i, "%02x", (unsigned char)id.internal[i]);
  setenv("OXCCL_ID", text, 1);
  setenv("WORLD_SIZE", "2", 1);
  for (int rank = 0; rank < 2; rank++) {
    setenv("RANK", rank ? "1" : "0", 1);
    if (fork_rank() != 0) continue;
    OK(oxcclCommInitFromEnv(&comm));
    exercise(comm, rank, 2);
    exit(ncclCommDestroy(comm));
  }
  CHECK(failed_children() == 0);
}

/* The header's codes mean what they say. Buffers are the low bytes of a word. */
static void reduce_two_and_six(ncclComm_t comm, int rank, int size) {
  static const struct { ncclDataType_t type; uint64_t two, six, eight; } sums[] = {
      {ncclFloat16, 0x4000, 0x4600, 0x4800},
      {ncclBfloat16, 0x4000, 0x40c0, 0x4100},
      {ncclFloat32, 0x40000000, 0x40c00000, 0x41000000},
      {ncclFloat64, 0x4000ull << 48, 0x4018ull << 48, 0x4020ull << 48},
      {ncclFloat8e4m3, 0x40, 0x4c, 0x50},
      {ncclFloat8e5m2, 0x40, 0x46, 0x48},
  };
  for (size_t i = 0; i < LENGTH(sums); i++) {
    uint64_t value = rank ? sums[i].six : sums[i].two;
    OK(ncclAllReduce(&value, &value, 1, sums[i].type, ncclSum, comm, NULL));
    CHECK(value == sums[i].eight);
  }
  static const struct { ncclDataType_t type; uint64_t least; } minima[] = {
      {ncclInt8, 0xff}, {ncclUint8, 2}, {ncclInt32, 0xffffffff}, {ncclUint32, 2}, {ncclInt64, ~0ull}, {ncclUint64, 2},
  };
  for (size_t i = 0; i < LENGTH(minima); i++) {
    uint64_t value = rank ? ~0ull : 2, least = 0;
    OK(ncclAllReduce(&value, &least, 1, minima[i].type, ncclMin, comm, NULL));
    CHECK(least == minima[i].least);
  }
  const int results[] = {[ncclSum] = 8, [ncclProd] = 12, [ncclMax] = 6, [ncclMin] = 2, [ncclAvg] = 8 / size};
  for (ncclRedOp_t op = ncclSum; op < ncclNumOps; op++) {
    int value = rank ? 6 : 2;
    OK(ncclAllReduce(&value, &value, 1, ncclInt, op, comm, NULL));
    CHECK(value == results[op]);
  }
}

static void type_codes(void) { as_threads(2, reduce_two_and_six); }

MAIN(SCENARIO(alone), SCENARIO(threads), SCENARIO(processes), SCENARIO(one_thread), SCENARIO(from_env),
     SCENARIO(type_codes))
