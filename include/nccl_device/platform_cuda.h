// platform.h for NVIDIA's GPUs, from Volta on.

#ifndef OXCCL_NCCL_DEVICE_PLATFORM_CUDA_H_
#define OXCCL_NCCL_DEVICE_PLATFORM_CUDA_H_

namespace oxccl {

// ---- Threads ----

typedef uint32_t LaneMask;
constexpr int kWidestWave = 32;
#define OXCCL_WAVE_CONSTEXPR constexpr
OXCCL_DEVICE constexpr int wave_size() { return 32; }

// As in NCCL, blocks have one dimension.
OXCCL_DEVICE int thread_index() { return threadIdx.x; }
OXCCL_DEVICE int block_size() { return blockDim.x; }
OXCCL_DEVICE int lane() {
  int lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}
OXCCL_DEVICE int count_lanes(LaneMask lanes) { return __popc(lanes); }
OXCCL_DEVICE LaneMask active_lanes() { return __activemask(); }

OXCCL_DEVICE void sync_block() { __syncthreads(); }
OXCCL_DEVICE void sync_lanes(LaneMask lanes) { __syncwarp(lanes); }
#define OXCCL_HAS_NAMED_BARRIERS 1
OXCCL_DEVICE void sync_named(int name, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
// All of `lanes` call it, and get the value of lane `source`.
OXCCL_DEVICE uint32_t shuffle(LaneMask lanes, uint32_t value, int source) { return __shfl_sync(lanes, value, source); }

OXCCL_DEVICE uint64_t cycles() { return clock64(); }
OXCCL_DEVICE void spin_hint() {}
OXCCL_DEVICE void nap() { __nanosleep(100000); }
// Polls between looks at host memory, which are slow: about a millisecond's worth.
constexpr uint32_t kSpinsPerCheck = 2048;

// ---- Ordered memory access ----

#define OXCCL_ACCESSES(Word, type, kind)                                                            \
  OXCCL_DEVICE Word load_relaxed(const Word* at) {                                                  \
    Word value;                                                                                     \
    asm volatile("ld.relaxed.sys.global." type " %0, [%1];" : "=" kind(value) : "l"(at) : "memory"); \
    return value;                                                                                   \
  }                                                                                                 \
  OXCCL_DEVICE Word load_acquire(const Word* at) {                                                  \
    Word value;                                                                                     \
    asm volatile("ld.acquire.sys.global." type " %0, [%1];" : "=" kind(value) : "l"(at) : "memory"); \
    return value;                                                                                   \
  }                                                                                                 \
  OXCCL_DEVICE void store_relaxed(Word* at, Word value) {                                           \
    asm volatile("st.relaxed.sys.global." type " [%0], %1;" ::"l"(at), kind(value) : "memory");     \
  }                                                                                                 \
  OXCCL_DEVICE void store_release(Word* at, Word value) {                                           \
    asm volatile("st.release.sys.global." type " [%0], %1;" ::"l"(at), kind(value) : "memory");     \
  }                                                                                                 \
  /* Relaxed. Not for host memory, which a PCI bus may not be able to update atomically. */         \
  OXCCL_DEVICE Word fetch_add_system(Word* at, Word value) {                                        \
    asm volatile("atom.relaxed.sys.global.add." type " %0, [%1], %0;" : "+" kind(value) : "l"(at) : "memory"); \
    return value;                                                                                   \
  }
OXCCL_ACCESSES(unsigned, "u32", "r")
OXCCL_ACCESSES(unsigned long, "u64", "l")
OXCCL_ACCESSES(unsigned long long, "u64", "l")
#undef OXCCL_ACCESSES

OXCCL_DEVICE void store_relaxed(uint8_t* at, uint8_t value) {
  asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(at), "r"(uint32_t(value)) : "memory");
}

OXCCL_DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
OXCCL_DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Two 8-byte accesses in one instruction. Each is atomic by itself, and the pair need not be.
template <class Word>
OXCCL_DEVICE void load_pair(const Word* at, Word& first, Word& second) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(at) : "memory");
}
template <class Word>
OXCCL_DEVICE void store_pair(Word* at, uint64_t first, uint64_t second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(first), "l"(second) : "memory");
}

