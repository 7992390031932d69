// A low-latency all-to-all among ranks that can store to each other's memory. Every 4 bytes of a value travel in one
// store with a 4-byte flag, so a receiver needs no barrier and a sender no fence.
//
// The flag is the *epoch*, which counts the exchanges. Epochs take turns on two sets of slots. A block's memory is one
// line of 16 bytes that keeps its epoch between sessions, and then the sets, with a line for each slot.

#ifndef OXCCL_NCCL_DEVICE_LL_A2A_H_
#define OXCCL_NCCL_DEVICE_LL_A2A_H_

#include "nccl_device/gin_queue.h"
#include "nccl_device/wait.h"
#include "nccl_device/window.h"

// One coop's use of the block `block`. All of its threads make the session, end its epochs and end it. Single threads
// send and receive the elements, which are numbered below maxElts.
template <class Coop>
class ncclLLA2ASession {
 public:
  // It sends by ordinary stores, whatever the last two say.
  OXCCL_DEVICE ncclLLA2ASession(Coop coop, const ncclDevComm& comm, ncclTeam team, ncclLLA2AHandle handle,
                                uint32_t block, int maxElts, bool /*multimem*/ = false, ncclMultimemHandle = {})
      : coop(coop), comm(comm), team(team), handle(handle), block(block), pitch(maxElts),
        epoch(uint32_t(*lines_of(team.rank))) {}

  ncclLLA2ASession(const ncclLLA2ASession&) = delete;
  ncclLLA2ASession& operator=(const ncclLLA2ASession&) = delete;

  OXCCL_DEVICE ~ncclLLA2ASession() {
    if (coop.thread_rank() == 0) *lines_of(team.rank) = epoch;
    coop.sync();
  }

  template <class T>
  OXCCL_DEVICE void send(int peer, int elt, T value) {
    if (oxccl::has_stopped(comm)) return;
    Words<T> words = {};
    oxccl::copy_bytes(words, &value, sizeof(T));
    const uint64_t flag = uint64_t(epoch + 1) << 32;
    OXCCL_UNROLL for (int line = 0; line < lines_for<T>(); ++line) {
      oxccl::store_pair(slot(peer, elt + line * pitch), flag | words[2 * line], flag | words[2 * line + 1]);
    }
  }

  // Sends to every rank of the team, this one too.
  template <class T>
  OXCCL_DEVICE void bcast(int elt, T value) {
    for (int turn = 1; turn <= team.nRanks; ++turn) send((team.rank + turn) % team.nRanks, elt, value);
  }

  template <class T>
  OXCCL_DEVICE T recv(int elt) {
    Words<T> words;
    const oxccl::Awaited awaited = {oxccl::Awaited::kLlA2a, block, oxccl::Awaited::kAnyRank};
    OXCCL_UNROLL for (int line = 0; line < lines_for<T>(); ++line) {
      uint64_t first, second;
      uint32_t polls = 0;
      oxccl::wait_until(comm, awaited, [&] {
        oxccl::gin::help_now_and_then(comm, ++polls);
        oxccl::load_pair(slot(team.rank, elt + line * pitch), first, second);
        return first >> 32 == epoch + 1 && second >> 32 == epoch + 1;
      });
      words[2 * line] = uint32_t(first), words[2 * line + 1] = uint32_t(second);
    }
    T value;
    oxccl::copy_bytes(&value, words, sizeof(T));
    return value;
  }

  // Receives `count` elements that are `stride` apart. There are at least kLeast.
  template <int kLeast, int kMost, class T>
  OXCCL_DEVICE void recvUnrolled(int first, int count, int stride, T (&values)[kMost]) {
    OXCCL_UNROLL for (int nth = 0; nth < kMost; ++nth) {
      if (nth < kLeast || nth < count) values[nth] = recv<T>(first + nth * stride);
    }
  }

  // Receives such elements, widens each, and combines them from the first to the last.
  template <int kUnroll, class T, class Widen, class Combine>
  OXCCL_DEVICE auto recvReduce(int first, int count, int stride, Widen widen, Combine combine) {
    auto total = widen(recv<T>(first));
    for (int nth = 1; nth < count; ++nth) total = combine(total, widen(recv<T>(first + nth * stride)));
    return total;
  }

  // By now the coop must have sent to every rank of the team, and received from every one. That keeps any peer from
  // getting two epochs ahead, where it would write over what this rank has not read.
  OXCCL_DEVICE void endEpoch(Coop) {
    // The flags are about to come round, and a slot that has not been used since they last did would pass for new.
    if (epoch >= kEpochs - 2) {
      coop.sync();
      for (uint32_t nth = coop.thread_rank(); nth < handle.nSlots; nth += coop.size()) {
        oxccl::store_pair(slot(team.rank, nth), 0, 0);
      }
      // Keeps that ahead of the next epoch's sends, after which peers write to this set again.
      oxccl::fence_system();
    }
    coop.sync();
    epoch = (epoch + 1) % kEpochs;
  }

 private:
  // An even number, which leaves the flag 0 for an empty slot.
  static constexpr uint32_t kEpochs = 0xfffffffe;

  template <class T>
  using Words = uint32_t[(sizeof(T) + 7) / 8 * 2];
  template <class T>
  OXCCL_DEVICE static constexpr int lines_for() { return (sizeof(T) + 7) / 8; }

  OXCCL_DEVICE uint64_t* lines_of(int rank) const {
    const size_t first = block * (1 + 2 * size_t(handle.nSlots));
    return (uint64_t*)ncclGetResourceBufferPeerPointer(comm, handle.bufHandle, team, rank) + 2 * first;
  }
  OXCCL_DEVICE uint64_t* slot(int rank, size_t nth) const {
    return lines_of(rank) + 2 * (1 + epoch % 2 * handle.nSlots + nth);
  }

  Coop coop;
  const ncclDevComm& comm;
  const ncclTeam team;
  const ncclLLA2AHandle handle;
  const uint32_t block;
  const int pitch;
  uint32_t epoch;
};

#endif
