/* NCCL's C interface, as oxccl implements it. nccl_device.h, rccl/rccl.h and oxccl.h add to it. */

#ifndef NCCL_H_
#define NCCL_H_

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
#define OXCCL_RTC 1
/* NVRTC and hipRTC have no system headers. These are the types that those would give. */
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
#ifdef __HIPCC_RTC__
typedef __SIZE_TYPE__ size_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
typedef long int64_t;
typedef unsigned long uint64_t;
#endif
#ifndef INT_MAX
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#endif
#else
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#endif

/* Programs written for NCCL count on this header for CUDA's. Define OXCCL_NO_CUDA_HEADERS to go without them. */
#if !defined(OXCCL_NO_CUDA_HEADERS) && !defined(OXCCL_FOR_HIP) && !defined(OXCCL_RTC) && defined(__has_include)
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

/* Streams and events are CUDA's, or HIP's for a program that came by way of rccl/rccl.h. */
#ifdef OXCCL_FOR_HIP
typedef hipStream_t oxcclStream_t;
typedef hipEvent_t oxcclEvent_t;
#else
#if !defined(OXCCL_HAS_CUDA_HEADERS) && !defined(CUDART_VERSION)
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif
typedef cudaStream_t oxcclStream_t;
typedef cudaEvent_t oxcclEvent_t;
#endif

/* Every function has a second name with a p in front, for a profiler that replaces the first. */
#ifdef __GNUC__
#define OXCCL_ALIAS(name) extern __typeof__(name) p##name;
#else
#define OXCCL_ALIAS(name)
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
  ncclInProgress = 7,         /* A call on a non-blocking communicator goes on: poll ncclCommGetAsyncError. */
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

/* Values from ncclNumOps up are made by ncclRedOpCreatePreMulSum. */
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

/* One rank's handle for a window. On a GPU, kernels take it too: see nccl_device.h. The host must not follow it. */
typedef struct ncclWindow_vidmem* ncclWindow_t;

/* Names a communicator before it exists. Whoever has it can join, so treat it as a secret. Use each id once. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

/* A struct that opens with a size, a magic number and a version must start from its initializer, which sets those
 * three. The library goes by them, so a program built with older headers keeps working. */

/* Options for a new communicator. Those with no comment tune mechanisms of NCCL's, and are ignored. */
typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* 0 or 1, the default. NCCL_COMM_BLOCKING overrides it. */
  int cgaClusterSize, minCTAs;
  int maxCTAs; /* The most blocks in a kernel. The least limit of any rank holds for all. */
  const char* netName;
  int splitShare, trafficClass;
  const char* commName;
  int collnetEnable;
  int CTAPolicy; /* With NCCL_CTA_POLICY_ZERO on any rank, the copy engines move the data of collectives. */
  int shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched, graphUsageMode;
  int numRmaCtx; /* At most 4, which every communicator has. */
  int maxP2pPeers, graphStreamOrdering, launchOrderImplicit;
  int numRmaSig; /* At most 32, which every context has. */
  int rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

typedef enum {
  ncclHostCftDefault = INT_MIN,
  ncclHostCftEnable = 1,
  ncclHostCftDisable = 2,
  ncclHostCftFallback = 3
} ncclHostCftMode_t;

