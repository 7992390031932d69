// Times one collective in Open MPI and in oxccl, in turn, on malloc memory. host.py builds and starts it.
//
//     OXCCL_DEVICE=cpu mpirun -n RANKS host_harness LIBNCCL COLLECTIVE SIZES ROUNDS spin|yield
//
// A sample is a batch of calls, each on its own freshly written input, timed on the slowest rank. Writing and checking
// lie outside the barriers around it, so they never take a core from a rank that is being timed.
#define _GNU_SOURCE
#include "host_collectives.h"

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

// The last two run only in all-reduce.
typedef enum { MPI_F32, OUR_F32, OUR_BF16, OUR_WINDOW, CONTENDERS } Contender;

static const char* const CONTENDER_NAMES[CONTENDERS] = {"mpi", "f32", "bf16", "window"};

// Each rank's input, and at SUM_OF_ALL their sum. Data repeats after PERIOD elements. Two periods are kept, so that a
// buffer can start anywhere in the first.
typedef struct {
    size_t width;
    char (*of)[2 * PERIOD * sizeof(float)];
} Pattern;

static Seat seat;
// A communicator that has a window spends a step on asking where buffers are, so the window has one of its own.
static void *comm, *window_comm;
static char *pool, *window_pool;
static Pattern f32, bf16;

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

static void* allocate(size_t bytes) {
    void* memory = malloc(bytes);
    if (!memory) FAIL("cannot allocate %zu bytes", bytes);
    return memset(memory, 1, bytes);
}

static Pattern draw(size_t width) {
    Pattern pattern = {width, allocate((SUM_OF_ALL + 1) * sizeof *pattern.of)};
    for (int index = 0; index < 2 * PERIOD; index++) {
        float sum = 0;
        for (int rank = 0; rank < seat.ranks; rank++) {
            store(pattern.of[rank], width, index, input_value(rank, index % PERIOD));
            sum += input_value(rank, index % PERIOD);
        }
        store(pattern.of[SUM_OF_ALL], width, index, sum);
    }
    return pattern;
}

static void fill(char* buffer, size_t count, const Pattern* pattern, size_t phase) {
    size_t bytes = count * pattern->width, period = PERIOD * pattern->width;
    const char* input = pattern->of[seat.rank] + phase % PERIOD * pattern->width;
    for (size_t at = 0; at < bytes; at += period) memcpy(buffer + at, input, bytes - at < period ? bytes - at : period);
}

static int is_right(const char* output, Span span, const Pattern* pattern, size_t phase) {
    size_t bytes = span.count * pattern->width, period = PERIOD * pattern->width;
    const char* actual = output + span.start * pattern->width;
    const char* right = pattern->of[span.source] + (phase + span.lead) % PERIOD * pattern->width;
    for (size_t at = 0; at < bytes; at += period)
        if (memcmp(actual + at, right, bytes - at < period ? bytes - at : period)) return 0;
    return 1;
}

static int calls_of(size_t bytes) { return how_many((bytes + 63) / 64 * 64, BATCH_BYTES, BATCH_CALLS); }

// Microseconds a call.
static double time_batch(Collective collective, Contender contender, size_t bytes) {
    // Each call takes the next, so that an earlier result cannot pass for its own.
    static size_t phase;
    const Pattern* pattern = contender == OUR_BF16 ? &bf16 : &f32;
    int count = calls_of(bytes), type = contender == OUR_BF16 ? NCCL_BFLOAT16 : NCCL_FLOAT32;
    Plan plan = plan_call(collective, bytes, type, pattern->width, seat.rank, seat.ranks);
    char* slots = contender == OUR_WINDOW ? window_pool : pool;
    void* ours = contender == OUR_WINDOW ? window_comm : comm;

    phase += count;
    for (int call = 0; call < count; call++)
        fill(slots + call * plan.slot_bytes, plan.input_count, pattern, phase + call);
    // The first barrier absorbs the long wait, so that all ranks are awake at the second.
    meet(&seat);
    meet(&seat);
    double start = now_us();
    for (int call = 0; call < count; call++) {
        if (contender == MPI_F32)
            call_mpi(&plan, slots + call * plan.slot_bytes);
        else
            call_oxccl(&plan, slots + call * plan.slot_bytes, ours);
    }
    double slowest = largest(&seat, now_us() - start);

    for (int call = 0; call < count; call++)
        for (int span = 0; span < plan.spans; span++)
            if (!is_right(slots + call * plan.slot_bytes + plan.output_offset, plan.span[span], pattern, phase + call))
                FAIL("%s, %s: wrong result on rank %d at %zu bytes", COLLECTIVE_NAMES[collective],
                     CONTENDER_NAMES[contender], seat.rank, bytes);
    return slowest / count;
}

