/* A network plugin over Unix sockets, for tests. -DVERSION=6 to 12 chooses its one table.
 *
 * It counts each breach of the interface's rules as a misuse. This file has set-up and all that differs by version. */
#define _GNU_SOURCE
#include "toy.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#if VERSION >= 7
#define FROM_7(...) __VA_ARGS__
#else
#define FROM_7(...)
#endif
#if VERSION >= 8
#define FROM_8(...) __VA_ARGS__
typedef size_t region_len_t;
#else
#define FROM_8(...)
typedef int region_len_t;
#endif
#if VERSION >= 9
#define FROM_9(...) __VA_ARGS__
typedef size_t send_len_t;
#else
#define FROM_9(...)
typedef int send_len_t;
#endif
#if VERSION >= 10
#define FROM_10(...) __VA_ARGS__
#else
#define FROM_10(...)
#endif
#if VERSION == 10
#define ONLY_10(...) __VA_ARGS__
#else
#define ONLY_10(...)
#endif
#if VERSION >= 11
#define FROM_11(...) __VA_ARGS__
#else
#define FROM_11(...)
#endif

#define DEFINE(name, value) .name = value,
struct toy toy = {VARIABLES(DEFINE)};
logger_t toy_log;

_Atomic long *toy_variable(const char *wanted) {
#define FIND(name, value)                                                                                              \
    if (strcmp(wanted, #name) == 0) return &toy.name;
    VARIABLES(FIND)
    abort();
}

static _Thread_local int is_on_gpu;
void toy_enter_gpu(int is_entering) { is_on_gpu = is_entering; }
int toy_has_gpu(void) { return is_on_gpu || !toy.needs_gpu; }

int toy_misuse(const char *rule, int line) {
    fprintf(stderr, "the toy plugin was misused: %s does not hold at line %d\n", rule, line);
    toy.misuses++;
    return INTERNAL_ERROR;
}

int toy_fails(_Atomic long *allowed, const char *call) {
    long left = *allowed;
    while (left > 0 && !atomic_compare_exchange_weak(allowed, &left, left - 1)) {}
    if (left == 0) toy_log(WARN, ~0ul, __FILE__, __LINE__, "%s was told to fail, %d%% of %.1f", call, 100, 2.5);
    return left == 0;
}

struct config {
    int traffic_class;
};

/* A context is the number of the thread that it is used on. */
static int init(FROM_11(void **context, uint64_t communicator, struct config *config, ) logger_t log
                    FROM_10(, void *profiler)) {
    toy_log = log;
    toy.inits++;
    REQUIRE(VERSION >= 11 || toy.inits == 1);
    FROM_10(REQUIRE(profiler != NULL);)
    REQUIRE(toy_has_gpu());
    MAY_FAIL(init);
    log(INFO, 0x11, __func__, __LINE__, "NET/Toy: version %d has %ld devices", VERSION, (long)toy.devices);
    log(INFO, 0x10, __func__, __LINE__, "NET/Toy: a detail of the network alone");
#if VERSION >= 11
    REQUIRE(config->traffic_class == -1);
    *context = malloc(sizeof(int));
    *(int *)*context = gettid();
    toy.communicator = (long)communicator;
    toy.contexts++;
#endif
    return OK;
}

#if VERSION >= 11
static int finalize(int *context) {
    REQUIRE(*context == gettid());
    *context = 0;
    REQUIRE(--toy.contexts > 0 || toy.open == 0);
    return OK;
}
#endif

static int devices(int *count) {
    REQUIRE(toy.inits > 0);
    *count = (int)toy.devices;
    return OK;
}

struct properties {
    const char *name, *pci_path;
    uint64_t guid;
    int memory_kinds FROM_8(, registers_globally) FROM_9(, forces_flush), megabits_per_s, port;
    float latency;
    int max_connections, max_receives FROM_7(, offload, offload_version);
    FROM_9(int fused_count, fused[VERSION >= 12 ? 8 : 4]; size_t max_send_bytes, max_collective_bytes;)
    FROM_11(int rest[VERSION >= 12 ? 2 : 1];)
};

static int get_properties(int device, struct properties *properties) {
    static const char *names[] = {"toy0", "toy1", "toy2"};
    static const char *paths[] = {NULL, "/sys/devices/pci9990:10/9990:11:00.0", "/sys/bus/pci/devices/9990:21:00.0"};
    REQUIRE(device >= 0 && device < toy.devices);
    MAY_FAIL(getProperties);
    /* So that a field which is read in the wrong place is absurd. */
    memset(properties, 0x7f, sizeof *properties);
    properties->name = names[device];
    properties->pci_path = paths[device];
    properties->memory_kinds = (int)toy.memory_kinds;
    properties->megabits_per_s = 100000 * device;
    FROM_7(properties->offload = (int)toy.offload;)
    FROM_9(properties->max_send_bytes = (size_t)toy.max_send_bytes;)
    return OK;
}

/* It fills all 128 bytes. */
struct address {
    struct sockaddr_un name;
    socklen_t name_len;
    struct address *first_seen_at;
};
_Static_assert(sizeof(struct address) == 128, "a handle's size");

struct listener {
    int socket, calls;
};

static int listen_on(FROM_11(int *context, ) int device, struct address *address, void **listener_out) {
    FROM_11(REQUIRE(*context == gettid());)
    REQUIRE(toy_has_gpu());
    MAY_FAIL(listen);
    toy.device = device;
    struct listener *listener = calloc(1, sizeof *listener);
    *address = (struct address){.name.sun_family = AF_UNIX, .name_len = sizeof address->name};
    listener->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    /* With no name given, the kernel chooses an abstract one. */
    REQUIRE(bind(listener->socket, (void *)&address->name, sizeof(sa_family_t)) == 0);
    REQUIRE(getsockname(listener->socket, (void *)&address->name, &address->name_len) == 0);
    REQUIRE(listen(listener->socket, 1) == 0);
    toy.open++;
    *listener_out = listener;
    return OK;
}

static int connect_to(FROM_11(int *context, ) int device, ONLY_10(struct config *config, ) struct address *address,
                      void **connection FROM_7(, void **offload)) {
    FROM_11(REQUIRE(*context == gettid());)
    ONLY_10(REQUIRE(config->traffic_class == -1);)
    FROM_7(REQUIRE(*offload == NULL);)
    REQUIRE(device >= 0 && device < toy.devices);
    REQUIRE(toy_has_gpu());
    MAY_FAIL(connect);
    *connection = NULL;
    if (address->first_seen_at == NULL) {
        address->first_seen_at = address;
        return OK;
    }
    REQUIRE(address->first_seen_at == address);
    address->first_seen_at++;
    int own = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connect(own, (void *)&address->name, address->name_len) != 0) {
        close(own);
        return SYSTEM_ERROR;
    }
    *connection = toy_connection(own, 1);
    return OK;
}

static int accept_on(struct listener *listener, void **connection FROM_7(, void **offload)) {
    FROM_7(REQUIRE(*offload == NULL);)
    REQUIRE(listener->calls >= 0 && toy_has_gpu());
    MAY_FAIL(accept);
    int must_wait = listener->calls++ < 2 || toy.deaf;
    int own = must_wait ? -1 : accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    *connection = own < 0 ? NULL : toy_connection(own, 0);
    if (own >= 0) listener->calls = -1;
    return OK;
}

static int close_listener(struct listener *listener) {
    close(listener->socket);
    free(listener);
    toy.open--;
    return OK;
}

static int register_range(void *connection, void *start, region_len_t len, int kind, void **handle) {
    REQUIRE(len > 0);
    MAY_FAIL(regMr);
    return toy_register(connection, start, len, kind, -1, 0, handle);
}

static int register_dma_buf(void *connection, void *start, size_t len, int kind, uint64_t offset, int file,
                            void **handle) {
    REQUIRE(toy.memory_kinds & DMA_BUF);
    MAY_FAIL(regMrDmaBuf);
    return toy_register(connection, start, len, kind, file, offset, handle);
}

static int isend(void *connection, void *start, send_len_t len, int tag, void *handle,
                 FROM_10(void *profiled, ) void **request) {
    FROM_10(REQUIRE(profiled == NULL);)
    MAY_FAIL(isend);
    return toy_start(connection, 1, start, len, tag, handle, request);
}

static int irecv(void *connection, int count, void **starts, send_len_t *lens, int *tags, void **handles,
                 FROM_10(void **profiled, ) void **request) {
    FROM_10(REQUIRE(profiled[0] == NULL);)
    /* A request of 1 would mean that the receiver does not need to hear of the end. */
    REQUIRE(count == 1 && *request == NULL);
    MAY_FAIL(irecv);
    return toy_start(connection, 0, starts[0], lens[0], tags[0], handles[0], request);
}

#if VERSION >= 7
static int consumed(void *connection, int count, void *request) {
    REQUIRE(connection != NULL && count == 1 && request != NULL && toy.unconsumed-- > 0);
    return OK;
}
#endif

static int close_sender(void *connection) { return toy_close(connection, 1); }
static int close_receiver(void *connection) { return toy_close(connection, 0); }

#define PASTE(a, b) a##b
#define TABLE(version) PASTE(ncclNetPlugin_v, version)

/* The slots after the end of a version's table hold what must not be called. */
void *const TABLE(VERSION)[] = {
    "Toy", init, devices, get_properties, listen_on, connect_to, accept_on, register_range, register_dma_buf,
    toy_deregister, isend, irecv, toy_flush, toy_test, close_sender, close_receiver, close_listener,
    FROM_7(NULL, consumed, ) FROM_9(NULL, ) FROM_11(finalize, NULL, ) abort, abort, abort, abort,
};

#if VERSION == 12
/* An older table beside it, which must be passed over. */
void *const ncclNetPlugin_v6[17];
#endif
