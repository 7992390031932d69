// platform.h for AMD's GPUs. It uses clang's builtins, and none of HIP's headers or device libraries. The compiler
// turns each ordering into the family's cache instructions, which docs/kernels.md lists.

#ifndef OXCCL_NCCL_DEVICE_PLATFORM_HIP_H_
#define OXCCL_NCCL_DEVICE_PLATFORM_HIP_H_

namespace oxccl {

// ---- Threads ----

// A flag can change the width, which no macro tells, and the host's pass must see the same types for every GPU.
typedef uint64_t LaneMask;
constexpr int kWidestWave = 64;
#define OXCCL_WAVE_CONSTEXPR
OXCCL_DEVICE int wave_size() { return __builtin_amdgcn_wavefrontsize(); }

OXCCL_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
OXCCL_DEVICE int block_size() { return __builtin_amdgcn_workgroup_size_x(); }
OXCCL_DEVICE int lane() {
  const int low = __builtin_amdgcn_mbcnt_lo(~0u, 0);
  return wave_size() == 32 ? low : __builtin_amdgcn_mbcnt_hi(~0u, low);
}
OXCCL_DEVICE int count_lanes(LaneMask lanes) { return __builtin_popcountll(lanes); }
OXCCL_DEVICE LaneMask active_lanes() { return __builtin_amdgcn_read_exec(); }

// One thread's release after a barrier must cover the stores of all waves. It waits only for its own wave's, and on
// these GPUs a fence within the block waits for none.
OXCCL_DEVICE void finish_stores() {
#if defined(__GFX9__)
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

OXCCL_DEVICE void sync_block() {
  finish_stores();
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// A wave's lanes run in step, so only the compiler has to be held back.
OXCCL_DEVICE void sync_lanes(LaneMask) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
OXCCL_DEVICE uint32_t shuffle(LaneMask, uint32_t value, int source) {
  return __builtin_amdgcn_ds_bpermute(4 * source, value);
}

// The 64-bit clock whose rate is hipDeviceAttributeWallClockRate. On RDNA 2 and 3 the cycle counter has only 20 bits.
OXCCL_DEVICE uint64_t cycles() {
#if defined(__GFX11__) || defined(__GFX12__)
  constexpr unsigned kGetRealTime = 0x83;
  return __builtin_amdgcn_s_sendmsg_rtnl(kGetRealTime);
#else
  return __builtin_amdgcn_s_memrealtime();
#endif
}
OXCCL_DEVICE void spin_hint() { __builtin_amdgcn_s_sleep(1); }
OXCCL_DEVICE void nap() { __builtin_amdgcn_s_sleep(127); }
constexpr uint32_t kSpinsPerCheck = 2048;

// ---- Ordered memory access ----

// Without it the compiler must allow for shared and private memory, with slower instructions.
#if defined(__HIP_DEVICE_COMPILE__)
#define OXCCL_GLOBAL __attribute__((address_space(1)))
#else
#define OXCCL_GLOBAL
#endif

#define OXCCL_ACCESSES(Word)                                                                                     \
  OXCCL_DEVICE Word load_relaxed(const Word* at) {                                                               \
    return __hip_atomic_load((const OXCCL_GLOBAL Word*)at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);         \
  }                                                                                                              \
  OXCCL_DEVICE Word load_acquire(const Word* at) {                                                               \
    return __hip_atomic_load((const OXCCL_GLOBAL Word*)at, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);         \
  }                                                                                                              \
  OXCCL_DEVICE void store_relaxed(Word* at, Word value) {                                                        \
    __hip_atomic_store((OXCCL_GLOBAL Word*)at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);              \
  }                                                                                                              \
  OXCCL_DEVICE void store_release(Word* at, Word value) {                                                        \
    __hip_atomic_store((OXCCL_GLOBAL Word*)at, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);              \
  }                                                                                                              \
  OXCCL_DEVICE Word fetch_add_system(Word* at, Word value) {                                                     \
    return __hip_atomic_fetch_add((OXCCL_GLOBAL Word*)at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);   \
  }
OXCCL_ACCESSES(unsigned)
OXCCL_ACCESSES(unsigned long)
OXCCL_ACCESSES(unsigned long long)
#undef OXCCL_ACCESSES

OXCCL_DEVICE void store_relaxed(uint8_t* at, uint8_t value) {
  __hip_atomic_store((OXCCL_GLOBAL uint8_t*)at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

OXCCL_DEVICE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, ""); }
OXCCL_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

OXCCL_DEVICE uint32_t fetch_add(uint32_t* at, uint32_t value) {
  return __hip_atomic_fetch_add((OXCCL_GLOBAL uint32_t*)at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
OXCCL_DEVICE uint32_t swap(uint32_t* at, uint32_t value) {
  return __hip_atomic_exchange((OXCCL_GLOBAL uint32_t*)at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

OXCCL_DEVICE void copy_bytes(void* to, const void* from, size_t bytes) { __builtin_memcpy(to, from, bytes); }

// ---- Access with a hint for the caches ----

template <class T>
OXCCL_DEVICE T load_constant(const T* at) { return *at; }

typedef uint32_t NativeVector __attribute__((ext_vector_type(4), may_alias));

OXCCL_DEVICE Vector load_streaming(const Vector* at) {
  return __builtin_bit_cast(Vector, __builtin_nontemporal_load((const OXCCL_GLOBAL NativeVector*)at));
}
OXCCL_DEVICE void store_streaming(Vector* at, Vector v) {
  __builtin_nontemporal_store(__builtin_bit_cast(NativeVector, v), (OXCCL_GLOBAL NativeVector*)at);
}
// The acquire has emptied the caches that could be stale.
OXCCL_DEVICE Vector load_staged(const Vector* at) {
  const NativeVector words = *(const OXCCL_GLOBAL NativeVector*)at;
  return __builtin_bit_cast(Vector, words);
}
OXCCL_DEVICE void store_staged(Vector* at, Vector v) {
  *(OXCCL_GLOBAL NativeVector*)at = __builtin_bit_cast(NativeVector, v);
}
#undef OXCCL_GLOBAL

// ---- Multicast ----

// These GPUs have no multicast, and the host gives them no such address.
OXCCL_DEVICE void multimem_add(uint32_t*, uint32_t) { __builtin_trap(); }
OXCCL_DEVICE float multimem_load_sum(const float*) { __builtin_trap(); }
OXCCL_DEVICE void multimem_store(float*, float) { __builtin_trap(); }

// ---- Conversions ----

#define OXCCL_HAS_F16_INSTRUCTIONS 1
OXCCL_DEVICE float f16_to_float(uint16_t bits) { return bit_cast<_Float16>(bits); }
OXCCL_DEVICE uint16_t float_to_f16(float value) {
#if defined(__HIP_DEVICE_COMPILE__)
  // Or the compiler would merge a multiply with the conversion, whatever its flags say, and a rounding could be lost.
  asm("" : "+v"(value));
#endif
  return bit_cast<uint16_t>(_Float16(value));
}

// As in platform_cuda.h.
#if defined(__gfx950__) || defined(__gfx1250__)
#define OXCCL_HAS_16_BIT_PAIRS 1
OXCCL_DEVICE uint32_t pair_to_f16(float first, float second) {
  return float_to_f16(first) | uint32_t(float_to_f16(second)) << 16;
}
OXCCL_DEVICE uint32_t pair_to_bf16(float first, float second) {
  typedef float Floats __attribute__((ext_vector_type(2)));
  typedef __bf16 Halves __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, __builtin_convertvector((Floats{first, second}), Halves));
}
#endif

// The instructions would make a NaN or an infinity of what is too large.
OXCCL_DEVICE float saturate(float value, float largest) {
  return value != value ? value : __builtin_amdgcn_fmed3f(value, -largest, largest);
}
#define OXCCL_NARROW_PAIR(name, type, largest)                                                           \
  OXCCL_DEVICE uint16_t name(float first, float second) {                                                \
    return __builtin_amdgcn_cvt_pk_##type##_f32(saturate(first, largest), saturate(second, largest), 0, false); \
  }
// The same instructions give another encoding on gfx942.
#if defined(__gfx942__)
#define OXCCL_HAS_FNUZ_PAIRS 1
OXCCL_NARROW_PAIR(pair_to_e4m3fnuz, fp8, 240)
OXCCL_NARROW_PAIR(pair_to_e5m2fnuz, bf8, 57344)
#elif defined(__gfx950__) || defined(__GFX12__)
#define OXCCL_HAS_8_BIT_PAIRS 1
OXCCL_NARROW_PAIR(pair_to_e4m3, fp8, 448)
OXCCL_NARROW_PAIR(pair_to_e5m2, bf8, 57344)
#endif
#undef OXCCL_NARROW_PAIR

}  // namespace oxccl

#endif
