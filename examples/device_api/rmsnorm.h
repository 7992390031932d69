// What the four examples share: the job, the norm, and the program that runs a kernel and checks its result.
//
// Every rank starts with its own values for all tokens. Every rank must end with their sum, with each token's row
// divided by its root mean square. A kernel does that in three phases: a reduce-scatter brings each row's sum to the
// rank that owns the row, that rank normalises it, and an all-gather takes it to the others.
#pragma once

#include <climits>
#include <cmath>
#include <cstring>

#include "ranks.h"

constexpr float kEpsilon = 1e-6f;
constexpr int kMostThreads = 256;

// A kernel's argument. All ranks launch the same grid, whose blocks take the rank's rows in turn.
struct Job {
  ncclDevComm comm;
  // The input, and then the result: `tokens` rows of `hidden` values.
  ncclSymPtr<float> rows;
  // As much again, for a kernel that has its peers' values sent to it.
  ncclSymPtr<float> inbox;
  int tokens, hidden;

  // Each rank owns this many rows in a run, in the order of the ranks.
  __device__ int rows_per_rank() const { return tokens / comm.nRanks; }
  // Where the nth row of `owner` starts.
  __device__ size_t start_of(int owner, int nth) const { return size_t(owner * rows_per_rank() + nth) * hidden; }
};

// All threads of the block call it. It syncs them before it reads the row, and after it has written it.
__device__ inline void normalize_row(float* row, int hidden) {
  __shared__ float squares[kMostThreads];
  __syncthreads();
  float own = 0;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) own += row[i] * row[i];
  squares[threadIdx.x] = own;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) squares[threadIdx.x] += squares[threadIdx.x + half];
    __syncthreads();
  }
  const float scale = 1 / sqrtf(squares[0] / hidden + kEpsilon);
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) row[i] *= scale;
  __syncthreads();
}

// Fills in what a kernel needs for a grid of `blocks`. Returns why it cannot run on this communicator, or null.
typedef const char* Require(const ncclCommProperties_t& properties, int blocks,
                            ncclDevCommRequirements_t& requirements);

// The exit status for that, which is not a wrong result.
constexpr int kNotSupported = 77;

struct Options : Placement {
  int tokens = 4096, hidden = 1024, rounds = 3;

  Options(int argc, char** argv) {
    const std::pair<const char*, int*> flags[] = {{"-n", &ranks},        {"--processes", &processes},
                                                  {"--hosts", &hosts},   {"--tokens", &tokens},
                                                  {"--hidden", &hidden}, {"--rounds", &rounds}};
    for (int at = 1; at < argc; at += 2) {
      const auto is_named = [&](auto flag) { return std::strcmp(flag.first, argv[at]) == 0; };
      const auto flag = std::find_if(std::begin(flags), std::end(flags), is_named);
      if (flag == std::end(flags) || at + 1 == argc) {
        FAIL("usage: %s [-n RANKS] [--processes N] [--hosts N] [--tokens N] [--hidden N] [--rounds N]", argv[0]);
      }
      char* end;
      const long value = std::strtol(argv[at + 1], &end, 10);
      if (*end != 0 || value < 1 || value > INT_MAX / 2) FAIL("%s takes a count, not \"%s\"", argv[at], argv[at + 1]);
      *flag->second = int(value);
    }
    processes = std::max(processes, hosts);
    tokens = (tokens + ranks - 1) / ranks * ranks;
  }
};

// From -1 to 1, and different in every round, so that what is left over from the last cannot pass for a result.
inline float input(int rank, int round, size_t index) {
  uint64_t bits = (index * 1024 + rank) * 1024 + round + 1;
  for (int mix = 0; mix < 2; ++mix) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
  return float(bits >> 40) / (1 << 23) - 1;
}

// Compares with the same arithmetic in doubles, and returns the largest error.
inline double check(const Rank& rank, const Options& options, int round, const std::vector<float>& results) {
  std::vector<double> sums(options.hidden);
  double largest = 0;
  for (int token = 0; token < options.tokens; ++token) {
    const size_t start = size_t(token) * options.hidden;
    double squares = 0;
    for (int i = 0; i < options.hidden; ++i) {
      sums[i] = 0;
      for (int peer = 0; peer < rank.size; ++peer) sums[i] += input(peer, round, start + i);
      squares += sums[i] * sums[i];
    }
    const double scale = 1 / std::sqrt(squares / options.hidden + kEpsilon);
    for (int i = 0; i < options.hidden; ++i) {
      const double expected = sums[i] * scale, error = std::fabs(results[start + i] - expected);
      // The sum's own rounding is scaled up with it. A NaN fails too.
      if (!(error <= 1e-5 * std::fabs(expected) + 2e-7 * rank.size * rank.size * scale)) {
        FAIL("WRONG on rank %d in round %d: value %d of token %d is %g, not %g", rank.rank, round, i, token,
             results[start + i], expected);
      }
      largest = std::max(largest, error);
    }
  }
  return largest;
}

inline int run_rmsnorm(void (*kernel)(Job), Require* require, int argc, char** argv) {
  const Options options(argc, argv);
  const int status = run_ranks(options, [&](Rank& rank) {
    const int blocks = std::min(rank.most_blocks, options.tokens / rank.size);
    ncclDevCommRequirements_t requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    const char* const obstacle = require(rank.properties, blocks, requirements);
    if (obstacle || !rank.properties.deviceApiSupport) {
      std::fprintf(stderr, "not supported here: %s\n", obstacle ? obstacle : "the communicator has no device API");
      std::_Exit(kNotSupported);
    }
    std::vector<float> values(size_t(options.tokens) * options.hidden);
    const Window<float> rows = rank.window<float>(values.size()), inbox = rank.window<float>(values.size());
    const Job job = {rank.dev_comm(requirements), rows.start, inbox.start, options.tokens, options.hidden};

    double error = 0;
    for (int round = 0; round < options.rounds; ++round) {
      for (size_t index = 0; index < values.size(); ++index) values[index] = input(rank.rank, round, index);
      rank.write(rows, values);
      rank.run(kernel, blocks, std::min(kMostThreads, rank.most_threads), job);
      error = std::max(error, check(rank, options, round, rank.read(rows)));
    }
    std::printf("rank %d: the largest error is %.1e\n", rank.rank, error);
    NCCL(ncclDevCommDestroy(rank.comm, &job.comm));
  });
  if (status == 0) {
    std::printf("PASSED: %d ranks, %d tokens of %d values\n", options.ranks, options.tokens, options.hidden);
  }
  return status;
}
