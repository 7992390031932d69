// Times collectives in an MPI and in oxccl, in turn, on malloc memory. `run` builds and starts it.
//
//     OXCCL_DEVICE=cpu mpirun -n RANKS host_harness LIBNCCL COLLECTIVES SIZES ROUNDS spin|yield
#define _GNU_SOURCE
#include "host_batches.h"

enum { SETUPS = 5, LARGE_CALL_BYTES = 64 << 20 };

// A communicator that has a window spends a step on asking where buffers are, so the window has one of its own.
static void *comm, *window_comm;
static char *pool, *window_pool;
static Pattern f32, bf16;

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
    Contender ours = {"f32", call_oxccl, comm, pool, &f32, THE_RESULT};
    for (size_t bytes = 4; bytes <= LARGE_CALL_BYTES; bytes *= 4) time_batch(ALL_REDUCE, &ours, bytes);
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
    NCCL(library, ncclMemAlloc, (void**)&window_pool, bytes);
    NCCL(library, ncclCommWindowRegister, window_comm, window_pool, bytes, &window, NCCL_WIN_COLL_SYMMETRIC);
}

// The least that an all-reduce can do to memory: every rank reads its input once, and writes an output once.
static void copy_locally(const Plan* plan, char* slot, void* unused) {
    (void)unused;
    memcpy(window_pool + (slot - pool), slot, plan->count * sizeof(float));
}

static void sweep(Collective collective, const Sizes* sizes, int rounds) {
    // The last three run only in all-reduce.
    Contender contenders[] = {{"mpi", call_mpi, NULL, pool, &f32, THE_RESULT},
                              {"oxccl", call_oxccl, comm, pool, &f32, THE_RESULT},
                              {"bf16", call_oxccl, comm, pool, &bf16, THE_RESULT},
                              {"window", call_oxccl, window_comm, window_pool, &f32, THE_RESULT},
                              {"copy", copy_locally, NULL, pool, &f32, ITS_OWN_INPUT}};
    for (int size = 0; size < (collective == BARRIER ? 1 : sizes->count); size++) {
        compare(collective, contenders, collective == ALL_REDUCE ? 5 : 2, sizes->bytes[size], rounds);
        if (seat.rank == 0) printf("\n");
    }
}

int main(int argc, char** argv) {
    if (argc != 6) FAIL("usage: host_harness LIBNCCL COLLECTIVES SIZES ROUNDS spin|yield");
    load_calls(argv[1]);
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
    pool = allocate(plan_call(ALL_TO_ALL, largest_bytes, NCCL_FLOAT32, sizeof(float), 0, seat.ranks).slot_bytes);
    f32 = draw(sizeof(float));
    bf16 = draw(sizeof(uint16_t));

    measure_setup();
    open_window(largest_bytes + 64);
    for (char* name = strtok(argv[2], ","); name; name = strtok(NULL, ","))
        sweep(parse_collective(name), &sizes, rounds);

    NCCL(library, ncclCommDestroy, window_comm);
    NCCL(library, ncclMemFree, window_pool);
    NCCL(library, ncclCommDestroy, comm);
    free(pool);
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
