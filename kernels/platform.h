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
