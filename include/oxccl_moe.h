/* Mixture of experts: dispatch, the experts, and combine. These calls are in libnccl.so too.
 *
 * Tokens, results and weights have one type, ncclHalf or ncclBfloat16, and are dense. A token has `topk` slots, each
 * with an expert's id and a route weight; an id of -1 drops the slot. On the CPU a call takes a NULL stream, and has
 * finished when it returns. On a GPU it is queued, needs no host synchronisation and can be captured; all its buffers
 * are in the GPU's reach, those of the element type are aligned to 16 bytes, and the program orders the replays of
 * graphs with an object's other calls. A buffer of no elements may be NULL. ncclGroupStart has no effect on these
 * calls. */

#ifndef OXCCL_MOE_H_
#define OXCCL_MOE_H_

#include <stdint.h>

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Start from OXCCL_MOE_CONFIG_INITIALIZER. */
typedef struct {
  size_t size; /* of this struct */
  ncclDataType_t datatype;
  int threads; /* the most that the experts use on the CPU */
  size_t experts, hidden, inter, topk, maxTokens, maxRows;
} oxcclMoeConfig_t;

#define OXCCL_MOE_CONFIG_INITIALIZER {sizeof(oxcclMoeConfig_t), ncclBfloat16, 1, 0, 0, 0, 0, 0, 0}

/* ---- The experts alone ----
 *
 * An expert gives down(silu(gate(x)) * up(x)). `gateUp` is [experts, 2 * inter, hidden], with each expert's gate rows
 * first, and `down` is [experts, hidden, inter]. The object holds kernels and scratch memory, but no weights. */

typedef struct oxcclExperts* oxcclExperts_t;

#define OXCCL_CPU (-1)

/* On GPU number `device`, or OXCCL_CPU. A call may have `maxRows` rows, or as many tokens times their slots. `topk` and
 * `maxTokens` are not read. */
ncclResult_t oxcclExpertsCreate(oxcclExperts_t* experts, int device, const oxcclMoeConfig_t* config);

/* On a GPU it waits for all work there. NULL is ignored. */
ncclResult_t oxcclExpertsDestroy(oxcclExperts_t experts);

/* Gives each token the weighted sum of its experts' results. `ids` and `routeWeights` are [tokens, topk]. `input` and
 * `output` are [tokens, hidden], and may be the same. */
ncclResult_t oxcclExpertsRouted(oxcclExperts_t experts, const void* gateUp, const void* down, const void* input,
                                const int64_t* ids, const float* routeWeights, void* output, size_t tokens, size_t topk,
                                oxcclStream_t stream);

/* Expert e takes the rows of `input` from offsets[e] up to offsets[e + 1], and writes the same rows of `output`. Both
 * are [rows, hidden], and may be the same. */
ncclResult_t oxcclExpertsGrouped(oxcclExperts_t experts, const void* gateUp, const void* down, const void* input,
                                 const int32_t* offsets, void* output, size_t rows, oxcclStream_t stream);

/* Reports, once, an id or an offset that a GPU has found to be out of range. The next call would do so too. */
ncclResult_t oxcclExpertsCheck(oxcclExperts_t experts);

/* ---- Dispatch, combine, and the whole layer ----
 *
 * All ranks make the same calls in the same order, with the same flags, each on a thread of its own. What a GPU finds
 * wrong when a call runs, such as an id out of range, fails the communicator: see ncclCommGetAsyncError. */

typedef struct oxcclMoe* oxcclMoe_t;

/* Tokens travel as e4m3, with a scale for each 128 elements. */
#define OXCCL_MOE_FP8 1
/* A float travels with each slot, such as its route weight or the gradient of that. */
#define OXCCL_MOE_VALUES 2
/* Only the floats travel. */
#define OXCCL_MOE_ONLY_VALUES 4
/* The dispatch reads `routing` in the place of `ids`, and so goes the way of an earlier one. */
#define OXCCL_MOE_REUSE_ROUTING 8

/* A collective, for which all ranks give the same sizes. `experts` are those of all ranks, and a rank may dispatch
 * `maxTokens` at once. At most `maxRows` may arrive at one rank; 0 stands for all slots of all ranks. With an `inter`
 * of 0 there is only the exchange, and no oxcclMoeForward. */
ncclResult_t oxcclMoeCreate(oxcclMoe_t* moe, ncclComm_t comm, const oxcclMoeConfig_t* config);

