// The kernels through which a GPU rank reaches the network. They are a program of their own, which ranks that share
// one host never compile.
//
// A call posts its request on the desk, in host memory, for the proxy thread. From then on the kernel only does what
// the proxy asks: each task is a copy between the caller's buffers and the slots, and may end a step. A copy never
// waits, so no message can hold up another. Every block does its stripe of every task.
#include "transfers.h"

struct Relay {
  const Call& call;
  const Launch& launch;
  const Errand& errand;

  DEVICE void run() const {
    __shared__ Task task;
    __shared__ bool has_task;
    if (blockIdx.x == 0) launch.first_step == 0 ? post() : clear_doorbell();
    // Only thread 0's are of use.
    u64 done = call.state().tasks_done[blockIdx.x], issued = done;
    NO_UNROLL for (u32 step = launch.first_step; step < launch.end_step;) {
      if (threadIdx.x == 0) has_task = take(done, issued, task);
      __syncthreads();
      if (!has_task) return;
      task.fetches ? copy<true>(task) : copy<false>(task);
      step += task.ends_step;
      __syncthreads();
      // Pairs with the proxy's acquire load, and the barrier above extends it to the whole block.
      if (threadIdx.x == 0) store_release(desk().done + blockIdx.x, ++done);
    }
    if (threadIdx.x != 0) return;
    // Block 0 also keeps the count for the blocks that this grid lacks.
    call.state().tasks_done[blockIdx.x] = done;
    NO_UNROLL for (u32 block = errand.blocks; block < kRelayBlocks && blockIdx.x == 0; ++block) {
      call.state().tasks_done[block] = done;
    }
  }

 private:
  DEVICE Queues& desk() const { return *(Queues*)errand.queues; }

  DEVICE void post() const {
    if (threadIdx.x == 0) call.claim_communicator();
    __syncthreads();
    const u64 number = call.state().requests;
    u64* const request = desk().requests + number % kRequests * kRequestWords;
    NO_UNROLL for (u32 word = threadIdx.x; word < errand.word_count; word += blockDim.x) {
      store_relaxed(request + word, errand.words[word]);
    }
    __syncthreads();
    // Pairs with the proxy's acquire load.
    if (threadIdx.x == 0) store_release(&desk().posted, call.state().requests = number + 1);
  }

  // The proxy rings this one again only once it has seen this step's tasks done.
  DEVICE void clear_doorbell() const {
    u32* const doorbell = call.board(launch.rank).relay_doorbells + launch.first_step % kStepsAhead;
    if (threadIdx.x == 0) store_relaxed((u8*)doorbell, 0);
  }

  // Waits for the task after those `done`. False if the host has given up on the call.
  DEVICE bool take(u64 done, u64& issued, Task& task) const {
    // Pairs with the proxy's release store, and the barrier in `run` extends it to the whole block.
    const auto is_issued = [&] { return issued > done || (issued = load_acquire(&desk().issued)) > done; };
    if (!call.wait_for_host(is_issued)) return false;
    Words words;
    UNROLL for (u32 word = 0; word < kTaskWords; word += 2) {
      load_pair(desk().tasks + done % kTasks * kTaskWords + word, words.at[word], words.at[word + 1]);
    }
    task = bit_cast<Task>(words);
    return true;
  }

  struct Words {
    u64 at[kTaskWords];
  };

  // The rows are packed in the slots. Small accesses over PCIe are slow, so the vectors are aligned on that side.
  template <bool kFetches>
  DEVICE void copy(const Task& task) const {
    const u32 first = blockIdx.x * blockDim.x + threadIdx.x, threads = errand.blocks * blockDim.x, bytes = task.bytes;
    const u64 slot = errand.slots + task.slot_offset;
    const u64 strides = task.rows > 1 ? task.stride | bytes : 0;
    const u32 whole = (task.buffer | slot | strides) % sizeof(Vector) == 0 ? bytes / sizeof(Vector) : 0;
    const auto in_buffer = [&](u32 v) { return (Vector*)(task.buffer + v / whole * task.stride) + v % whole; };
    const auto load = [&](u32, u32 v) {
      return kFetches ? load_streaming(in_buffer(v)) : load_staged((Vector*)slot + v);
    };
    const auto store = [&](u32 v, Vector it) {
      kFetches ? store_staged((Vector*)slot + v, it) : store_streaming(in_buffer(v), it);
    };
    copy_vectors<u32>(first, threads, task.rows * whole, load, store);
    if (whole * sizeof(Vector) == bytes) return;

    // What is left of a row may begin and end within a vector.
    const u32 left = bytes / sizeof(Vector) + 2 - whole;
    NO_UNROLL for (u32 index = first; index < task.rows * left; index += threads) {
      const u32 row = index / left, v = whole + index % left;
      const u64 buffer = task.buffer + row * task.stride, packed = slot + row * bytes;
      const u32 lead = packed % sizeof(Vector), start = v == 0 ? 0 : v * sizeof(Vector) - lead;
      const u32 next = (v + 1) * sizeof(Vector) - lead, end = next < bytes ? next : bytes;
      if (start >= end) continue;
      const Vector data = load_input<16>((kFetches ? buffer : packed) + start, end - start);
      store_output((kFetches ? packed : buffer) + start, end - start, data);
    }
  }
};

KERNEL(oxccl_relay, Relayed, relayed) {
  const Call call(relayed.launch);
  if (call.may_start()) Relay{call, relayed.launch, relayed.errand}.run();
  call.end_launch(0);
}

// A group's messages within the host and beyond it. Two kernels might not run at the same time, so they share a grid.
KERNEL(oxccl_relay_and_rings, RelayedBesideRings, both) {
  const Launch& launch = both.list.launch;
  const Call call(launch);
  const u32 first = both.errand.blocks;
  if (call.may_start()) {
    if (blockIdx.x < first) {
      Relay{call, launch, both.errand}.run();
    } else {
      Transfers{call, launch, both.list, blockIdx.x - first, gridDim.x - first}.run();
    }
  }
  call.end_launch(0);
}
