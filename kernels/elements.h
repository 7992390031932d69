// The element types: how each is stored, the type in which it is combined, and the way there and back.
#pragma once

#include "layout.h"
#include "platform.h"

template <class Signed, class Unsigned>
struct Integer {
  typedef Signed Stored;
  typedef Signed Wide;
  static DEVICE Wide widen(Stored value) { return value; }
  static DEVICE Stored narrow(Wide value) { return value; }
  static DEVICE Wide divide(Wide total, u32 n) { return Wide(total / Wide(n)); }
  static DEVICE Wide combine(u32 op, Wide a, Wide b) {
    // Unsigned arithmetic wraps, where signed overflow would be undefined.
    if (op == kProd) return Wide(Unsigned(a) * Unsigned(b));
    if (op == kMax) return a > b ? a : b;
    if (op == kMin) return a < b ? a : b;
    return Wide(Unsigned(a) + Unsigned(b));
  }
};

// Bits never meet their neighbours, so a word stands for any integers. It does for eight truth values too, once each is
// 0 or 1. Such calls have no average, scale or bias.
template <bool kAreTruths>
struct Bitwise {
  typedef u64 Stored;
  typedef u64 Wide;
  static DEVICE u64 widen(u64 word) {
    // The add carries into the top bit of each byte that has a lower one set.
    constexpr u64 kLow = 0x7f7f7f7f7f7f7f7f;
    return kAreTruths ? ((((word & kLow) + kLow) | word) & ~kLow) >> 7 : word;
  }
  static DEVICE u64 narrow(u64 word) { return word; }
  static DEVICE u64 divide(u64 total, u32) { return total; }
  static DEVICE u64 combine(u32 op, u64 a, u64 b) {
    if (op == kAnd || op == kProd || op == kMin) return a & b;
    return op == kXor ? a ^ b : a | b;
  }
};

template <class Real, class Bits>
struct Float {
  typedef Real Stored;
  typedef Real Wide;
  static DEVICE Wide widen(Stored value) { return value; }
  static DEVICE Stored narrow(Wide value) { return value; }
  static DEVICE Wide divide(Wide total, u32 n) {
    if (n & (n - 1)) return total / Wide(n);
    // A power of two has an exact reciprocal, with the exponent negated, so the cheaper product has the same bits.
    return total * bit_cast<Wide>(2 * bit_cast<Bits>(Wide(1)) - bit_cast<Bits>(Wide(n)));
  }
  static DEVICE Wide combine(u32 op, Wide a, Wide b) {
    if (op == kSum || op == kAvg) return a + b;
    if (op == kProd) return a * b;
    if (a != a) return b;
    if (b != b) return a;
    if (a != b) return (a > b) == (op == kMax) ? a : b;
    // Equal values differ at most in the sign of a zero.
    const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
    return bit_cast<Wide>(op == kMax ? x & y : x | y);
  }
};

typedef Float<float, u32> F32;
typedef Float<double, u64> F64;

// A float with a narrower exponent than f32's. Codes above kLargestFinite are NaNs, but for kInfinity if there is one.
// Values too large for it become kOverflow.
template <class Bits, int kExponent, int kMantissa, u32 kLargestFinite, bool kHasInfinity, u32 kOverflow>
struct SmallFloat : F32 {
  typedef Bits Stored;
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr int kSignBit = kExponent + kMantissa;
  static constexpr u32 kMagnitude = (1u << kSignBit) - 1;

  static DEVICE float power_of_two(int exponent) { return bit_cast<float>(u32(exponent + 127) << 23); }

  static DEVICE float widen(Stored code) {
    const u32 magnitude = code & kMagnitude;
    u32 bits = bit_cast<u32>(bit_cast<float>(magnitude << kDropped) * power_of_two(127 - kBias));
    if (magnitude > kLargestFinite) bits = kHasInfinity && magnitude == kLargestFinite + 1 ? 0x7f800000 : 0x7fc00000;
    return bit_cast<float>(bits | u32(code >> kSignBit) << 31);
  }

