// How the harnesses that mpirun starts time their contenders.
//
// A sample is a batch of calls, each on its own freshly written input, timed on the slowest rank. Writing and checking
// lie outside the barriers around it, so they never take a core from a rank that is being timed.
#ifndef BENCHES_HOST_BATCHES_H
#define BENCHES_HOST_BATCHES_H

#include "host_collectives.h"

enum {
    // A batch is long enough to hide the clock and the barrier's skew, and small enough to stay in a core's cache.
    BATCH_CALLS = 128,
    BATCH_BYTES = 256 << 10,
    ROUND_BATCHES = 15,
    ROUND_BYTES = 16 << 20,
    // Prime, so that a chunk that lands in the wrong place shows.
    PERIOD = 4099,
    MAX_CONTENDERS = 5,
};

// Each rank's input, and at SUM_OF_ALL their sum. Data repeats after PERIOD elements. Two periods are kept, so that a
// buffer can start anywhere in the first.
typedef struct {
    size_t width;
    char (*of)[2 * PERIOD * sizeof(float)];
} Pattern;

// What a yardstick leaves where a collective would leave its result.
typedef enum { THE_RESULT, THE_PREVIOUS_RANKS_INPUT, ITS_OWN_INPUT } Outcome;

typedef struct {
    const char* name;
    void (*call)(const Plan* plan, char* slot, void* context);
    void* context;
    char* slots;
    const Pattern* pattern;
    Outcome leaves;
} Contender;

static Seat seat;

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
static double time_batch(Collective collective, const Contender* contender, size_t bytes) {
    // Each call takes the next, so that an earlier result cannot pass for its own.
    static size_t phase;
    const Pattern* pattern = contender->pattern;
    int count = calls_of(bytes), type = pattern->width == sizeof(float) ? NCCL_FLOAT32 : NCCL_BFLOAT16;
    Plan plan = plan_call(collective, bytes, type, pattern->width, seat.rank, seat.ranks);
    if (contender->leaves != THE_RESULT)
        plan.span[0].source = contender->leaves == ITS_OWN_INPUT ? seat.rank : plan.previous;
    char* slots = contender->slots;

    phase += count;
    for (int call = 0; call < count; call++)
        fill(slots + call * plan.slot_bytes, plan.input_count, pattern, phase + call);
    // The first barrier absorbs the long wait, so that all ranks are awake at the second.
    meet(&seat);
    meet(&seat);
    double start = now_us();
    for (int call = 0; call < count; call++) contender->call(&plan, slots + call * plan.slot_bytes, contender->context);
    double slowest = largest(&seat, now_us() - start);

    for (int call = 0; call < count; call++)
        for (int span = 0; span < plan.spans; span++)
            if (!is_right(slots + call * plan.slot_bytes + plan.output_offset, plan.span[span], pattern, phase + call))
                FAIL("%s, %s: wrong result on rank %d at %zu bytes", COLLECTIVE_NAMES[collective], contender->name,
                     seat.rank, bytes);
    return slowest / count;
}

static double time_round(Collective collective, const Contender* contender, size_t bytes) {
    double samples[ROUND_BATCHES];
    int batches = how_many(bytes * calls_of(bytes), ROUND_BYTES, ROUND_BATCHES);
    for (int batch = 0; batch < batches; batch++) samples[batch] = time_batch(collective, contender, bytes);
    return median(samples, batches);
}

// Rank 0 starts a line with the medians in microseconds, which the caller ends.
static void compare(Collective collective, const Contender* contenders, int count, size_t bytes, int rounds) {
    double times[MAX_CONTENDERS][MAX_ROUNDS];
    for (int which = 0; which < count; which++) time_batch(collective, &contenders[which], bytes);
    for (int round = 0; round < rounds; round++) {
        for (int turn = 0; turn < count; turn++) {
            int which = (round + turn) % count;
            times[which][round] = time_round(collective, &contenders[which], bytes);
        }
    }
    if (seat.rank != 0) return;
    printf("bytes=%zu", bytes);
    for (int which = 0; which < count; which++)
        printf(" %s.%s=%.4f", COLLECTIVE_NAMES[collective], contenders[which].name, median(times[which], rounds));
}

static UniqueId shared_id(void) {
    UniqueId id;
    if (seat.rank == 0) NCCL(library, ncclGetUniqueId, &id);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    return id;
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

#endif
