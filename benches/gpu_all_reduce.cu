// Times one library's ncclAllReduce (f32 sum, in place) among ranks that share one GPU.
//
// The first process never touches the GPU. It starts the ranks, ends them if they stall, and prints what they measured.
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include "gpu_rank.h"

namespace {

const char USAGE[] = R"(usage: gpu_all_reduce LIBNCCL [options]
  -n RANKS    (2)
  -p          ranks are processes, not threads
  -w          buffers are in a symmetric window, not from cudaMalloc
  -s SIZES    such as 8,4K,16M (8 bytes to 256M)
  -m MODE     eager, graph or both (both)
  -r ROUNDS   batches whose median is taken (9)
  -b CALLS    most calls in a batch, up to 20 (20)
  -t SECONDS  without progress, after which the ranks are ended (5))";

// Set-up may compile kernels.
constexpr int SETUP_PATIENCE_S = 60;

// Starts a process whose threads are `count` ranks from `first`.
pid_t start_ranks(const Options& options, Shared& shared, int first, int count) {
    pid_t parent = getpid(), child = fork();
    if (child < 0) FAIL("cannot fork");
    if (child > 0) return child;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(1);
    Library library = load_library(options.library);
    std::vector<std::thread> threads;
    for (int rank = first; rank < first + count; rank++)
        threads.emplace_back([&, rank] { Rank(options, library, shared, rank).run(); });
    for (std::thread& thread : threads) thread.join();
    // With graphs alive, NCCL's teardown would wait for ever.
    fflush(stdout);
    _exit(0);
}

// Whether all of `running` succeed. Barriers are the sign of progress.
bool supervise(const Options& options, const Shared& shared, std::vector<pid_t> running) {
    bool is_well = true;
    uint64_t seen = 0;
    for (double last_progress = now_us(); is_well && !running.empty(); usleep(10000)) {
        int status;
        if (pid_t ended = waitpid(-1, &status, WNOHANG); ended > 0) {
            running.erase(std::remove(running.begin(), running.end(), ended), running.end());
            if (WIFSIGNALED(status)) fprintf(stderr, "a rank was ended by signal %d\n", WTERMSIG(status));
            is_well = status == 0;
        }
        // In this order, or the time that set-up took could be held against the shorter patience.
        bool is_set_up = __atomic_load_n(&shared.is_set_up, __ATOMIC_ACQUIRE);
        uint64_t arrivals = __atomic_load_n(&shared.meeting.arrivals, __ATOMIC_RELAXED);
        if (arrivals != seen) seen = arrivals, last_progress = now_us();
        int patience_s = is_set_up ? options.patience_s : SETUP_PATIENCE_S;
        if (now_us() - last_progress > patience_s * 1e6) {
            fprintf(stderr, "no progress for %d s%s\n", patience_s, is_set_up ? "" : " in set-up");
            is_well = false;
        }
    }
    for (pid_t child : running) kill(child, SIGKILL);
    for (pid_t child : running) waitpid(child, nullptr, 0);
    return is_well;
}

void report(const Options& options, const Shared& shared) {
    if (shared.setup_ms == 0) return;
    printf("setup_ms=%.1f rank_mib=%.1f ", shared.setup_ms, shared.rank_mib);
    printf("copy_gbps=%.0f launch_us=%.2f\n", shared.copy_gbps, shared.launch_us);
    for (int size = 0; size < options.sizes.count; size++) {
        printf("bytes=%zu", options.sizes.bytes[size]);
        if (shared.eager_us[size] > 0) printf(" eager_us=%.2f", shared.eager_us[size]);
        if (shared.graph_us[size] > 0) printf(" graph_us=%.2f", shared.graph_us[size]);
        if (shared.blocks[size] > 0) printf(" blocks=%u", shared.blocks[size]);
        printf("\n");
    }
}

Options parse_options(int argc, char** argv) {
    Options options;
    std::string mode = "both";
    for (int flag; (flag = getopt(argc, argv, "n:pws:m:r:b:t:")) != -1;) {
        switch (flag) {
        case 'n': options.ranks = parse_count("ranks", optarg, MAX_RANKS); break;
        case 'p': options.processes = true; break;
        case 'w': options.windows = true; break;
        case 's': options.sizes = parse_sizes(optarg); break;
        case 'm': mode = optarg; break;
        case 'r': options.rounds = parse_count("rounds", optarg, MAX_ROUNDS); break;
        case 'b': options.batch_calls = parse_count("calls", optarg, MAX_BATCH_CALLS); break;
        case 't': options.patience_s = parse_count("seconds", optarg, 3600); break;
        default: FAIL("%s", USAGE);
        }
    }
    options.eager = mode == "eager" || mode == "both";
    options.graph = mode == "graph" || mode == "both";
    if (optind != argc - 1 || !(options.eager || options.graph)) FAIL("%s", USAGE);
    options.library = argv[optind];
    return options;
}

} // namespace

int main(int argc, char** argv) {
    Options options = parse_options(argc, argv);
    void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) FAIL("cannot map shared memory");
    Shared& shared = *static_cast<Shared*>(memory);

    std::vector<pid_t> children;
    int ranks_per_process = options.processes ? 1 : options.ranks;
    for (int first = 0; first < options.ranks; first += ranks_per_process)
        children.push_back(start_ranks(options, shared, first, ranks_per_process));
    bool succeeded = supervise(options, shared, children);
    report(options, shared);
    return succeeded ? 0 : 1;
}
