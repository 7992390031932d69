/* The part of NCCL's C interface that oxccl implements. oxccl.h adds to it; docs/compatibility.md lists the rest. */

#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Programs written for NCCL count on this header for CUDA's. Define OXCCL_NO_CUDA_HEADERS to go without them. */
#if !defined(OXCCL_NO_CUDA_HEADERS) && defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#define OXCCL_HAS_CUDA_HEADERS 1
/* From CUDA 12 on, the narrow floats need a header that partial installations lack. */
#if defined(__cplusplus) && __has_include(<cuda_bf16.h>) && (CUDART_VERSION < 12000 || __has_include(<nv/target>))
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#if CUDART_VERSION >= 11080
#include <cuda_fp8.h>
#endif
#endif
#endif
#endif

#if !defined(OXCCL_HAS_CUDA_HEADERS) && !defined(CUDART_VERSION)
typedef struct CUstream_st* cudaStream_t;
#endif

/* The NCCL release whose ABI this is. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23207

/* A release's code. Up to 2.8 the minor number took one digit. */
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Types ---- */

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1, /* The GPU driver or the kernel compiler refused something. */
  ncclSystemError = 2,        /* The operating system refused something. */
  ncclInternalError = 3,      /* A bug in oxccl. */
  ncclInvalidArgument = 4,    /* Nothing happened, and the communicator is still usable. */
  ncclInvalidUsage = 5,       /* Ranks disagree about a call, a setting is wrong, or the function is not built. */
  ncclRemoteError = 6,        /* A rank has ended, failed, aborted or outlasted OXCCL_TIMEOUT. */
  ncclInProgress = 7,         /* Never returned. */
  ncclTimeout = 8,            /* Never returned. */
  ncclNumResults = 9
} ncclResult_t;

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12,

  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

/* One rank's membership of a set of ranks. It is not an address, and one that is stale or made up is refused. */
typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

/* Names a communicator before it exists. Whoever has it can join, so treat it as a secret. Use each id once. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

/* Options for a new communicator. Start from NCCL_CONFIG_INITIALIZER. */
typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* 0 or 1. Either way a call has done its work on the host when it returns. */

  /* These tune mechanisms of NCCL's, and are ignored. */
  int cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare, trafficClass;
  const char* commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer;
  int nvlinkCentricSched, graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering;
  int launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Leaves every option unset. The rows follow the struct's. */
#define NCCL_CONFIG_INITIALIZER                                   \
  {                                                               \
    sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE,      \
    INT_MIN,                                                      \
    INT_MIN, INT_MIN, INT_MIN,                                    \
    NULL,                                                         \
    INT_MIN, INT_MIN,                                             \
    NULL,                                                         \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,                  \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,                  \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN                   \
  }

/* ---- The library ---- */

/* Gives the library's NCCL_VERSION_CODE. */
ncclResult_t ncclGetVersion(int* version);

/* A few words on what a code means. */
const char* ncclGetErrorString(ncclResult_t result);

/* If comm has failed, the first cause. With any other argument, NULL included, the message of the process's latest
 * error, which is empty before the first. The string never changes and is never freed. */
const char* ncclGetLastError(ncclComm_t comm);

/* ---- Creating communicators ----
 *
 * A rank uses the calling thread's current GPU, or the CPU if the machine has none; OXCCL_DEVICE overrides that. Any
 * number of ranks may share a GPU. A failure leaves the handle NULL. Inside a group the handle is written at once but
 * works only after ncclGroupEnd, which sets it back to NULL on failure: keep the variable alive until then. */

/* Makes an id, for the program to pass to every rank. An unused one needs no cleaning up. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId);

/* Becomes one of nranks ranks, counted from 0, and waits for the others. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank);

/* The same with options. config may be NULL. */
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config);

/* The same with 1 to nranks ids, which every rank lists in the same order. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId, ncclUniqueId* commIds,
                                      ncclConfig_t* config);

/* Fills comm[0] to comm[ndev - 1] with all ranks of one communicator. Rank i uses GPU devlist[i]; if devlist is NULL
 * the GPUs are dealt out in turn. */
ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist);

/* ---- Ending communicators ---- */

/* Waits for the calls queued so far, and returns the communicator's failure if it has one. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Waits for queued calls, though never for a rank that has ended, and frees comm. NULL is allowed. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Gives up on all of comm's calls and frees it, from any thread and with no help from other ranks. A call that is
 * blocked on comm returns ncclRemoteError, and so do those of other ranks that need this one. NULL is allowed. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* ---- Asking a communicator ---- */

