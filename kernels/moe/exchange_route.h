// Sorts a rank's slots by expert, and its tokens by the ranks that need them.
//
// Each expert and each rank is a task of one block, which counts what comes before each of its own. That reads the ids
// many times over, but they are few, and it needs neither atomics nor a second launch to keep their order.
#pragma once

#include "exchange_call.h"

namespace exchange {

DEVICE void place_slots(const Context& call, u32 expert) {
  // As unsigned numbers, dropped slots come after all experts.
  const u64* const ids = (const u64*)call.job.ids;
  const Run run(call.job.tokens * call.layout.topk);
  u32 lower = 0, same = 0;
  for (u32 index = run.first; index < run.end; ++index) lower += ids[index] < expert, same += ids[index] == expert;
  const u32 start = scan(lower).total;
  if (threadIdx.x == 0) call.starts()[expert] = start;
  u32 nth = scan(same).before;
  NO_UNROLL for (u32 index = run.first; same > 0; ++index) {
    if (ids[index] != expert) continue;
    call.slots()[index].expert = expert;
    call.slots()[index].nth = nth++;
    --same;
  }
}

DEVICE void place_tokens(const Context& call, u32 rank) {
  const u64* const ids = (const u64*)call.job.ids;
  const u32 topk = call.layout.topk, first = call.first_expert_of(rank);
  const u32 experts = call.first_expert_of(rank + 1) - first;
  const Run run(call.job.tokens);
  u32 needed = 0;
  NO_UNROLL for (u32 token = run.first; token < run.end; ++token) {
    bool is_needed = false;
    for (u32 index = token * topk; index < (token + 1) * topk; ++index) is_needed |= ids[index] - first < experts;
    needed += is_needed;
  }
  const Sums sums = scan(needed);
  if (threadIdx.x == 0) call.sent()[rank] = sums.total;
  NO_UNROLL for (u32 token = run.first, place = sums.before; token < run.end; ++token) {
    u32 leads = 1;
    for (u32 index = token * topk; index < (token + 1) * topk; ++index) {
      if (ids[index] - first >= experts) continue;
      call.slots()[index].place = place;
      call.slots()[index].leads = leads;
      leads = 0;
    }
    place += !leads;
  }
}

// Marks the dropped slots, and reports the first id that is wrong.
DEVICE void close_routing(const Context& call) {
  const i64* const ids = (const i64*)call.job.ids;
  const u32 topk = call.layout.topk, experts = call.layout.experts, count = call.job.tokens * topk;
  const Run run(count);
  u32 dropped = 0, wrong = count;
  for (u32 index = run.first; index < run.end; ++index) {
    if (u64(ids[index]) < experts) continue;
    call.slots()[index] = {kDropped, 0, 0, 0};
    ++dropped;
    if (ids[index] != -1) wrong = smaller(wrong, index);
  }
  const u32 kept = count - scan(dropped).total;
  if (threadIdx.x == 0) {
    call.starts()[experts] = kept;
    call.summary() = {call.layout.mark, call.number, call.job.tokens, 0};
  }
  if (scan(wrong < count).before == 0 && wrong < count) {
    call.report(kBadId, pair(wrong % topk, wrong / topk), ids[wrong], experts);
  }
}

DEVICE void route(const Context& call) {
  const u32 ranks = call.layout.ranks;
  NO_UNROLL for (u32 task = blockIdx.x; task <= ranks + call.layout.experts; task += gridDim.x) {
    if (task == 0) {
      close_routing(call);
    } else if (task <= ranks) {
      place_tokens(call, task - 1);
    } else {
      place_slots(call, task - 1 - ranks);
    }
  }
}

}  // namespace exchange
