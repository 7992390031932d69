// Each collective of the host harness: its buffers, its right result, and its call in either library.
//
// As in nccl-tests, a size is that of the larger buffer. All-reduce and broadcast are in place, and the others are not.
#ifndef BENCHES_HOST_COLLECTIVES_H
#define BENCHES_HOST_COLLECTIVES_H

#include <mpi.h>
#include <string.h>

#include "harness.h"

typedef enum {
    ALL_REDUCE,
    REDUCE_SCATTER,
    ALL_GATHER,
    BROADCAST,
    REDUCE,
    BARRIER,
    ALL_TO_ALL,
    ALL_TO_ALL_V,
    GATHER,
    SCATTER,
    SENDRECV,
    COLLECTIVES
} Collective;

static const char* const COLLECTIVE_NAMES[COLLECTIVES] = {"all_reduce", "reduce_scatter", "all_gather", "broadcast",
                                                          "reduce",     "barrier",        "all_to_all", "all_to_all_v",
                                                          "gather",     "scatter",        "sendrecv"};

enum { ROOT = 0, SUM_OF_ALL = MAX_RANKS };

// What the host harness needs of the C ABI beyond `Library`.
typedef struct {
    int (*ncclReduceScatter)(const void* send, void* recv, size_t count, int type, int op, void* comm, void* stream);
    int (*ncclAllGather)(const void* send, void* recv, size_t count, int type, void* comm, void* stream);
    int (*ncclBroadcast)(const void* send, void* recv, size_t count, int type, int root, void* comm, void* stream);
    int (*ncclReduce)(const void* send, void* recv, size_t count, int type, int op, int root, void* comm, void* stream);
    int (*oxcclBarrier)(void* comm, void* stream);
    int (*ncclAlltoAll)(const void* send, void* recv, size_t count, int type, void* comm, void* stream);
    int (*ncclAlltoAllv)(const void* send, const size_t* send_counts, const size_t* send_starts, void* recv,
                         const size_t* recv_counts, const size_t* recv_starts, int type, void* comm, void* stream);
    int (*ncclGather)(const void* send, void* recv, size_t count, int type, int root, void* comm, void* stream);
    int (*ncclScatter)(const void* send, void* recv, size_t count, int type, int root, void* comm, void* stream);
    int (*ncclSend)(const void* send, size_t count, int type, int peer, void* comm, void* stream);
    int (*ncclRecv)(void* recv, size_t count, int type, int peer, void* comm, void* stream);
    int (*ncclGroupStart)(void);
    int (*ncclGroupEnd)(void);
    const char* (*ncclGetLastError)(void* comm);
} Calls;

static Library library;
static Calls calls;