typedef enum {
  ncclNvlsHostModeDefault = INT_MIN,
  ncclNvlsHostModeEnable = 0,
  ncclNvlsHostModeDisableTransport = 1,
  ncclNvlsHostModeDisableSymmetricMultimem = 2,
  ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT -1.0f

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Leaves every option unset. */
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

/* A list of options for other vendors' libraries. */
typedef struct ncclConfigExt {
  struct ncclConfigExt* next;
  struct {
    int vendorId, optionId;
  } key;
  union {
    int i;
    const char* s;
    void* raw;
  } val;
} ncclConfigExt_t;

/* Options for one collective, alike on all ranks. Those with no comment are ignored. */
typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  ncclConfigExt_t* ext;
  int minCTAs;
  int maxCTAs; /* The most blocks in this call's kernel. */
  int nvlsCTAs, cgaClusterSize;
  /* oxccl has none of NCCL's algorithms, so it honours only a list of those to avoid, such as "^ring,tree". With symk
   * in that list, the buffers count as outside all windows. */
  const char* algSelection;
  int forceAlgSelection; /* With 1, the default, any other selection is refused. With 0 it is ignored. */
  int CTAPolicy;         /* NCCL_CTA_POLICY_ZERO has the copy engines move this call's data. */
  uint64_t userProfilerTag;
  oxcclEvent_t launchCompletionEvent; /* Unless NULL, it is recorded on the stream after the call, or its group. */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                              \
  {                                                              \
    sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
    NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN,                    \
    NULL, 1, INT_MIN, 0, NULL                                    \
  }

/* NVRTC refuses the host's functions. */
#ifndef OXCCL_RTC

/* ---- The library ---- */

/* Gives the library's NCCL_VERSION_CODE. */
ncclResult_t ncclGetVersion(int* version);

/* A few words on what a code means. */
const char* ncclGetErrorString(ncclResult_t result);

/* If comm has failed, the first cause. With any other argument, NULL included, the message of the process's latest
 * error, which is empty before the first. The string never changes and is never freed. */
const char* ncclGetLastError(ncclComm_t comm);

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char* psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER \
  { sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, NULL }

/* Succeeds for NCCL_ENCRYPTION_MODE_NONE. A key is refused: data always crosses the network in the clear. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);

/* ---- Creating communicators ----
 *
 * A rank uses the calling thread's current GPU, or the CPU if the machine has none; OXCCL_DEVICE overrides that. Any
 * number of ranks may share a GPU. A failure leaves the handle NULL. Inside a group the handle is written at once but
 * works only after ncclGroupEnd, which sets it back to NULL on failure: keep the variable alive until then.
 *
 * On a non-blocking communicator, set-up with a config, splitting, shrinking, growing, suspending, resuming and
 * finalizing return ncclInProgress and go on in the background, and so does the end of a group of them. Until
 * ncclCommGetAsyncError gives something else, the communicator can be aborted or revoked, but using it is
 * ncclInvalidArgument. The handle is written before the return and outlasts a later failure, so it must then be aborted
 * or destroyed. */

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

#define NCCL_SPLIT_NOCOLOR (-1)

/* All ranks of comm call it, and those of one color get a new communicator, ordered by key and then by their old ranks.
 * NCCL_SPLIT_NOCOLOR gives NULL. A NULL config stands for comm's. If comm is non-blocking, both are in progress. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config);

/* ---- Pausing and ending communicators ---- */

#define NCCL_SUSPEND_MEM 1

/* All ranks call it, to give most of the communicator's memory back. Until they all resume, calls that move data are
 * refused, and no graph may be replayed. With flags 0 it does nothing. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

/* Waits for the calls queued so far, and returns the communicator's failure if it has one. NULL is allowed. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Waits for queued calls, though never for a rank that has ended, and frees comm. NULL is allowed. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Gives up on all of comm's calls and frees it, from any thread and with no help from other ranks. A call that is
 * blocked on comm returns ncclRemoteError, and so do those of other ranks that need this one. NULL is allowed. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* ---- Going on after a failure ----
 *
 * These work on a communicator that has failed. A new communicator's handle and config are treated as in
 * ncclCommSplit, and the old one must still be destroyed. oxcclCommLostRanks, in oxccl.h, says whom to exclude. */

#define NCCL_REVOKE_DEFAULT 0

/* Gives up on all of comm's calls as ncclCommAbort does, at once even inside a group, but keeps comm, which can still
 * be shrunk, grown, split and destroyed. Calls that move data then return its first failure, or else ncclInvalidUsage,
 * but ncclCommGetAsyncError gives ncclSuccess. Finalizing it or revoking it again is ncclInvalidArgument. NULL is
 * allowed. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1

/* Makes a communicator of all ranks but those listed, in the same order. Those ranks call it, with the same list of at
 * least one rank in any order, and need nothing of the others. It first waits for this rank's queued calls, or with
 * NCCL_SHRINK_ABORT gives them up as ncclCommRevoke does. After an error, comm can be shrunk again. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount, ncclComm_t* newcomm,
                            ncclConfig_t* config, int shrinkFlags);

/* Makes the id for comm's next grow. One rank calls it, and passes the id to the newcomers. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId);

/* Makes a communicator of nRanks ranks, in which those of comm keep their numbers. They all call it with rank -1, and
 * their uniqueId may be NULL. Each newcomer passes a NULL comm, the id, and one of the numbers that follow. If newcomm
 * is non-blocking it alone is in progress, and comm can be used meanwhile. After an error, make another id. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank, ncclComm_t* newcomm,
                          ncclConfig_t* config);

/* ---- Asking a communicator ---- */

/* The number of ranks. */
ncclResult_t ncclCommCount(const ncclComm_t comm, int* count);

/* This rank. */
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);

/* The number of this rank's GPU, or -1 for the CPU. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);

/* The code of comm's first failure, ncclInProgress or ncclSuccess. A queued call that fails is reported here, and holds
 * its stream until comm is aborted or destroyed. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);

typedef enum {
  ncclStatGpuMemSuspend = 0,   /* The bytes that suspending gives back. */
  ncclStatGpuMemSuspended = 1, /* 1 while it is suspended, else 0. */
  ncclStatGpuMemPersist = 2,   /* The bytes that suspending keeps. */
  ncclStatGpuMemTotal = 3      /* Both together. */
} ncclCommMemStat_t;

