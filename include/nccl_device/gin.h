// GIN: puts, gets and signals from a kernel to any rank, itself included, on this host or another.
//
// A call that takes a coop is made by all of the coop's threads with the same arguments, and syncs no other thread.
// A wait ends when the communicator fails. Those with a timeout return ncclSuccess, ncclTimeout or ncclRemoteError.

#ifndef OXCCL_NCCL_DEVICE_GIN_H_
#define OXCCL_NCCL_DEVICE_GIN_H_

#include "nccl_device/gin_actions.h"
#include "nccl_device/sym_ptr.h"
#include "nccl_device/team.h"

// There is one back end, the proxy, whatever the mask says.
#define NCCL_GIN_BACKEND_MASK_ALL 4u

template <class Coop>
class ncclGinBarrierSession;

// One context of a device communicator. Each has signals and counters of its own, which start at zero and last from
// launch to launch.
template <unsigned kBackends>
struct ncclGin_BackendMask {
  const ncclDevComm& comm;
  uint32_t contextId;
  ncclGinResourceSharingMode resourceSharingMode;

  // The index is taken modulo ginContextCount.
  OXCCL_DEVICE ncclGin_BackendMask(const ncclDevComm& comm, int contextIndex,
                                   ncclGinResourceSharingMode mode = NCCL_GIN_RESOURCE_SHARING_GPU)
      : comm(comm), contextId(comm.ginContextCount ? uint32_t(contextIndex) % comm.ginContextCount : 0),
        resourceSharingMode(mode) {}

  // ---- Sending. Each call sees all that its coop has written, whatever the two scopes say. ----

  // The source must not change until a flush or the counter says so.
  template <class Remote = ncclGin_None, class Local = ncclGin_None, class Coop = ncclCoopThread,
            class Smem = ncclGin_None, class Segment = ncclGin_SegmentDevice>
  OXCCL_DEVICE void put(ncclTeam team, int peer, ncclWindow_t dstWindow, size_t dstOffset, ncclWindow_t srcWindow,
                        size_t srcOffset, size_t bytes, Remote remoteAction = {}, Local localAction = {},
                        Coop coop = {}, Smem = {}, cuda::thread_scope = {}, cuda::thread_scope = {}, uint32_t = 0,
                        Segment = {}) const {
    submit(coop, team, peer, oxccl::gin::signal_of(remoteAction), localAction, [&] {
      return transfer(oxccl::gin::kPut, dstWindow, dstOffset, oxccl::gin::name_of(srcWindow), srcOffset, bytes);
    });
  }

  template <class T, class Remote = ncclGin_None, class Local = ncclGin_None, class Coop = ncclCoopThread,
            class Smem = ncclGin_None, class Segment = ncclGin_SegmentDevice>
  OXCCL_DEVICE void put(ncclTeam team, int peer, ncclSymPtr<T> dst, ncclSymPtr<T> src, size_t elements,
                        Remote remoteAction = {}, Local localAction = {}, Coop coop = {}, Smem = {},
                        cuda::thread_scope = {}, cuda::thread_scope = {}, uint32_t = 0, Segment = {}) const {
    put(team, peer, dst.window, dst.offset, src.window, src.offset, elements * sizeof(T), remoteAction, localAction,
        coop);
  }

  template <class T, class Remote = ncclGin_None, class Coop = ncclCoopThread, class Smem = ncclGin_None>
  OXCCL_DEVICE void putValue(ncclTeam team, int peer, ncclWindow_t dstWindow, size_t dstOffset, T value,
                             Remote remoteAction = {}, Coop coop = {}, Smem = {}, cuda::thread_scope = {},
                             cuda::thread_scope = {}, uint32_t = 0) const {
    static_assert(sizeof(T) <= 8, "putValue takes a value of at most 8 bytes");
    uint64_t bits = 0;
    oxccl::copy_bytes(&bits, &value, sizeof(T));
    submit(coop, team, peer, oxccl::gin::signal_of(remoteAction), ncclGin_None(),
           [&] { return transfer(oxccl::gin::kPutValue, dstWindow, dstOffset, 0, bits, sizeof(T)); });
  }

  template <class T, class Remote = ncclGin_None, class Coop = ncclCoopThread, class Smem = ncclGin_None>
  OXCCL_DEVICE void putValue(ncclTeam team, int peer, ncclSymPtr<T> dst, T value, Remote remoteAction = {},
                             Coop coop = {}, Smem = {}, cuda::thread_scope = {}, cuda::thread_scope = {},
                             uint32_t = 0) const {
    putValue(team, peer, dst.window, dst.offset, value, remoteAction, coop);
  }

