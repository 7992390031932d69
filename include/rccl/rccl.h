/* RCCL's C interface: all of nccl.h with HIP's streams, and what RCCL adds. librccl.so is a link to libnccl.so. */

#ifndef OXCCL_RCCL_H_
#define OXCCL_RCCL_H_

/* Programs written for RCCL count on this header for HIP's, which compile only once a platform is chosen. Define
 * OXCCL_NO_HIP_HEADERS to go without them. */
#if !defined(OXCCL_NO_HIP_HEADERS) && (defined(__HIP_PLATFORM_AMD__) || defined(__HIP__)) && defined(__has_include)
#if __has_include(<hip/hip_runtime.h>)
#include <hip/hip_runtime.h>
#if defined(__cplusplus) && __has_include(<hip/hip_fp16.h>)
#include <hip/hip_fp16.h>
#endif
#endif
#endif

#ifndef HIP_VERSION
typedef struct ihipStream_t* hipStream_t;
typedef struct ihipEvent_t* hipEvent_t;
#endif

#define OXCCL_FOR_HIP 1
#include "../nccl.h"

/* By these, programs tell what their RCCL has. */
#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1
#define RCCL_ALLREDUCE_WITH_BIAS 1
#define RCCL_SUSPEND_RESUME 1

#ifdef __cplusplus
extern "C" {
#endif

/* Sends rank r sendcounts[r] elements from sdispls[r] elements into sendbuff, and receives recvcounts[r] from it at
 * rdispls[r] in recvbuff. It is one group of sends and receives, and their rules apply. */
ncclResult_t ncclAlltoAllv(const void* sendbuff, const size_t sendcounts[], const size_t sdispls[], void* recvbuff,
                           const size_t recvcounts[], const size_t rdispls[], ncclDataType_t datatype, ncclComm_t comm,
                           oxcclStream_t stream);

/* Older spellings of ncclAlltoAll and ncclAlltoAllv. */
ncclResult_t ncclAllToAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          oxcclStream_t stream);
ncclResult_t ncclAllToAllv(const void* sendbuff, const size_t sendcounts[], const size_t sdispls[], void* recvbuff,
                           const size_t recvcounts[], const size_t rdispls[], ncclDataType_t datatype, ncclComm_t comm,
                           oxcclStream_t stream);

/* ncclAllReduce, with this rank's count elements at acc added to its result before that is rounded. */
ncclResult_t ncclAllReduceWithBias(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                   ncclRedOp_t op, ncclComm_t comm, oxcclStream_t stream, const void* acc);

/* How a collective would travel, without making it. The buffers may be NULL.
 *
 * coll is 0 for broadcast, 1 reduce, 2 all-gather, 3 reduce-scatter, 4 all-reduce, 8 all-to-all, 9 scatter or 10
 * gather. algo gets one of oxccl's own numbers, which start at 100. protocol gets 0 if the data carries its own flags,
 * else 2. maxChannels gets the blocks in the kernel, or 0 if there is none. */
ncclResult_t rcclGetCollImplInfo(ncclComm_t comm, int coll, uint64_t count, ncclDataType_t dataType, ncclRedOp_t op,
                                 const void* sendbuff, void* recvbuff, int graphCapturing, int* algo, int* protocol,
                                 int* maxChannels);

/* The name of such an algo. The string is never freed. */
ncclResult_t rcclGetAlgoName(int algo, const char** algoName);

OXCCL_ALIAS(ncclAlltoAllv) OXCCL_ALIAS(ncclAllToAll) OXCCL_ALIAS(ncclAllToAllv) OXCCL_ALIAS(ncclAllReduceWithBias)
OXCCL_ALIAS(rcclGetCollImplInfo) OXCCL_ALIAS(rcclGetAlgoName)

#ifdef __cplusplus
}

#ifndef __HIPCC_RTC__
extern "C++" {
#include <string>
#include <unordered_map>

/* As in RCCL, map is left as it is. oxccl's record of a communicator's calls is its flight recorder. */
#define NCCL_COMM_DUMP
ncclResult_t ncclCommDump(ncclComm_t comm, std::unordered_map<std::string, std::string>& map);
}
#endif
#endif

#endif
