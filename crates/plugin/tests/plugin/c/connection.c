/* The toy plugin's connections. Bytes move only during `test`.
 *
 * A message is its length and its bytes. Each receive sends one byte back, for which a send waits unless it is eager.
 * What is received into device memory shows there only when a flush of the same region has ended. */
#include "toy.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

struct unflushed {
    struct unflushed *next;
    char *target;
    size_t len;
    char bytes[];
};

struct region {
    struct region *next;
    char *start, *behind, *mapping;
    size_t len, mapping_len;
    int kind;
    struct unflushed *unflushed;
};

struct request {
    struct connection *connection;
    struct region *region;
    enum { FREE, MOVING, FLUSHING, ENDED } state;
    char *bytes;
    uint32_t room, len;
    size_t moved;
    struct unflushed *held;
};

struct connection {
    int socket, is_sender, credits, calls, is_doomed;
    _Atomic int is_busy;
    struct region *regions;
    struct request requests[MAX_REQUESTS], *moving[MAX_REQUESTS];
    unsigned started, ended;
};

static void leave(struct connection **connection) { (*connection)->is_busy = 0; }

/* One thread at a time. */
#define ENTER(raw)                                                                                                     \
    __attribute__((cleanup(leave))) struct connection *connection = raw;                                               \
    REQUIRE(connection->is_busy++ == 0)

static void raise_to(_Atomic long *most, size_t value) {
    if ((long)value > *most) *most = (long)value;
}

struct connection *toy_connection(int socket, int is_sender) {
    struct connection *connection = calloc(1, sizeof *connection);
    connection->socket = socket;
    connection->is_sender = is_sender;
    toy.open++;
    return connection;
}

int toy_register(struct connection *raw, char *start, size_t len, int kind, int dma_buf, uint64_t offset,
                 void **handle) {
    ENTER(raw);
    REQUIRE((kind == HOST || kind == DEVICE) && (kind & toy.memory_kinds) && toy_has_gpu());
    struct region *region = malloc(sizeof *region);
    *region = (struct region){.next = connection->regions, .start = start, .len = len, .kind = kind};
    region->behind = kind == DEVICE ? start + toy.device_shift : start;
    if (dma_buf >= 0) {
        region->mapping_len = offset + len;
        region->mapping = mmap(NULL, region->mapping_len, PROT_READ | PROT_WRITE, MAP_SHARED, dma_buf, 0);
        REQUIRE(region->mapping != MAP_FAILED);
        region->behind = region->mapping + offset;
        toy.dma_bufs++;
    }
    raise_to(&toy.largest_region, len);
    toy.regions++;
    *handle = connection->regions = region;
    return OK;
}

static struct region **find(struct connection *connection, void *handle) {
    struct region **link = &connection->regions;
    while (*link != NULL && *link != handle) link = &(*link)->next;
    return link;
}

int toy_deregister(void *raw, void *handle) {
    ENTER(raw);
    struct region **link = find(connection, handle), *region = *link;
    REQUIRE(region != NULL);
    for (struct request *request = connection->requests; request < connection->requests + MAX_REQUESTS; request++) {
        /* Then nothing is left to do but to close it. */
        connection->is_doomed |= request->state != FREE && request->region == region;
    }
    *link = region->next;
    if (region->mapping != NULL) munmap(region->mapping, region->mapping_len);
    free(region);
    toy.regions--;
    return OK;
}

static int new_request(struct connection *connection, char *start, size_t len, void *handle, struct request **found) {
    struct region *region = *find(connection, handle);
    struct request *request = connection->requests;
    while (request < connection->requests + MAX_REQUESTS && request->state != FREE) request++;
    REQUIRE(!connection->is_doomed && request < connection->requests + MAX_REQUESTS);
    REQUIRE(region != NULL && region->start <= start && start + len <= region->start + region->len);
    *request = (struct request){.connection = connection, .region = region, .room = len, .len = len};
    request->bytes = region->behind + (start - region->start);
    *found = request;
    return OK;
}

