// The memory accesses of platform.h, for targets whose compilers have GCC's atomic builtins. Those have system scope.

#ifndef OXCCL_NCCL_DEVICE_PLATFORM_BUILTINS_H_
#define OXCCL_NCCL_DEVICE_PLATFORM_BUILTINS_H_

namespace oxccl {

#define OXCCL_ACCESSES(Word)                                                                               \
  OXCCL_DEVICE Word load_relaxed(const Word* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }         \
  OXCCL_DEVICE Word load_acquire(const Word* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }         \
  OXCCL_DEVICE void store_relaxed(Word* at, Word value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); } \
  OXCCL_DEVICE void store_release(Word* at, Word value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); } \
  OXCCL_DEVICE Word fetch_add_system(Word* at, Word value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
OXCCL_ACCESSES(unsigned)
OXCCL_ACCESSES(unsigned long)
OXCCL_ACCESSES(unsigned long long)
#undef OXCCL_ACCESSES

OXCCL_DEVICE void store_relaxed(uint8_t* at, uint8_t value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }

OXCCL_DEVICE void fence_system() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

OXCCL_DEVICE uint32_t fetch_add(uint32_t* at, uint32_t value) { return fetch_add_system(at, value); }
OXCCL_DEVICE uint32_t swap(uint32_t* at, uint32_t value) { return __atomic_exchange_n(at, value, __ATOMIC_RELAXED); }

template <class T>
OXCCL_DEVICE T load_constant(const T* at) { return *at; }

OXCCL_DEVICE void copy_bytes(void* to, const void* from, size_t bytes) { __builtin_memcpy(to, from, bytes); }

OXCCL_DEVICE Vector load_streaming(const Vector* at) { return *at; }
OXCCL_DEVICE void store_streaming(Vector* at, Vector v) { *at = v; }
OXCCL_DEVICE Vector load_staged(const Vector* at) { return *at; }
OXCCL_DEVICE void store_staged(Vector* at, Vector v) { *at = v; }

}  // namespace oxccl

#endif