// Relaxed, and atomic among this GPU's threads only.
OXCCL_DEVICE uint32_t fetch_add(uint32_t* at, uint32_t value) { return atomicAdd(at, value); }
OXCCL_DEVICE uint32_t swap(uint32_t* at, uint32_t value) { return atomicExch(at, value); }

OXCCL_DEVICE void copy_bytes(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

// ---- Access with a hint for the caches ----

// For memory that no kernel writes, so that the compiler may move the load out of a loop.
template <class T>
OXCCL_DEVICE T load_constant(const T* at) { return __ldg(at); }
template <class T>
OXCCL_DEVICE T* load_constant(T* const* at) { return (T*)__ldg((const unsigned long long*)at); }

#define OXCCL_VECTOR_ACCESSES(name, hint)                                                                     \
  OXCCL_DEVICE Vector load_##name(const Vector* at) {                                                         \
    Vector v;                                                                                                 \
    asm volatile("ld.global." hint ".v4.u32 {%0, %1, %2, %3}, [%4];"                                          \
                 : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])                     \
                 : "l"(at)                                                                                    \
                 : "memory");                                                                                 \
    return v;                                                                                                 \
  }                                                                                                           \
  OXCCL_DEVICE void store_##name(Vector* at, Vector v) {                                                      \
    asm volatile("st.global." hint ".v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(v.words[0]),              \
                 "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3])                                            \
                 : "memory");                                                                                 \
  }
// For memory that is touched once: its lines are the first to leave the cache, which keeps the staging buffers there.
OXCCL_VECTOR_ACCESSES(streaming, "cs")
// For staged data, once its flag has been acquired. It passes the first-level cache by.
OXCCL_VECTOR_ACCESSES(staged, "cg")
#undef OXCCL_VECTOR_ACCESSES

// ---- Multicast ----

// No older GPU gets a multicast address from the host, so the other branch never runs.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define OXCCL_MULTIMEM(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define OXCCL_MULTIMEM(...) __trap()
#endif

// Relaxed, like the next two.
OXCCL_DEVICE void multimem_add(uint32_t* at, uint32_t value) {
  OXCCL_MULTIMEM("multimem.red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(at), "r"(value));
}
OXCCL_DEVICE float multimem_load_sum(const float* at) {
  float sum = 0;
  OXCCL_MULTIMEM("multimem.ld_reduce.relaxed.sys.global.add.f32 %0, [%1];" : "=f"(sum) : "l"(at));
  return sum;
}
OXCCL_DEVICE void multimem_store(float* at, float value) {
  OXCCL_MULTIMEM("multimem.st.relaxed.sys.global.f32 [%0], %1;" ::"l"(at), "f"(value));
}
#undef OXCCL_MULTIMEM

// ---- Conversions ----

#define OXCCL_HAS_F16_INSTRUCTIONS 1
OXCCL_DEVICE float f16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
OXCCL_DEVICE uint16_t float_to_f16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Each rounds two floats to nearest even, and has the first in the low bits. Those to fp8 saturate.
#define OXCCL_NARROW_PAIR(name, Bits, constraint, instruction)                    \
  OXCCL_DEVICE Bits name(float first, float second) {                             \
    Bits bits;                                                                    \
    asm(instruction " %0, %2, %1;" : constraint(bits) : "f"(first), "f"(second)); \
    return bits;                                                                  \
  }
#if __CUDA_ARCH__ >= 800
#define OXCCL_HAS_16_BIT_PAIRS 1
OXCCL_NARROW_PAIR(pair_to_f16, uint32_t, "=r", "cvt.rn.f16x2.f32")
OXCCL_NARROW_PAIR(pair_to_bf16, uint32_t, "=r", "cvt.rn.bf16x2.f32")
#endif
#if __CUDA_ARCH__ >= 890
#define OXCCL_HAS_8_BIT_PAIRS 1
OXCCL_NARROW_PAIR(pair_to_e4m3, uint16_t, "=h", "cvt.rn.satfinite.e4m3x2.f32")
OXCCL_NARROW_PAIR(pair_to_e5m2, uint16_t, "=h", "cvt.rn.satfinite.e5m2x2.f32")
#endif
#undef OXCCL_NARROW_PAIR

// Correctly rounded, whatever the compiler's options.
#define OXCCL_HAS_SQUARE_ROOT 1
OXCCL_DEVICE float square_root(float value) { return __fsqrt_rn(value); }

}  // namespace oxccl

#endif
