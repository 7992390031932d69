// All that differs between targets: ordered memory access, and conversions that have an instruction.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

#define DEVICE __device__ __forceinline__

// Loads that each thread has in flight.
constexpr u32 kInFlight = 8;

// What one thread moves at a time.
template <int kBytes>
struct alignas(kBytes) Chunk {
  u32 words[kBytes / 4];
};
typedef Chunk<16> Vector;

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

#if defined(__CUDA_ARCH__)

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// Everything here has system scope, because the other side may be another GPU or the host.
DEVICE u32 load_relaxed(const u32* at) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
DEVICE u64 load_relaxed(const u64* at) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}
DEVICE u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}
DEVICE void store_relaxed(u8* at, u8 value) {
  asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(at), "r"(u32(value)) : "memory");
}
DEVICE void store_relaxed(u32* at, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}
DEVICE void store_relaxed(u64* at, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
DEVICE void store_release(u64* at, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Two 8-byte accesses in one instruction. Each is atomic by itself, and the pair need not be.
DEVICE void load_pair(const u64* at, u64& first, u64& second) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(at) : "memory");
}
DEVICE void store_pair(u64* at, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(first), "l"(second) : "memory");
}

DEVICE u32 fetch_add(u32* at, u32 value) { return atomicAdd(at, value); }
DEVICE u32 swap(u32* at, u32 value) { return atomicExch(at, value); }

// For memory that is touched once: its lines are the first to leave the cache, which keeps the staging buffers there.
DEVICE Vector load_streaming(const Vector* at) {
  Vector v;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(at)
               : "memory");
  return v;
}
DEVICE void store_streaming(Vector* at, Vector v) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(v.words[0]), "r"(v.words[1]),
               "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

// For staged data, once its flag has been acquired. It passes the first-level cache by.
DEVICE Vector load_staged(const Vector* at) {
  Vector v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(at)
               : "memory");
  return v;
}
DEVICE void store_staged(Vector* at, Vector v) {
  asm volatile("st.global.cg.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(v.words[0]), "r"(v.words[1]),
               "r"(v.words[2]), "r"(v.words[3])
               : "memory");
}

DEVICE void spin_hint() {}
// Polls between looks at the host's board, which are slow: about a millisecond's worth.
constexpr u32 kSpinsPerCheck = 2048;

#define HAS_F16_INSTRUCTIONS 1
DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE u16 float_to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#else  // Host C++, for the simulated device.

#define UNROLL
#define NO_UNROLL

DEVICE u32 load_relaxed(const u32* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
DEVICE u64 load_relaxed(const u64* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
DEVICE u64 load_acquire(const u64* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
DEVICE void store_relaxed(u8* at, u8 value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
DEVICE void store_relaxed(u32* at, u32 value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
DEVICE void store_relaxed(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
DEVICE void store_release(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
DEVICE void fence_system() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
DEVICE void fence_device() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

DEVICE void load_pair(const u64* at, u64& first, u64& second) {
  first = __atomic_load_n(at, __ATOMIC_RELAXED);
  second = __atomic_load_n(at + 1, __ATOMIC_RELAXED);
}
DEVICE void store_pair(u64* at, u64 first, u64 second) {
  store_relaxed(at, first);
  store_relaxed(at + 1, second);
}

DEVICE u32 fetch_add(u32* at, u32 value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
DEVICE u32 swap(u32* at, u32 value) { return __atomic_exchange_n(at, value, __ATOMIC_RELAXED); }

DEVICE Vector load_streaming(const Vector* at) { return *at; }
DEVICE void store_streaming(Vector* at, Vector v) { *at = v; }
DEVICE Vector load_staged(const Vector* at) { return *at; }
DEVICE void store_staged(Vector* at, Vector v) { *at = v; }

// The threads of a simulated block take turns, so a spin has to give way.
DEVICE void spin_hint() { __nanosleep(0); }
constexpr u32 kSpinsPerCheck = 32;

#endif
