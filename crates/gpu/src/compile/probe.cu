// Each part of the platform layer by itself, so that its instructions can be read off.
#include "tree.h"

struct Words {
  u64 *flag, *data;
  Vector* vectors;
};

KERNEL(acquire, Words, it) { it.data[threadIdx.x] = load_acquire(it.flag + threadIdx.x) + it.data[threadIdx.x + 1]; }

KERNEL(release, Words, it) {
  it.data[threadIdx.x] = 1;
  store_release(it.flag + threadIdx.x, 1);
}

KERNEL(barrier, Words, it) {
  it.data[threadIdx.x] = 1;
  __syncthreads();
}

KERNEL(clock, Words, it) { *it.data = cycles(); }

#define PRODUCT(name, Element)                                                     \
  KERNEL(name, Words, it) {                                                        \
    typedef Lanes<Element, 16> Values;                                             \
    const Values factors = Values::widen(it.vectors[threadIdx.x]);                 \
    const Values terms = Values::widen(it.vectors[threadIdx.x + 1]);               \
    Values products = Values::combine(kProd, factors, terms);                      \
    it.vectors[0] = products.finish(kSum, 1);                                      \
    it.vectors[1] = Values::combine(kSum, products, terms).finish(kSum, 1);        \
  }

PRODUCT(f16, F16)
PRODUCT(bf16, Bf16)
PRODUCT(ocp, F8E4M3)
PRODUCT(fnuz, F8E4M3Fnuz)
