// The device API's platform layer, and the short names that these kernels use with it.
#pragma once

#include "nccl_device.h"

#if defined(OXCCL_TARGET_HIP)
#include "dialect_hip.h"
#endif

using namespace oxccl;

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

#define DEVICE OXCCL_DEVICE
#define UNROLL OXCCL_UNROLL
#define NO_UNROLL OXCCL_NO_UNROLL

// Loads that each thread has in flight.
constexpr u32 kInFlight = 8;

// AMD's compiler takes twice as long for code that is all inline, so there the rare paths are calls. The simulated GPU
// follows AMD's at wave 64, and NVIDIA's at 32.
#if defined(OXCCL_TARGET_HIP) || __OXCCL_SIM_WAVE__ == 64
constexpr bool kCallsRarePaths = true;
#define RARE OXCCL_DEVICE_NOINLINE
#else
constexpr bool kCallsRarePaths = false;
#define RARE DEVICE
#endif

// `work` must capture by value and call nothing else that is rare, or the kernel would need a stack.
template <class Work>
RARE auto rarely(Work work) {
  return work();
}
