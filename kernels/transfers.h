// Sends and receives, through a ring of slots for each pair of ranks, in the receiver's inbox.
//
// A launch has a queue of messages for each peer and direction. A pair has several rings, its lanes, and a long message
// is cut into one stretch a lane. A block takes some lanes of some queues and moves whichever can move, so that it
// never waits for one message while another could go on: neither their order nor the size of the grid can deadlock.
#pragma once

#include "vectors.h"

struct Transfers {
  const Call& call;
  const Launch& launch;
  const TransferList& list;
  // This one among the blocks that serve the rings.
  u32 block, blocks;

  DEVICE void run() const {
    __shared__ Cursor cursors[2 * kMaxLanes];
    __shared__ Move chosen;
    const u32 items = list.queue_count * list.lanes_used;
    if (threadIdx.x == 0) {
      if (blockIdx.x == 0) call.claim_communicator();
      NO_UNROLL for (u32 item = block; item < items; item += blocks) cursors[item] = start(item);
    }
    NO_UNROLL for (u32 item = block;;) {
      if (threadIdx.x == 0) chosen = choose(cursors, items, item);
      __syncthreads();
      const Move move = chosen;
      if (move.slots == 0) return;
      move.sends ? copy<true>(move) : copy<false>(move);
      __syncthreads();
      if (threadIdx.x == 0) commit(cursors[item], move);
    }
  }

 private:
  // Half a ring, so that the sender can fill one half while the receiver empties the other.
  static constexpr u32 kMostSlots = kRingSlots / 2;

  // How far one lane of one queue has come.
  struct Cursor {
    u32 peer, lane, sends;
    // The message, and the one after the queue's last.
    u32 entry, end;
    // The slots that this end of the ring has ever passed.
    u64 position;
    // For the first lane of a receiver, the messages that it has ever finished.
    u64 messages;
    // What is left of the lane's stretch of the message, and whether it has begun.
    u64 address, left, has_begun;
  };

  struct Move {
    u64 buffer, ring;
    u32 bytes, slots, sends;
  };

  DEVICE Control& own() const { return call.control(launch.rank); }
  DEVICE u32 index(u32 peer, u32 lane) const { return peer * list.lanes + lane; }

  // The buffer of a message if `field` is 0, and its bytes if 1.
  DEVICE u64 message(u32 entry, u32 field) const {
    return list.is_uploaded ? own().messages[2 * entry + field] : list.messages[2 * entry + field];
  }

  DEVICE Cursor start(u32 item) const {
    const u32 queue = item / list.lanes_used, key = list.queues[queue] & 0xff;
    Cursor cursor = {key / 2, item % list.lanes_used, key % 2, list.queues[queue] >> 8, list.queues[queue + 1] >> 8};
    cursor.position = (cursor.sends ? own().sent : own().received)[index(cursor.peer, cursor.lane)];
    cursor.messages = own().messages_received[cursor.peer];
    find_stretch(cursor);
    return cursor;
  }

  // Goes on to the first message, from the cursor's, that uses its lane. Every message uses lane 0.
  DEVICE void find_stretch(Cursor& cursor) const {
    NO_UNROLL for (; cursor.entry < cursor.end; ++cursor.entry) {
      const u64 bytes = message(cursor.entry, 1), round = u64(list.lanes) * list.slot_bytes;
      const u64 stretch = (bytes + round - 1) / round * list.slot_bytes, start = cursor.lane * stretch;
      if (cursor.lane > 0 && start >= bytes) continue;
      cursor.address = message(cursor.entry, 0) + start;
      cursor.left = bytes - start < stretch ? bytes - start : stretch;
      cursor.has_begun = false;
      return;
    }
  }

  // The slots that are free for a sender, or filled for a receiver.
  DEVICE u32 available(const Cursor& cursor) const {
    // The acquire pairs with the release in the peer's `commit`, and the barrier in `run` extends it to the block.
    const u64 peers = load_acquire((cursor.sends ? own().emptied : own().filled) + index(cursor.peer, cursor.lane));
    return u32(peers - cursor.position) + (cursor.sends ? kRingSlots : 0);
  }

