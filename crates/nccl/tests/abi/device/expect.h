// Assertions for the host and for kernels.
#pragma once

#include <cstring>
#include <mutex>

#include "ranks.h"

#define CHECK(condition) \
  if (!(condition)) FAIL("%s:%d: %s\nlast error: %s", __FILE__, __LINE__, #condition, ncclGetLastError(nullptr))

// A process has one last error, so its threads take turns. The call must not wait for another of them.
inline std::mutex turn_to_fail;
#define FAILS(call, code, words)                                                \
  do {                                                                          \
    const std::lock_guard<std::mutex> turn(turn_to_fail);                       \
    CHECK((call) == (code) && std::strstr(ncclGetLastError(nullptr), words));   \
  } while (0)

// In a kernel that has `verdict`, which keeps the line of an assertion that has failed.
#define EXPECT(condition) \
  if (!(condition)) *verdict = __LINE__

// Runs a kernel whose first parameter is its verdict.
#define PASSES(rank, verdicts, kernel, blocks, threads, ...)                                        \
  do {                                                                                              \
    rank.write(verdicts, {0});                                                                      \
    rank.run(kernel, blocks, threads, verdicts.memory, __VA_ARGS__);                                \
    const int line = rank.read(verdicts)[0];                                                        \
    if (line != 0) FAIL("%s:%d failed on rank %d, run from line %d", __FILE__, line, rank.rank, __LINE__); \
  } while (0)

inline ncclDevCommRequirements_t lsa_barriers(int count) {
  ncclDevCommRequirements_t requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  requirements.lsaBarrierCount = count;
  return requirements;
}