/* One figure about the memory that this rank holds on its GPU, or on the host if it has none. */
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* ---- Memory ---- */

/* Memory that can be part of a window, on the device that a new rank would use. A size of 0 gives NULL. */
ncclResult_t ncclMemAlloc(void** ptr, size_t size);

/* NULL is allowed. Memory that is still in a window lasts until that goes. */
ncclResult_t ncclMemFree(void* ptr);

/* Hints that a buffer will be used often, which changes nothing in oxccl. Deregistering NULL is allowed. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buff, size_t size, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);

#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1  /* Collectives reach buffers in the window directly. Alike on all ranks. */
#define NCCL_WIN_STRICT_ORDERING 2 /* Changes nothing. */
#define NCCL_WIN_GIN_ONLY 4        /* Accepted, and changes nothing. */
#define NCCL_WIN_CFT_COUNTED 8     /* Not built. */
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

/* All ranks call it, each with a buffer within memory from ncclMemAlloc, to make a window that they all map. *win is
 * written as a new communicator's handle is. A non-blocking communicator is left in progress, though the result is
 * ncclSuccess. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win, int winFlags);

/* Ends this rank's use of a window, without waiting for other ranks. NULL is allowed, and so is a failed comm. */
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);

/* The buffer that this rank registered. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr);

/* ---- Operators ---- */

typedef enum {
  ncclScalarDevice = 0,       /* Read each time that a call runs, from the kind of memory that its data is in. */
  ncclScalarHostImmediate = 1 /* Read at once, from host memory. */
} ncclScalarResidence_t;

/* Makes a sum that first multiplies this rank's input by *scalar. It works on this comm and datatype alone. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);

/* Calls that have taken op are not affected, even if they are deferred or queued. */
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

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
                           ncclComm_t comm, oxcclStream_t stream);

/* sendbuff has a part of recvcount elements for each rank, and rank r gets the reduction of the r-th parts. recvbuff
 * may be this rank's part of sendbuff. */
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, oxcclStream_t stream);

/* recvbuff has a part of sendcount elements for each rank, and the r-th gets rank r's sendbuff. sendbuff may be this
 * rank's part of recvbuff. */
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, oxcclStream_t stream);

/* Every rank gets the root's sendbuff. The two buffers may be the same. */
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, oxcclStream_t stream);

/* ncclBroadcast with one buffer. */
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       oxcclStream_t stream);

/* The root gets the reduction of all ranks' sendbuff. The two buffers may be the same. */
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, oxcclStream_t stream);

/* Both buffers have a part of count elements for each rank. This rank's r-th part goes to rank r. The two buffers may
 * be the same. */
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          oxcclStream_t stream);

/* ncclAllGather for the root alone. */
ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, oxcclStream_t stream);

/* The root's sendbuff has a part of count elements for each rank, and rank r gets the r-th. The root's recvbuff may be
 * its own part. */
ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                         ncclComm_t comm, oxcclStream_t stream);

/* The same calls with options. config may be NULL. */
ncclResult_t ncclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                                     ncclRedOp_t op, ncclComm_t comm, oxcclStream_t stream,
                                     const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                                 ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                                 ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                              ncclRedOp_t op, int root, ncclComm_t comm, oxcclStream_t stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                                ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                              ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                               ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config);

/* ---- Sends and receives ----
 *
 * Between two ranks the n-th send goes to the n-th receive, even if it is empty, and their bytes must be equal. Either
 * may wait for the other, so make those that depend on each other in one group, as a send to oneself and its receive
 * must be. Memory and streams are treated as in collectives. */

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      oxcclStream_t stream);
ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      oxcclStream_t stream);

/* ---- One-sided calls ----
 *
 * Signals are counted apart for each peer, ctx (0 to 3) and sigIdx (0 to 31). flags must be 0. */

/* Writes to peer's part of a window, peerWinOffset bytes in, and then signals peer, which takes no part. */
ncclResult_t ncclPutSignal(const void* localbuff, size_t count, ncclDataType_t datatype, int peer, ncclWindow_t peerWin,
                           size_t peerWinOffset, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
                           oxcclStream_t stream);

/* The signal alone. */
ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm, oxcclStream_t stream);

/* opCnt more signals, at least 1, from one peer. */
typedef struct {
  int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;

/* Waits for all the signals, after which what was put before them can be read. On a GPU it is the stream that waits. */
ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t* signalDescs, ncclComm_t comm, oxcclStream_t stream);

