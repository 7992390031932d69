/* What oxccl adds to NCCL's C interface. These calls are in libnccl.so too. */

#ifndef OXCCL_H_
#define OXCCL_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Joins the other processes that `oxccl run`, torchrun, mpirun or srun started, with each machine's GPUs dealt out to
 * them in turn. Each call makes another communicator of them all. It waits for them even inside a group. A failure
 * leaves *comm NULL. */
ncclResult_t oxcclCommInitFromEnv(ncclComm_t* comm);

/* A collective that no rank passes until all have come. On the CPU it takes a NULL stream and holds the caller; on a
 * GPU it holds the stream. */
ncclResult_t oxcclBarrier(ncclComm_t comm, oxcclStream_t stream);

/* Sums all ranks' `input`, which has `tokens` rows of `hidden` elements, adds `residual`, writes that to `residualOut`,
 * and gives every rank the RMSNorm of each row, times `weight`, in `output`. It is a collective like ncclAllReduce.
 *
 * `datatype` is ncclFloat, ncclHalf or ncclBfloat16, and `outputType` the same or an fp8 type. An fp8 output is first
 * divided by *scale, which is in the buffers' kind of memory. `residual`, `residualOut` and `scale` may be NULL, but an
 * fp8 output needs a `residualOut`. Either output may be the input or the residual, if it has their type. All ranks
 * must pass the same values in `residual`, `weight` and `scale`. */
ncclResult_t oxcclAllReduceRmsNorm(const void* input, void* output, const void* residual, void* residualOut,
                                   const void* weight, const float* scale, size_t tokens, size_t hidden, float epsilon,
                                   ncclDataType_t datatype, ncclDataType_t outputType, ncclComm_t comm,
                                   oxcclStream_t stream);

/* Writes the ranks of comm that are lost to `ranks`, in ascending order, and their number to *count. `ranks` has room
 * for `capacity` of them, which must be at least the number of ranks less one. All other ranks call it and get the same
 * list, for ncclCommShrink. It waits for them even inside a group or on a non-blocking communicator.
 *
 * A rank is lost once its process has ended, its host has gone silent, or it has aborted or destroyed comm. One that is
 * only late or stopped is waited for, and is lost once OXCCL_TIMEOUT has passed, if that is set. */
ncclResult_t oxcclCommLostRanks(ncclComm_t comm, int* ranks, int capacity, int* count);

OXCCL_ALIAS(oxcclCommInitFromEnv) OXCCL_ALIAS(oxcclBarrier) OXCCL_ALIAS(oxcclAllReduceRmsNorm)
OXCCL_ALIAS(oxcclCommLostRanks)

#ifdef __cplusplus
}
#endif

#endif