  template <class Remote, class Coop = ncclCoopThread, class Smem = ncclGin_None>
  OXCCL_DEVICE void signal(ncclTeam team, int peer, Remote remoteAction, Coop coop = {}, Smem = {},
                           cuda::thread_scope = {}, cuda::thread_scope = {}, uint32_t = 0) const {
    submit(coop, team, peer, oxccl::gin::signal_of(remoteAction), ncclGin_None(),
           [] { return oxccl::gin::Descriptor{}; });
  }

  // The bytes have come once a flush says so.
  template <class Coop = ncclCoopThread, class Smem = ncclGin_None, class Segment = ncclGin_SegmentDevice>
  OXCCL_DEVICE void get(ncclTeam team, int peer, ncclWindow_t remoteWindow, size_t remoteOffset,
                        ncclWindow_t localWindow, size_t localOffset, size_t bytes, Coop coop = {}, Smem = {},
                        uint32_t = 0, Segment = {}) const {
    submit(coop, team, peer, {}, ncclGin_None(), [&] {
      const uint32_t near = oxccl::gin::name_of(localWindow);
      return transfer(oxccl::gin::kGet, remoteWindow, remoteOffset, near, localOffset, bytes);
    });
  }

  // ---- Flushes. They cover this rank's earlier calls, and say nothing of whether a put has arrived. ----

  template <class Coop, class Smem = ncclGin_None>
  OXCCL_DEVICE void flush(Coop coop, cuda::memory_order order = cuda::memory_order_acquire, Smem = {}) const {
    flush(coop, order, ncclGin_None(), oxccl::kForever);
  }

  template <class Coop, class Smem = ncclGin_None>
  OXCCL_DEVICE ncclResult_t flush(Coop coop, cuda::memory_order order, Smem, uint64_t timeoutCycles) const {
    ncclGinRequest_t request;
    flushAsync({}, 0, &request, coop);
    return wait(request, coop, ncclGin_None(), order, timeoutCycles);
  }

  template <class Coop = ncclCoopThread, class Smem = ncclGin_None>
  OXCCL_DEVICE void flushAsync(ncclTeam, uint32_t, ncclGinRequest_t* outRequest, Coop coop = {}, uint32_t = 0,
                               Smem = {}) const {
    coop.sync();
    // The threads may share the request, and any one's count will do.
    outRequest->posted = handle().state ? oxccl::load_relaxed(&handle().state->posted) : 0;
  }

  template <class Coop = ncclCoopThread, class Smem = ncclGin_None>
  OXCCL_DEVICE void wait(ncclGinRequest_t& request, Coop coop = {}, Smem = {},
                         cuda::memory_order order = cuda::memory_order_acquire) const {
    wait(request, coop, ncclGin_None(), order, oxccl::kForever);
  }

  template <class Coop = ncclCoopThread, class Smem = ncclGin_None>
  OXCCL_DEVICE ncclResult_t wait(ncclGinRequest_t& request, Coop coop, Smem, cuda::memory_order,
                                 uint64_t timeoutCycles) const {
    const oxccl::gin::State* const state = handle().state;
    const auto is_finished = [&](Awaited&) { return !state || oxccl::gin::is_finished(state, request.posted); };
    return oxccl::gin::help_until(coop, comm, {Awaited::kGinProxy, 0, Awaited::kAnyRank}, is_finished, timeoutCycles);
  }

  // ---- Signals. Only the low `bits` count, and they may wrap: a wait ends within half their range from `least`. ----

  OXCCL_DEVICE uint64_t readSignal(ncclGinSignal_t signal, int bits = 64,
                                   cuda::memory_order order = cuda::memory_order_acquire) const {
    return read(signal_word(signal), bits, order);
  }

  OXCCL_DEVICE uint64_t readSignal(ncclWindow_t window, size_t offset, int bits = 64,
                                   cuda::memory_order order = cuda::memory_order_acquire) const {
    return read(word_in(window, offset), bits, order);
  }

  template <class Coop>
  OXCCL_DEVICE ncclResult_t waitSignal(Coop coop, ncclGinSignal_t signal, uint64_t least, int bits = 64,
                                       cuda::memory_order order = cuda::memory_order_acquire,
                                       uint64_t timeoutCycles = oxccl::kForever) const {
    return await(coop, Awaited::kGinSignal, signal, signal_word(signal), least, bits, order, timeoutCycles);
  }

