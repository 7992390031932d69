/* The host's half of NCCL's device API. The half that kernels call is not built. */

#ifndef OXCCL_NCCL_DEVICE_H_
#define OXCCL_NCCL_DEVICE_H_

#include <stdbool.h>

#include "nccl.h"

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

/* What a communicator is and can do. The fields with no comment are given 0: no device API, multimem, GIN or CFT. */
typedef struct ncclCommProperties {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int rank, nRanks, cudaDev; /* As from ncclCommUserRank, ncclCommCount and ncclCommCuDevice. */
  int nvmlDev;               /* -1, since oxccl does not use NVML. */
  bool deviceApiSupport, multimemSupport;
  ncclGinType_t ginType;
  int nLsaTeams;       /* 1 if the ranks can reach each other's windows, else nRanks. */
  bool hostRmaSupport; /* Whether they can, which ncclPutSignal needs. */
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
    sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE,       \
    0, 0, 0, 0, false, false, NCCL_GIN_TYPE_NONE, 0, false,                \
    NCCL_GIN_TYPE_NONE, 0, 0, NCCL_GIN_CONNECTION_NONE, {false}, 0,        \
    false, false, false                                                    \
  }

/* A props that is not set up, or is from newer headers than the library, is ncclInvalidUsage. */
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* props);

/* ---- Teams ----
 *
 * Given a bad comm, these return a team of no ranks, or -1. */

/* nRanks ranks that are stride apart in their communicator. Among them, this one is rank. */
typedef struct ncclTeam {
  int nRanks, rank, stride;
} ncclTeam_t;

/* All ranks. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);

/* The ranks whose windows this one can load from and store to. */
ncclTeam_t ncclTeamLsa(ncclComm_t comm);

/* The ranks that have this one's place in their own such teams. */
ncclTeam_t ncclTeamRail(ncclComm_t comm);

/* The number that a rank of team has in ncclTeamWorld, or in ncclTeamLsa. */
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

/* ---- Not built ----
 *
 * These are declared so that a program which asks for deviceApiSupport first still compiles. They write nothing, and
 * return ncclInvalidUsage, a team of no ranks or -1. Only ncclDevCommDestroy succeeds, having nothing to do. */

typedef struct ncclDevResourceRequirements ncclDevResourceRequirements_t;
typedef struct ncclTeamRequirements ncclTeamRequirements_t;
typedef struct ncclLsaBarrierHandle ncclLsaBarrierHandle_t;
typedef struct ncclGinBarrierHandle ncclGinBarrierHandle_t;
typedef struct ncclGinOutboxHandle ncclGinOutboxHandle_t;
typedef struct ncclGinInboxA2AHandle ncclGinInboxA2AHandle_t;
typedef struct ncclLLA2AHandle ncclLLA2AHandle_t;
typedef uint32_t ncclCftLeId;
typedef int ncclCftTeamMode_t;

typedef struct ncclMultimemHandle {
  void* mcBasePtr;
} ncclMultimemHandle_t;

typedef struct ncclDevComm {
  int rank, nRanks;
} ncclDevComm_t;

typedef struct ncclDevCommRequirements {
  size_t size;
  unsigned int magic;
  unsigned int version;
  ncclDevResourceRequirements_t* resourceRequirementsList;
  ncclTeamRequirements_t* teamRequirementsList;
  bool lsaMultimem;
  int barrierCount, lsaBarrierCount, railGinBarrierCount, lsaLLA2ABlockCount, lsaLLA2ASlotCount;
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

#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER                            \
  {                                                                       \
    sizeof(ncclDevCommRequirements_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
    NULL, NULL, false, 0, 0, 0, 0, 0,                                     \
    false, 4, 0, 0, NCCL_GIN_CONNECTION_NONE, false, 0, INT_MIN, 0,       \
    true, true, 1, NCCL_GIN_TYPE_NONE, false, 0, 0, NULL, 0               \
  }

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t* reqs, ncclDevComm_t* outDevComm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t* devComm);

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void** outPtr);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void** outPtr);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void** outPtr);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                          void** outPtr);

ncclTeam_t ncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode);
ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm);
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int peerCft, ncclTeam_t cftTeam,
                                    ncclCftLeId* leId, size_t* leOffset);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peerWorld, ncclCftLeId* leId,
                                     size_t* leOffset);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, ncclCftLeId* leId, size_t* leOffset);

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int nBarriers, ncclLsaBarrierHandle_t* outHandle,
                                             ncclDevResourceRequirements_t* outReq);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int nBarriers,
                                             ncclGinBarrierHandle_t* outHandle, ncclDevResourceRequirements_t* outReq);
ncclResult_t ncclGinOutboxCreateRequirement(int nBlocks, int size_log2, ncclGinOutboxHandle_t* outHandle,
                                            ncclDevResourceRequirements_t* outReq);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t peers, int nBlocks, int size_log2,
                                              ncclGinInboxA2AHandle_t* outHandle,
                                              ncclDevResourceRequirements_t* outReq);
ncclResult_t ncclLLA2ACreateRequirement(int nBlocks, int nSlots, ncclLLA2AHandle_t* outHandle,
                                        ncclDevResourceRequirements_t* outReq);
int ncclLLA2ACalcSlots(int maxElts, int maxEltSize);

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