/* ---- Groups ----
 *
 * Between a start and its end, a thread's calls that involve other ranks are only checked. The outermost ncclGroupEnd
 * makes them together, so that one thread can drive several ranks. If any was refused it makes none, and returns the
 * first refusal. Blocking and non-blocking communicators cannot share a group. */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime; /* In microseconds. */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }

/* Ends a group as ncclGroupEnd does, but makes none of its calls, and estimates their time from a rough model. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo);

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

OXCCL_ALIAS(ncclGetVersion) OXCCL_ALIAS(ncclGetErrorString) OXCCL_ALIAS(ncclGetLastError) OXCCL_ALIAS(ncclSetEncryption)
OXCCL_ALIAS(ncclGetUniqueId) OXCCL_ALIAS(ncclCommInitRank) OXCCL_ALIAS(ncclCommInitRankConfig)
OXCCL_ALIAS(ncclCommInitRankScalable) OXCCL_ALIAS(ncclCommInitAll) OXCCL_ALIAS(ncclCommSplit)
OXCCL_ALIAS(ncclCommSuspend) OXCCL_ALIAS(ncclCommResume) OXCCL_ALIAS(ncclCommFinalize) OXCCL_ALIAS(ncclCommDestroy)
OXCCL_ALIAS(ncclCommAbort) OXCCL_ALIAS(ncclCommCount) OXCCL_ALIAS(ncclCommUserRank) OXCCL_ALIAS(ncclCommCuDevice)
OXCCL_ALIAS(ncclCommGetAsyncError) OXCCL_ALIAS(ncclCommMemStats) OXCCL_ALIAS(ncclMemAlloc) OXCCL_ALIAS(ncclMemFree)
OXCCL_ALIAS(ncclCommRegister) OXCCL_ALIAS(ncclCommDeregister) OXCCL_ALIAS(ncclCommWindowRegister)
OXCCL_ALIAS(ncclCommWindowDeregister) OXCCL_ALIAS(ncclWinGetUserPtr) OXCCL_ALIAS(ncclRedOpCreatePreMulSum)
OXCCL_ALIAS(ncclRedOpDestroy) OXCCL_ALIAS(ncclAllReduce) OXCCL_ALIAS(ncclReduceScatter) OXCCL_ALIAS(ncclAllGather)
OXCCL_ALIAS(ncclBroadcast) OXCCL_ALIAS(ncclBcast) OXCCL_ALIAS(ncclReduce) OXCCL_ALIAS(ncclAlltoAll)
OXCCL_ALIAS(ncclGather) OXCCL_ALIAS(ncclScatter) OXCCL_ALIAS(ncclAllReduceConfig) OXCCL_ALIAS(ncclReduceScatterConfig)
OXCCL_ALIAS(ncclAllGatherConfig) OXCCL_ALIAS(ncclBroadcastConfig) OXCCL_ALIAS(ncclReduceConfig)
OXCCL_ALIAS(ncclAlltoAllConfig) OXCCL_ALIAS(ncclGatherConfig) OXCCL_ALIAS(ncclScatterConfig) OXCCL_ALIAS(ncclSend)
OXCCL_ALIAS(ncclRecv) OXCCL_ALIAS(ncclPutSignal) OXCCL_ALIAS(ncclSignal) OXCCL_ALIAS(ncclWaitSignal)
OXCCL_ALIAS(ncclGroupStart) OXCCL_ALIAS(ncclGroupEnd) OXCCL_ALIAS(ncclGroupSimulateEnd) OXCCL_ALIAS(ncclParamBind)
OXCCL_ALIAS(ncclParamGetI8) OXCCL_ALIAS(ncclParamGetI16) OXCCL_ALIAS(ncclParamGetI32) OXCCL_ALIAS(ncclParamGetI64)
OXCCL_ALIAS(ncclParamGetU8) OXCCL_ALIAS(ncclParamGetU16) OXCCL_ALIAS(ncclParamGetU32) OXCCL_ALIAS(ncclParamGetU64)
OXCCL_ALIAS(ncclParamGetStr) OXCCL_ALIAS(ncclParamGet) OXCCL_ALIAS(ncclParamGetParameter)
OXCCL_ALIAS(ncclParamGetAllParameterKeys) OXCCL_ALIAS(ncclParamDumpAll) OXCCL_ALIAS(ncclResetDebugInit)
OXCCL_ALIAS(ncclResetDebugInitInternal) OXCCL_ALIAS(ncclCommShrink) OXCCL_ALIAS(ncclCommGrow)
OXCCL_ALIAS(ncclCommGetUniqueId) OXCCL_ALIAS(ncclCommRevoke)

#endif

#ifdef __cplusplus
}
#endif

#endif
