// What the kernels of a dispatch or a combine share: where things are, telling the peers, and failing.
#pragma once

#include "call.h"
#include "exchange_layout.h"

namespace exchange {

constexpr u32 kThreads = 256;
// In the host's clock, once the communicator has been aborted or is being destroyed.
constexpr u64 kReleased = u64(2) << 32;

DEVICE u64 pair(u32 small, u64 large) { return large << 24 | small; }
DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }

// This thread's run of `count` items, if each has as many consecutive ones.
struct Run {
  u32 first, end;

  DEVICE explicit Run(u32 count) {
    const u32 each = (count + blockDim.x - 1) / blockDim.x;
    first = smaller(threadIdx.x * each, count);
    end = smaller(first + each, count);
  }
};

struct Sums {
  // Of the threads before this one, and of all.
  u32 before, total;
};

// Every thread of the block calls it.
DEVICE Sums scan(u32 value) {
  __shared__ u32 of_waves[kThreads / 32];
  const int width = wave_size(), wave = threadIdx.x / width;
  u32 through = value;
  for (int step = 1; step < width; step *= 2) {
    const u32 earlier = shuffle(lane_range(0, width), through, (lane() - step) & (width - 1));
    if (lane() >= step) through += earlier;
  }
  // The last scan's sums may still be being read.
  __syncthreads();
  if (lane() == width - 1) of_waves[wave] = through;
  __syncthreads();
  Sums sums = {through - value, 0};
  for (int other = 0; other * width < int(blockDim.x); ++other) {
    sums.total += of_waves[other];
    if (other < wave) sums.before += of_waves[other];
  }
  return sums;
}

// A run of bytes that a peer gets by a put: offsets in the resource window.
struct Parcel {
  u64 to, from, bytes;
};

enum Stage { kRoute, kSend, kReceive };

struct Context {
  const Job& job;
  const Layout& layout;
  // All that a kernel checks first is asked for at once, since a small call's time is that of its loads.
  const Progress at_start;
  const Summary summary_at_start;
  const bool had_stopped;
  // Of this call. A send is one ahead of the count that it leaves.
  const u64 number;
  // In one thread of a send to peers. It comes from host memory, so it is looked at last.
  const u64 clock;

  DEVICE Context(const Job& job, Stage stage)
      : job(job),
        layout(job.layout),
        at_start(progress()),
        summary_at_start(stage == kRoute ? Summary() : summary()),
        had_stopped(has_stopped(job.comm)),
        number(at_start.sent + (stage != kReceive)),
        clock(stage == kSend && layout.ranks > 1 && blockIdx.x == 0 && threadIdx.x == 0
                  ? load_relaxed(&job.comm.watch->clock)
                  : 0) {}

  DEVICE bool has(u32 bit) const { return job.form & bit; }
  DEVICE u32 first_expert_of(u32 rank) const { return u64(rank) * layout.experts / layout.ranks; }
  DEVICE u32 owner(u32 expert) const { return (u64(expert + 1) * layout.ranks - 1) / layout.experts; }
  DEVICE u64 row_bytes() const { return 2 * layout.hidden; }

  DEVICE u64 token_bytes() const {
    return !has(kCarriesRows) ? 0 : has(kIsFp8) ? (layout.hidden + 4 * layout.groups + 15) / 16 * 16 : row_bytes();
  }

  DEVICE u64 tokens_after(u32 entries) const {
    return layout.entries + (entries * sizeof(Entry) + kAlignment - 1) / kAlignment * kAlignment;
  }

  // ---- The routing ----

  DEVICE Summary& summary() const { return *(Summary*)job.routing; }
  DEVICE u32* starts() const { return (u32*)(job.routing + layout.starts); }
  DEVICE u32* sent() const { return (u32*)(job.routing + layout.sent); }
  DEVICE Share* shares() const { return (Share*)(job.routing + layout.shares); }
  DEVICE Slot* slots() const { return (Slot*)(job.routing + layout.slots); }
  DEVICE Origin* origins() const { return (Origin*)(job.routing + layout.origins); }

  // ---- The windows ----

  DEVICE u32 lsa_rank_of(u32 rank) const { return rank - (job.comm.rank - job.comm.lsaRank); }
  DEVICE bool is_near(u32 rank) const { return lsa_rank_of(rank) < u32(job.comm.lsaSize); }
  DEVICE char* near(u32 rank, u64 offset) const {
    return (char*)ncclGetResourceBufferLsaPointer(job.comm, 0, lsa_rank_of(rank)) + offset;
  }
  DEVICE char* own(u64 offset) const { return near(job.comm.rank, offset); }

  DEVICE Progress& progress() const { return *(Progress*)own(job.progress); }
  DEVICE u32* runs() const { return (u32*)own(job.runs); }
  DEVICE u64 half() const { return job.halves + number % 2 * layout.half_bytes; }
  DEVICE const Header& header_from(u32 rank) const { return ((const Header*)own(half()))[rank]; }
  DEVICE u64 message_of(u32 rank) const { return layout.body + rank * layout.message_bytes; }
  DEVICE const char* message_from(u32 rank) const { return own(half() + message_of(rank)); }
  DEVICE char* message_to(u32 rank) const {
    return is_near(rank) ? near(rank, half() + message_of(layout.rank)) : own(job.staging + message_of(rank));
  }

