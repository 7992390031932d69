// Barriers over GIN, and the hybrid barrier, which uses GIN only between LSA teams.
//
// A GIN barrier has a signal for each member, which that member raises on all of them. Their shadows count how often
// this rank has passed it. Nothing is ever reset, so a barrier lasts from launch to launch.

#ifndef OXCCL_NCCL_DEVICE_GIN_BARRIER_H_
#define OXCCL_NCCL_DEVICE_GIN_BARRIER_H_

#include "nccl_device/gin.h"
#include "nccl_device/lsa_barrier.h"

// What else is certain after a barrier. Put: the members' earlier puts to this rank have arrived. Get: this rank's
// earlier calls have been flushed. Like NCCL's, the names are not scoped.
enum ncclGinFenceLevel : uint32_t { None = 0, Put = 1, Get = 2, Relaxed = None };

OXCCL_HOST_DEVICE constexpr ncclGinFenceLevel operator|(ncclGinFenceLevel one, ncclGinFenceLevel other) {
  return ncclGinFenceLevel(uint32_t(one) | uint32_t(other));
}
OXCCL_HOST_DEVICE constexpr ncclGinFenceLevel operator&(ncclGinFenceLevel one, ncclGinFenceLevel other) {
  return ncclGinFenceLevel(uint32_t(one) & uint32_t(other));
}

namespace oxccl {
constexpr ncclGinFenceLevel kFullFence = ncclGinFenceLevel(3);
}  // namespace oxccl

// In a context's place. A fence always covers all contexts, so this is context 0.
struct ncclGinAllContexts {
  const ncclDevComm& comm;

  OXCCL_HOST_DEVICE constexpr ncclGinAllContexts(const ncclDevComm& comm) : comm(comm) {}
  OXCCL_DEVICE operator ncclGin() const { return ncclGin(comm, 0); }
};

// One coop's use of the barrier `index`, which meets the same index in the same context on the team's other ranks.
template <class Coop>
class ncclGinBarrierSession {
 public:
  OXCCL_DEVICE ncclGinBarrierSession(Coop coop, ncclGin gin, ncclTeam team, ncclGinBarrierHandle handle, uint32_t index)
      : coop(coop), gin(gin), team(team), handle(handle), index(index) {}

  OXCCL_DEVICE ncclGinBarrierSession(Coop coop, ncclGin gin, ncclTeamTagWorld, uint32_t index)
      : ncclGinBarrierSession(coop, gin, ncclTeamWorld(gin.comm), gin.comm.worldGinBarrier, index) {}

  OXCCL_DEVICE ncclGinBarrierSession(Coop coop, ncclGin gin, ncclTeamTagRail, uint32_t index)
      : ncclGinBarrierSession(coop, gin, ncclTeamRail(gin.comm), gin.comm.railGinBarrier, index) {}

  ncclGinBarrierSession(const ncclGinBarrierSession&) = delete;
  ncclGinBarrierSession& operator=(const ncclGinBarrierSession&) = delete;

