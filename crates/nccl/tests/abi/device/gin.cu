// GIN as an application uses it: gin SCENARIO RANKS PROCESSES HOSTS

#include <dlfcn.h>

#include <chrono>
#include <fstream>
#include <map>
#include <utility>

#include "gin_failures.h"

static Placement placement;

// A second is promised. The rest is for a busy machine.
constexpr double kPromptly = 5;

template <class Body>
static void on_all(Body body, int victim = -1) {
  const auto test = [&](Rank& rank) {
    Tester me(rank);
    body(me);
  };
  if (const int status = run_ranks(placement, test, victim)) std::exit(status);
}

static double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static void make_each_call(Tester& me) {
  me.run(exchange_in_block, 0);
  me.run(exchange_in_last_wave<ncclCoopWarp>, 1);
  me.run(exchange_in_last_wave<ncclCoopThread>, 2);
  me.run(exchange_in_last_wave<FirstTwoLanes>, 3);
  me.run(receive_shorthanded<ncclCoopWarp>, 0);
  me.run(receive_shorthanded<ncclCoopCta>, 1);
  for (auto kernel : {strong_signals, sources_are_reused, gets, signal_arithmetic}) me.run(kernel);
  for (int round = 0; round < 2; ++round) me.run(fences, round);
  for (int round = 0; round < 2; ++round) me.run(hybrid_barrier, round);
  me.clear();
  me.run(values);
}

static void calls() {
  on_all([](Tester& me) {
    make_each_call(me);
    NCCL(ncclDevCommDestroy(me.rank.comm, &me.job.comm));
    me.create();
    me.clear();
    me.run(put_and_poll);
  });
}

// On the simulated GPU, the porter's launches block in the driver, as they can behind another thread's free.
static void without_porter() {
  on_all([](Tester& me) {
    const auto hold = (void (*)(const char*))dlsym(RTLD_DEFAULT, "oxccl_sim_hold_launches");
    CHECK(hold);
    hold("oxccl_porter");
    me.run(put_before_lsa_barrier);
    me.clear();
    make_each_call(me);
    me.meet();
    hold(nullptr);
  });
}

static void barriers() {
  const auto test = [](Rank& rank) { Tester(rank, kManyBarriers, kManyBarriers).run(many_barriers, 0, 2); };
  std::exit(run_ranks(placement, test));
}

// Rank 0 floods a rank that runs no kernel. It takes its window back without a flush, and leaves.
static void flood_and_leave() {
  on_all([](Tester& me) {
    if (me.rank.rank == 0) {
      me.run(fill_for_flood);
      me.run(flood, 0, 2);
      NCCL(ncclCommWindowDeregister(me.rank.comm, me.job.send));
      me.rank.write(me.send, std::vector<char>(me.window_bytes));
    }
    const pid_t sender = me.meet(me.rank.rank == 0 ? getpid() : 0);
    if (me.rank.rank != 1) return;
    while (kill(sender, 0) == 0) usleep(1000);
    me.run(await_flood);
  });
}

static void fails(Tester& me, ncclResult_t code, const std::string& words) {
  const ncclResult_t result = me.finish();
  const std::string error = ncclGetLastError(me.rank.comm);
  if (result != code || error.find(words) == error.npos) FAIL("%d, \"%s\" lacks \"%s\"", result, &error[0], &words[0]);
}

static void mistakes() {
  const int ranks = placement.ranks;
  const std::string size = std::to_string(ranks * kArea);
  const std::string complaints[kMistakes] = {
      "put with a destination of " + size + " bytes at offset 1, but rank 1's part of that window has " + size,
      "put with a source of 9 bytes",
      "put with a destination of 8 bytes at offset 18446744073709551612",
      "putValue with a destination window that is not registered",
      "signal for rank " + std::to_string(ranks) + ", but there are",
      "get with a source of 1 bytes at offset " + size,
      "put with a signal of 8 bytes at offset " + size,
      "put with a signal at offset 12, which is not aligned",
      "used GIN signal",
      "used GIN signal",
      "which is not an aligned word of its window",
      "used GIN counter 2, but its device communicator has 2",
      "used GIN barrier 2, but its device communicator has 2"};
  for (int mistake = 0; mistake < kMistakes; ++mistake) {
    on_all([&](Tester& me) {
      me.start(make_mistake, mistake);
      fails(me, me.rank.rank == 0 ? ncclInvalidUsage : ncclRemoteError, complaints[mistake]);
      CHECK(me.rank.read(me.recv) == std::vector<char>(me.window_bytes));
    });
  }
}

static void no_gin() {
  on_all([](Tester& me) {
    me.job.comm = me.rank.dev_comm(NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER);
    me.start(flood);
    fails(me, ncclInvalidUsage, "used GIN, but its device communicator has none");
  });
}