  // Waits until one of the block's items can move, looking first at the one after `item`, and sets `item` to it.
  // No slots means that all are done, or that the call has failed.
  DEVICE Move choose(Cursor* cursors, u32 items, u32& item) const {
    NO_UNROLL for (u32 spins = 1;; ++spins) {
      bool is_unfinished = false;
      NO_UNROLL for (u32 looked = block; looked < items; looked += blocks) {
        item = item + blocks < items ? item + blocks : block;
        Cursor& cursor = cursors[item];
        if (cursor.entry == cursor.end) continue;
        is_unfinished = true;
        if (const u32 slots = available(cursor)) {
          if (cursor.has_begun || begin(cursor)) return prepare(cursor, slots);
          if (cursor.lane == 0) return {};
          cursor.entry = cursor.end;
          continue;
        }
        const auto ready = [&] { return available(cursor) != 0; };
        if (spins % kSpinsPerCheck == 0 && !call.keep_waiting(cursor.peer, ready)) return {};
      }
      if (!is_unfinished) return {};
      spin_hint();
    }
  }

  // Passes the message's bytes from the sender to the receiver. False if that expects others. Only the first lane then
  // fails the call: the rest skip short messages, and so may be looking at two different ones.
  DEVICE bool begin(const Cursor& cursor) const {
    const u32 receiver = cursor.sends ? cursor.peer : launch.rank, sender = cursor.sends ? launch.rank : cursor.peer;
    const u32 slot = cursor.position % kRingSlots;
    u64* const header = call.control(receiver).lengths + index(sender, cursor.lane) * kRingSlots + slot;
    const u64 bytes = message(cursor.entry, 1);
    if (cursor.sends) {
      store_relaxed(header, bytes);
      return true;
    }
    const u64 sent = load_relaxed(header);
    if (sent != bytes && cursor.lane == 0) {
      store_relaxed(&call.board(receiver).good_messages[sender], cursor.messages);
      call.fail(kFaultLength, sender, bytes, sent);
    }
    return sent == bytes;
  }

  DEVICE Move prepare(const Cursor& cursor, u32 slots) const {
    const u32 receiver = cursor.sends ? cursor.peer : launch.rank, sender = cursor.sends ? launch.rank : cursor.peer;
    const u32 slot = cursor.position % kRingSlots;
    const u64 needed = cursor.left == 0 ? 1 : (cursor.left + list.slot_bytes - 1) / list.slot_bytes;
    if (slots > kMostSlots) slots = kMostSlots;
    if (slots > kRingSlots - slot) slots = kRingSlots - slot;
    if (slots > needed) slots = u32(needed);
    // A rank has no ring from itself.
    const u32 ring = index(sender - (sender > receiver), cursor.lane), room = slots * list.slot_bytes;
    const u64 address = u64(&call.control(receiver)) + kRingsOffset + (ring * kRingSlots + slot) * list.slot_bytes;
    return {cursor.address, address, cursor.left < room ? u32(cursor.left) : room, slots, cursor.sends};
  }

  template <bool kSends>
  DEVICE void copy(const Move& move) const {
    Vector *const ring = (Vector*)move.ring, *const buffer = (Vector*)move.buffer;
    const u32 vectors = move.buffer % sizeof(Vector) == 0 ? move.bytes / sizeof(Vector) : 0;
    const auto load = [&](u32, u32 v) { return kSends ? load_streaming(buffer + v) : load_staged(ring + v); };
    const auto store = [&](u32 v, Vector it) { kSends ? store_staged(ring + v, it) : store_streaming(buffer + v, it); };
    copy_vectors<u32>(threadIdx.x, blockDim.x, vectors, load, store);
    NO_UNROLL for (u32 v = vectors + threadIdx.x; v * sizeof(Vector) < move.bytes; v += blockDim.x) {
      const u32 at = v * sizeof(Vector);
      if constexpr (kSends) {
        store_staged(ring + v, load_input<16>(move.buffer + at, move.bytes - at));
      } else {
        store_output(move.buffer + at, move.bytes - at, load_staged(ring + v));
      }
    }
  }

  DEVICE void commit(Cursor& cursor, const Move& move) const {
    Control& peer = call.control(cursor.peer);
    cursor.position += move.slots;
    store_release((cursor.sends ? peer.filled : peer.emptied) + index(launch.rank, cursor.lane), cursor.position);
    (cursor.sends ? own().sent : own().received)[index(cursor.peer, cursor.lane)] = cursor.position;
    cursor.address += move.bytes;
    cursor.left -= move.bytes;
    cursor.has_begun = true;
    if (cursor.left > 0) return;
    if (!cursor.sends && cursor.lane == 0) own().messages_received[cursor.peer] = ++cursor.messages;
    ++cursor.entry;
    find_stretch(cursor);
  }
};
