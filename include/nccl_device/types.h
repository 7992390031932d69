/* What the library and an application's kernels both read. Kernels have these layouts compiled in. */

#ifndef OXCCL_NCCL_DEVICE_TYPES_H_
#define OXCCL_NCCL_DEVICE_TYPES_H_

#ifndef __cplusplus
#include <stdbool.h>
#endif

#include "nccl.h"
#include "nccl_device/target.h"

/* Tells these headers from NVIDIA's. The low byte counts the changes to anything that kernels have compiled in. */
#define OXCCL_DEVICE_MAGIC 0x0cc1de02

/* The most windows that a communicator has at once. */
#define OXCCL_MAX_WINDOWS 1024

/* nRanks ranks that are stride apart in their communicator. Among them, this one is rank. */
typedef struct ncclTeam {
  int nRanks, rank, stride;
} ncclTeam_t;

/* A buffer among a device communicator's resources: its offset, in units of 128 bytes. */
typedef uint32_t ncclDevResourceHandle;
typedef ncclDevResourceHandle ncclDevResourceHandle_t;

#ifdef __cplusplus
OXCCL_HOST_DEVICE size_t ncclGetResourceBufferOffset(ncclDevResourceHandle buffer) { return size_t(buffer) * 128; }
#endif

typedef uint32_t ncclGinSignal_t;
typedef uint32_t ncclGinCounter_t;

typedef struct ncclMultimemHandle {
  void* mcBasePtr;
} ncclMultimemHandle_t;

typedef struct ncclLsaBarrierHandle {
  ncclDevResourceHandle_t bufHandle;
  int nBarriers;
} ncclLsaBarrierHandle_t;

typedef struct ncclGinBarrierHandle {
  ncclGinSignal_t signal0; /* Each barrier has a signal for every rank of its team. */
  uint32_t count;
} ncclGinBarrierHandle_t;

typedef struct ncclLLA2AHandle {
  ncclDevResourceHandle_t bufHandle;
  uint32_t nSlots;
} ncclLLA2AHandle_t;

/* What an ncclWindow_t points to, in device memory. The fields from lsaFlatBase to mcOffset4K are where NCCL has
 * them. */
typedef struct ncclWindow_vidmem {
  uint64_t unused;
  char* lsaFlatBase; /* The part of the LSA team's first rank. The others follow, stride4G times 4 GiB apart. */
  int lsaRank, worldRank;
  uint32_t stride4G;
  uint32_t mcOffset4K; /* From any mcBasePtr to the page in which the window starts, in units of 4 KiB. */
  uint32_t id;         /* The same on all ranks: which of the communicator's registrations it was, from 1. */
  uint32_t slot;       /* Also the same, but used again. */
  char* userPtr;       /* This rank's part, as it was registered. */
  uint64_t bytes;
  char* const* lsaParts; /* Null, unless the parts lie differently in their pages and so cannot be evenly spaced. */
  uint64_t reserved[8];
} ncclWindow_vidmem_t;

/* Where waiting kernels and the host talk, in host memory. See wait.h. */
typedef struct oxcclWatch {
  uint64_t clock; /* From the host: milliseconds in the low half, and in the high half not zero once waits must end. */
  uint64_t misuse; /* From a kernel that has named something which does not exist. */
  uint64_t lsaSize; /* The host's note to itself. */
  uint64_t unused[1];
  uint64_t facts[4]; /* Of a misuse that a kernel of oxccl's own has found. */
  uint64_t reports[64][2]; /* From kernels, again and again while they wait. */
} oxcclWatch_t;

/* A communicator as kernels see it. Pass it to them by value. */
typedef struct ncclDevComm {
  unsigned int magic, version;
  int rank, nRanks;
  int lsaRank, lsaSize;

  /* The window that holds the resources, and copies of its fields that spare kernels a load. */
  ncclWindow_t resourceWindow;
  char* resourceFlatBase;
  uint32_t resourceStride4G, resourceMcOffset4K;

  ncclMultimemHandle_t lsaMultimem;
  ncclLsaBarrierHandle_t lsaBarrier;       /* lsaBarrierCount of them. */
  ncclLsaBarrierHandle_t hybridLsaBarrier; /* barrierCount of them. */

  const ncclWindow_t* windows; /* By slot, and null for a free one. */
  oxcclWatch_t* watch;
  uint32_t* abortFlag;  /* In host memory: not zero once the communicator has failed. */
  uint32_t* hasStopped; /* In device memory: not zero once a wait has been given up. */

  uint32_t ginContextCount;
  int ginSignalCount, ginCounterCount, unused;
  ncclGinBarrierHandle_t railGinBarrier, worldGinBarrier, hybridRailGinBarrier, hybridWorldGinBarrier;
  uint64_t gin[4]; /* For gin.h alone. */
} ncclDevComm_t;

#endif