  // It releases whatever `order` says. After a timeout the barrier counts as passed, as in NCCL.
  OXCCL_DEVICE ncclResult_t sync(Coop, cuda::memory_order order, ncclGinFenceLevel fence = oxccl::kFullFence,
                                 uint64_t timeoutCycles = oxccl::kForever) {
    namespace queue = oxccl::gin;
    const uint64_t start = timeoutCycles == oxccl::kForever ? 0 : oxccl::cycles();
    if (!gin.exists(oxccl::Awaited::kGinBarrier, index, handle.count)) return ncclRemoteError;
    const uint32_t first = handle.signal0 + index * team.nRanks;
    // The last, which exists only if all do.
    const uint64_t* const last = gin.signal_word(first + team.nRanks - 1);
    if (last == gin.nowhere()) return ncclRemoteError;
    const uint64_t* const arrivals = last - (team.nRanks - 1);

    // This rank's own signal fences its puts to itself, and shows that the proxy has its signals for the others.
    const queue::Signal arrival = {queue::kSignals | queue::kStrong | queue::kBarrier, 0, first + team.rank, 1};
    coop.sync();
    OXCCL_NO_UNROLL for (int nth = coop.thread_rank(); nth < team.nRanks; nth += coop.size()) {
      gin.signal(team, (team.rank + 1 + nth) % team.nRanks, arrival);
    }
    coop.sync();

    // Only thread 0's are of use.
    uint64_t passes = 0;
    if (coop.thread_rank() == 0) passes = ++*gin.getSignalShadowPtr(first);
    // Pairs with the fence in `conclude`.
    const auto has_come = [&](int member) { return oxccl::load_ordered(arrivals + member, order) >= passes; };
    int first_missing = 0, named = 0;
    uint32_t polls = 0;
    const auto have_all_come = [&](oxccl::Awaited& awaited) {
      while (first_missing < team.nRanks && has_come(first_missing)) ++first_missing;
      if (first_missing == team.nRanks) return true;
      // The host hears of each missing member in turn, since one may have died while another is only late.
      if (++polls % oxccl::kSpinsPerCheck == 0) ++named;
      while (named < team.nRanks && named != first_missing && has_come(named)) ++named;
      if (named == team.nRanks) named = first_missing;
      awaited.peer = ncclTeamRankToWorld(gin.comm, team, named);
      return false;
    };
    const oxccl::Awaited awaited = {oxccl::Awaited::kGinBarrier, index, 0};
    const ncclResult_t result = queue::help_until(coop, gin.comm, awaited, have_all_come, timeoutCycles);
    if (!(fence & ncclGinFenceLevel::Get)) return result;
    // Even after an error, which not every thread may know of.
    const ncclResult_t flushed = gin.flush(coop, order, ncclGin_None(), queue::cycles_left(timeoutCycles, start));
    return result != ncclSuccess ? result : flushed;
  }

 private:
  Coop coop;
  const ncclGin gin;
  const ncclTeam team;
  const ncclGinBarrierHandle handle;
  const uint32_t index;
};

// A barrier of an inner team, through memory, and then of an outer one, through GIN.
template <class Coop>
class ncclBarrierSession {
 public:
  OXCCL_DEVICE ncclBarrierSession(Coop coop, ncclTeam innerTeam, ncclTeam outerTeam, ncclGin gin,
                                  ncclLsaBarrierHandle innerHandle, ncclGinBarrierHandle outerHandle, uint32_t index,
                                  bool multimem = false, ncclMultimemHandle innerMmHandle = {})
      : coop(coop), gin(gin), index(index), outer_size(outerTeam.nRanks),
        inner(coop, gin.comm, innerTeam, innerHandle, index, multimem, innerMmHandle),
        outer(coop, gin, outerTeam, outerHandle, index) {}

  // Each of these takes one of the barrierCount barriers.
  OXCCL_DEVICE ncclBarrierSession(Coop coop, ncclTeamTagWorld, ncclGin gin, uint32_t index, bool multimem = false)
      : ncclBarrierSession(coop, ncclTeamLsa(gin.comm), ncclTeamRail(gin.comm), gin, gin.comm.hybridLsaBarrier,
                           gin.comm.hybridRailGinBarrier, index, multimem, gin.comm.lsaMultimem) {
    is_world = true;
  }

  OXCCL_DEVICE ncclBarrierSession(Coop coop, ncclTeamTagLsa, const ncclDevComm& comm, uint32_t index,
                                  bool multimem = false)
      : ncclBarrierSession(coop, ncclTeamLsa(comm), {0, 0, 1}, ncclGin(comm, 0), comm.hybridLsaBarrier, {}, index,
                           multimem, comm.lsaMultimem) {}

