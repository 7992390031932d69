// A typed spot in a window, which means the same on every rank.

#ifndef OXCCL_NCCL_DEVICE_SYM_PTR_H_
#define OXCCL_NCCL_DEVICE_SYM_PTR_H_

#include "nccl_device/types.h"

#ifdef OXCCL_DEVICE_COMPILER
#include "nccl_device/window.h"
#endif

template <class T>
struct ncclSymPtr {
  typedef T ElementType;

  ncclWindow_t window;
  // In bytes, though the arithmetic counts elements.
  size_t offset;

  OXCCL_HOST_DEVICE constexpr ncclSymPtr(ncclWindow_t window = nullptr, size_t offset = 0)
      : window(window), offset(offset) {}

  template <class Other>
  OXCCL_HOST_DEVICE operator ncclSymPtr<Other>() const { return {window, offset}; }

  OXCCL_HOST_DEVICE ncclSymPtr operator+(int64_t elements) const { return {window, offset + elements * sizeof(T)}; }
  OXCCL_HOST_DEVICE ncclSymPtr operator-(int64_t elements) const { return *this + -elements; }
  OXCCL_HOST_DEVICE ncclSymPtr& operator+=(int64_t elements) { return *this = *this + elements; }
  OXCCL_HOST_DEVICE ncclSymPtr& operator-=(int64_t elements) { return *this = *this - elements; }
  OXCCL_HOST_DEVICE int64_t operator-(ncclSymPtr other) const {
    return int64_t(offset - other.offset) / int64_t(sizeof(T));
  }
  OXCCL_HOST_DEVICE bool operator==(ncclSymPtr other) const { return window == other.window && offset == other.offset; }
  OXCCL_HOST_DEVICE bool operator!=(ncclSymPtr other) const { return !(*this == other); }

#ifdef OXCCL_DEVICE_COMPILER
  OXCCL_DEVICE T* localPtr() const { return (T*)ncclGetLocalPointer(window, offset); }
  OXCCL_DEVICE T* lsaPtr(int peer) const { return (T*)ncclGetLsaPointer(window, offset, peer); }
  OXCCL_DEVICE T* peerPtr(int peer) const { return (T*)ncclGetPeerPointer(window, offset, peer); }
  OXCCL_DEVICE T* peerPtr(ncclTeam team, int peer) const { return (T*)ncclGetPeerPointer(window, offset, team, peer); }
  OXCCL_DEVICE T* multimemPtr(ncclMultimemHandle multimem) const {
    return (T*)ncclGetMultimemPointer(window, offset, multimem);
  }
  OXCCL_DEVICE T* lsaMultimemPtr(const ncclDevComm& comm) const { return multimemPtr(comm.lsaMultimem); }
#endif
};

OXCCL_HOST_DEVICE ncclSymPtr<char> ncclGetResourceBuffer(const ncclDevComm& comm, ncclDevResourceHandle buffer) {
  return {comm.resourceWindow, ncclGetResourceBufferOffset(buffer)};
}

#endif
