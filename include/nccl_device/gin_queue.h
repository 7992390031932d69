// How kernels and GIN's proxy, a thread on the host, work together.
//
// A kernel posts a descriptor for each call. The proxy cannot touch device memory, so it posts tasks in turn: a copy
// between a window and pinned memory, an addition to a signal, or both. Whichever coop is waiting in a GIN call claims
// and does them, whether or not they are what it waits for. No task waits for anything, so nor does a coop for another.

#ifndef OXCCL_NCCL_DEVICE_GIN_QUEUE_H_
#define OXCCL_NCCL_DEVICE_GIN_QUEUE_H_

#include "nccl_device/coop.h"
#include "nccl_device/wait.h"

namespace oxccl {
namespace gin {

// ---- The twins of crates/gpu/src/gin/layout.rs, which describes them ----

constexpr uint32_t kDescriptors = 4096, kTasks = 1024;

enum Kind : uint8_t { kPut, kPutValue, kGet };
enum Flag : uint8_t { kSignals = 1, kStrong = 2, kBarrier = 4, kCounts = 8 };

struct Descriptor {
  Kind kind;
  uint8_t flags;
  uint32_t signal_window;
  int peer;
  uint32_t counter, far_window, near_window;
  uint64_t far_offset, near_offset, bytes, signal, amount;
};

struct alignas(64) Task {
  uint64_t from, to, add_at, amount, bytes, is_done;
};

// In host memory.
struct Queues {
  uint64_t descriptors[kDescriptors][8];
  Task tasks[kTasks];
  uint64_t progress, is_neglected;
};

// In device memory. The signals, their shadows and the counters follow.
struct State {
  alignas(128) uint32_t posted;
  // A copy of the proxy's, so that only one thread at a time reads host memory: the one that has set `is_read`.
  alignas(128) uint64_t progress;
  alignas(128) uint32_t claimed;
  // Below zero for a moment when several threads want the last task.
  alignas(128) uint32_t unclaimed;
  alignas(128) uint32_t is_read;
  // For each task, the threads that have come to do it.
  alignas(128) uint32_t hands[kTasks];
};
static_assert(sizeof(State) == 640 + 4 * kTasks, "the host knows where the signals start");

struct Handle {
  Queues* queues;
  State* state;
  uint32_t contexts, signals, counters, unused;
};

OXCCL_DEVICE Handle handle_of(const ncclDevComm& comm) {
  const uint64_t* const words = comm.gin;
  return {(Queues*)words[0], (State*)words[1], uint32_t(words[2]), uint32_t(words[2] >> 32), uint32_t(words[3]), 0};
}

// Counts wrap, and those that are compared are never 2^31 apart.
OXCCL_DEVICE bool has_reached(uint32_t count, uint32_t least) { return int32_t(count - least) >= 0; }

// ---- Tasks ----

// Copies the proxy's progress to device memory, unless another thread is at it.
OXCCL_DEVICE void refresh(Queues* queues, State* state) {
  if (load_relaxed(&state->is_read) != 0 || swap(&state->is_read, 1) != 0) return;
  // Pairs with the last fence here, in the thread before.
  fence_device();
  // Pairs with the proxy's release of it.
  const uint64_t before = load_relaxed(&state->progress), now = load_acquire(&queues->progress);
  if (now != before) {
    // Passes that on to the loads in `claim` and `is_finished`.
    fence_device();
    store_relaxed(&state->progress, now);
    fetch_add(&state->unclaimed, uint32_t(now) - uint32_t(before));
    fence_device();
  }
  store_relaxed(&state->is_read, 0u);
}

constexpr uint32_t kNoTask = kTasks;

// The place of a task that is now this thread's to get done, if there is one.
OXCCL_DEVICE uint32_t claim(Queues* queues, State* state) {
  const auto has_any = [=] { return int32_t(load_relaxed(&state->unclaimed)) > 0; };
  if (!has_any()) {
    refresh(queues, state);
    if (!has_any()) return kNoTask;
  }
  if (int32_t(fetch_add(&state->unclaimed, ~0u)) <= 0) {
    fetch_add(&state->unclaimed, 1);
    return kNoTask;
  }
  const uint32_t number = fetch_add(&state->claimed, 1);
  // `refresh` has stored it already, so this waits for no thread.
  while (!has_reached(uint32_t(load_acquire(&state->progress)), number + 1)) spin_hint();
  return number % kTasks;
}

template <class Word>
OXCCL_DEVICE uint64_t copy_word(uint64_t from, uint64_t to) {
  *(volatile Word*)to = *(const volatile Word*)from;
  return sizeof(Word);
}

// The share of one of a coop's threads in a task's copy, whose two ends are aligned alike.
template <uint32_t kInFlight>
OXCCL_DEVICE void copy_share(const Task* task, uint32_t thread, uint32_t threads) {
  uint64_t from, to;
  const uint32_t bytes = load_relaxed(&task->bytes);
  load_pair(&task->from, from, to);
  const uint32_t to_aligned = -uint32_t(to) % 16, head = to_aligned < bytes ? to_aligned : bytes;
  const uint32_t tail = bytes - (bytes - head) % 16, stride = 16 * threads;
  OXCCL_NO_UNROLL for (uint32_t first = head + 16 * thread; first < tail; first += kInFlight * stride) {
    uint64_t words[kInFlight][2];
    OXCCL_UNROLL for (uint32_t nth = 0, at = first; nth < kInFlight; ++nth, at += stride) {
      if (at < tail) load_pair((const uint64_t*)(from + at), words[nth][0], words[nth][1]);
    }
    OXCCL_UNROLL for (uint32_t nth = 0, at = first; nth < kInFlight; ++nth, at += stride) {
      if (at < tail) store_pair((uint64_t*)(to + at), words[nth][0], words[nth][1]);
    }
  }
  // The ends go in the widest words that fit, so that an aligned value is never seen in part.
  OXCCL_NO_UNROLL for (uint32_t at = 0; thread == threads - 1;) {
    if (at == head) at = tail;
    if (at == bytes) break;
    const auto fits = [=](uint32_t width) { return (uint32_t(to) + at) % width == 0 && at + width <= bytes; };
    at += fits(8)   ? copy_word<uint64_t>(from + at, to + at)
          : fits(4) ? copy_word<uint32_t>(from + at, to + at)
          : fits(2) ? copy_word<uint16_t>(from + at, to + at)
                    : copy_word<uint8_t>(from + at, to + at);
  }
}

// Ends a task whose copy has been made.
OXCCL_DEVICE void conclude(Task* task) {
  uint64_t add_at, amount;
  load_pair(&task->add_at, add_at, amount);
  if (add_at != 0) {
    // Pairs with the loads of signals and counters.
    fence_system();
    fetch_add_system((uint64_t*)add_at, amount);
  }
  // Pairs with the proxy's acquire load.
  store_release(&task->is_done, uint64_t(1));
}

// Does a task that thread 0 has claimed. The coop has synced since. Its threads count themselves, since some may have
// returned, or lie beyond the block's end.
template <class Coop>
OXCCL_DEVICE void do_task(Coop coop, Handle handle, uint32_t task) {
  uint32_t* const hands = handle.state->hands + task;
  const uint32_t hand = fetch_add(hands, 1);
  coop.sync();
  copy_share<4>(handle.queues->tasks + task, hand, load_relaxed(hands));
  coop.sync();
  if (coop.thread_rank() != 0) return;
  store_relaxed(hands, 0u);
  conclude(handle.queues->tasks + task);
}

// The last resort, when no coop waits in a GIN call and the porter cannot start: this thread does a task by itself.
// That is slow, and spares the registers of the many kernels that never need it.
OXCCL_DEVICE_NOINLINE void help_if_neglected(Queues* queues, State* state) {
  const uint32_t task = load_relaxed(&queues->is_neglected) ? claim(queues, state) : kNoTask;
  if (task == kNoTask) return;
  copy_share<1>(queues->tasks + task, 0, 1);
  conclude(queues->tasks + task);
}

// For a wait that is not GIN's. Its peer may be waiting for a put of this rank's, on a GPU with no room for the porter.
OXCCL_DEVICE void help_now_and_then(const ncclDevComm& comm, uint32_t polls) {
  const Handle handle = handle_of(comm);
  if (polls % (kSpinsPerCheck / 8) == 0 && handle.queues) help_if_neglected(handle.queues, handle.state);
}

// ---- Waits ----

// What is left of a timeout that has run since `start`.
OXCCL_DEVICE uint64_t cycles_left(uint64_t timeout_cycles, uint64_t start) {
  const uint64_t spent = timeout_cycles == kForever ? 0 : cycles() - start;
  return spent < timeout_cycles ? timeout_cycles - spent : 0;
}

template <class Coop, class Ready>
OXCCL_DEVICE ncclResult_t work_until(Coop coop, const ncclDevComm& comm, Awaited awaited, Ready ready,
                                     uint64_t timeout_cycles) {
  const Handle handle = handle_of(comm);
  const uint64_t start = timeout_cycles == kForever ? 0 : cycles();
  // News is a task's place, kNoTask, or kOver plus the result.
  constexpr uint32_t kOver = kNoTask + 1;
  Waiter waiter(comm, awaited);
  const auto poll = [&]() -> uint32_t {
    if (ready(waiter.awaited)) return kOver + ncclSuccess;
    if (cycles_left(timeout_cycles, start) == 0) return kOver + (oxcclHasFailed(comm) ? ncclRemoteError : ncclTimeout);
    return waiter.goes_on() ? claim(handle.queues, handle.state) : kOver + ncclRemoteError;
  };
  // Lanes that run in step leave a loop together. Where a wave may hold several coops, one that has claimed a task must
  // therefore do it in the same turn, or it would keep it from a neighbour that waits for it.
  const bool shares_wave = ncclCoopWithinWarp(coop);
  OXCCL_NO_UNROLL for (;;) {
    uint32_t news = kNoTask;
    if (coop.thread_rank() == 0) {
      OXCCL_NO_UNROLL do news = poll();
      while (!shares_wave && news == kNoTask);
    }
    news = ncclCoopBcast(coop, news, 0, false);
    // Extends thread 0's acquire loads to the whole coop, which a shuffle does not.
    if (shares_wave) coop.sync();
    if (news >= kOver) return ncclResult_t(news - kOver);
    if (news != kNoTask) do_task(coop, handle, news);
    // Keeps a compiler from making a loop of the turns that have no task.
    if (shares_wave) sync_lanes(lane_range(lane(), 1));
  }
}

// The threads that share a coop's tasks: all, or for a group that cannot broadcast, such as one of CUDA's, the first.
template <class Coop>
OXCCL_DEVICE auto crew_of(Coop coop, int) -> decltype(void(ncclCoopBcast(coop, 0u, 0)), Coop(coop)) { return coop; }
template <class Coop>
OXCCL_DEVICE ncclCoopThread crew_of(Coop, long) { return {}; }

// Does tasks until `ready`, which only thread 0 asks, and which may say whom it lacks now. The result, which its crew
// gets, is as for `wait_until`.
template <class Coop, class Ready>
OXCCL_DEVICE ncclResult_t help_until(Coop coop, const ncclDevComm& comm, Awaited awaited, Ready ready,
                                     uint64_t timeout_cycles = kForever) {
  // Another thread may just have reset the word.
  coop.sync();
  const auto crew = crew_of(coop, 0);
  const bool is_whole = crew.size() == int(coop.size()), works = is_whole || coop.thread_rank() == 0;
  const ncclResult_t result = works ? work_until(crew, comm, awaited, ready, timeout_cycles) : ncclSuccess;
  if (!is_whole) coop.sync();
  return result;
}

// Whether the proxy is known to have finished the descriptors before this one.
OXCCL_DEVICE bool is_finished(const State* state, uint32_t number) {
  return has_reached(load_acquire(&state->progress) >> 32, number);
}

// ---- Descriptors ----

// Gives the proxy a call, which then sees all that this thread has written or seen. While the queue is full, the thread
// sees to it that the tasks which empty it get done.
OXCCL_DEVICE void post(const ncclDevComm& comm, const Descriptor& it) {
  const Handle handle = handle_of(comm);
  if (!handle.queues) return report_misuse(comm, Awaited::kGinProxy, 0, 0);
  const uint32_t number = fetch_add(&handle.state->posted, 1);
  uint64_t* const place = handle.queues->descriptors[number % kDescriptors];
  // Within the wait, since lanes that run in step leave that together, and one may need room that another makes.
  const auto write_if_free = [&] {
    if (!is_finished(handle.state, number + 1 - kDescriptors)) {
      refresh(handle.queues, handle.state);
      help_if_neglected(handle.queues, handle.state);
      return has_stopped(comm);
    }
    store_relaxed(place + 1, uint64_t(it.counter) << 32 | uint32_t(it.peer));
    store_pair(place + 2, uint64_t(it.near_window) << 32 | it.far_window, it.far_offset);
    store_pair(place + 4, it.near_offset, it.bytes);
    store_pair(place + 6, it.signal, it.amount);
    const uint32_t stamp = uint16_t(number / kDescriptors * 2 + 1);
    // Pairs with the proxy's acquire load.
    store_release(place, uint64_t(it.signal_window) << 32 | uint32_t(it.flags) << 24 | uint32_t(it.kind) << 16 | stamp);
    return true;
  };
  wait_until(comm, {Awaited::kGinProxy, 0, Awaited::kAnyRank}, write_if_free);
}

}  // namespace gin
}  // namespace oxccl

#endif