/* It is local. Call it before ncclCommDestroy: until then the communicator is not freed, and its peers take the rank
 * for late. On a GPU it waits for all work there, unless the communicator has failed. NULL is ignored. */
ncclResult_t oxcclMoeDestroy(oxcclMoe_t moe);

/* The experts that `rank` holds, which may be none. */
ncclResult_t oxcclMoeExpertsOf(oxcclMoe_t moe, int rank, size_t* first, size_t* count);

/* The most rows that can arrive, and the size of a routing. */
ncclResult_t oxcclMoeSizes(oxcclMoe_t moe, size_t* maxRows, size_t* routingBytes);

/* The whole layer. It is oxcclExpertsRouted with ids among the experts of all ranks, and the weights of this rank's.
 * `flags` is 0 or OXCCL_MOE_FP8. */
ncclResult_t oxcclMoeForward(oxcclMoe_t moe, const void* gateUp, const void* down, const void* input,
                             const int64_t* ids, const float* routeWeights, void* output, size_t tokens, int flags,
                             oxcclStream_t stream);

/* A dispatch or a combine has two halves. The send waits for no rank, so other work can go between them. Its buffers
 * stay in use until the receive is done, and no other send may come first. */

/* Sends each token to the ranks that hold its experts, and notes the way in `routing`, which is the caller's memory and
 * aligned to 16 bytes. Any number of routings may be kept. `values` is [tokens, topk]. `inputScales` is NULL, or with
 * OXCCL_MOE_FP8 the [tokens, ceil(hidden / 128)] scales of an input that is e4m3 already. */
ncclResult_t oxcclMoeDispatchSend(oxcclMoe_t moe, const void* input, const float* inputScales, const int64_t* ids,
                                  const float* values, void* routing, size_t tokens, int flags, oxcclStream_t stream);

/* Between the halves, if wanted: waits for the ranks and writes only `offsets`, so that the rows can be allocated. */
ncclResult_t oxcclMoeDispatchCount(oxcclMoe_t moe, int32_t* offsets, oxcclStream_t stream);

/* Each slot that names one of this rank's experts gives a row. Rows are packed, and ordered by expert, source rank,
 * token and slot. `offsets` gets each local expert's first row, and then the number of rows; it may be NULL. If that is
 * more than `capacity`, the communicator fails. Tokens that travelled as fp8 stay so if there are `scales`, and are
 * else widened. */
ncclResult_t oxcclMoeDispatchRecv(oxcclMoe_t moe, void* rows, float* scales, float* values, int32_t* offsets,
                                  size_t capacity, oxcclStream_t stream);

/* Sends each of the `rows`, of which the buffer holds `capacity`, back to its token. There they are added in float, in
 * the order of the slots, each times its route weight or, with NULL, 1. `output` must not overlap `rows`. With values,
 * each row's one in `rowValues` goes to its slot in `values`, and a dropped slot gets 0. */
ncclResult_t oxcclMoeCombineSend(oxcclMoe_t moe, const void* routing, const void* rows, const float* rowValues,
                                 size_t capacity, const float* routeWeights, void* output, float* values, size_t tokens,
                                 int flags, oxcclStream_t stream);

ncclResult_t oxcclMoeCombineRecv(oxcclMoe_t moe, oxcclStream_t stream);

OXCCL_ALIAS(oxcclExpertsCreate) OXCCL_ALIAS(oxcclExpertsDestroy) OXCCL_ALIAS(oxcclExpertsRouted)
OXCCL_ALIAS(oxcclExpertsGrouped) OXCCL_ALIAS(oxcclExpertsCheck) OXCCL_ALIAS(oxcclMoeCreate)
OXCCL_ALIAS(oxcclMoeDestroy) OXCCL_ALIAS(oxcclMoeExpertsOf) OXCCL_ALIAS(oxcclMoeSizes) OXCCL_ALIAS(oxcclMoeForward)
OXCCL_ALIAS(oxcclMoeDispatchSend) OXCCL_ALIAS(oxcclMoeDispatchCount) OXCCL_ALIAS(oxcclMoeDispatchRecv)
OXCCL_ALIAS(oxcclMoeCombineSend) OXCCL_ALIAS(oxcclMoeCombineRecv)

#ifdef __cplusplus
}
#endif

#endif
