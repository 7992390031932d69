// The entry points. Sums of the common types over a few ranks have kernels of their own; all else shares one.
#include "direct.h"
#include "packets.h"
#include "staged.h"
#include "transfers.h"

#define COLLECTIVE_KERNELS(suffix, Element)                     \
  KERNEL(oxccl_packets_##suffix, Launch, launch) {              \
    const Call call(launch);                                    \
    if (call.may_start()) Packets<Element>{call, launch}.run(); \
    call.end_launch(0);                                         \
  }                                                             \
  KERNEL(oxccl_staged_##suffix, Launch, launch) {               \
    const Call call(launch);                                    \
    if (call.may_start()) Staged<Element>{call, launch}.run();  \
    if (!launch.adds_only) call.end_launch(launch.steps - 1);   \
  }                                                             \
  KERNEL(oxccl_direct_##suffix, Launch, launch) {               \
    const Call call(launch);                                    \
    if (call.may_start()) Direct<Element>{call, launch}.run();  \
    call.end_launch(2);                                         \
  }

COLLECTIVE_KERNELS(any, AnyElement)
COLLECTIVE_KERNELS(f32, F32)
COLLECTIVE_KERNELS(f16, F16)
COLLECTIVE_KERNELS(bf16, Bf16)

// Several small collectives in one block, one after the other. To its peers they look like separate launches.
KERNEL(oxccl_fused, Fused, fused) {
  NO_UNROLL for (u32 nth = 0; nth < fused.count; ++nth) {
    const Launch& launch = fused.launches[nth];
    const Call call(launch);
    if (call.may_start()) Packets<AnyElement>{call, launch}.run();
    call.end_launch(0);
    // Keeps the packet that was just stamped ahead of the next signature, and so of the peers' next writes to it.
    if (threadIdx.x == 0) fence_system();
    __syncthreads();
  }
}

KERNEL(oxccl_transfers, TransferList, list) {
  const Call call(list.launch);
  if (call.may_start()) Transfers{call, list.launch, list, blockIdx.x, gridDim.x}.run();
  call.end_launch(0);
}

// Follows the copies of messages from the ranks in the launch's count, one bit each. Copies cannot be stopped, so they
// may have brought what a call that was given up left behind.
KERNEL(oxccl_confirm, Launch, launch) {
  const Call call(launch);
  if (call.may_start() && threadIdx.x < launch.size) {
    if (threadIdx.x == launch.rank) call.claim_communicator();
    // Pairs with the fence in `withdraw_if_released`.
    fence_system();
    if (launch.count >> threadIdx.x & 1) call.stands_by(threadIdx.x);
  }
  call.end_launch(0);
}

// The data of a put. Unlike a copy, it does nothing once an earlier call has been given up.
KERNEL(oxccl_put, Launch, launch) {
  if (!Call(launch).may_start_one_sided()) return;
  const u64 first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x, bytes = launch.total_bytes;
  const u64 vectors = (launch.send | launch.recv) % sizeof(Vector) == 0 ? bytes / sizeof(Vector) : 0;
  const auto load = [&](u32, u64 v) { return load_streaming((const Vector*)launch.send + v); };
  const auto store = [&](u64 v, Vector it) { store_streaming((Vector*)launch.recv + v, it); };
  copy_vectors<u64>(first, stride, vectors, load, store);
  NO_UNROLL for (u64 at = (vectors + first) * sizeof(Vector); at < bytes; at += stride * sizeof(Vector)) {
    store_output(launch.recv + at, bytes - at, load_input<16>(launch.send + at, bytes - at));
  }
}

// Stores messages for a list that is too long for an argument. Unlike a copy, it leaves a graph no host memory to keep.
KERNEL(oxccl_upload, Upload, upload) {
  for (u32 word = threadIdx.x; word < upload.count; word += blockDim.x) ((u64*)upload.to)[word] = upload.words[word];
}

// Raises a signal to the launch's root, or with a count waits for that many from it. Each counter has one writer.
KERNEL(oxccl_signal, Launch, launch) {
  const Call call(launch);
  if (call.may_start_one_sided() && threadIdx.x == 0) {
    call.claim_communicator();
    Control& own = call.control(launch.rank);
    const u32 peer = launch.root, index = peer * kSignals + launch.signal;
    if (launch.count == 0) {
      // Pairs with the acquire below. The stream has finished the put before this kernel starts.
      store_release(call.control(peer).signals_arrived + launch.rank * kSignals + launch.signal,
                    ++own.signals_raised[index]);
    } else {
      const u64 awaited = own.signals_awaited[index] += launch.count;
      call.wait(peer, [&] { return load_acquire(own.signals_arrived + index) >= awaited; });
    }
  }
  call.end_launch(0);
}

// Tests peer access, which some machines grant but do not deliver. In step 0 each rank leaves a token in every inbox.
// Step 1 counts those that it can read back, in its own inbox and its peers'.
KERNEL(oxccl_probe, Launch, launch) {
  const Call call(launch);
  const auto token = [&](u32 owner, u32 source) { return call.control(owner).tokens + source; };
  u32 seen = 0;
  for (u32 peer = 0; peer < launch.size; ++peer) {
    if (launch.first_step == 0) store_relaxed(token(peer, launch.rank), launch.rank + 1);
    seen += load_relaxed(token(launch.rank, peer)) == peer + 1 && load_relaxed(token(peer, peer)) == peer + 1;
  }
  store_relaxed(&call.board(launch.rank).tokens_seen, seen);
}

#if !defined(__CUDA_ARCH__)
// One thread does a stream's waits and writes. Whoever must end a wait does so through the word itself.
KERNEL(oxccl_operate, Operations, list) {
  NO_UNROLL for (u32 nth = 0; nth < list.count; ++nth) {
    const u64 at = list.addresses[nth], value = list.values[nth];
    const u32 kind = list.kinds[nth];
    // Before a write it pairs with the fence after the peer's wait. After a wait, with the writer's.
    fence_system();
    if (kind == kMemOpWaitValue32) {
      while (i32(load_relaxed((const u32*)at) - u32(value)) < 0) spin_hint();
    } else if (kind == kMemOpWaitValue64) {
      while (i64(load_relaxed((const u64*)at) - value) < 0) spin_hint();
    } else if (kind == kMemOpWriteValue32) {
      store_relaxed((u32*)at, u32(value));
    } else {
      store_relaxed((u64*)at, value);
    }
  }
  fence_system();
}
#endif
