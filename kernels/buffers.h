// Access to the caller's buffers, which may start and end anywhere. Nothing outside them is touched.
#pragma once

#include "platform.h"

template <int kBytes>
RARE Chunk<kBytes> load_ragged(u64 address, u64 available) {
  Chunk<kBytes> chunk = {};
  UNROLL for (u32 word = 0; word < kBytes / 4; ++word) {
    const u32 start = 4 * word, end = available < start + 4 ? u32(available) : start + 4;
    if (end == start + 4 && address % 4 == 0) {
      chunk.words[word] = ((const u32*)address)[word];
    } else {
      NO_UNROLL for (u32 at = start; at < end; ++at) chunk.words[word] |= u32(((const u8*)address)[at]) << at % 4 * 8;
    }
  }
  return chunk;
}

// The chunk at `address`, of which only `available` bytes may exist. The rest reads as zeros.
template <int kBytes>
DEVICE Chunk<kBytes> load_input(u64 address, u64 available) {
  if (available >= kBytes && address % kBytes == 0) {
    if constexpr (kBytes == sizeof(Vector)) return load_streaming((const Vector*)address);
    return *(const Chunk<kBytes>*)address;
  }
  return load_ragged<kBytes>(address, available);
}

// For callers that are compiled once for every element type. On AMD most of it is out of line already.
#if defined(OXCCL_TARGET_HIP)
#define SHARED_BY_TYPES DEVICE
#else
#define SHARED_BY_TYPES static __device__ __noinline__
#endif
SHARED_BY_TYPES Vector load_vector_out_of_line(u64 address, u64 available) {
  return load_input<16>(address, available);
}

template <int kBytes>
RARE void store_ragged(u64 address, u64 available, Chunk<kBytes> chunk) {
  UNROLL for (u32 word = 0; word < kBytes / 4; ++word) {
    const u32 start = 4 * word, end = available < start + 4 ? u32(available) : start + 4;
    if (end == start + 4 && address % 4 == 0) {
      ((u32*)address)[word] = chunk.words[word];
    } else {
      NO_UNROLL for (u32 at = start; at < end; ++at) ((u8*)address)[at] = u8(chunk.words[word] >> at % 4 * 8);
    }
  }
}

// Writes as much of `chunk` as fits in the `available` bytes at `address`.
template <int kBytes>
DEVICE void store_output(u64 address, u64 available, Chunk<kBytes> chunk) {
  if (available >= kBytes && address % kBytes == 0) {
    if constexpr (kBytes == sizeof(Vector)) return store_streaming((Vector*)address, chunk);
    *(Chunk<kBytes>*)address = chunk;
    return;
  }
  store_ragged(address, available, chunk);
}