int toy_start(struct connection *raw, int is_send, char *start, size_t len, int tag, void *handle, void **out) {
    ENTER(raw);
    struct request *request;
    char credits[64];
    REQUIRE(connection->is_sender == is_send && tag == 0 && len <= (size_t)toy.max_send_bytes);
    REQUIRE(new_request(connection, start, len, handle, &request) == OK);
    *out = NULL;
    if (toy.balks && ++connection->calls % 3 == 0) return OK;
    if (is_send) {
        ssize_t count = recv(connection->socket, credits, sizeof credits, 0);
        if (count == 0 || (count < 0 && errno != EAGAIN)) return SYSTEM_ERROR;
        connection->credits += count > 0 ? count : 0;
        if (connection->credits <= 0 && !toy.eager) return OK;
        connection->credits--;
        raise_to(&toy.largest_send, len);
    } else {
        send(connection->socket, "", 1, MSG_NOSIGNAL);
    }
    if (!is_send && request->region->kind == DEVICE) {
        request->held = calloc(1, sizeof(struct unflushed) + len);
        request->held->target = request->bytes;
        request->bytes = request->held->bytes;
    }
    request->state = MOVING;
    *out = connection->moving[connection->started++ % MAX_REQUESTS] = request;
    return OK;
}

int toy_flush(void *raw, int count, void **starts, int *lens, void **handles, void **out) {
    ENTER(raw);
    struct request *request;
    REQUIRE(!connection->is_sender && count == 1 && lens[0] > 0 && toy_has_gpu());
    REQUIRE(new_request(connection, starts[0], lens[0], handles[0], &request) == OK);
    MAY_FAIL(iflush);
    request->state = FLUSHING;
    toy.flushes++;
    *out = request;
    return OK;
}

/* Moves the oldest messages for as long as the socket allows. */
static int move(struct connection *connection) {
    while (connection->ended != connection->started) {
        struct request *request = connection->moving[connection->ended % MAX_REQUESTS];
        const size_t header = sizeof request->len;
        char *at = request->moved < header ? (char *)&request->len + request->moved
                                           : request->bytes + request->moved - header;
        size_t left = header + (request->moved < header ? 0 : request->len) - request->moved;
        REQUIRE(request->moved < header || request->len <= request->room);
        if (left == 0) {
            request->state = ENDED;
            connection->ended++;
            continue;
        }
        ssize_t count = connection->is_sender ? send(connection->socket, at, left, MSG_NOSIGNAL)
                                              : recv(connection->socket, at, left, 0);
        if (count <= 0) return count < 0 && errno == EAGAIN ? OK : SYSTEM_ERROR;
        request->moved += count;
    }
    return OK;
}

int toy_test(void *raw, int *is_done, int *len) {
    struct request *request = raw;
    ENTER(request->connection);
    REQUIRE(request->state != FREE && !connection->is_doomed);
    MAY_FAIL(test);
    struct unflushed **unflushed = &request->region->unflushed;
    if (request->state == FLUSHING) {
        *is_done = request->moved++ == 2;
        for (struct unflushed *write; *is_done && (write = *unflushed) != NULL; free(write)) {
            memcpy(write->target, write->bytes, write->len);
            *unflushed = write->next;
        }
    } else {
        int result = move(connection);
        *is_done = request->state == ENDED;
        if (!*is_done && result != OK) {
            toy_log(WARN, ~0ul, __FILE__, __LINE__, "the peer has closed socket %d", connection->socket);
            return result;
        }
        if (*is_done && connection->is_sender) toy.bytes_sent += request->len;
        if (*is_done && !connection->is_sender && VERSION >= 7) toy.unconsumed++;
        if (*is_done && request->held != NULL) {
            request->held->len = request->len;
            request->held->next = *unflushed;
            *unflushed = request->held;
        }
    }
    if (*is_done && len != NULL) *len = (int)request->len;
    if (*is_done) request->state = FREE;
    return OK;
}

int toy_close(struct connection *connection, int is_sender) {
    REQUIRE(connection->is_sender == is_sender && connection->regions == NULL && !connection->is_busy && toy_has_gpu());
    while (toy.stalls) usleep(1000);
    for (int index = 0; index < MAX_REQUESTS; index++) toy.abandoned += connection->requests[index].state != FREE;
    close(connection->socket);
    free(connection);
    toy.open--;
    return OK;
}