/* The number of ranks. */
ncclResult_t ncclCommCount(const ncclComm_t comm, int* count);

/* This rank. */
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);

/* The number of this rank's GPU, or -1 for the CPU. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);

/* The code of comm's first failure, or ncclSuccess. A queued call that fails is reported here, and holds its stream
 * until comm is aborted or destroyed. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);

/* Hints that a buffer will be used often. oxccl does nothing with the hint, and gives a NULL handle. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buff, size_t size, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);

/* ---- Collectives ----
 *
 * All ranks make the same calls in the same order, and get an error if they do not. Counts are in elements. A call
 * with a count of 0 does nothing, and a buffer that a rank does not use may be NULL.
 *
 * Ordinary host memory takes a NULL stream, and the call has finished when it returns, or when its group ends. On a GPU
 * communicator, a call on device, pinned or managed memory is queued on its stream, and can be captured in a graph.
 * Buffers and stream must stay valid until the call is done. */

/* Every rank gets the reduction of all ranks' sendbuff. The two buffers may be the same. */
ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream);

/* sendbuff has a part of recvcount elements for each rank, and rank r gets the reduction of the r-th parts. recvbuff
 * may be this rank's part of sendbuff. */
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* recvbuff has a part of sendcount elements for each rank, and the r-th gets rank r's sendbuff. sendbuff may be this
 * rank's part of recvbuff. */
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream);

/* Every rank gets the root's sendbuff. The two buffers may be the same. */
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream);

/* ncclBroadcast with one buffer. */
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream);

/* The root gets the reduction of all ranks' sendbuff. The two buffers may be the same. */
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream);

/* ---- Groups ----
 *
 * Between these two, a thread's collectives, inits and finalizes are only checked. The outermost ncclGroupEnd makes
 * them together, so that one thread can drive several ranks. If any was refused it makes none, and returns the first
 * refusal. */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* ---- Settings ----
 *
 * These read the settings that a communicator made now would have. A key is a variable's name, such as "NCCL_DEBUG";
 * one that has no effect in oxccl is ncclInvalidArgument. While any setting has a bad value, reading one is
 * ncclInvalidUsage. Handles, strings and tables belong to the library, and last as long as the process. */

typedef struct ncclParamHandle* ncclParamHandle_t;

ncclResult_t ncclParamBind(ncclParamHandle_t* out, const char* key);

/* Each takes only a setting of exactly its type. Counts and switches are int32_t, and INT_MIN if they have no value.
 * Lists of levels are uint32_t masks, and that of subsystems a uint64_t. NCCL_DEBUG is an enum, for ncclParamGet. All
 * others are strings, which are empty if they have no value. */
ncclResult_t ncclParamGetI8(ncclParamHandle_t h, int8_t* out);
ncclResult_t ncclParamGetI16(ncclParamHandle_t h, int16_t* out);
ncclResult_t ncclParamGetI32(ncclParamHandle_t h, int32_t* out);
ncclResult_t ncclParamGetI64(ncclParamHandle_t h, int64_t* out);
ncclResult_t ncclParamGetU8(ncclParamHandle_t h, uint8_t* out);
ncclResult_t ncclParamGetU16(ncclParamHandle_t h, uint16_t* out);
ncclResult_t ncclParamGetU32(ncclParamHandle_t h, uint32_t* out);
ncclResult_t ncclParamGetU64(ncclParamHandle_t h, uint64_t* out);
ncclResult_t ncclParamGetStr(ncclParamHandle_t h, const char** out);

/* Copies the *len bytes of any setting, a string's final zero included, if maxLen is enough for them. */
ncclResult_t ncclParamGet(ncclParamHandle_t h, void* out, int maxLen, int* len);

/* Any setting as text, and the length of that. */
ncclResult_t ncclParamGetParameter(const char* key, const char** value, int* valueLen);

/* Every key, sorted. */
ncclResult_t ncclParamGetAllParameterKeys(const char*** table, int* tableLen);

/* Prints each setting, its value and its source to standard output. */
void ncclParamDumpAll(void);

/* Both read nccl.conf again, and apply the log's settings at once. */
void ncclResetDebugInit(void);
void ncclResetDebugInitInternal(void);

#ifdef __cplusplus
}
#endif

#endif
