// The device API's one wait. It ends when the communicator fails or is aborted, and tells the host whom it waits for.
//
// A wait that has lasted about a millisecond reads the host's clock, and then reports what it lacks and since when. The
// host does the rest: it warns of a late rank, applies OXCCL_TIMEOUT, and fails the communicator if that rank has gone.

#ifndef OXCCL_NCCL_DEVICE_WAIT_H_
#define OXCCL_NCCL_DEVICE_WAIT_H_

#include "nccl_device/platform.h"

namespace oxccl {

// What a wait is for, for the host's messages.
struct Awaited {
  // The last two are for oxccl's own kernels, whose index stands for their call.
  enum Kind {
    kLsaBarrier = 1, kLlA2a, kGinBarrier, kGinSignal, kGinWindowSignal, kGinCounter, kGinProxy, kPeerStores, kPeerPuts
  };
  // In a peer's place: the wait cannot tell which rank it needs.
  enum { kAnyRank = -1 };

  Kind kind;
  uint32_t index;
  // In the world team.
  int peer;
};

// Whether a wait has been given up. Its kernel runs on with wrong data, so nothing more may be signalled to a peer.
OXCCL_DEVICE bool has_stopped(const ncclDevComm& comm) { return load_relaxed(comm.hasStopped) != 0; }

// Fails the communicator, since a kernel has named `index` of only `count` such things. This thread has then stopped.
OXCCL_DEVICE void report_misuse(const ncclDevComm& comm, Awaited::Kind kind, uint32_t index, uint32_t count) {
  if (has_stopped(comm)) return;
  store_relaxed(&comm.watch->misuse, uint64_t(index) << 32 | (count < 0xffffff ? count : 0xffffff) << 8 | kind);
  // The kernel must not end before the communicator has its error.
  while (load_relaxed(&comm.watch->clock) >> 32 == 0) nap();
  store_relaxed(comm.hasStopped, 1);
}

// In a timeout's place.
constexpr uint64_t kForever = ~uint64_t(0);

struct Deadline {
  const uint64_t timeout_cycles, start;

  OXCCL_DEVICE explicit Deadline(uint64_t timeout_cycles)
      : timeout_cycles(timeout_cycles), start(timeout_cycles == kForever ? 0 : cycles()) {}

  OXCCL_DEVICE bool has_passed() const { return timeout_cycles != kForever && cycles() - start >= timeout_cycles; }
};

// Asks the host, and stops this rank's waits if it says so.
OXCCL_DEVICE bool has_failed(const ncclDevComm& comm) {
  if (load_relaxed(&comm.watch->clock) >> 32 == 0) return false;
  store_relaxed(comm.hasStopped, 1);
  return true;
}

// The result of a wait past its deadline. A short one has never looked at the host, and its caller may try for ever.
OXCCL_DEVICE ncclResult_t give_up(const ncclDevComm& comm) { return has_failed(comm) ? ncclRemoteError : ncclTimeout; }

// Follows one thread through one wait.
class Waiter {
 public:
  OXCCL_DEVICE Waiter(const ncclDevComm& comm, Awaited awaited) : awaited(awaited), comm(comm) {}

  // Call it after each poll that has failed. False once the communicator has.
  OXCCL_DEVICE bool goes_on() {
    spin_hint();
    // Soon, or a kernel with a million barriers ahead of it would take a millisecond over each.
    if (++spins == 16 && has_stopped(comm)) return false;
    // A poll has failed since the clock was read, so whatever the peer did before that time was not enough.
    if (spins % kSpinsPerCheck == 1 && now != since) {
      const uint32_t whom = awaited.peer + 1;
      store_pair(comm.watch->reports[whom % 64], uint64_t(now) << 32 | whom << 8 | awaited.kind,
                 uint64_t(since) << 32 | awaited.index);
    }
    if (spins % kSpinsPerCheck != 0) return true;
    // Pairs with the host's release of the clock, which follows its look at who has gone.
    const uint64_t clock = load_acquire(&comm.watch->clock);
    now = uint32_t(clock);
    if (since == 0) since = now;
    if (clock >> 32 != 0) store_relaxed(comm.hasStopped, 1);
    return clock >> 32 == 0;
  }

  Awaited awaited;

 private:
  const ncclDevComm& comm;
  uint32_t spins = 0, since = 0, now = 0;
};

// Polls `ready`. The result is ncclSuccess, ncclTimeout once `timeout_cycles` have passed, or ncclRemoteError if the
// communicator has failed.
template <class Ready>
OXCCL_DEVICE ncclResult_t wait_until(const ncclDevComm& comm, Awaited awaited, Ready ready,
                                     uint64_t timeout_cycles = kForever) {
  const Deadline deadline(timeout_cycles);
  OXCCL_NO_UNROLL for (Waiter waiter(comm, awaited); !ready();) {
    if (deadline.has_passed()) return give_up(comm);
    if (!waiter.goes_on()) return ncclRemoteError;
  }
  return ncclSuccess;
}

}  // namespace oxccl

// Whether this rank's waits have been given up, because its communicator has failed. A loop that polls memory by itself
// should ask this now and then. It reads host memory, so it takes about a microsecond.
OXCCL_DEVICE bool oxcclHasFailed(const ncclDevComm& comm) { return oxccl::has_failed(comm); }

#endif
