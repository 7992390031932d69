// Times an all-reduce of two ranks over loopback TCP in Open MPI and in oxccl, in turn, and plain sockets that move the
// same bytes. `run` builds and starts it.
//
//     OXCCL_DEVICE=cpu mpirun -n 2 --mca btl tcp,self tcp_harness LIBNCCL SIZES ROUNDS [sockets]
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "host_batches.h"

enum { MAX_STREAMS = 4, LEAST_CHUNK = 64 << 10, MOST_CHUNK = 4 << 20, TRIALS = 3, PROBE_BYTES = 4 << 20 };

#define MUST(call)                                                                                                     \
    if ((call) < 0) FAIL(#call ": %s", strerror(errno))

typedef struct {
    int sockets[MAX_STREAMS];
    // How many of them are used, and the most bytes of one system call.
    int streams;
    size_t chunk;
} Wires;

static Wires connect_wires(void) {
    Wires wires = {{0}, 1, LEAST_CHUNK};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = -1, on = 1;
    if (seat.rank == 0) {
        MUST(listener = socket(AF_INET, SOCK_STREAM, 0));
        MUST(bind(listener, (struct sockaddr*)&address, length));
        MUST(listen(listener, MAX_STREAMS));
        MUST(getsockname(listener, (struct sockaddr*)&address, &length));
    }
    MPI_Bcast(&address, sizeof address, MPI_BYTE, 0, MPI_COMM_WORLD);
    for (int* wire = wires.sockets; wire < wires.sockets + MAX_STREAMS; wire++) {
        MUST(*wire = seat.rank == 0 ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0));
        if (seat.rank != 0) MUST(connect(*wire, (struct sockaddr*)&address, length));
        MUST(setsockopt(*wire, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
        // So that both ranks have them in one order.
        meet(&seat);
    }
    if (seat.rank == 0) close(listener);
    return wires;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static size_t moved(ssize_t result) {
    if (result == 0) FAIL("the other rank has closed a socket");
    if (result < 0 && errno != EAGAIN && errno != EINTR) FAIL("a socket failed: %s", strerror(errno));
    return result < 0 ? 0 : (size_t)result;
}

// Each stream has an equal share of the buffer, and receives only over what it has sent.
static void swap_buffers(const Plan* plan, char* buffer, void* context) {
    const Wires* wires = context;
    size_t bytes = plan->count * sizeof(float), sent[MAX_STREAMS], received[MAX_STREAMS];
    for (int stream = 0; stream < wires->streams; stream++)
        sent[stream] = received[stream] = bytes * stream / wires->streams;
    for (size_t left = bytes; left > 0;) {
        for (int stream = 0; stream < wires->streams; stream++) {
            int wire = wires->sockets[stream];
            size_t length = least(bytes * (stream + 1) / wires->streams - sent[stream], wires->chunk);
            if (length > 0) sent[stream] += moved(send(wire, buffer + sent[stream], length, MSG_DONTWAIT));
            length = least(sent[stream] - received[stream], wires->chunk);
            if (length > 0) length = moved(recv(wire, buffer + received[stream], length, MSG_DONTWAIT));
            received[stream] += length;
            left -= length;
        }
    }
}

// Both ranks see the same times, so they choose alike.
static void tune(const Contender* sockets, size_t bytes) {
    Wires *wires = sockets->context, best = *wires;
    double best_us = 0;
    for (wires->streams = 1; wires->streams <= MAX_STREAMS; wires->streams *= 2) {
        for (wires->chunk = LEAST_CHUNK; wires->chunk <= MOST_CHUNK; wires->chunk *= 4) {
            double samples[TRIALS];
            for (int trial = 0; trial < TRIALS; trial++) samples[trial] = time_batch(ALL_REDUCE, sockets, bytes);
            double us = median(samples, TRIALS);
            if (best_us == 0 || us < best_us) best_us = us, best = *wires;
            if (wires->chunk >= bytes) break;
        }
    }
    *wires = best;
}

static unsigned long long loopback_bytes(void) {
    FILE* file = fopen("/proc/net/dev", "r");
    if (!file) FAIL("cannot read /proc/net/dev");
    unsigned long long bytes = 0;
    for (char line[512]; fgets(line, sizeof line, file);) sscanf(line, " lo: %llu", &bytes);
    fclose(file);
    return bytes;
}

static void check_route(const Contender* contender) {
    unsigned long long before = loopback_bytes();
    time_batch(ALL_REDUCE, contender, PROBE_BYTES);
    if (loopback_bytes() - before < 2 * PROBE_BYTES) FAIL("%s: the data did not go over loopback", contender->name);
}

int main(int argc, char** argv) {
    int has_sockets = argc == 5 && strcmp(argv[4], "sockets") == 0;
    if (argc != 4 && !has_sockets) FAIL("usage: tcp_harness LIBNCCL SIZES ROUNDS [sockets]");
    load_calls(argv[1]);
    Sizes sizes = parse_sizes(argv[2]);
    int rounds = parse_count("rounds", argv[3], MAX_ROUNDS);
    setvbuf(stdout, NULL, _IOLBF, 0);

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &seat.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &seat.ranks);
    if (seat.ranks != 2) FAIL("it takes 2 ranks");
    MPI_Win window = open_meeting();
    setenv("NCCL_HOSTID", seat.rank == 0 ? "host-0" : "host-1", 1);
    void* comm;
    NCCL(library, ncclCommInitRank, &comm, seat.ranks, shared_id(), seat.rank);
    Wires wires = connect_wires();

    char* pool = allocate(sizes.largest > PROBE_BYTES ? sizes.largest : PROBE_BYTES);
    Pattern f32 = draw(sizeof(float));
    Contender contenders[] = {{"mpi", call_mpi, NULL, pool, &f32, THE_RESULT},
                              {"oxccl", call_oxccl, comm, pool, &f32, THE_RESULT},
                              {"sockets", swap_buffers, &wires, pool, &f32, THE_PREVIOUS_RANKS_INPUT}};
    int count = has_sockets ? 3 : 2;
    for (int which = 0; which < count; which++) check_route(&contenders[which]);
    for (int size = 0; size < sizes.count; size++) {
        if (has_sockets) tune(&contenders[2], sizes.bytes[size]);
        compare(ALL_REDUCE, contenders, count, sizes.bytes[size], rounds);
        if (seat.rank == 0 && has_sockets) printf(" streams=%d chunk=%zu", wires.streams, wires.chunk);
        if (seat.rank == 0) printf("\n");
    }

    NCCL(library, ncclCommDestroy, comm);
    free(pool);
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
