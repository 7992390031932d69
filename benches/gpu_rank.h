// One rank of gpu_all_reduce.cu.
//
// A sample is a batch of calls, each on its own freshly written buffer, timed by the host's clock from a barrier until
// the slowest rank's stream is idle. A kernel that spins deadlocks with a peer that allocates, frees or loads code, so
// all such work, with the writing and the checking, lies outside the barriers around a batch.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "harness.h"

#define CUDA(call)                                                                                                     \
    do {                                                                                                               \
        cudaError_t result_ = (call);                                                                                  \
        if (result_ != cudaSuccess) FAIL(#call ": %s", cudaGetErrorString(result_));                                   \
    } while (0)

// Threads that queue more than this can block each other's launches, which hangs NCCL.
constexpr int MAX_BATCH_CALLS = 20;
constexpr size_t BATCH_BYTES = size_t{256} << 20;
constexpr size_t POOL_UNIT = 2 << 20;
constexpr int BLOCKS = 1024, THREADS = 256;

struct Options {
    const char* library = nullptr;
    int ranks = 2, rounds = 9, batch_calls = MAX_BATCH_CALLS, patience_s = 5;
    bool processes = false, windows = false, eager = true, graph = true;
    Sizes sizes = parse_sizes("8,64,256,1K,4K,16K,64K,256K,1M,4M,16M,64M,256M");
};

// Rank 0 writes the figures. Zero means not measured.
struct Shared {
    Meeting meeting;
    UniqueId id;
    int is_set_up;
    double setup_ms, rank_mib, copy_gbps, launch_us;
    double eager_us[MAX_SIZES], graph_us[MAX_SIZES];
    unsigned blocks[MAX_SIZES];
};

// The buffers of one batch, in elements.
struct Batch {
    size_t count, stride;
    int calls;

    Batch(size_t bytes, int most_calls)
        : count(bytes / sizeof(float)), stride((count + 127) / 128 * 128),
          calls(how_many(stride * sizeof(float), BATCH_BYTES, most_calls)) {}

    size_t extent() const { return stride * calls; }
};

// Never zero, and with sums that are exact in any order.
__device__ float input_value(int rank, size_t index, unsigned salt) {
    unsigned hash = ((unsigned)index + salt * 0x632be5abu + (unsigned)rank * 0x7f4a7c15u) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return (float)((hash >> 18) + 1) / 1024;
}

__global__ void fill(float* pool, size_t extent, int rank, unsigned salt) {
    for (size_t index = blockIdx.x * blockDim.x + threadIdx.x; index < extent; index += gridDim.x * blockDim.x)
        pool[index] = input_value(rank, index, salt);
}

// The gaps between buffers must still hold their input.
__global__ void check(const float* pool, Batch batch, int rank, int ranks, unsigned salt, unsigned* is_wrong) {
    size_t extent = batch.stride * batch.calls;
    for (size_t index = blockIdx.x * blockDim.x + threadIdx.x; index < extent; index += gridDim.x * blockDim.x) {
        bool is_gap = index % batch.stride >= batch.count;
        float expected = 0;
        for (int peer = 0; peer < ranks; peer++)
            if (!is_gap || peer == rank) expected += input_value(peer, index, salt);
        if (pool[index] != expected) *is_wrong = 1;
    }
}

__global__ void nothing() {}

// The widest kernel in `graph`. The runtime cannot describe kernels that it did not load, so this asks the driver.
unsigned blocks_in(cudaGraph_t graph) {
    using Describe = CUresult (*)(CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v2*);
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    auto describe = driver ? (Describe)dlsym(driver, "cuGraphKernelNodeGetParams_v2") : nullptr;
    size_t count = 0;
    CUDA(cudaGraphGetNodes(graph, nullptr, &count));
    if (!describe || count == 0) return 0;
    std::vector<cudaGraphNode_t> nodes(count);
    CUDA(cudaGraphGetNodes(graph, nodes.data(), &count));
    unsigned blocks = 0;
    for (cudaGraphNode_t node : nodes) {
        CUDA_KERNEL_NODE_PARAMS_v2 kernel = {};
        if (describe(node, &kernel) == CUDA_SUCCESS) blocks = std::max(blocks, kernel.gridDimX);
    }
    return blocks;
}

class Rank {
  public:
    Rank(const Options& options, const Library& library, Shared& shared, int rank)
        : options(options), library(library), shared(shared), seat{&shared.meeting, rank, options.ranks, 1} {}

    void run() {
        allocate();
        record(shared.launch_us, launch_us());
        if (seat.rank == 0) {
            shared.copy_gbps = copy_gbps();
            NCCL(library, ncclGetUniqueId, &shared.id);
        }
        double free_before = free_mib();
        record(shared.setup_ms, timed_join(&library, &seat, &shared.id, &comm));
        void* window;
        if (options.windows)
            NCCL(library, ncclCommWindowRegister, comm, pool, pool_bytes, &window, NCCL_WIN_COLL_SYMMETRIC);
        meet(&seat);
        __atomic_store_n(&shared.is_set_up, 1, __ATOMIC_RELEASE);

        // All eager calls come first, because a communicator that has been captured takes a slower eager path.
        for (int size = 0; size < options.sizes.count; size++) time_eager(size);
        record(shared.rank_mib, (free_before - free_mib()) / seat.ranks);
        for (int size = 0; options.graph && size < options.sizes.count; size++) time_graph(size);
        meet(&seat);
    }

  private:
    void allocate() {
        size_t extent = 0;
        for (int size = 0; size < options.sizes.count; size++) extent = std::max(extent, batch_of(size).extent());
        CUDA(cudaSetDevice(0));
        CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        pool_bytes = (extent * sizeof(float) + POOL_UNIT - 1) / POOL_UNIT * POOL_UNIT;
        if (options.windows) NCCL(library, ncclMemAlloc, (void**)&pool, pool_bytes);
        else CUDA(cudaMalloc(&pool, pool_bytes));
        CUDA(cudaHostAlloc(&is_wrong, sizeof *is_wrong, cudaHostAllocMapped));
        // Loads both kernels, and proves that the check notices data that has not been summed.
        *is_wrong = 0;
        write(batch_of(0));
        if (is_right(batch_of(0)) && seat.ranks > 1) FAIL("the check passed on the input");
        *is_wrong = 0;
        meet(&seat);
    }

    // Bytes read plus bytes written, while the other ranks wait on the host.
    double copy_gbps() {
        constexpr size_t extent = size_t{128} << 20, bytes = extent * sizeof(float);
        constexpr int rounds = 5, copies = 8;
        float* both;
        CUDA(cudaMalloc(&both, 2 * bytes));
        fill<<<BLOCKS, THREADS, 0, stream>>>(both, extent, 0, 0);
        finish();
        double times[rounds];
        for (double& time : times) {
            double start = now_us();
            for (int copy = 0; copy < copies; copy++)
                CUDA(cudaMemcpyAsync(both + extent, both, bytes, cudaMemcpyDeviceToDevice, stream));
            finish();
            time = (now_us() - start) / copies;
        }
        CUDA(cudaFree(both));
        return 2 * bytes / median(times, rounds) / 1e3;
    }

    // What a call must cost if each rank launches a kernel: here they all launch empty ones, and never wait.
    double launch_us() {
        double times[MAX_ROUNDS];
        for (int round = 0; round < options.rounds; round++) {
            meet(&seat);
            double start = now_us();
            for (int call = 0; call < options.batch_calls; call++) nothing<<<1, 1, 0, stream>>>();
            finish();
            times[round] = largest(&seat, now_us() - start) / options.batch_calls;
        }
        return median(times, options.rounds);
    }

    double free_mib() {
        size_t free, total;
        meet(&seat);
        CUDA(cudaMemGetInfo(&free, &total));
        meet(&seat);
        return (double)free / (1 << 20);
    }

    void time_eager(int size) {
        // A size may be the first to use some algorithm. Its connections are made with nothing queued behind them.
        Batch single(options.sizes.bytes[size], 1), batch = batch_of(size);
        time_batch(single, [&] { queue(single); });
        if (options.eager) record(shared.eager_us[size], time_rounds(batch, [&] { queue(batch); }));
    }

    // Graphs are never destroyed: NCCL would free their memory inside a later call, while a peer's kernel spins.
    void time_graph(int size) {
        Batch batch = batch_of(size);
        cudaGraph_t graph;
        cudaGraphExec_t replay;
        meet(&seat);
        CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        queue(batch);
        CUDA(cudaStreamEndCapture(stream, &graph));
        meet(&seat);
        CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
        CUDA(cudaGraphUpload(replay, stream));
        finish();
        if (seat.rank == 0) shared.blocks[size] = blocks_in(graph);
        record(shared.graph_us[size], time_rounds(batch, [&] { CUDA(cudaGraphLaunch(replay, stream)); }));
    }

    template <class Launch> double time_rounds(const Batch& batch, Launch launch) {
        double times[MAX_ROUNDS];
        time_batch(batch, launch);
        for (int round = 0; round < options.rounds; round++) times[round] = time_batch(batch, launch);
        return median(times, options.rounds);
    }

    // Microseconds a call.
    template <class Launch> double time_batch(const Batch& batch, Launch launch) {
        write(batch);
        meet(&seat);
        double start = now_us();
        launch();
        CUDA(cudaStreamSynchronize(stream));
        double slowest = largest(&seat, now_us() - start);
        if (!is_right(batch)) FAIL("wrong result on rank %d at %zu bytes", seat.rank, batch.count * sizeof(float));
        return slowest / batch.calls;
    }

    void queue(const Batch& batch) {
        for (float* buffer = pool; buffer < pool + batch.extent(); buffer += batch.stride)
            NCCL(library, ncclAllReduce, buffer, buffer, batch.count, NCCL_FLOAT32, NCCL_SUM, comm, stream);
    }

    void write(const Batch& batch) {
        fill<<<BLOCKS, THREADS, 0, stream>>>(pool, batch.extent(), seat.rank, ++salt);
        finish();
    }

    bool is_right(const Batch& batch) {
        check<<<BLOCKS, THREADS, 0, stream>>>(pool, batch, seat.rank, seat.ranks, salt, is_wrong);
        finish();
        return !*is_wrong;
    }

    void finish() {
        CUDA(cudaPeekAtLastError());
        CUDA(cudaStreamSynchronize(stream));
    }

    Batch batch_of(int size) const { return Batch(options.sizes.bytes[size], options.batch_calls); }

    void record(double& figure, double value) const {
        if (seat.rank == 0) figure = value;
    }

    const Options& options;
    const Library& library;
    Shared& shared;
    Seat seat;
    void* comm = nullptr;
    cudaStream_t stream = nullptr;
    float* pool = nullptr;
    size_t pool_bytes = 0;
    unsigned* is_wrong = nullptr;
    unsigned salt = 0;
};
