// Coops: the threads that make a call together. Each has thread_rank, size, num_threads and sync, as CUDA's cooperative
// groups do, and one of those can stand in for it. A sync waits for the coop's own threads, and never for any other.

#ifndef OXCCL_NCCL_DEVICE_COOP_H_
#define OXCCL_NCCL_DEVICE_COOP_H_

#include "nccl_device/platform.h"

// An aligned run of lanes. It is cut to the wave's width, which for AMD may be known only once the code is compiled.
template <int kThreads>
struct ncclCoopTile {
  static_assert(kThreads > 0 && kThreads <= oxccl::kWidestWave && (kThreads & (kThreads - 1)) == 0,
                "a tile is a power of two of lanes, in one wave");

  OXCCL_DEVICE int thread_rank() const { return oxccl::lane() & (size() - 1); }
  OXCCL_DEVICE OXCCL_WAVE_CONSTEXPR int size() const { return kThreads <= 32 ? kThreads : oxccl::wave_size(); }
  OXCCL_DEVICE OXCCL_WAVE_CONSTEXPR int num_threads() const { return size(); }
  OXCCL_DEVICE oxccl::LaneMask laneMask() const { return oxccl::lane_range(oxccl::lane() & -size(), size()); }
  OXCCL_DEVICE void sync() const {
    if (kThreads > 1) oxccl::sync_lanes(laneMask());
  }
};

typedef ncclCoopTile<1> ncclCoopThread;
typedef ncclCoopTile<oxccl::kWidestWave> ncclCoopWarp;

// The lanes of this wave whose bits are set. By default, all.
struct ncclCoopLanes {
  oxccl::LaneMask lmask;

  OXCCL_DEVICE constexpr ncclCoopLanes(oxccl::LaneMask lmask = ~oxccl::LaneMask(0)) : lmask(lmask) {}

  OXCCL_DEVICE int thread_rank() const {
    return oxccl::count_lanes(lmask & ((oxccl::LaneMask(1) << oxccl::lane()) - 1));
  }
  OXCCL_DEVICE int size() const { return oxccl::count_lanes(laneMask()); }
  OXCCL_DEVICE int num_threads() const { return size(); }
  OXCCL_DEVICE oxccl::LaneMask laneMask() const { return lmask & oxccl::lane_range(0, oxccl::wave_size()); }
  OXCCL_DEVICE void sync() const { oxccl::sync_lanes(laneMask()); }
};

// The whole block.
struct ncclCoopCta {
  OXCCL_DEVICE int thread_rank() const { return oxccl::thread_index(); }
  OXCCL_DEVICE int size() const { return oxccl::block_size(); }
  OXCCL_DEVICE int num_threads() const { return size(); }
  OXCCL_DEVICE void sync() const { oxccl::sync_block(); }
};

// AMD's GPUs have only the whole block's barrier, which must not stand in for a narrower one. So they lack this coop.
#ifdef OXCCL_HAS_NAMED_BARRIERS
// nWarps waves from warp0 on. Spans that are in use at the same time need different ids, from 0 to 14.
struct ncclCoopWarpSpan {
  uint8_t warp0, nWarps, id;

  OXCCL_DEVICE constexpr ncclCoopWarpSpan(int warp0, int nWarps, int id) : warp0(warp0), nWarps(nWarps), id(id) {}

  OXCCL_DEVICE int thread_rank() const { return oxccl::thread_index() - warp0 * oxccl::wave_size(); }
  OXCCL_DEVICE int size() const { return nWarps * oxccl::wave_size(); }
  OXCCL_DEVICE int num_threads() const { return size(); }
  // The block's own barrier has the name 0.
  OXCCL_DEVICE void sync() const { oxccl::sync_named(id + 1, size()); }
};
#endif

// Any of the above, chosen at run time.
class ncclCoopAny {
 public:
  OXCCL_DEVICE ncclCoopAny(ncclCoopCta = {}) : kind(kBlock) {}
  OXCCL_DEVICE ncclCoopAny(ncclCoopLanes coop) : kind(kLanes), lanes(coop) {}
  template <int kThreads>
  OXCCL_DEVICE ncclCoopAny(ncclCoopTile<kThreads> coop) : kind(kLanes), lanes(coop.laneMask()) {}
#ifdef OXCCL_HAS_NAMED_BARRIERS
  OXCCL_DEVICE ncclCoopAny(ncclCoopWarpSpan coop) : kind(kSpan), span(coop) {}
#endif

  OXCCL_DEVICE int thread_rank() const { return visit(AskRank()); }
  OXCCL_DEVICE int size() const { return visit(AskSize()); }
  OXCCL_DEVICE int num_threads() const { return size(); }
  OXCCL_DEVICE void sync() const { visit(Sync()); }

  // Calls `use` with the coop that this was made from.
  template <class Use>
  OXCCL_DEVICE auto visit(Use use) const -> decltype(use(ncclCoopCta())) {
#ifdef OXCCL_HAS_NAMED_BARRIERS
    if (kind == kSpan) return use(span);
#endif
    return kind == kLanes ? use(lanes) : use(ncclCoopCta());
  }

