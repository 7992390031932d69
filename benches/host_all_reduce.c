// Times MPI_Allreduce and ncclAllReduce in turn, in place on malloc memory. host.py builds and starts it.
//
//     OXCCL_DEVICE=cpu mpirun -n RANKS host_all_reduce LIBNCCL SIZES ROUNDS spin|yield
//
// A sample is a batch of calls, each on its own freshly written buffer, timed on the slowest rank. Writing and checking
// lie outside the barriers around it, so they never take a core from a rank that is being timed.
#define _GNU_SOURCE
#include <mpi.h>
#include <string.h>

#include "harness.h"

enum {
    // A batch is long enough to hide the clock and the barrier's skew, and small enough to stay in a core's cache.
    BATCH_CALLS = 128,
    BATCH_BYTES = 256 << 10,
    ROUND_BATCHES = 15,
    ROUND_BYTES = 16 << 20,
    // Prime, so that a chunk that lands in the wrong place shows.
    PERIOD = 4099,
    SETUPS = 5,
    LARGE_CALL_BYTES = 64 << 20,
};

typedef enum { MPI_F32, OUR_F32, OUR_BF16, CONTENDERS } Contender;

// Data repeats after PERIOD elements. Two periods are kept, so that a buffer can start anywhere in the first.
typedef struct {
    size_t width;
    char input[2 * PERIOD * sizeof(float)];
    char sum[2 * PERIOD * sizeof(float)];
} Pattern;

static Library library;
static Seat seat;
static void* comm;
static char* pool;
static Pattern f32 = {.width = 4}, bf16 = {.width = 2};

// Never zero, exact in bf16, and with sums that are exact in f32 in any order.
static float input_value(int rank, uint32_t index) {
    uint32_t hash = (index * MAX_RANKS + rank + 1) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return (float)((hash >> 8) % 255 + 1) / 16;
}

static void store(char* elements, size_t width, size_t index, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    memcpy(elements + index * width, width == sizeof bits ? (void*)&bits : (void*)&rounded, width);
}

static void draw(Pattern* pattern) {
    for (int index = 0; index < 2 * PERIOD; index++) {
        float sum = 0;
        for (int rank = 0; rank < seat.ranks; rank++) sum += input_value(rank, index % PERIOD);
        store(pattern->input, pattern->width, index, input_value(seat.rank, index % PERIOD));
        store(pattern->sum, pattern->width, index, sum);
    }
}

static void fill(char* buffer, size_t bytes, const Pattern* pattern, size_t phase) {
    size_t period = PERIOD * pattern->width;
    const char* input = pattern->input + phase % PERIOD * pattern->width;
    for (size_t at = 0; at < bytes; at += period) memcpy(buffer + at, input, bytes - at < period ? bytes - at : period);
}

static int is_right(const char* buffer, size_t bytes, const Pattern* pattern, size_t phase) {
    size_t period = PERIOD * pattern->width;
    const char* sum = pattern->sum + phase % PERIOD * pattern->width;
    for (size_t at = 0; at < bytes; at += period)
        if (memcmp(buffer + at, sum, bytes - at < period ? bytes - at : period)) return 0;
    return 1;
}

static size_t stride_of(size_t bytes) { return (bytes + 63) / 64 * 64; }

static int calls_of(size_t bytes) { return how_many(stride_of(bytes), BATCH_BYTES, BATCH_CALLS); }

