/* The host's half of the device API. */

#ifndef OXCCL_NCCL_DEVICE_HOST_H_
#define OXCCL_NCCL_DEVICE_HOST_H_

#include "nccl_device/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Properties ---- */

typedef enum {
  NCCL_GIN_TYPE_NONE = 0,
  NCCL_GIN_TYPE_PROXY = 2,
  NCCL_GIN_TYPE_GDAKI = 3,
  NCCL_GIN_TYPE_GPI = 4,
  NCCL_GIN_TYPE_EFA_GDA = 5
} ncclGinType_t;

typedef enum {
  NCCL_GIN_CONNECTION_NONE = 0,
  NCCL_GIN_CONNECTION_FULL = 1,
  NCCL_GIN_CONNECTION_RAIL = 2,
  NCCL_GIN_CONNECTION_CUSTOM_STRIDE = 3,
  NCCL_GIN_CONNECTION_CUSTOM_ARRAY = 4
} ncclGinConnectionType_t;

/* What a communicator is and can do. The fields for CFT are given 0. */
typedef struct ncclCommProperties {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int rank, nRanks, cudaDev; /* As from ncclCommUserRank, ncclCommCount and ncclCommCuDevice. */
  int nvmlDev;               /* -1, since oxccl does not use NVML. */
  bool deviceApiSupport;     /* All ranks are on GPUs, and the caller was compiled against these headers. */
  bool multimemSupport;      /* The GPUs of every LSA team can multicast to each other. */
  ncclGinType_t ginType;
  int nLsaTeams;       /* The size of ncclTeamRail. */
  bool hostRmaSupport; /* Whether ncclPutSignal works. */
  ncclGinType_t railedGinType;
  uint64_t commHash; /* The same on all ranks, and tells this communicator from others. */
  int ginMinStride;
  ncclGinConnectionType_t ginConnectionType;
  bool ginSupport[64];
  size_t devCommRuntimeVersionSize;
  bool cftSupport, cftMulticastSupport, cftCountedSupport;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER                                   \
  {                                                                        \
    sizeof(ncclCommProperties_t), OXCCL_DEVICE_MAGIC, NCCL_VERSION_CODE,   \
    0, 0, 0, 0, false, false, NCCL_GIN_TYPE_NONE, 0, false,                \
    NCCL_GIN_TYPE_NONE, 0, 0, NCCL_GIN_CONNECTION_NONE, {false}, 0,        \
    false, false, false                                                    \
  }

/* A props that is not set up, or is from newer headers than the library, is ncclInvalidUsage. */
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* props);

/* ---- Teams ----
 *
 * Given a bad comm, these return a team of no ranks, or -1. */

/* All ranks. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);

/* The ranks whose windows this one can load from and store to. */
ncclTeam_t ncclTeamLsa(ncclComm_t comm);

/* The ranks that have this one's place in their own such teams. */
ncclTeam_t ncclTeamRail(ncclComm_t comm);

/* The number that a rank of team has in ncclTeamWorld, or in ncclTeamLsa. */
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

/* ---- Device communicators ---- */

/* Memory, signals or counters that a device communicator is to have. The outputs may be null. */
typedef struct ncclDevResourceRequirements {
  struct ncclDevResourceRequirements* next;
  size_t bufferSize, bufferAlign; /* The memory starts as zeros. It is aligned to at least 128 bytes. */
  ncclDevResourceHandle_t* outBufferHandle;
  int ginSignalCount, ginCounterCount;
  ncclGinSignal_t* outGinSignalStart;
  ncclGinCounter_t* outGinCounterStart;
} ncclDevResourceRequirements_t;

/* Asks for multimem in a team, which must be a part of the LSA team. */
typedef struct ncclTeamRequirements {
  struct ncclTeamRequirements* next;
  ncclTeam_t team;
  bool multimem;
  ncclMultimemHandle_t* outMultimemHandle;
} ncclTeamRequirements_t;

/* Start from NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER. All ranks must ask for the same. */
typedef struct ncclDevCommRequirements {
  size_t size;
  unsigned int magic;
  unsigned int version;
  ncclDevResourceRequirements_t* resourceRequirementsList;
  ncclTeamRequirements_t* teamRequirementsList;
  bool lsaMultimem;
  int barrierCount, lsaBarrierCount, railGinBarrierCount;
  int lsaLLA2ABlockCount, lsaLLA2ASlotCount; /* Ignored, as in NCCL: use ncclLLA2ACreateRequirement. */
  bool ginForceEnable;
  int ginContextCount, ginSignalCount, ginCounterCount;
  ncclGinConnectionType_t ginConnectionType;
  bool ginExclusiveContexts;
  int ginQueueDepth, ginTrafficClass, worldGinBarrierCount;
  bool ginStrongSignalsRequired, ginVaSignalsRequired;
  int ginCustomStride;
  ncclGinType_t ginType;
  bool useRuntimeVersion;
  int cftCaps, cftBarrierCount;
  int* ginCustomArray;
  int ginCustomArrayCount;
} ncclDevCommRequirements_t;