  template <class Coop>
  OXCCL_DEVICE ncclResult_t waitSignal(Coop coop, ncclWindow_t window, size_t offset, uint64_t least, int bits = 64,
                                       cuda::memory_order order = cuda::memory_order_acquire,
                                       uint64_t timeoutCycles = oxccl::kForever) const {
    return await(coop, Awaited::kGinWindowSignal, offset, word_in(window, offset), least, bits, order, timeoutCycles);
  }

  // No addition may be on its way. It resets the shadow too.
  OXCCL_DEVICE void resetSignal(ncclGinSignal_t signal) const {
    reset(signal_word(signal));
    reset(getSignalShadowPtr(signal));
  }

  OXCCL_DEVICE void resetSignal(ncclWindow_t window, size_t offset) const { reset(word_in(window, offset)); }

  // ---- Shadows: a word for each signal, in which kernels can keep how much of it they expect or have used. ----

  OXCCL_DEVICE uint64_t* getSignalShadowPtr(ncclGinSignal_t signal) const {
    return word(Awaited::kGinSignal, all_signals(), signal, handle().signals);
  }

  OXCCL_DEVICE void increaseSignalShadow(ncclGinSignal_t signal, uint64_t delta) const {
    uint64_t* const shadow = getSignalShadowPtr(signal);
    if (shadow != nowhere()) oxccl::fetch_add_system(shadow, delta);
  }

  template <class Coop>
  OXCCL_DEVICE void waitSignalMeetShadow(Coop coop, ncclGinSignal_t signal, int bits = 64,
                                         cuda::memory_order order = cuda::memory_order_acquire) const {
    coop.sync();
    waitSignal(coop, signal, oxccl::load_relaxed(getSignalShadowPtr(signal)), bits, order);
  }

  // Waits until the signal is leastDelta ahead, and moves the shadow up to it: from `before`, by `delta`.
  template <class Coop, class Uint>
  OXCCL_DEVICE void waitSignalFollowShadow(Coop coop, ncclGinSignal_t signal, Uint leastDelta, Uint* before,
                                           Uint* delta, int bits = 64,
                                           cuda::memory_order order = cuda::memory_order_acquire) const {
    coop.sync();
    uint64_t* const shadow = getSignalShadowPtr(signal);
    const uint64_t old = oxccl::load_relaxed(shadow);
    waitSignal(coop, signal, old + leastDelta, bits, order);
    const uint64_t now = ncclCoopBcast(coop, oxccl::load_ordered(signal_word(signal), order), 0);
    if (coop.thread_rank() == 0) oxccl::store_relaxed(shadow, now);
    coop.sync();
    *before = Uint(low(old, bits));
    *delta = Uint(low(now - old, bits));
  }

  // ---- Counters, which are compared as signals are ----

  OXCCL_DEVICE uint64_t readCounter(ncclGinCounter_t counter, int bits = 56,
                                    cuda::memory_order order = cuda::memory_order_acquire) const {
    return read(counter_word(counter), bits, order);
  }

  template <class Coop>
  OXCCL_DEVICE ncclResult_t waitCounter(Coop coop, ncclGinCounter_t counter, uint64_t least, int bits = 56,
                                        cuda::memory_order order = cuda::memory_order_acquire,
                                        uint64_t timeoutCycles = oxccl::kForever) const {
    return await(coop, Awaited::kGinCounter, counter, counter_word(counter), least, bits, order, timeoutCycles);
  }

  OXCCL_DEVICE void resetCounter(ncclGinCounter_t counter) const { reset(counter_word(counter)); }

 private:
  template <class Coop>
  friend class ncclGinBarrierSession;
  typedef oxccl::Awaited Awaited;

  OXCCL_DEVICE oxccl::gin::Handle handle() const { return oxccl::gin::handle_of(comm); }
  OXCCL_DEVICE size_t all_signals() const { return size_t(handle().contexts) * handle().signals; }
  OXCCL_DEVICE static uint64_t low(uint64_t value, int bits) { return value & ~uint64_t(0) >> (64 - bits); }

  // Fails the communicator if there is no such thing.
  OXCCL_DEVICE bool exists(Awaited::Kind kind, uint32_t index, uint32_t count) const {
    if (index >= count) oxccl::report_misuse(comm, handle().state ? kind : Awaited::kGinProxy, index, count);
    return index < count;
  }