static void load_calls(const char* path) {
    library = load_library(path);
    void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
#define LOAD(name)                                                                                                     \
    if (!(calls.name = (__typeof__(calls.name))dlsym(handle, #name))) FAIL("%s lacks " #name, path)
    LOAD(ncclReduceScatter);
    LOAD(ncclAllGather);
    LOAD(ncclBroadcast);
    LOAD(ncclReduce);
    LOAD(oxcclBarrier);
    LOAD(ncclAlltoAll);
    LOAD(ncclAlltoAllv);
    LOAD(ncclGather);
    LOAD(ncclScatter);
    LOAD(ncclSend);
    LOAD(ncclRecv);
    LOAD(ncclGroupStart);
    LOAD(ncclGroupEnd);
    LOAD(ncclGetLastError);
#undef LOAD
}

static inline Collective parse_collective(const char* name) {
    for (Collective collective = 0; collective < COLLECTIVES; collective++)
        if (strcmp(name, COLLECTIVE_NAMES[collective]) == 0) return collective;
    FAIL("no collective is called '%s'", name);
}

// `count` elements from `start` of the output, which must equal those from `lead` of a rank's input, or SUM_OF_ALL.
typedef struct {
    size_t start, count, lead;
    int source;
} Span;

// One rank's part in a call. Counts and starts are in elements.
typedef struct {
    Collective collective;
    int type, next, previous;
    size_t count, input_count;
    // The input starts a call's slot. These are in bytes.
    size_t output_offset, slot_bytes;
    int spans;
    Span span[MAX_RANKS];
    // For all-to-all-v, in each library's integers. They hold for both buffers.
    size_t counts[MAX_RANKS], starts[MAX_RANKS];
    int mpi_counts[MAX_RANKS], mpi_starts[MAX_RANKS];
} Plan;

// Where the part that `rank` exchanges with `peer` starts. Parts are in the ratio 1 : 3 : 5 and so on, with the mean
// `count`. Each rank has one of each, and two ranks agree on theirs.
static size_t uneven_start(size_t count, size_t ranks, size_t rank, size_t peer) {
    size_t start = 0;
    for (size_t before = 0; before < peer; before++) {
        size_t nth = (rank + before) % ranks;
        start += count * (nth + 1) * (nth + 1) / ranks - count * nth * nth / ranks;
    }
    return start;
}

static void expect(Plan* plan, size_t start, size_t count, int source, size_t lead) {
    plan->span[plan->spans++] = (Span){start, count, lead, source};
}

static Plan plan_call(Collective collective, size_t bytes, int type, size_t width, int rank, int ranks) {
    int has_parts = collective == REDUCE_SCATTER || collective == ALL_GATHER || collective == ALL_TO_ALL ||
                    collective == ALL_TO_ALL_V || collective == GATHER || collective == SCATTER;
    size_t parts = has_parts ? ranks : 1, count = (bytes / width + parts - 1) / parts;
    size_t buffer_bytes = (parts * count * width + 63) / 64 * 64;
    int is_in_place = collective == ALL_REDUCE || collective == BROADCAST;
    Plan plan = {
        .collective = collective,
        .type = type,
        .next = (rank + 1) % ranks,
        .previous = (rank + ranks - 1) % ranks,
        .count = count,
        .input_count = collective == ALL_GATHER || collective == GATHER ? count : parts * count,
        .output_offset = is_in_place ? 0 : buffer_bytes,
        .slot_bytes = (is_in_place ? 1 : 2) * buffer_bytes,
    };
    if (rank != ROOT && (collective == BROADCAST || collective == SCATTER)) plan.input_count = 0;
    if (collective == BARRIER || (rank != ROOT && (collective == REDUCE || collective == GATHER))) return plan;

    switch (collective) {
    case ALL_GATHER:
    case GATHER:
    case ALL_TO_ALL:
        for (int peer = 0; peer < ranks; peer++)
            expect(&plan, peer * count, count, peer, collective == ALL_TO_ALL ? rank * count : 0);
        break;
    case ALL_TO_ALL_V:
        for (int peer = 0; peer < ranks; peer++) {
            size_t start = uneven_start(count, ranks, rank, peer), end = uneven_start(count, ranks, rank, peer + 1);
            plan.mpi_starts[peer] = (int)(plan.starts[peer] = start);
            plan.mpi_counts[peer] = (int)(plan.counts[peer] = end - start);
            expect(&plan, start, end - start, peer, uneven_start(count, ranks, peer, rank));
        }
        break;
    case REDUCE_SCATTER: expect(&plan, 0, count, SUM_OF_ALL, rank * count); break;
    case BROADCAST: expect(&plan, 0, count, ROOT, 0); break;
    case SCATTER: expect(&plan, 0, count, ROOT, rank * count); break;
    case SENDRECV: expect(&plan, 0, count, plan.previous, 0); break;
    default: expect(&plan, 0, count, SUM_OF_ALL, 0);
    }
    return plan;
}

// Always on f32. MPI ends the program on any error.
static void call_mpi(const Plan* plan, char* send, void* unused) {
    (void)unused;
    char* recv = send + plan->output_offset;
    int count = (int)plan->count;
    const int *counts = plan->mpi_counts, *starts = plan->mpi_starts;
    MPI_Datatype type = MPI_FLOAT;
    MPI_Comm all = MPI_COMM_WORLD;
    switch (plan->collective) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, recv, count, type, MPI_SUM, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(send, recv, count, type, MPI_SUM, all); break;
    case ALL_GATHER: MPI_Allgather(send, count, type, recv, count, type, all); break;
    case BROADCAST: MPI_Bcast(recv, count, type, ROOT, all); break;
    case REDUCE: MPI_Reduce(send, recv, count, type, MPI_SUM, ROOT, all); break;
    case BARRIER: MPI_Barrier(all); break;
    case ALL_TO_ALL: MPI_Alltoall(send, count, type, recv, count, type, all); break;
    case ALL_TO_ALL_V: MPI_Alltoallv(send, counts, starts, type, recv, counts, starts, type, all); break;
    case GATHER: MPI_Gather(send, count, type, recv, count, type, ROOT, all); break;
    case SCATTER: MPI_Scatter(send, count, type, recv, count, type, ROOT, all); break;
    default:
        MPI_Sendrecv(send, count, type, plan->next, 0, recv, count, type, plan->previous, 0, all, MPI_STATUS_IGNORE);
    }
}

static void call_oxccl(const Plan* plan, char* send, void* comm) {
    char* recv = send + plan->output_offset;
    size_t count = plan->count;
    const size_t *counts = plan->counts, *starts = plan->starts;
    int type = plan->type;
    switch (plan->collective) {
    case ALL_REDUCE: NCCL(library, ncclAllReduce, send, recv, count, type, NCCL_SUM, comm, NULL); break;
    case REDUCE_SCATTER: NCCL(calls, ncclReduceScatter, send, recv, count, type, NCCL_SUM, comm, NULL); break;
    case ALL_GATHER: NCCL(calls, ncclAllGather, send, recv, count, type, comm, NULL); break;
    case BROADCAST: NCCL(calls, ncclBroadcast, send, recv, count, type, ROOT, comm, NULL); break;
    case REDUCE: NCCL(calls, ncclReduce, send, recv, count, type, NCCL_SUM, ROOT, comm, NULL); break;
    case BARRIER: NCCL(calls, oxcclBarrier, comm, NULL); break;
    case ALL_TO_ALL: NCCL(calls, ncclAlltoAll, send, recv, count, type, comm, NULL); break;
    case ALL_TO_ALL_V: NCCL(calls, ncclAlltoAllv, send, counts, starts, recv, counts, starts, type, comm, NULL); break;
    case GATHER: NCCL(calls, ncclGather, send, recv, count, type, ROOT, comm, NULL); break;
    case SCATTER: NCCL(calls, ncclScatter, send, recv, count, type, ROOT, comm, NULL); break;
    default:
        NCCL(calls, ncclGroupStart, );
        NCCL(calls, ncclSend, send, count, type, plan->next, comm, NULL);
        NCCL(calls, ncclRecv, recv, count, type, plan->previous, comm, NULL);
        NCCL(calls, ncclGroupEnd, );
    }
}

#endif