  static DEVICE Stored narrow(float value) {
    const u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return Stored(kMagnitude);
    u32 code;
    if (magnitude < u32(128 - kBias) << 23) {
      // Adding this leaves the subnormal's mantissa in the low bits, rounded to nearest even by the add itself.
      const float offset = power_of_two(1 - kBias + kDropped);
      code = bit_cast<u32>(bit_cast<float>(magnitude) + offset) - bit_cast<u32>(offset);
    } else {
      const u32 rounded = magnitude + (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
      code = (rounded >> kDropped) - (u32(127 - kBias) << kMantissa);
    }
    return Stored((code > kLargestFinite ? kOverflow : code) | (bits >> 31) << kSignBit);
  }
};

typedef SmallFloat<u8, 4, 3, 0x7e, false, 0x7e> F8E4M3;
typedef SmallFloat<u8, 5, 2, 0x7b, true, 0x7b> F8E5M2;

// gfx942's encoding. Its bias is one more, it has no infinity, and the code of a negative zero is its only NaN.
template <int kExponent, int kMantissa>
struct Fnuz : F32 {
  typedef u8 Stored;
  typedef SmallFloat<u8, kExponent, kMantissa, 0x7f, false, 0x7f> Doubled;

  static DEVICE float widen(u8 code) { return code == 0x80 ? bit_cast<float>(0x7fc00000) : Doubled::widen(code) / 2; }

  static DEVICE u8 narrow(float value) {
    const u8 code = Doubled::narrow(value * 2);
    return value != value ? 0x80 : code == 0x80 ? 0 : code;
  }
};

typedef Fnuz<4, 3> F8E4M3Fnuz;
typedef Fnuz<5, 2> F8E5M2Fnuz;

#if defined(OXCCL_HAS_F16_INSTRUCTIONS)
struct F16 : F32 {
  typedef u16 Stored;
  static DEVICE float widen(u16 bits) { return f16_to_float(bits); }
  static DEVICE u16 narrow(float value) { return float_to_f16(value); }
};
#else
typedef SmallFloat<u16, 5, 10, 0x7bff, true, 0x7c00> F16;
#endif

struct Bf16 : F32 {
  typedef u16 Stored;
  static DEVICE float widen(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
  static DEVICE u16 narrow(float value) {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? u16(0x7fff) : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// Two elements, with the first in the low bits.
template <class Element>
DEVICE u32 narrow_pair(float first, float second) {
  return Element::narrow(first) | u32(Element::narrow(second)) << 8 * sizeof(typename Element::Stored);
}

#define NARROW_PAIR(Element, instruction) \
  template <>                             \
  DEVICE u32 narrow_pair<Element>(float first, float second) { return instruction(first, second); }

#if defined(OXCCL_HAS_16_BIT_PAIRS)
NARROW_PAIR(F16, pair_to_f16)
NARROW_PAIR(Bf16, pair_to_bf16)
#endif
#if defined(OXCCL_HAS_8_BIT_PAIRS)
NARROW_PAIR(F8E4M3, pair_to_e4m3)
NARROW_PAIR(F8E5M2, pair_to_e5m2)
#endif
#if defined(OXCCL_HAS_FNUZ_PAIRS)
NARROW_PAIR(F8E4M3Fnuz, pair_to_e4m3fnuz)
NARROW_PAIR(F8E5M2Fnuz, pair_to_e5m2fnuz)
constexpr bool kFp8IsFnuz = true;
#else
constexpr bool kFp8IsFnuz = false;
#endif

// Calls `use` with a value of the type in which `op` combines `dtype`. The branch is the same in every thread.
// With kAreWide the elements are in the combining width already, so one narrow float stands for all of its size.
template <bool kAreWide = false, class Use>
DEVICE void with_element_type(u32 dtype, u32 op, Use use) {
  if (dtype == kBool) return use(Bitwise<true>());
  if (op == kAnd || op == kOr || op == kXor) return use(Bitwise<false>());
  switch (dtype) {
    case kI8: return use(Integer<i8, u32>());
    case kU8: return use(Integer<u8, u32>());
    case kI16: return use(Integer<i16, u32>());
    case kU16: return use(Integer<u16, u32>());
    case kI32: return use(Integer<i32, u32>());
    case kU32: return use(Integer<u32, u32>());
    case kI64: return use(Integer<i64, u64>());
    case kU64: return use(Integer<u64, u64>());
    case kF32: return use(F32());
    case kF64: return use(F64());
  }
  if constexpr (kAreWide) {
    return dtype == kF16 || dtype == kBf16 ? use(F16()) : use(F8E4M3());
  } else {
    switch (dtype) {
      case kF16: return use(F16());
      case kBf16: return use(Bf16());
      case kF8e4m3: return use(F8E4M3());
      case kF8e5m2: return use(F8E5M2());
      case kF8e4m3fnuz: return use(F8E4M3Fnuz());
      case kF8e5m2fnuz: return use(F8E5M2Fnuz());
    }
  }
}