  // Of an array that starts at the word `first`, and has `count` for each context.
  OXCCL_DEVICE uint64_t* word(Awaited::Kind kind, size_t first, uint32_t index, uint32_t count) const {
    if (!exists(kind, index, count)) return nowhere();
    return (uint64_t*)(handle().state + 1) + first + size_t(contextId) * count + index;
  }
  OXCCL_DEVICE uint64_t* signal_word(uint32_t signal) const {
    return word(Awaited::kGinSignal, 0, signal, handle().signals);
  }
  OXCCL_DEVICE uint64_t* counter_word(uint32_t counter) const {
    return word(Awaited::kGinCounter, 2 * all_signals(), counter, handle().counters);
  }
  OXCCL_DEVICE uint64_t* word_in(ncclWindow_t window, size_t offset) const {
    if (!exists(Awaited::kGinProxy, 0, handle().contexts)) return nowhere();
    const size_t bytes = window ? window->bytes : 0, word = window ? size_t(window->userPtr) + offset : 0;
    if (offset < bytes && bytes - offset >= 8 && word % 8 == 0) return (uint64_t*)word;
    oxccl::report_misuse(comm, Awaited::kGinWindowSignal, offset >> 32 ? ~0u : uint32_t(offset), 0);
    return nowhere();
  }
  // Stands in for a word that does not exist.
  OXCCL_DEVICE uint64_t* nowhere() const { return comm.watch->unused; }

  OXCCL_DEVICE uint64_t read(const uint64_t* word, int bits, cuda::memory_order order) const {
    // A loop that only reads must get its signal too.
    if (word != nowhere()) oxccl::gin::help_if_neglected(handle().queues, handle().state);
    oxccl::spin_hint();
    return low(oxccl::load_ordered(word, order), bits);
  }

  OXCCL_DEVICE static void reset(uint64_t* word) { oxccl::store_relaxed(word, uint64_t(0)); }

  template <class Coop>
  OXCCL_DEVICE ncclResult_t await(Coop coop, Awaited::Kind kind, uint32_t index, const uint64_t* word, uint64_t least,
                                  int bits, cuda::memory_order order, uint64_t timeout_cycles) const {
    if (word == nowhere()) return ncclRemoteError;
    // Pairs with the fence in `conclude`.
    const auto has_come = [=](Awaited&) {
      return int64_t((oxccl::load_ordered(word, order) - least) << (64 - bits)) >= 0;
    };
    return oxccl::gin::help_until(coop, comm, {kind, index, Awaited::kAnyRank}, has_come, timeout_cycles);
  }

  OXCCL_DEVICE static oxccl::gin::Descriptor transfer(oxccl::gin::Kind kind, ncclWindow_t far, size_t far_offset,
                                                      uint32_t near, uint64_t near_offset, size_t bytes) {
    return {kind, 0, 0, 0, 0, oxccl::gin::name_of(far), near, far_offset, near_offset, bytes, 0, 0};
  }

  OXCCL_DEVICE bool add_counter(oxccl::gin::Descriptor&, ncclGin_None) const { return true; }
  template <class Local>
  OXCCL_DEVICE bool add_counter(oxccl::gin::Descriptor& it, Local action) const {
    it.flags |= oxccl::gin::kCounts;
    it.counter = contextId * handle().counters + action.counter;
    return exists(Awaited::kGinCounter, action.counter, handle().counters);
  }

  // The proxy checks the peer and the windows.
  template <class Coop, class Local, class Describe>
  OXCCL_DEVICE void submit(Coop coop, ncclTeam team, int peer, oxccl::gin::Signal signal, Local localAction,
                           Describe describe) const {
    coop.sync();
    if (coop.thread_rank() == 0) {
      const bool is_numbered = signal.flags != 0 && signal.window == 0;
      oxccl::gin::Descriptor it = describe();
      it.peer = ncclTeamRankToWorld(comm, team, peer);
      it.flags = signal.flags;
      it.signal_window = signal.window;
      it.signal = signal.place + (is_numbered ? uint64_t(contextId) * handle().signals : 0);
      it.amount = signal.amount;
      const bool has_signal = !is_numbered || exists(Awaited::kGinSignal, signal.place, handle().signals);
      if (has_signal && add_counter(it, localAction)) oxccl::gin::post(comm, it);
    }
    coop.sync();
  }
};

typedef ncclGin_BackendMask<NCCL_GIN_BACKEND_MASK_ALL> ncclGin;
template <int kBackend>
using ncclGin_BackendOne = ncclGin_BackendMask<1u << kBackend>;

#endif
