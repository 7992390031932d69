// What GIN's tests share: the kernels' argument, their data, and a rank that runs them.
#pragma once

#include "ranks.h"

// A window has an area of this size for each rank.
constexpr size_t kArea = 64 << 10;

struct Job {
  ncclDevComm comm;
  ncclWindow_t send, recv;
  // Two barriers of the world, from the list of resources.
  ncclGinBarrierHandle listed;
  // A line whose expectation has failed.
  unsigned* failure;
  // Which launch of the kernel this is, from 0.
  int round;
};

#define EXPECT(condition) ((condition) || *job.failure ? void() : void(*job.failure = __LINE__))

// Never zero.
__device__ inline uint8_t pattern(int rank, int round, size_t at) {
  return (at * 7 + at / 251 + rank * 32 + round * 6) | 1;
}

__device__ inline uint8_t* area(ncclWindow_t window, int rank) {
  return (uint8_t*)ncclGetLocalPointer(window, rank * kArea);
}

template <class Coop>
__device__ void fill(Coop coop, const Job& job, int round, size_t bytes) {
  for (size_t at = coop.thread_rank(); at < bytes; at += coop.size()) {
    area(job.send, 0)[at] = pattern(job.comm.rank, round, at);
  }
}

// The peer's area has its bytes from `from` on at `to`, and zeros around them. It is then cleared.
template <class Coop>
__device__ void consume(Coop coop, const Job& job, int peer, int round, size_t to, size_t from, size_t bytes) {
  for (size_t at = coop.thread_rank(); at < to + bytes + 32; at += coop.size()) {
    EXPECT(area(job.recv, peer)[at] == (at - to < bytes ? pattern(peer, round, at - to + from) : 0));
    area(job.recv, peer)[at] = 0;
  }
}

template <class Coop>
__device__ void meet(Coop coop, const Job& job) {
  ncclGinBarrier(coop, ncclGin(job.comm, 0), ncclTeamTagWorld(), 0);
}

#define CHECK(condition) \
  ((condition) ? void() : FAIL("%s:%d: %s\n%s", __FILE__, __LINE__, #condition, ncclGetLastError(0)))

// It has windows of zeros, and a device communicator that is older than one of them.
struct Tester {
  Rank& rank;
  const size_t window_bytes = rank.size * kArea;
  const int two_waves = 2 * rank.attribute(cudaDevAttrWarpSize);
  const Window<unsigned> words = {{}, rank.allocate<unsigned>(2), 2};
  Window<char> send, recv;
  Job job = {};

  explicit Tester(Rank& rank, int signals = 8, int barriers = 2) : rank(rank) {
    CHECK(rank.properties.ginType == NCCL_GIN_TYPE_PROXY);
    send = rank.window<char>(window_bytes);
    create(signals, barriers);
    recv = rank.window<char>(window_bytes);
    job.send = send.start.window, job.recv = recv.start.window, job.failure = words.memory;
    clear();
  }

  void create(int signals = 8, int barriers = 2) {
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevResourceRequirements_t listed;
    NCCL(ncclGinBarrierCreateRequirement(rank.comm, ncclTeamWorld(rank.comm), 2, &job.listed, &listed));
    needs.resourceRequirementsList = &listed;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.barrierCount = needs.railGinBarrierCount = needs.ginCounterCount = 2;
    needs.worldGinBarrierCount = barriers;
    needs.ginSignalCount = signals;
    job.comm = rank.dev_comm(needs);
  }

  // Every rank calls it, and gets the greatest of their numbers.
  unsigned meet(unsigned number = 0) {
    rank.write(words, {0, number});
    NCCL(ncclAllReduce(words.memory + 1, words.memory + 1, 1, ncclUint32, ncclMax, rank.comm, rank.stream));
    return rank.read(words)[1];
  }

  void clear() {
    for (const Window<char>& window : {send, recv}) rank.write(window, std::vector<char>(window_bytes));
    meet();
  }

  void start(void (*kernel)(Job), int round = 0, int blocks = 1) {
    job.round = round;
    rank.launch(kernel, blocks, two_waves, job);
  }

  ncclResult_t finish() {
    const ncclResult_t result = rank.finish();
    const unsigned line = rank.read(words)[0];
    if (line != 0) FAIL("a kernel is wrong in line %u, on rank %d in round %d", line, rank.rank, job.round);
    return result;
  }

  void run(void (*kernel)(Job), int round = 0, int blocks = 1) {
    start(kernel, round, blocks);
    NCCL(finish());
  }
};