  OXCCL_DEVICE ncclBarrierSession(Coop coop, ncclTeamTagRail, ncclGin gin, uint32_t index)
      : ncclBarrierSession(coop, ncclTeamLsa(gin.comm), ncclTeamRail(gin.comm), gin, gin.comm.hybridLsaBarrier,
                           gin.comm.hybridRailGinBarrier, index) {
    has_inner = false;
  }

  OXCCL_DEVICE ncclLsaBarrierSession<Coop>& lsaBarrier() { return inner; }
  OXCCL_DEVICE ncclGinBarrierSession<Coop>& ginBarrier() { return outer; }

  OXCCL_DEVICE ncclResult_t sync(Coop, cuda::memory_order order, ncclGinFenceLevel fence = oxccl::kFullFence,
                                 uint64_t timeoutCycles = oxccl::kForever) {
    const uint64_t start = timeoutCycles == oxccl::kForever ? 0 : oxccl::cycles();
    // A put may have come from any rank, and only a signal from that rank is sure to follow it.
    const bool is_flat = is_world && (fence & ncclGinFenceLevel::Put) && gin.comm.ginContextCount != 0;
    ncclResult_t result = ncclSuccess;
    if (has_inner && !is_flat) result = inner.sync(coop, order, timeoutCycles);
    // A thread whose wait has timed out must still take part in the syncs that follow.
    ncclResult_t later = ncclSuccess;
    const uint64_t left = oxccl::gin::cycles_left(timeoutCycles, start);
    if (is_flat) {
      const ncclTeam world = ncclTeamWorld(gin.comm);
      later = ncclGinBarrierSession<Coop>(coop, gin, world, gin.comm.hybridWorldGinBarrier, index)
                  .sync(coop, order, fence, left);
    } else if (outer_size > 1 || (outer_size == 1 && fence != ncclGinFenceLevel::None && gin.comm.ginContextCount)) {
      later = outer.sync(coop, order, fence, left);
    }
    return result != ncclSuccess ? result : later;
  }

 private:
  Coop coop;
  const ncclGin gin;
  const uint32_t index;
  const int outer_size;
  bool has_inner = true, is_world = false;
  ncclLsaBarrierSession<Coop> inner;
  ncclGinBarrierSession<Coop> outer;
};

// ---- The same without a session ----

template <class Coop>
OXCCL_DEVICE void ncclGinBarrier(Coop coop, ncclGin gin, ncclTeam team, ncclGinBarrierHandle handle, uint32_t index,
                                 cuda::memory_order order = cuda::memory_order_acq_rel,
                                 ncclGinFenceLevel fence = oxccl::kFullFence) {
  ncclGinBarrierSession<Coop>(coop, gin, team, handle, index).sync(coop, order, fence);
}

// The tag is the world's or the rail's.
template <class Coop, class Tag>
OXCCL_DEVICE void ncclGinBarrier(Coop coop, ncclGin gin, Tag tag, uint32_t index,
                                 cuda::memory_order order = cuda::memory_order_acq_rel,
                                 ncclGinFenceLevel fence = oxccl::kFullFence) {
  ncclGinBarrierSession<Coop>(coop, gin, tag, index).sync(coop, order, fence);
}

template <class Coop>
OXCCL_DEVICE void ncclBarrier(Coop coop, ncclTeamTagWorld tag, ncclGin gin, uint32_t index,
                              cuda::memory_order order = cuda::memory_order_acq_rel,
                              ncclGinFenceLevel fence = oxccl::kFullFence, bool multimem = false) {
  ncclBarrierSession<Coop>(coop, tag, gin, index, multimem).sync(coop, order, fence);
}

template <class Coop>
OXCCL_DEVICE void ncclBarrier(Coop coop, ncclTeamTagRail tag, ncclGin gin, uint32_t index,
                              cuda::memory_order order = cuda::memory_order_acq_rel,
                              ncclGinFenceLevel fence = oxccl::kFullFence) {
  ncclBarrierSession<Coop>(coop, tag, gin, index).sync(coop, order, fence);
}

#endif