static double time_round(Collective collective, Contender contender, size_t bytes) {
    double samples[ROUND_BATCHES];
    int batches = how_many(bytes * calls_of(bytes), ROUND_BYTES, ROUND_BATCHES);
    for (int batch = 0; batch < batches; batch++) samples[batch] = time_batch(collective, contender, bytes);
    return median(samples, batches);
}

static void compare(Collective collective, size_t bytes, int rounds) {
    double times[CONTENDERS][MAX_ROUNDS];
    int contenders = collective == ALL_REDUCE ? CONTENDERS : OUR_BF16;
    for (int contender = 0; contender < contenders; contender++) time_batch(collective, contender, bytes);
    for (int round = 0; round < rounds; round++) {
        for (int turn = 0; turn < contenders; turn++) {
            Contender contender = (round + turn) % contenders;
            times[contender][round] = time_round(collective, contender, bytes);
        }
    }
    if (seat.rank != 0) return;
    printf("bytes=%zu", bytes);
    for (int contender = 0; contender < contenders; contender++)
        printf(" %s_us=%.4f", CONTENDER_NAMES[contender], median(times[contender], rounds));
    printf("\n");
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
    for (size_t bytes = 4; bytes <= LARGE_CALL_BYTES; bytes *= 4) time_batch(ALL_REDUCE, OUR_F32, bytes);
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

static void open_window(size_t bytes) {
    UniqueId id = shared_id();
    void* window;
    NCCL(library, ncclCommInitRank, &window_comm, seat.ranks, id, seat.rank);
    NCCL(calls, ncclMemAlloc, (void**)&window_pool, bytes);
    NCCL(calls, ncclCommWindowRegister, window_comm, window_pool, bytes, &window, NCCL_WIN_COLL_SYMMETRIC);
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
    if (argc != 6) FAIL("usage: host_harness LIBNCCL COLLECTIVE SIZES ROUNDS spin|yield");
    load_calls(argv[1]);
    Collective collective = parse_collective(argv[2]);
    Sizes sizes = parse_sizes(argv[3]);
    int rounds = parse_count("rounds", argv[4], MAX_ROUNDS);
    seat.yields = strcmp(argv[5], "yield") == 0;
    setvbuf(stdout, NULL, _IOLBF, 0);

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &seat.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &seat.ranks);
    if (seat.ranks > MAX_RANKS) FAIL("at most %d ranks", MAX_RANKS);
    MPI_Win window = open_meeting();

    // A batch of small calls needs far less than the least that this gives.
    size_t largest_bytes = sizes.largest > LARGE_CALL_BYTES ? sizes.largest : LARGE_CALL_BYTES;
    size_t pool_bytes = plan_call(collective, largest_bytes, NCCL_FLOAT32, sizeof(float), 0, seat.ranks).slot_bytes;
    pool = allocate(pool_bytes);
    f32 = draw(sizeof(float));
    bf16 = draw(sizeof(uint16_t));

    if (collective == ALL_REDUCE) {
        measure_setup();
        open_window(pool_bytes);
    } else {
        NCCL(library, ncclCommInitRank, &comm, seat.ranks, shared_id(), seat.rank);
    }
    for (int size = 0; size < sizes.count; size++) compare(collective, sizes.bytes[size], rounds);

    if (window_comm) {
        NCCL(library, ncclCommDestroy, window_comm);
        NCCL(calls, ncclMemFree, window_pool);
    }
    NCCL(library, ncclCommDestroy, comm);
    free(pool);
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
