// The one wait of a dispatch or a combine, and the counting that follows it.
#pragma once

#include "exchange_call.h"

namespace exchange {

DEVICE bool has_sent(const Context& call, u32 rank) {
  // Pairs with the release in `tell`, or with GIN's addition to the signal.
  return load_acquire(&call.header_from(rank).number) == call.number;
}

// Moves GIN's bytes until the first `ranks` ranks have sent, and this rank's puts have read their sources.
DEVICE bool await_with_gin(const Context& call, u32 ranks) {
  const ncclDevComm& comm = call.job.comm;
  const gin::State* const state = gin::handle_of(comm).state;
  const u32 posted = load_relaxed(&state->posted);
  u32 first = 0, named = 0, polls = 0;
  const auto is_over = [&](Awaited& awaited) {
    while (first < ranks && has_sent(call, first)) ++first;
    // The missing ranks are named in turn, so that a late one hides no death.
    if (++polls % kSpinsPerCheck == 0) ++named;
    while (named > first && named < ranks && has_sent(call, named)) ++named;
    if (named < first || named >= ranks) named = first;
    const Awaited::Kind by = call.is_near(named) ? Awaited::kPeerStores : Awaited::kPeerPuts;
    awaited.kind = named == ranks ? Awaited::kGinProxy : by;
    awaited.peer = named == ranks ? int(Awaited::kAnyRank) : int(named);
    return first == ranks && gin::is_finished(state, posted);
  };
  const Awaited awaited = {Awaited::kGinProxy, call.job.form, Awaited::kAnyRank};
  return gin::help_until(ncclCoopCta(), comm, awaited, is_over) == ncclSuccess;
}

DEVICE bool await_near(const Context& call) {
  bool has_failed = false;
  NO_UNROLL for (u32 rank = threadIdx.x; rank < call.layout.ranks && !has_failed; rank += blockDim.x) {
    const Awaited awaited = {Awaited::kPeerStores, call.job.form, int(rank)};
    has_failed = wait_until(call.job.comm, awaited, [&] { return has_sent(call, rank); }) != ncclSuccess;
  }
  return !__syncthreads_or(has_failed);
}

DEVICE bool check_headers(const Context& call) {
  const Layout& layout = call.layout;
  const u64 ours = pair(call.job.form, call.summary_at_start.number);
  bool has_failed = false;
  NO_UNROLL for (u32 rank = threadIdx.x; rank < layout.ranks && !has_failed; rank += blockDim.x) {
    const Header header = call.header_from(rank);
    const u64 theirs = pair(header.form, header.routing);
    const bool fits = u64(header.position) + header.entries <= layout.max_tokens * layout.topk;
    has_failed = theirs != ours || !fits || header.tokens > layout.max_tokens;
    if (has_failed && theirs != ours) call.report(kDisagreement, pair(rank, call.number), ours, theirs);
    if (has_failed && theirs == ours) call.report(kGarbled, rank);
  }
  return !__syncthreads_or(has_failed);
}

// Finds the first row of each local expert and rank, and each rank's share of the origins.
DEVICE bool count_rows(const Context& call) {
  const u32 ranks = call.layout.ranks, all = call.layout.local_experts * ranks;
  const auto rows_in = [&](u32 run) {
    // A message that is empty is not sent.
    const u32 rank = run % ranks, count = ((const u32*)call.message_from(rank))[run / ranks];
    return call.header_from(rank).entries > 0 ? count : 0;
  };
  const Run runs(all), sources(ranks);
  u32 rows = 0, entries = 0;
  for (u32 run = runs.first; run < runs.end; ++run) rows += rows_in(run);
  for (u32 rank = sources.first; rank < sources.end; ++rank) entries += call.header_from(rank).entries;

  rows = scan(rows).before;
  for (u32 run = runs.first; run < runs.end; ++run) call.runs()[run] = rows, rows += rows_in(run);
  const Sums sums = scan(entries);
  if (sums.total > call.layout.max_rows) return call.refuse(kOverMaxRows, sums.total, call.layout.max_rows);
  if (threadIdx.x == 0) call.runs()[all] = sums.total;
  if (call.has(kIsRoutedAfresh)) {
    for (u32 rank = sources.first, first = sums.before; rank < sources.end; ++rank) {
      call.shares()[rank] = {first, call.header_from(rank).position};
      first += call.header_from(rank).entries;
    }
    if (threadIdx.x == 0) call.shares()[ranks] = {sums.total, 0}, call.summary().rows = sums.total;
  }
  __syncthreads();
  return true;
}

// The first block does the work. Any others only help GIN.
DEVICE void await_ranks(const Context& call) {
  const bool has_gin = u32(call.job.comm.lsaSize) < call.layout.ranks;
  bool is_well = blockIdx.x == 0 ? call.may_start(call.number - 1) : !__syncthreads_or(call.had_stopped);
  is_well = is_well && (has_gin ? await_with_gin(call, call.layout.ranks) : await_near(call));
  if (blockIdx.x != 0) return;
  is_well = is_well && check_headers(call) && (call.has(kIsCombine) || count_rows(call));
  if (is_well && threadIdx.x == 0) call.progress().awaited = call.number;
  call.end_receive(is_well);
}

}  // namespace exchange
