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

OXCCL_ALIAS(oxcclCommInitFromEnv) OXCCL_ALIAS(oxcclBarrier)

#ifdef __cplusplus
}
#endif

#endif