 private:
  // Not generic lambdas, which NVRTC takes for the host's.
  struct AskRank {
    template <class Coop>
    OXCCL_DEVICE int operator()(Coop coop) const { return coop.thread_rank(); }
  };
  struct AskSize {
    template <class Coop>
    OXCCL_DEVICE int operator()(Coop coop) const { return coop.size(); }
  };
  struct Sync {
    template <class Coop>
    OXCCL_DEVICE void operator()(Coop coop) const { coop.sync(); }
  };

  enum { kBlock, kLanes, kSpan } kind;
  ncclCoopLanes lanes;
#ifdef OXCCL_HAS_NAMED_BARRIERS
  ncclCoopWarpSpan span = {0, 0, 0};
#endif
};

// ---- What a coop is like ----

template <class Coop>
OXCCL_DEVICE constexpr bool ncclCoopIsThread(Coop) { return false; }
OXCCL_DEVICE constexpr bool ncclCoopIsThread(ncclCoopThread) { return true; }

template <class Coop>
OXCCL_DEVICE constexpr bool ncclCoopWithinWarp(Coop) { return false; }
template <int kThreads>
OXCCL_DEVICE constexpr bool ncclCoopWithinWarp(ncclCoopTile<kThreads>) { return true; }
OXCCL_DEVICE constexpr bool ncclCoopWithinWarp(const ncclCoopLanes&) { return true; }

// The part of a coop that is in this wave. With no coop, the lanes that happen to run together now.
template <class Coop>
OXCCL_DEVICE ncclCoopWarp ncclCoopCoalesced(Coop) { return {}; }
template <int kThreads>
OXCCL_DEVICE ncclCoopTile<kThreads> ncclCoopCoalesced(ncclCoopTile<kThreads> coop) { return coop; }
OXCCL_DEVICE ncclCoopLanes ncclCoopCoalesced(ncclCoopLanes coop) { return coop; }
OXCCL_DEVICE ncclCoopLanes ncclCoopCoalesced() { return oxccl::active_lanes(); }

template <class Coop>
OXCCL_DEVICE oxccl::LaneMask ncclCoopGetLaneMask(Coop coop) { return ncclCoopCoalesced(coop).laneMask(); }

// ---- Broadcasts ----

namespace oxccl {

template <class T>
OXCCL_DEVICE T shuffle_value(LaneMask lanes, T value, int source) {
  uint32_t words[(sizeof(T) + 3) / 4] = {};
  copy_bytes(words, &value, sizeof(T));
  OXCCL_UNROLL for (uint32_t& word : words) word = shuffle(lanes, word, source);
  copy_bytes(&value, words, sizeof(T));
  return value;
}

template <class Coop, class T>
OXCCL_DEVICE T broadcast_through_block(Coop coop, int name, T value, int root, bool entrySync) {
  static_assert(sizeof(T) <= sizeof(Vector), "a coop of several waves broadcasts at most 16 bytes");
  static OXCCL_SHARED Vector places[16];
  if (entrySync) coop.sync();
  if (coop.thread_rank() == root) copy_bytes(places + name, &value, sizeof(T));
  coop.sync();
  copy_bytes(&value, places + name, sizeof(T));
  return value;
}

}  // namespace oxccl

// Gives every thread the value of the one whose thread_rank is root. entrySync may be false if the coop has synced
// since its last broadcast.
template <int kThreads, class T>
OXCCL_DEVICE T ncclCoopBcast(ncclCoopTile<kThreads> coop, T value, int root, bool = true) {
  if (kThreads == 1) return value;
  return oxccl::shuffle_value(coop.laneMask(), value, oxccl::lane() - coop.thread_rank() + root);
}

template <class T>
OXCCL_DEVICE T ncclCoopBcast(ncclCoopLanes coop, T value, int root, bool = true) {
  oxccl::LaneMask from_root = coop.lmask;
  for (int skipped = 0; skipped < root; ++skipped) from_root &= from_root - 1;
  return oxccl::shuffle_value(coop.laneMask(), value, oxccl::count_lanes(~from_root & (from_root - 1)));
}

template <class T>
OXCCL_DEVICE T ncclCoopBcast(ncclCoopCta coop, T value, int root, bool entrySync = true) {
  return oxccl::broadcast_through_block(coop, 0, value, root, entrySync);
}

#ifdef OXCCL_HAS_NAMED_BARRIERS
template <class T>
OXCCL_DEVICE T ncclCoopBcast(ncclCoopWarpSpan coop, T value, int root, bool entrySync = true) {
  return oxccl::broadcast_through_block(coop, coop.id + 1, value, root, entrySync);
}
#endif

namespace oxccl {
template <class T>
struct Broadcast {
  T value;
  int root;
  bool entrySync;

  template <class Coop>
  OXCCL_DEVICE T operator()(Coop coop) const { return ncclCoopBcast(coop, value, root, entrySync); }
};
}  // namespace oxccl

template <class T>
OXCCL_DEVICE T ncclCoopBcast(ncclCoopAny any, T value, int root, bool entrySync = true) {
  return any.visit(oxccl::Broadcast<T>{value, root, entrySync});
}

#endif
