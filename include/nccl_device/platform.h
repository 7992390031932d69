// All that differs between targets: waves, ordered memory access, and conversions that have an instruction. oxccl's own
// kernels are written on it too. Namespace oxccl is no part of the stable interface.
//
// Each target's file has the same names, and platform_cuda.h describes them. Ordered accesses and `fence_system` have
// system scope, because the other side may be another GPU or the host. They take global memory only.

#ifndef OXCCL_NCCL_DEVICE_PLATFORM_H_
#define OXCCL_NCCL_DEVICE_PLATFORM_H_

#include "nccl_device/types.h"

#if defined(__has_include) && !defined(OXCCL_TARGET_SIM)
#if __has_include(<cuda/atomic>) && (defined(OXCCL_TARGET_CUDA) || __has_include(<hip/atomic>))
#include <cuda/atomic>
#define OXCCL_HAS_CUDA_ATOMIC 1
#endif
#endif

#ifndef OXCCL_HAS_CUDA_ATOMIC
namespace cuda {
enum memory_order {
  memory_order_relaxed,
  memory_order_consume,
  memory_order_acquire,
  memory_order_release,
  memory_order_acq_rel,
  memory_order_seq_cst
};
enum thread_scope { thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread = 10 };
}  // namespace cuda
#endif

namespace oxccl {

// What one thread moves at a time.
template <int kBytes>
struct alignas(kBytes) Chunk {
  uint32_t words[kBytes / 4];
};
typedef Chunk<16> Vector;

template <class To, class From>
OXCCL_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

OXCCL_DEVICE constexpr bool acquires(cuda::memory_order order) {
  return order != cuda::memory_order_relaxed && order != cuda::memory_order_release;
}

OXCCL_DEVICE constexpr bool releases(cuda::memory_order order) {
  return order == cuda::memory_order_release || order == cuda::memory_order_acq_rel ||
         order == cuda::memory_order_seq_cst;
}

}  // namespace oxccl

#if defined(OXCCL_TARGET_CUDA)
#include "nccl_device/platform_cuda.h"
#elif defined(OXCCL_TARGET_HIP)
#include "nccl_device/platform_hip.h"
#else
#include "nccl_device/platform_sim.h"
#endif

namespace oxccl {

#if !defined(OXCCL_TARGET_CUDA)
// No atomic access is wider than 8 bytes here.
template <class Word>
OXCCL_DEVICE void load_pair(const Word* at, Word& first, Word& second) {
  first = load_relaxed(at);
  second = load_relaxed(at + 1);
}
template <class Word>
OXCCL_DEVICE void store_pair(Word* at, uint64_t first, uint64_t second) {
  store_relaxed(at, first);
  store_relaxed(at + 1, second);
}
#endif

// A load with the acquiring half of `order`.
template <class Word>
OXCCL_DEVICE Word load_ordered(const Word* at, cuda::memory_order order) {
  return acquires(order) ? load_acquire(at) : load_relaxed(at);
}

// `count` lanes from `first` on.
OXCCL_DEVICE LaneMask lane_range(int first, int count) {
  return ~LaneMask(0) >> (8 * int(sizeof(LaneMask)) - count) << first;
}

}  // namespace oxccl

#endif