#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER                                \
  {                                                                           \
    sizeof(ncclDevCommRequirements_t), OXCCL_DEVICE_MAGIC, NCCL_VERSION_CODE, \
    NULL, NULL, false, 0, 0, 0, 0, 0,                                         \
    false, 4, 0, 0, NCCL_GIN_CONNECTION_NONE, false, 0, INT_MIN, 0,           \
    true, true, 1, NCCL_GIN_TYPE_NONE, false, 0, 0, NULL, 0                   \
  }

/* Every rank calls it. In a group, or on a non-blocking communicator, reqs and its lists are read at once, and the
 * outputs are written when the call has finished. A reqs from other headers than these is ncclInvalidUsage. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t* reqs, ncclDevComm_t* outDevComm);

/* This rank's kernels that use it must have ended. It waits for no other rank, but with GIN it first sends what they
 * have put, which a stopped peer can hold up. The communicator's end does it too. */
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t* devComm);

/* Each fills in outReq, for resourceRequirementsList. ncclDevCommCreate then completes outHandle. */
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int nBarriers, ncclLsaBarrierHandle_t* outHandle,
                                             ncclDevResourceRequirements_t* outReq);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int nBarriers,
                                             ncclGinBarrierHandle_t* outHandle, ncclDevResourceRequirements_t* outReq);
ncclResult_t ncclLLA2ACreateRequirement(int nBlocks, int nSlots, ncclLLA2AHandle_t* outHandle,
                                        ncclDevResourceRequirements_t* outReq);

/* The nSlots that an ncclLLA2ASession needs for maxElts values of up to maxEltSize bytes. */
int ncclLLA2ACalcSlots(int maxElts, int maxEltSize);

/* ---- Addresses in windows, for kernels that do not include this header ---- */

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void** outPtr);

/* Gives null for a peer outside the LSA team. */
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void** outPtr);

/* Gives null unless a device communicator has asked for lsaMultimem. */
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void** outPtr);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                          void** outPtr);

/* ---- Not built ----
 *
 * These are declared so that a program which asks for the properties first still compiles. They write nothing, and
 * return ncclInvalidUsage or a team of no ranks. */

typedef struct ncclGinOutboxHandle ncclGinOutboxHandle_t;
typedef struct ncclGinInboxA2AHandle ncclGinInboxA2AHandle_t;
typedef uint32_t ncclCftLeId;
typedef int ncclCftTeamMode_t;

ncclTeam_t ncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode);
ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm);
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int peerCft, ncclTeam_t cftTeam,
                                    ncclCftLeId* leId, size_t* leOffset);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peerWorld, ncclCftLeId* leId,
                                     size_t* leOffset);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, ncclCftLeId* leId, size_t* leOffset);
ncclResult_t ncclGinOutboxCreateRequirement(int nBlocks, int size_log2, ncclGinOutboxHandle_t* outHandle,
                                            ncclDevResourceRequirements_t* outReq);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t peers, int nBlocks, int size_log2,
                                              ncclGinInboxA2AHandle_t* outHandle,
                                              ncclDevResourceRequirements_t* outReq);

OXCCL_ALIAS(ncclCommQueryProperties) OXCCL_ALIAS(ncclTeamWorld) OXCCL_ALIAS(ncclTeamLsa) OXCCL_ALIAS(ncclTeamRail)
OXCCL_ALIAS(ncclTeamRankToWorld) OXCCL_ALIAS(ncclTeamRankToLsa) OXCCL_ALIAS(ncclDevCommCreate)
OXCCL_ALIAS(ncclDevCommDestroy) OXCCL_ALIAS(ncclGetLsaDevicePointer) OXCCL_ALIAS(ncclGetPeerDevicePointer)
OXCCL_ALIAS(ncclGetLsaMultimemDevicePointer) OXCCL_ALIAS(ncclGetMultimemDevicePointer) OXCCL_ALIAS(ncclTeamCft)
OXCCL_ALIAS(ncclTeamCftMultimem) OXCCL_ALIAS(ncclGetCftDeviceLeInfo) OXCCL_ALIAS(ncclGetPeerDeviceLeInfo)
OXCCL_ALIAS(ncclGetMultimemDeviceLeInfo) OXCCL_ALIAS(ncclLsaBarrierCreateRequirement)
OXCCL_ALIAS(ncclGinBarrierCreateRequirement) OXCCL_ALIAS(ncclGinOutboxCreateRequirement)
OXCCL_ALIAS(ncclGinInboxA2ACreateRequirement) OXCCL_ALIAS(ncclLLA2ACreateRequirement) OXCCL_ALIAS(ncclLLA2ACalcSlots)

#ifdef __cplusplus
}
#endif

#endif
