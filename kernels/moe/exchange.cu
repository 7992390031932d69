// Dispatch and combine. crates/moe/src/exchange describes the protocol and the layouts.
//
// A dispatch is route, send_tokens, await_ranks and deliver. A combine is send_results, await_ranks and sum. Only
// await_ranks waits for a peer. A block takes whole rows, or in the sum a stretch of one.
#include "exchange_await.h"
#include "exchange_route.h"
#include "exchange_rows.h"

using namespace exchange;

// Of `call.h`'s blocks of 512 threads, so 1024 threads fit in a multiprocessor.
#define EXCHANGE_KERNEL(name) DENSE_KERNEL(2, oxccl_exchange_##name, Job, job)

EXCHANGE_KERNEL(route) {
  const Context call(job, kRoute);
  if (call.may_start(call.number - 1)) route(call);
}

// Writes a slot's entry. Returns where its token goes, unless another slot brings it there.
DEVICE char* send_slot(const Context& call, u32 index) {
  const Slot slot = call.slots()[index];
  if (slot.expert == kDropped) return nullptr;
  const u32 rank = call.owner(slot.expert), first = call.first_expert_of(rank);
  const u32 position = call.starts()[first], entries = call.starts()[call.first_expert_of(rank + 1)] - position;
  const float value = call.has(kCarriesValues) ? ((const float*)call.job.input_values)[index] : 0;
  char* const message = call.message_to(rank);
  Entry* const all = (Entry*)(message + call.layout.entries);
  all[call.starts()[slot.expert] + slot.nth - position] = {slot.expert - first, slot.nth, slot.place, value};
  return slot.leads ? message + call.tokens_after(entries) + slot.place * call.token_bytes() : nullptr;
}

EXCHANGE_KERNEL(send_tokens) {
  __shared__ char* places[kMaxTopk];
  const Context call(job, kSend);
  const u32 topk = job.layout.topk, hidden = job.layout.hidden, groups = job.layout.groups;
  if (!call.may_start(call.number - 1) || !call.has_routing()) return;
  const u32* const starts = call.starts();
  NO_UNROLL for (u64 token = blockIdx.x; token < job.tokens; token += gridDim.x) {
    __syncthreads();
    for (u32 nth = threadIdx.x; nth < topk; nth += blockDim.x) places[nth] = send_slot(call, token * topk + nth);
    __syncthreads();
    if (!call.has(kCarriesRows)) continue;
    const u32 bytes = job.input_scales ? hidden : 2 * hidden;
    const char* const from = (const char*)job.input + token * bytes;
    if (call.has(kIsFp8) && !job.input_scales) {
      with_type(job, [&](auto type) { quantize<decltype(type)>(from, hidden, places, topk); });
      continue;
    }
    copy_row(from, bytes, topk, [&](u32 nth) { return places[nth]; });
    NO_UNROLL for (u32 nth = 0; nth < topk && job.input_scales; ++nth) {
      if (places[nth]) copy_scales((const char*)job.input_scales + 4 * token * groups, groups, places[nth] + hidden);
    }
  }
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  NO_UNROLL for (u32 expert = thread; expert < job.layout.experts; expert += gridDim.x * blockDim.x) {
    const u32 rank = call.owner(expert);
    ((u32*)call.message_to(rank))[expert - call.first_expert_of(rank)] = starts[expert + 1] - starts[expert];
  }
  call.end_send([&](u32 rank, Header& header, Parcel* parcels) {
    header.position = starts[call.first_expert_of(rank)];
    header.entries = starts[call.first_expert_of(rank + 1)] - header.position;
    header.tokens = call.sent()[rank];
    const u64 bytes = header.entries == 0 ? 0 : call.tokens_after(header.entries) + header.tokens * call.token_bytes();
    parcels[0] = {call.half() + call.message_of(job.layout.rank), job.staging + call.message_of(rank), bytes};
  });
}

// Before a barrier. After that, no peer needs this rank's kernels to fetch its puts.
EXCHANGE_KERNEL(flush) {
  if (!__syncthreads_or(has_stopped(job.comm))) await_with_gin(Context(job, kReceive), 0);
}

EXCHANGE_KERNEL(await_ranks) { await_ranks(Context(job, kReceive)); }

// The rank whose share has this origin.
DEVICE u32 source_of(const Context& call, u32 index) {
  u32 rank = 0;
  NO_UNROLL for (u32 end = call.layout.ranks; rank + 1 < end;) {
    const u32 middle = (rank + end) / 2;
    (call.shares()[middle].first <= index ? rank : end) = middle;
  }
  return rank;
}