static bool is_stopped(pid_t process) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), line);
  return line.find(") T ") != line.npos;
}

// Rank 0 waits in each way for rank 1, which is stopped and so only late, and then aborts.
static void aborts() {
  for (Wait wait : {kSignal, kBarrier, kGet, kFullQueue, kCounter, kRetries}) {
    on_all([=](Tester& me) {
      const pid_t peer = me.meet(me.rank.rank == 1 ? getpid() : 0);
      if (me.rank.rank == 1) return void(raise(SIGSTOP));
      while (!is_stopped(peer)) usleep(1000);
      me.start(wait_in_vain, wait);
      usleep(200000);
      CHECK(cudaStreamQuery(me.rank.stream) != cudaSuccess);
      const double start = seconds();
      NCCL(ncclCommAbort(std::exchange(me.rank.comm, nullptr)));
      CUDA(cudaStreamSynchronize(me.rank.stream));
      CHECK(seconds() - start < kPromptly);
      kill(peer, SIGCONT);
    });
  }
}

// The last rank ends while the others wait for it, or before they need its proxy.
static void lose(Wait wait, bool is_killed) {
  const int last = placement.ranks - 1;
  const auto body = [=](Tester& me) {
    const pid_t first = me.meet(me.rank.rank == 0 ? getpid() : 0);
    const pid_t victim = me.meet(me.rank.rank == last ? getpid() : 0);
    if (me.rank.rank == last) {
      usleep(100000);
      if (is_killed) raise(SIGKILL);
      return;
    }
    while ((wait == kGet || wait == kFullQueue) && kill(victim, 0) == 0) usleep(1000);
    // A rank before it is late for the barrier, until the first has ended.
    if (wait == kBarrier && me.rank.rank != 0) {
      while (kill(first, 0) == 0) usleep(1000);
      return;
    }
    const double start = seconds();
    me.start(wait_in_vain, wait);
    fails(me, ncclRemoteError, "rank " + std::to_string(last) + (is_killed ? ", whose process" : ", wh"));
    // The simulated GPU can take long over the traffic.
    CHECK(wait == kAmidTraffic || seconds() - start < kPromptly);
  };
  on_all(body, is_killed ? placement.processes - 1 : -1);
}

static void losses() {
  for (Wait wait : {kSignal, kBarrier, kHybridBarrier, kGet, kFullQueue, kAmidTraffic}) lose(wait, true);
  for (Wait wait : {kBarrier, kGet}) lose(wait, false);
}

// It needs OXCCL_TIMEOUT.
static void timeout() {
  on_all([](Tester& me) {
    const pid_t waiter = me.meet(me.rank.rank == 0 ? getpid() : 0);
    while (me.rank.rank != 0 && kill(waiter, 0) == 0) usleep(1000);
    if (me.rank.rank != 0) return;
    me.start(wait_in_vain, kBarrier);
    fails(me, ncclRemoteError, "for rank 1 in a kernel's GIN barrier 0, past its timeout");
  });
}

// For two ranks. It prints figures, and asserts none.
static void speed() {
  on_all([](Tester& me) {
    const auto report = [&](const char* what, double figure) { me.rank.rank == 0 && printf(what, figure); };
    const auto time = [&](void (*kernel)(Job), int rounds, int blocks) {
      me.run(kernel, 1, blocks);
      const double start = seconds();
      me.run(kernel, rounds, blocks);
      return (seconds() - start) / rounds;
    };
    report("a signal, one way: %.1f us\n", time(ping_pong<0>, 500, 1) * 1e6 / 2);
    report("a put of 4 KiB with a signal, one way: %.1f us\n", time(ping_pong<4096>, 500, 1) * 1e6 / 2);
    report("puts of 64 KiB, each way at once: %.2f GB/s\n", kArea / time(stream_of_puts, 4000, 1) / 1e9);
    const auto load = [] {
      usleep(1200000);
      const clock_t start = clock();
      sleep(2);
      return (clock() - start) * 50.0 / CLOCKS_PER_SEC;
    };
    report("idle, the process takes %.1f%% of a core\n", load());
    NCCL(ncclDevCommDestroy(me.rank.comm, &me.job.comm));
    report("and without GIN %.1f%%\n", load());
  });
}

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> scenarios = {
      {"calls", calls},       {"without_porter", without_porter},
      {"barriers", barriers}, {"flood", flood_and_leave},
      {"mistakes", mistakes}, {"no_gin", no_gin},
      {"aborts", aborts},     {"losses", losses},
      {"timeout", timeout},   {"speed", speed}};
  if (argc != 5 || !scenarios.count(argv[1])) FAIL("usage: gin SCENARIO RANKS PROCESSES HOSTS");
  placement = {std::atoi(argv[2]), std::atoi(argv[3]), std::atoi(argv[4])};
  scenarios.at(argv[1])();
}
