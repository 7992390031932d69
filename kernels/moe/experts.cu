// The experts' kernels. A call cuts its rows into tiles, makes the gate and up product and then the down product, and,
// if its rows are slots of tokens, adds up each token's. No kernel waits for another block.

#include "experts_product.h"
#include "experts_tiles.h"

// A thread makes one vector of one token: the sum of its slots in order, each times its route weight.
template <class Element>
DEVICE void add_slots(const Mixture& mixture) {
  const u64 item = u64(blockIdx.x) * blockDim.x + threadIdx.x, token = item / mixture.vectors;
  if (token >= mixture.tokens) return;
  float sums[kVectorElements] = {};
  // All of a batch's loads are in flight together.
  constexpr u32 kBatch = 4;
  NO_UNROLL for (u32 first = 0; first < mixture.topk; first += kBatch) {
    i64 ids[kBatch];
    float weights[kBatch];
    Vector results[kBatch];
    UNROLL for (u32 nth = 0; nth < kBatch; ++nth) {
      const u64 slot = token * mixture.topk + least(first + nth, mixture.topk - 1);
      ids[nth] = ((const i64*)mixture.ids)[slot];
      weights[nth] = ((const float*)mixture.route_weights)[slot];
      results[nth] = load_staged((const Vector*)mixture.results + slot * mixture.vectors + item % mixture.vectors);
    }
    UNROLL for (u32 nth = 0; nth < kBatch; ++nth) {
      const bool is_dropped = first + nth >= mixture.topk || ids[nth] == -1;
      const float weight = is_bad(ids[nth], mixture.experts) ? bit_cast<float>(0x7fc00000) : weights[nth];
      UNROLL for (u32 at = 0; at < kVectorElements; ++at) {
        sums[at] = is_dropped ? sums[at] : sums[at] + weight * element_of<Element>(results[nth], at);
      }
    }
  }
  ((Vector*)mixture.output)[item] = vector_of<Element>(sums);
}

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

KERNEL(kTilingThreads) oxccl_experts_sort(const Tiling tiling) { sort_slots(tiling); }
KERNEL(kTilingThreads) oxccl_experts_tile(const Tiling tiling) { tile_groups(tiling); }

#define KERNELS_FOR(type, Element)                                                                                \
  KERNEL(kBlockThreads, 2) oxccl_experts_product_##type(const Product product) { run_product<Element>(product); } \
  KERNEL(kMixtureThreads) oxccl_experts_mix_##type(const Mixture mixture) { add_slots<Element>(mixture); }

KERNELS_FOR(f16, F16)
KERNELS_FOR(bf16, Bf16)