  // ---- Failing. Once a rank has stopped, its kernels do nothing but `end_receive`. ----

  // Fails the communicator. The kernel must not end before that has its error.
  DEVICE void report(u32 fault, u64 first, u64 second = 0, u64 third = 0) const {
    if (swap(&progress().has_reported, 1)) return;
    oxcclWatch* const watch = job.comm.watch;
    store_pair(watch->facts, fault, first);
    store_pair(watch->facts + 2, second, third);
    // Pairs with the host's acquire load.
    store_release(&watch->misuse, uint64_t(Awaited::kPeerStores));
    while (!has_failed(job.comm)) nap();
  }

  // The same for a fault that every thread of the grid sees. It returns false.
  DEVICE bool refuse(u32 fault, u64 first, u64 second = 0, u64 third = 0) const {
    if (threadIdx.x == 0) report(fault, first, second, third);
    return false;
  }

  // Every thread calls it. `awaited` is the call that must be the last to have been.
  DEVICE bool may_start(u64 awaited) const {
    if (__syncthreads_or(had_stopped)) return false;
    return at_start.awaited == awaited || refuse(kOutOfTurn, job.form);
  }

  DEVICE bool has_routing() const {
    const Summary& it = summary_at_start;
    if (it.mark != layout.mark) return refuse(kNoRouting, job.form);
    if (it.tokens != job.tokens) return refuse(kOtherTokens, job.form, job.tokens, it.tokens);
    return !has(kIsCombine) || it.rows <= job.capacity || refuse(kFewRows, it.rows, job.capacity);
  }

  // Every thread of a kernel that gives results calls this last. A failure holds the stream until the host lets go, so
  // that later work cannot consume what is unfinished.
  DEVICE void end_receive(bool is_well) const {
    const u32 offsets = blockIdx.x == 0 && job.offsets ? layout.local_experts + 1 : 0;
    NO_UNROLL for (u32 expert = threadIdx.x; expert < offsets; expert += blockDim.x) {
      ((u32*)job.offsets)[expert] = is_well ? runs()[expert * layout.ranks] : 0;
    }
    if (is_well || threadIdx.x != 0 || swap(&progress().has_held, 1)) return;
    while (!has_failed(job.comm)) nap();
    // For the hosts of ranks whose kernels are behind this one.
    store_relaxed(&job.comm.watch->misuse, u64(job.form) << 32 | Awaited::kPeerPuts);
    while ((load_relaxed(&job.comm.watch->clock) & kReleased) == 0) nap();
  }

  // ---- Sending ----

  // Every thread calls this last. The last block tells each rank, for which `describe(rank, header, parcels)` fills in
  // the header and up to two parcels.
  template <class Describe>
  DEVICE void end_send(Describe describe) const {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      // An abort lets the stream go on, so this call's input may be the result of one that was given up.
      if (clock >> 32 != 0) store_relaxed(job.comm.hasStopped, 1);
      // Pairs with the fence below, in the last block, whose releases then cover this block's stores too.
      fence_device();
      is_last = fetch_add(&progress().finished_blocks, 1) + 1 == gridDim.x;
      if (is_last) fence_device();
    }
    if (!__syncthreads_or(is_last && !has_stopped(job.comm))) return;
    if (threadIdx.x == 0) progress().finished_blocks = 0, progress().sent = number;
    NO_UNROLL for (u32 turn = threadIdx.x; turn < layout.ranks; turn += blockDim.x) {
      const u32 rank = (layout.rank + 1 + turn) % layout.ranks;
      Header header = {0, summary_at_start.number, job.form, 0, 0, 0};
      Parcel parcels[2] = {};
      describe(rank, header, parcels);
      tell(rank, header, parcels);
    }
  }

 private:
  DEVICE void tell(u32 rank, const Header& header, const Parcel (&parcels)[2]) const {
    const u64 place = half() + layout.rank * sizeof(Header), staged = job.staging + rank * sizeof(Header);
    Header* const to = (Header*)(is_near(rank) ? near(rank, place) : own(staged));
    to->routing = header.routing, to->form = header.form;
    to->entries = header.entries, to->position = header.position, to->tokens = header.tokens;
    // This rank's own is read by a later kernel.
    if (rank == layout.rank) return store_relaxed(&to->number, number);
    // Pairs with the acquire in `has_sent`.
    if (is_near(rank)) return store_release(&to->number, number);

    const ncclGin gin(job.comm, 0);
    const ncclTeam world = ncclTeamWorld(job.comm);
    const ncclWindow_t window = job.comm.resourceWindow;
    UNROLL for (const Parcel& it : parcels) {
      if (it.bytes > 0) gin.put(world, rank, window, it.to, window, it.from, it.bytes);
    }
    // The header's number is the signal. This half's was last that of two calls ago, or 0.
    const ncclGin_StrongVASignalAdd signal = {window, place, number == 1 ? 1u : 2u};
    constexpr u64 kRest = sizeof(u64);
    gin.put(world, rank, window, place + kRest, window, staged + kRest, sizeof(Header) - kRest, signal);
  }
};

}  // namespace exchange
