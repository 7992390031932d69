/* What the two halves of the toy plugin share. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { OK = 0, SYSTEM_ERROR = 2, INTERNAL_ERROR = 3 };
enum { HOST = 1, DEVICE = 2, DMA_BUF = 4 };
enum { WARN = 2, INFO = 3 };
enum { MAX_REQUESTS = VERSION < 7 ? 8 : 32 };

/* A test sets the switches and reads the counts, by name, through `toy_variable`. */
#define VARIABLES(X)                                                                                                   \
    /* Switches. */                                                                                                    \
    X(devices, 3)                                                                                                      \
    X(memory_kinds, HOST | DEVICE | DMA_BUF)                                                                           \
    X(offload, 0)                                                                                                      \
    X(max_send_bytes, 1 << 30)                                                                                         \
    X(eager, 0)        /* A send does not wait for its receive. */                                                     \
    X(balks, 0)        /* Every third send and receive is put off. */                                                  \
    X(needs_gpu, 0)    /* Calls that may use the driver need `toy_enter_gpu` on their thread. */                       \
    X(deaf, 0)         /* No connection is ever accepted. */                                                           \
    X(stalls, 0)       /* Closing a connection does not return. */                                                     \
    X(device_shift, 0) /* From a device address, which nothing may touch, to the memory behind it. */                  \
    /* So many calls succeed, and all later ones fail. -1 is for ever. */                                              \
    X(init, -1) X(getProperties, -1) X(listen, -1) X(connect, -1) X(accept, -1) X(regMr, -1) X(regMrDmaBuf, -1)        \
    X(isend, -1) X(irecv, -1) X(iflush, -1) X(test, -1)                                                                \
    /* Counts. */                                                                                                      \
    X(misuses, 0) X(inits, 0) X(contexts, 0) X(communicator, 0) X(device, -1) X(open, 0) X(regions, 0)                 \
    X(dma_bufs, 0) X(largest_region, 0) X(largest_send, 0) X(bytes_sent, 0) X(flushes, 0) X(unconsumed, 0)             \
    X(abandoned, 0) /* Requests that were under way when their connection was closed. */

#define DECLARE(name, value) _Atomic long name;
extern struct toy {
    VARIABLES(DECLARE)
} toy;

typedef void (*logger_t)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);
extern logger_t toy_log;

int toy_has_gpu(void);
int toy_misuse(const char *rule, int line);
int toy_fails(_Atomic long *allowed, const char *call);

#define REQUIRE(rule)                                                                                                  \
    if (!(rule)) return toy_misuse(#rule, __LINE__)
#define MAY_FAIL(call)                                                                                                 \
    if (toy_fails(&toy.call, #call)) return SYSTEM_ERROR

struct connection *toy_connection(int socket, int is_sender);
int toy_register(struct connection *, char *start, size_t len, int kind, int dma_buf, uint64_t offset, void **handle);
int toy_deregister(void *connection, void *handle);
int toy_start(struct connection *, int is_send, char *start, size_t len, int tag, void *handle, void **request);
int toy_flush(void *connection, int count, void **starts, int *lens, void **handles, void **request);
int toy_test(void *request, int *is_done, int *len);
int toy_close(struct connection *, int is_sender);
