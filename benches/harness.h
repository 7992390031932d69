// What the host and GPU harnesses share: the library under test, sizes, the clock, and a barrier. C and C++.
#ifndef BENCHES_HARNESS_H
#define BENCHES_HARNESS_H

#include <dlfcn.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 64, MAX_SIZES = 64, MAX_ROUNDS = 255 };

// No exit handlers: they could wait for a rank that is waiting for this one.
#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), _exit(1))

// The few calls of NCCL's C ABI that are timed, loaded by path so that one binary serves any library.
enum { NCCL_SUM = 0, NCCL_FLOAT32 = 7, NCCL_BFLOAT16 = 9, NCCL_WIN_COLL_SYMMETRIC = 1 };

typedef struct {
    char bytes[128];
} UniqueId;

typedef struct {
    int (*ncclGetUniqueId)(UniqueId* id);
    int (*ncclCommInitRank)(void** comm, int ranks, UniqueId id, int rank);
    int (*ncclAllReduce)(const void* send, void* recv, size_t count, int type, int op, void* comm, void* stream);
    int (*ncclCommDestroy)(void* comm);
    int (*ncclMemAlloc)(void** memory, size_t bytes);
    int (*ncclMemFree)(void* memory);
    int (*ncclCommWindowRegister)(void* comm, void* memory, size_t bytes, void** window, int flags);
    const char* (*ncclGetLastError)(void* comm);
} Library;

#define NCCL(library, name, ...)                                                                                       \
    do {                                                                                                               \
        int result_ = (library).name(__VA_ARGS__);                                                                     \
        if (result_ != 0) FAIL(#name " returned %d: %s", result_, (library).ncclGetLastError(NULL));                   \
    } while (0)

static inline Library load_library(const char* path) {
    void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle) FAIL("%s", dlerror());
    Library library;
#define LOAD(name)                                                                                                     \
    if (!(library.name = (__typeof__(library.name))dlsym(handle, #name))) FAIL("%s lacks " #name, path)
    LOAD(ncclGetUniqueId);
    LOAD(ncclCommInitRank);
    LOAD(ncclAllReduce);
    LOAD(ncclCommDestroy);
    LOAD(ncclMemAlloc);
    LOAD(ncclMemFree);
    LOAD(ncclCommWindowRegister);
    LOAD(ncclGetLastError);
#undef LOAD
    return library;
}

typedef struct {
    int count;
    size_t bytes[MAX_SIZES];
    size_t largest;
} Sizes;

// Reads a list such as "8,4K,16M".
static inline Sizes parse_sizes(const char* text) {
    Sizes sizes = {0, {0}, 0};
    for (const char* at = text;;) {
        char* end;
        size_t bytes = strtoull(at, &end, 10);
        int shift = *end == 'K' ? 10 : *end == 'M' ? 20 : *end == 'G' ? 30 : 0;
        end += shift != 0;
        bytes <<= shift;
        if (bytes == 0 || bytes % 4 != 0 || bytes > (size_t)1 << 32 || (*end && *end != ',') ||
            sizes.count == MAX_SIZES)
            FAIL("sizes '%s': expected at most %d multiples of 4 up to 4G, such as 8,4K,16M", text, MAX_SIZES);
        sizes.bytes[sizes.count++] = bytes;
        if (bytes > sizes.largest) sizes.largest = bytes;
        if (!*end) return sizes;
        at = end + 1;
    }
}

static inline int parse_count(const char* name, const char* text, int most) {
    char* end;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > most) FAIL("%s '%s': expected 1 to %d", name, text, most);
    return (int)value;
}

// How many pieces of `piece` bytes fit in `budget`, but at least one and at most `most`.
static inline int how_many(size_t piece, size_t budget, int most) {
    return piece >= budget ? 1 : budget / piece > (size_t)most ? most : (int)(budget / piece);
}

// One clock for all the processes of a machine.
static inline double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static inline int compare_doubles(const void* a, const void* b) {
    return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

// Sorts `values`.
static inline double median(double* values, int count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

// Where ranks meet, in shared memory that starts as zeros. It belongs to neither library, so neither starts a batch
// with its own state warmed or its own choice of which rank leaves first.
typedef struct {
    uint64_t arrivals __attribute__((aligned(128)));
    double values[MAX_RANKS] __attribute__((aligned(128)));
} Meeting;

typedef struct {
    Meeting* meeting;
    int rank, ranks;
    // With more ranks than cores, a rank that waits must leave its core to those still being timed.
    int yields;
} Seat;

static inline void meet(const Seat* seat) {
    uint64_t* arrivals = &seat->meeting->arrivals;
    uint64_t all = (__atomic_fetch_add(arrivals, 1, __ATOMIC_ACQ_REL) / seat->ranks + 1) * seat->ranks;
    while (__atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < all)
        if (seat->yields) sched_yield();
}

// The largest `value` of any rank. No rank returns before all have called.
static inline double largest(const Seat* seat, double value) {
    seat->meeting->values[seat->rank] = value;
    meet(seat);
    for (int rank = 0; rank < seat->ranks; rank++)
        if (seat->meeting->values[rank] > value) value = seat->meeting->values[rank];
    meet(seat);
    return value;
}

// Joins a communicator, and gives the milliseconds from the last rank's arrival to the last rank's return.
static inline double timed_join(const Library* library, const Seat* seat, const UniqueId* id, void** comm) {
    meet(seat);
    double start = now_us();
    NCCL(*library, ncclCommInitRank, comm, seat->ranks, *id, seat->rank);
    double end = largest(seat, now_us());
    return (end - largest(seat, start)) / 1e3;
}

#endif