EXCHANGE_KERNEL(deliver) {
  const Context call(job, kReceive);
  const Layout& layout = job.layout;
  const u32 hidden = layout.hidden, rows = call.runs()[layout.local_experts * layout.ranks];
  bool is_well = call.may_start(call.number);
  if (is_well && rows > job.capacity) is_well = call.refuse(kOverCapacity, rows, job.capacity);
  NO_UNROLL for (u32 index = blockIdx.x; is_well && index < rows; index += gridDim.x) {
    const u32 rank = source_of(call, index), nth = index - call.shares()[rank].first;
    const Header header = call.header_from(rank);
    const char* const message = call.message_from(rank);
    const Entry entry = nth < header.entries ? ((const Entry*)(message + layout.entries))[nth] : Entry{kDropped};
    const bool is_known = entry.expert < layout.local_experts && entry.place < header.tokens;
    const u64 row = is_known ? u64(call.runs()[entry.expert * layout.ranks + rank]) + entry.nth : rows;
    if (row >= rows) {
      is_well = call.refuse(kGarbled, rank);
      break;
    }
    if (threadIdx.x == 0 && call.has(kIsRoutedAfresh)) call.origins()[index] = {u32(row), rank};
    if (threadIdx.x == 0 && call.has(kCarriesValues)) ((float*)job.output_values)[row] = entry.value;
    if (!call.has(kCarriesRows)) continue;
    const char* const token = message + call.tokens_after(header.entries) + entry.place * call.token_bytes();
    const u32 bytes = job.output_scales ? hidden : 2 * hidden;
    char* const to = (char*)job.output + row * bytes;
    if (call.has(kIsFp8) && !job.output_scales) {
      with_type(job, [&](auto type) { dequantize<decltype(type)>(token, hidden, to); });
      continue;
    }
    copy_row(token, bytes, to);
    const u32 groups = layout.groups;
    if (job.output_scales) copy_scales(token + hidden, groups, (char*)job.output_scales + 4 * row * groups);
  }
  call.end_receive(is_well);
}

EXCHANGE_KERNEL(send_results) {
  const Context call(job, kSend);
  const Layout& layout = job.layout;
  if (!call.may_start(call.number - 1) || !call.has_routing()) return;
  const Share* const shares = call.shares();
  // This rank's own are read where they are.
  const u32 own_first = shares[layout.rank].first, own = shares[layout.rank + 1].first - own_first;
  const u64 bytes = call.row_bytes(), staged_rows = job.staging + layout.body;
  NO_UNROLL for (u32 nth = blockIdx.x; nth < call.summary_at_start.rows - own; nth += gridDim.x) {
    const u32 index = nth < own_first ? nth : nth + own;
    const Origin origin = call.origins()[index];
    const u64 position = shares[origin.rank].position + index - shares[origin.rank].first;
    const auto place = [&](u64 there, u64 staged, u64 width) {
      return call.is_near(origin.rank) ? call.near(origin.rank, call.half() + there + position * width)
                                       : call.own(staged + index * width);
    };
    if (threadIdx.x == 0 && call.has(kCarriesValues)) {
      *(float*)place(layout.values, job.staged_values, sizeof(float)) = ((const float*)job.input_values)[origin.row];
    }
    const char* const from = (const char*)job.input + origin.row * bytes;
    if (call.has(kCarriesRows)) copy_row(from, bytes, place(layout.body, staged_rows, bytes));
  }
  call.end_send([&](u32 rank, Header&, Parcel* parcels) {
    const Share share = shares[rank];
    const auto parcel = [&](u32 carried, u64 there, u64 staged, u64 width) {
      const u32 count = call.has(carried) ? shares[rank + 1].first - share.first : 0;
      return Parcel{call.half() + there + share.position * width, staged + share.first * width, count * width};
    };
    parcels[0] = parcel(kCarriesRows, layout.body, staged_rows, bytes);
    parcels[1] = parcel(kCarriesValues, layout.values, job.staged_values, sizeof(float));
  });
}

// Where the result for a slot is, and its value. Both are null if it was dropped.
struct Result {
  const char* row;
  const float* value;
};

DEVICE Result result_of(const Context& call, u32 index) {
  const Layout& layout = call.layout;
  const Slot slot = call.slots()[index];
  if (slot.expert == kDropped) return {};
  const u32 position = call.starts()[slot.expert] + slot.nth;
  if (slot.expert - layout.first_expert < layout.local_experts) {
    const Share own = call.shares()[layout.rank];
    const u32 row = call.origins()[own.first + position - own.position].row;
    return {(const char*)call.job.input + row * call.row_bytes(), (const float*)call.job.input_values + row};
  }
  const char* const half = call.own(call.half());
  return {half + layout.body + position * call.row_bytes(), (const float*)(half + layout.values) + position};
}

EXCHANGE_KERNEL(sum) {
  __shared__ const char* rows[kMaxTopk];
  __shared__ float weights[kMaxTopk];
  const Context call(job, kReceive);
  if (!call.may_start(call.number) || !call.has_routing()) return call.end_receive(false);
  const u32 topk = job.layout.topk, vectors = job.layout.hidden / kPerVector;
  const u32 stretches = call.has(kCarriesRows) ? (vectors + blockDim.x - 1) / blockDim.x : 1;
  NO_UNROLL for (u64 item = blockIdx.x; item < u64(job.tokens) * stretches; item += gridDim.x) {
    const u32 token = item / stretches, stretch = item % stretches, vector = stretch * blockDim.x + threadIdx.x;
    __syncthreads();
    for (u32 nth = threadIdx.x; nth < topk; nth += blockDim.x) {
      const u32 index = token * topk + nth;
      const Result result = result_of(call, index);
      rows[nth] = result.row;
      weights[nth] = job.weights ? ((const float*)job.weights)[index] : 1;
      float* const value = (float*)job.output_values + index;
      if (stretch == 0 && call.has(kCarriesValues)) *value = result.value ? *result.value : 0;
    }
    __syncthreads();
    if (!call.has(kCarriesRows) || vector >= vectors) continue;
    Vector* const to = (Vector*)job.output + u64(token) * vectors + vector;
    with_type(job, [&](auto type) { *to = weighted_sum<decltype(type)>(rows, weights, topk, vector); });
  }
}