// Microseconds a call.
static double time_batch(Contender contender, size_t bytes) {
    static size_t phase;
    const Pattern* pattern = contender == OUR_BF16 ? &bf16 : &f32;
    size_t stride = stride_of(bytes), count = bytes / pattern->width;
    int calls = calls_of(bytes), type = contender == OUR_BF16 ? NCCL_BFLOAT16 : NCCL_FLOAT32;

    phase += calls;
    for (int call = 0; call < calls; call++) fill(pool + call * stride, bytes, pattern, phase + call);
    // The first barrier absorbs the long wait, so that all ranks are awake at the second.
    meet(&seat);
    meet(&seat);
    double start = now_us();
    for (char* buffer = pool; buffer < pool + calls * stride; buffer += stride) {
        if (contender == MPI_F32)
            MPI_Allreduce(MPI_IN_PLACE, buffer, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        else
            NCCL(library, ncclAllReduce, buffer, buffer, count, type, NCCL_SUM, comm, NULL);
    }
    double slowest = largest(&seat, now_us() - start);

    static const char* const names[] = {"MPI", "oxccl f32", "oxccl bf16"};
    for (int call = 0; call < calls; call++)
        if (!is_right(pool + call * stride, bytes, pattern, phase + call))
            FAIL("%s: wrong result on rank %d at %zu bytes", names[contender], seat.rank, bytes);
    return slowest / calls;
}

static double time_round(Contender contender, size_t bytes) {
    double samples[ROUND_BATCHES];
    int batches = how_many(bytes * calls_of(bytes), ROUND_BYTES, ROUND_BATCHES);
    for (int batch = 0; batch < batches; batch++) samples[batch] = time_batch(contender, bytes);
    return median(samples, batches);
}

static void compare(size_t bytes, int rounds) {
    double times[CONTENDERS][MAX_ROUNDS];
    for (int contender = 0; contender < CONTENDERS; contender++) time_batch(contender, bytes);
    for (int round = 0; round < rounds; round++) {
        for (int turn = 0; turn < CONTENDERS; turn++) {
            Contender contender = (round + turn) % CONTENDERS;
            times[contender][round] = time_round(contender, bytes);
        }
    }
    if (seat.rank == 0)
        printf("bytes=%zu mpi_us=%.4f f32_us=%.4f bf16_us=%.4f\n", bytes, median(times[MPI_F32], rounds),
               median(times[OUR_F32], rounds), median(times[OUR_BF16], rounds));
}

// This process's share of private and shared memory. Code is left out: it does not grow with communicators.
static double resident_kib(void) {
    FILE* file = fopen("/proc/self/smaps_rollup", "r");
    if (!file) FAIL("cannot read /proc/self/smaps_rollup");
    double total = 0, kib;
    for (char line[256]; fgets(line, sizeof line, file);)
        if (sscanf(line, "Pss_Anon: %lf", &kib) == 1 || sscanf(line, "Pss_Shmem: %lf", &kib) == 1) total += kib;
    fclose(file);
    return total;
}

static UniqueId shared_id(void) {
    UniqueId id;
    if (seat.rank == 0) NCCL(library, ncclGetUniqueId, &id);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    return id;
}

static double lone_rank_kib(void) {
    double before = resident_kib();
    UniqueId id;
    void* lone;
    NCCL(library, ncclGetUniqueId, &id);
    NCCL(library, ncclCommInitRank, &lone, 1, id, 0);
    NCCL(library, ncclAllReduce, pool, pool, LARGE_CALL_BYTES / sizeof(float), NCCL_FLOAT32, NCCL_SUM, lone, NULL);
    double grown = resident_kib() - before;
    NCCL(library, ncclCommDestroy, lone);
    return grown;
}

// Leaves `comm` open. Memory is measured on the first communicator, which cannot reuse what another has freed.
static void measure_setup(void) {
    UniqueId id = shared_id();
    meet(&seat);
    double lone_kib = largest(&seat, lone_rank_kib()), before = resident_kib();
    double first_ms = timed_join(&library, &seat, &id, &comm);
    for (size_t bytes = 4; bytes <= LARGE_CALL_BYTES; bytes *= 4) time_batch(OUR_F32, bytes);
    double rank_kib = largest(&seat, resident_kib() - before);

    double later_ms[SETUPS];
    for (int setup = 0; setup < SETUPS; setup++) {
        NCCL(library, ncclCommDestroy, comm);
        id = shared_id();
        later_ms[setup] = timed_join(&library, &seat, &id, &comm);
    }
    if (seat.rank == 0)
        printf("first_setup_ms=%.3f setup_ms=%.3f rank_kib=%.0f lone_rank_kib=%.0f\n", first_ms,
               median(later_ms, SETUPS), rank_kib, lone_kib);
}

static MPI_Win open_meeting(void) {
    MPI_Win window;
    MPI_Aint bytes = seat.rank == 0 ? sizeof(Meeting) + _Alignof(Meeting) : 0;
    char* base;
    int unit;
    MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    MPI_Win_shared_query(window, 0, &bytes, &unit, &base);
    seat.meeting = (Meeting*)(base + -(uintptr_t)base % _Alignof(Meeting));
    if (seat.rank == 0) memset(seat.meeting, 0, sizeof(Meeting));
    MPI_Barrier(MPI_COMM_WORLD);
    return window;
}

int main(int argc, char** argv) {
    if (argc != 5) FAIL("usage: host_all_reduce LIBNCCL SIZES ROUNDS spin|yield");
    library = load_library(argv[1]);
    Sizes sizes = parse_sizes(argv[2]);
    int rounds = parse_count("rounds", argv[3], MAX_ROUNDS);
    seat.yields = strcmp(argv[4], "yield") == 0;
    setvbuf(stdout, NULL, _IOLBF, 0);

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &seat.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &seat.ranks);
    if (seat.ranks > MAX_RANKS) FAIL("at most %d ranks", MAX_RANKS);
    MPI_Win window = open_meeting();

    size_t pool_bytes = sizes.largest > LARGE_CALL_BYTES ? sizes.largest : LARGE_CALL_BYTES;
    if (!(pool = malloc(pool_bytes))) FAIL("cannot allocate %zu bytes", pool_bytes);
    draw(&f32);
    draw(&bf16);
    fill(pool, pool_bytes, &f32, 0);

    measure_setup();
    for (int size = 0; size < sizes.count; size++) compare(sizes.bytes[size], rounds);

    NCCL(library, ncclCommDestroy, comm);
    free(pool);
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
