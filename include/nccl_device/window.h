// Addresses in windows and in a device communicator's resources. A peer must be in the LSA team.

#ifndef OXCCL_NCCL_DEVICE_WINDOW_H_
#define OXCCL_NCCL_DEVICE_WINDOW_H_

#include "nccl_device/platform.h"
#include "nccl_device/team.h"

namespace oxccl {
OXCCL_DEVICE char* flat_part(char* base, uint32_t stride4G, int lsaRank) {
  return base + (uint64_t(stride4G * lsaRank) << 32);
}
}  // namespace oxccl

// `peer` is a rank of the LSA team.
OXCCL_DEVICE void* ncclGetLsaPointer(ncclWindow_t window, size_t offset, int peer) {
  using oxccl::load_constant;
  char* const* const parts = load_constant(&window->lsaParts);
  char* const flat = oxccl::flat_part(load_constant(&window->lsaFlatBase), load_constant(&window->stride4G), peer);
  return (parts ? load_constant(parts + peer) : flat) + offset;
}

OXCCL_DEVICE void* ncclGetLocalPointer(ncclWindow_t window, size_t offset) {
  return ncclGetLsaPointer(window, offset, oxccl::load_constant(&window->lsaRank));
}

// `peer` is a rank of `team`, or without one of the world.
OXCCL_DEVICE void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, ncclTeam team, int peer) {
  return ncclGetLsaPointer(window, offset, oxccl::load_constant(&window->lsaRank) + oxccl::distance_to(team, peer));
}
OXCCL_DEVICE void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer) {
  return ncclGetPeerPointer(window, offset, {0, oxccl::load_constant(&window->worldRank), 1}, peer);
}

// The address that stands for this spot on all ranks of a team at once. Only multimem instructions may use it.
OXCCL_DEVICE void* ncclGetMultimemPointer(ncclWindow_t window, size_t offset, ncclMultimemHandle multimem) {
  const size_t page = oxccl::load_constant(&window->mcOffset4K);
  return (char*)multimem.mcBasePtr + page * 4096 + size_t(oxccl::load_constant(&window->lsaFlatBase)) % 4096 + offset;
}
OXCCL_DEVICE void* ncclGetLsaMultimemPointer(ncclWindow_t window, size_t offset, const ncclDevComm& comm) {
  return ncclGetMultimemPointer(window, offset, comm.lsaMultimem);
}

// The multimem instructions on a float: the sum of all ranks' values, in an order that the hardware chooses, and a
// store to all of them. Both are relaxed. NCCL leaves them to inline assembly, which also works here.
OXCCL_DEVICE float oxcclMultimemLoadSum(const float* multimemPtr) { return oxccl::multimem_load_sum(multimemPtr); }
OXCCL_DEVICE void oxcclMultimemStore(float* multimemPtr, float value) { oxccl::multimem_store(multimemPtr, value); }

// The window in which this rank has registered `pointer`, or null.
template <class Coop>
OXCCL_DEVICE ncclWindow_t ncclFindWindow(Coop, const ncclDevComm& comm, const void* pointer) {
  OXCCL_NO_UNROLL for (int slot = 0; slot < OXCCL_MAX_WINDOWS; ++slot) {
    const ncclWindow_t window = comm.windows[slot];
    if (window && size_t(pointer) - size_t(window->userPtr) < window->bytes) return window;
  }
  return nullptr;
}

// ---- Resources ----

OXCCL_DEVICE void* ncclGetResourceBufferLsaPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer, int peer) {
  return oxccl::flat_part(comm.resourceFlatBase, comm.resourceStride4G, peer) + ncclGetResourceBufferOffset(buffer);
}
OXCCL_DEVICE void* ncclGetResourceBufferLocalPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer) {
  return ncclGetResourceBufferLsaPointer(comm, buffer, comm.lsaRank);
}
OXCCL_DEVICE void* ncclGetResourceBufferPeerPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer,
                                                    ncclTeam team, int peer) {
  return ncclGetResourceBufferLsaPointer(comm, buffer, ncclTeamRankToLsa(comm, team, peer));
}
OXCCL_DEVICE void* ncclGetResourceBufferMultimemPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer,
                                                        ncclMultimemHandle multimem) {
  return (char*)multimem.mcBasePtr + size_t(comm.resourceMcOffset4K) * 4096 + ncclGetResourceBufferOffset(buffer);
}
OXCCL_DEVICE void* ncclGetResourceBufferLsaMultimemPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer) {
  return ncclGetResourceBufferMultimemPointer(comm, buffer, comm.lsaMultimem);
}

#endif
