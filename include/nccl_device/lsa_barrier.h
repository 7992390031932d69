// Barriers among ranks that can store to each other's memory.
//
// Each rank has 3 + nRanks words for a barrier: how often it has passed it by stores and by multicast, the count of
// multicast arrivals, and how often each peer has arrived by a store. All only grow, so none is ever reset, and they
// last from launch to launch.

#ifndef OXCCL_NCCL_DEVICE_LSA_BARRIER_H_
#define OXCCL_NCCL_DEVICE_LSA_BARRIER_H_

#include "nccl_device/gin_queue.h"
#include "nccl_device/wait.h"
#include "nccl_device/window.h"

// One coop's use of the barrier `index`, which meets the same index on the team's other ranks. All of the coop's
// threads make it, make each call, and end it. A rank has one session of a barrier at a time.
template <class Coop>
class ncclLsaBarrierSession {
 public:
  OXCCL_DEVICE ncclLsaBarrierSession(Coop coop, const ncclDevComm& comm, ncclTeam team, ncclLsaBarrierHandle handle,
                                     uint32_t index, bool multimem = false, ncclMultimemHandle mmHandle = {})
      : coop(coop), comm(comm), team(team), buffer(handle.bufHandle), index(index),
        multicast(multimem ? mmHandle : ncclMultimemHandle{}) {
    exists = index < uint32_t(handle.nBarriers);
    if (!exists) oxccl::report_misuse(comm, oxccl::Awaited::kLsaBarrier, index, handle.nBarriers);
    passed = exists ? *own_passes() : 0;
  }

  OXCCL_DEVICE ncclLsaBarrierSession(Coop coop, const ncclDevComm& comm, ncclTeamTagLsa, uint32_t index,
                                     bool multimem = false)
      : ncclLsaBarrierSession(coop, comm, ncclTeamLsa(comm), comm.lsaBarrier, index, multimem, comm.lsaMultimem) {}

  ncclLsaBarrierSession(const ncclLsaBarrierSession&) = delete;
  ncclLsaBarrierSession& operator=(const ncclLsaBarrierSession&) = delete;

  OXCCL_DEVICE ~ncclLsaBarrierSession() {
    // A hybrid barrier that uses only its rail has an idle session, beside which another may be at work.
    if (exists && has_waited && coop.thread_rank() == 0) *own_passes() = passed;
    coop.sync();
  }

  // If `order` releases, what the coop has written so far is visible to peers whose wait acquires.
  OXCCL_DEVICE void arrive(Coop, cuda::memory_order order) {
    coop.sync();
    const int stores = team.nRanks == 1 ? 0 : multicast.mcBasePtr ? 1 : team.nRanks - 1;
    if (coop.thread_rank() >= stores) return;
    const bool has_stopped = oxccl::has_stopped(comm);
    // Pairs with the loads in `wait`. The sync above extends it to the whole coop.
    if (oxccl::releases(order)) oxccl::fence_system();
    if (has_stopped) return;
    if (multicast.mcBasePtr) {
      return oxccl::multimem_add(words(ncclGetResourceBufferMultimemPointer(comm, buffer, multicast)) + kCount, 1);
    }
    OXCCL_NO_UNROLL for (int nth = coop.thread_rank(); nth < stores; nth += coop.size()) {
      oxccl::store_relaxed(words_of(other(nth)) + kArrivals + team.rank, passed + 1);
    }
  }

  OXCCL_DEVICE void wait(Coop coop, cuda::memory_order order) { wait(coop, order, oxccl::kForever); }

  // A thread that has waited in vain gets ncclTimeout, or ncclRemoteError if the communicator has failed. The barrier
  // then counts as passed, as in NCCL.
  OXCCL_DEVICE ncclResult_t wait(Coop, cuda::memory_order order, uint64_t timeoutCycles) {
    const int peers = !exists || team.nRanks == 1 ? 0 : multicast.mcBasePtr ? 1 : team.nRanks - 1;
    passed += 1, has_waited = true;
    const ncclResult_t result = coop.thread_rank() < peers ? await_share(peers, order, timeoutCycles) : ncclSuccess;
    coop.sync();
    return result;
  }

  OXCCL_DEVICE void sync(Coop coop, cuda::memory_order order) { sync(coop, order, oxccl::kForever); }

  OXCCL_DEVICE ncclResult_t sync(Coop coop, cuda::memory_order order, uint64_t timeoutCycles) {
    arrive(coop, order);
    return wait(coop, order, timeoutCycles);
  }

 private:
  enum { kPasses, kMulticastPasses, kCount, kArrivals };

  // Waits for this thread's share of `peers`, who by multicast count as one.
  OXCCL_DEVICE ncclResult_t await_share(int peers, cuda::memory_order order, uint64_t timeout_cycles) const {
    const bool is_counted = multicast.mcBasePtr != nullptr;
    const uint32_t least = is_counted ? passed * team.nRanks : passed;
    const int first = coop.thread_rank();
    uint64_t missing = 0;
    OXCCL_NO_UNROLL for (int nth = first; nth < peers; nth += coop.size()) missing |= uint64_t(1) << nth;

    const oxccl::Deadline deadline(timeout_cycles);
    oxccl::Waiter waiter(comm, {oxccl::Awaited::kLsaBarrier, index, oxccl::Awaited::kAnyRank});
    uint32_t polls = 0;
    OXCCL_NO_UNROLL for (int nth = first; missing != 0; nth = nth + coop.size() < peers ? nth + coop.size() : first) {
      if ((missing >> nth & 1) == 0) continue;
      const uint32_t* const word = words_of(team.rank) + (is_counted ? kCount : kArrivals + other(nth));
      if (!is_counted) waiter.awaited.peer = ncclTeamRankToWorld(comm, team, other(nth));
      // After each report it turns to the next peer, so that a late one cannot hide one that has died.
      OXCCL_NO_UNROLL do {
        // Pairs with the fence in `arrive`. The sync in `wait` extends it to the whole coop.
        if (int32_t(oxccl::load_ordered(word, order) - least) >= 0) {
          missing ^= uint64_t(1) << nth;
          break;
        }
        oxccl::gin::help_now_and_then(comm, ++polls);
        if (deadline.has_passed()) return oxccl::give_up(comm);
        if (!waiter.goes_on()) return ncclRemoteError;
      } while (polls % oxccl::kSpinsPerCheck != 1);
    }
    return ncclSuccess;
  }

  OXCCL_DEVICE uint32_t* words(void* start) const {
    return (uint32_t*)start + size_t(index) * (kArrivals + team.nRanks);
  }
  OXCCL_DEVICE uint32_t* words_of(int rank) const {
    return words(ncclGetResourceBufferPeerPointer(comm, buffer, team, rank));
  }
  OXCCL_DEVICE uint32_t* own_passes() const {
    return words_of(team.rank) + (multicast.mcBasePtr ? kMulticastPasses : kPasses);
  }
  // The nth of the team's ranks without this one.
  OXCCL_DEVICE int other(int nth) const { return nth + (nth >= team.rank); }

  Coop coop;
  const ncclDevComm& comm;
  const ncclTeam team;
  const ncclDevResourceHandle buffer;
  const uint32_t index;
  // Null for a barrier of stores, which is also what a communicator without multimem gets.
  const ncclMultimemHandle multicast;
  bool exists, has_waited = false;
  uint32_t passed;
};

#endif
