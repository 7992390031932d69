//! Element formats: from memory to the combining type, and back.
//!
//! Lanes never meet each other, so `widen` may put them in any order that `narrow` undoes. Shifts and masks can then
//! do the work of shuffles.

use std::marker::PhantomData;

use crate::number::Number;
use crate::vector::Vector;

/// An element type of which one vector widens to `K` vectors.
pub trait Format<const K: usize> {
    /// The combining type.
    type Number: Number;
    /// The size of an element.
    const BYTES: usize = size_of::<Self::Number>() / K;
    /// Whether it is used enough to deserve a loop for each common number of inputs.
    const HOT: bool = Self::Number::HOT;

    fn widen<V: Vector>(elements: V) -> [V; K];
    /// Rounds to nearest even, and gives every NaN the same bits.
    fn narrow<V: Vector>(totals: [V; K]) -> V;

    /// Puts values that are in the order of their elements where `widen` would have.
    #[inline(always)]
    fn arrange<V: Vector>(values: [V; K]) -> [V; K] {
        values
    }

    /// Undoes `arrange`.
    #[inline(always)]
    fn in_order<V: Vector>(values: [V; K]) -> [V; K] {
        values
    }
}

/// A type that is combined as it is.
pub struct Plain<N>(PhantomData<N>);

impl<N: Number> Format<1> for Plain<N> {
    type Number = N;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> [V; 1] {
        [elements]
    }

    #[inline(always)]
    fn narrow<V: Vector>([total]: [V; 1]) -> V {
        N::canonical(total)
    }
}

/// Truth values, which are combined as 0 and 1.
pub struct Truth;

impl Format<1> for Truth {
    type Number = u8;

    #[inline(always)]
    fn widen<V: Vector>(bytes: V) -> [V; 1] {
        [bytes.min_u8(bytes.splat(1u8))]
    }

    #[inline(always)]
    fn narrow<V: Vector>([total]: [V; 1]) -> V {
        total
    }
}

pub struct F16;

impl Format<2> for F16 {
    type Number = f32;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> [V; 2] {
        elements.widen_f16()
    }

    #[inline(always)]
    fn narrow<V: Vector>([low, high]: [V; 2]) -> V {
        V::narrow_f16([f32::canonical(low), f32::canonical(high)])
    }
}

/// The top half of an f32.
pub struct Bf16;

impl Format<2> for Bf16 {
    type Number = f32;

    #[inline(always)]
    fn widen<V: Vector>(pairs: V) -> [V; 2] {
        [pairs.shl_u32(16), pairs.mask(0xffff_0000)]
    }

    #[inline(always)]
    fn narrow<V: Vector>(totals: [V; 2]) -> V {
        V::narrow_bf16(totals)
    }

    #[inline(always)]
    fn arrange<V: Vector>(values: [V; 2]) -> [V; 2] {
        V::unzip_u32(values)
    }

    #[inline(always)]
    fn in_order<V: Vector>(values: [V; 2]) -> [V; 2] {
        V::zip_u32(values)
    }
}

/// An 8-bit float with `M` bits of mantissa, whose largest finite value is `LARGEST`. Unlike OCP's, one that is `FNUZ`
/// has a bias of one more, and in the place of a negative zero its only NaN.
pub struct Fp8<const M: u32, const LARGEST: u32, const FNUZ: bool>;
pub type E4M3 = Fp8<3, 448, false>;
pub type E5M2 = Fp8<2, 57344, false>;
pub type E4M3Fnuz = Fp8<3, 240, true>;
pub type E5M2Fnuz = Fp8<2, 57344, true>;

impl<const M: u32, const LARGEST: u32, const FNUZ: bool> Format<4> for Fp8<M, LARGEST, FNUZ> {
    type Number = f32;
    const HOT: bool = false;

    #[inline(always)]
    fn widen<V: Vector>(bytes: V) -> [V; 4] {
        let [a, b] = Self::widen_top_bytes(bytes.shl_u32(8));
        let [c, d] = Self::widen_top_bytes(bytes);
        [a, b, c, d]
    }

    #[inline(always)]
    fn narrow<V: Vector>([a, b, c, d]: [V; 4]) -> V {
        let even = V::narrow_u16([Self::round(a), Self::round(b)]);
        let odd = V::narrow_u16([Self::round(c), Self::round(d)]);
        even.or(odd.shl_u32(8))
    }

    #[inline(always)]
    fn arrange<V: Vector>([first, second, third, fourth]: [V; 4]) -> [V; 4] {
        let ([a, c], [b, d]) = (V::unzip_u32([first, second]), V::unzip_u32([third, fourth]));
        [a, b, c, d]
    }

    #[inline(always)]
    fn in_order<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
        let ([first, second], [third, fourth]) = (V::zip_u32([a, c]), V::zip_u32([b, d]));
        [first, second, third, fourth]
    }
}

impl<const M: u32, const LARGEST: u32, const FNUZ: bool> Fp8<M, LARGEST, FNUZ> {
    const BIAS: u32 = (1 << (6 - M)) - !FNUZ as u32;

    /// Widens the top byte of each 16-bit lane, by way of f16.
    #[inline(always)]
    fn widen_top_bytes<V: Vector>(x: V) -> [V; 2] {
        if FNUZ {
            // Its largest values fit no f16, so that only carries the byte, in its mantissa.
            let [low, high] = x.shr_u32(8).mask(0x00ff_00ff).or(x.splat(0x4000_4000_u32)).widen_f16();
            return [Self::widen_fnuz(low.shr_u32(13).mask(0xff)), Self::widen_fnuz(high.shr_u32(13).mask(0xff))];
        }
        if M == 2 {
            return x.mask(0xff00_ff00).widen_f16();
        }
        // Under a fifth exponent bit of zero, the f16 is the value over 256. Only NaN, all ones, carries into that bit.
        let magnitude = x.shr_u32(1).mask(0x3f80_3f80);
        let nan = magnitude.add_u32(x.splat(0x0080_0080_u32)).mask(0x4000_4000);
        let [low, high] = x.mask(0x8000_8000).or(magnitude).or(nan).widen_f16();
        [low.mul_f32(x.splat(256f32)), high.mul_f32(x.splat(256f32))]
    }

    /// Widens the one byte in each 32-bit lane.
    #[inline(always)]
    fn widen_fnuz<V: Vector>(code: V) -> V {
        let normal = code.mask(0x7f).shl_u32(23 - M).add_u32(code.splat((127 - Self::BIAS) << 23));
        // Without the leading one, and at the next exponent. It is the lesser only where the exponent field is zero.
        let subnormal = normal.add_f32(normal).add_f32(code.splat(0x8000_0000 | (128 - Self::BIAS) << 23));
        let is_number = code.add_u32(code.splat(0x80_u32)).mask(0xff).min_u32(code.splat(1_u32));
        let nan = is_number.add_u32(code.splat(u32::MAX)).mask(0x7fc0_0000);
        normal.min_u32(subnormal).or(code.mask(0x80).shl_u32(24)).or(nan)
    }

    /// Saturates and rounds, leaving the result in the low byte of each lane.
    #[inline(always)]
    fn round<V: Vector>(x: V) -> V {
        let smallest_normal = (128 - Self::BIAS) << 23;
        let magnitude = x.mask(0x7fff_ffff).min_u32(x.splat(LARGEST as f32));
        let exponent = magnitude.mask(0x7f80_0000).max_u32(x.splat(smallest_normal));
        // The last place of `anchor` is the result's, so the add rounds, and leaves the significand in the low bits.
        let anchor = exponent.add_u32(x.splat((23 - M) << 23));
        let significand = magnitude.add_f32(anchor).mask(0xff);
        // Its leading one, and any carry from rounding up, add to the exponent field.
        let field = exponent.add_u32(x.splat(smallest_normal.wrapping_neg())).shr_u32(23 - M);
        let (sign, unsigned) = (x.shr_u32(24).mask(0x80), field.add_u32(significand));
        if FNUZ {
            return x.if_nan_f32(x.splat(0x80_u32), unsigned.or(sign.min_u32(unsigned.shl_u32(7))));
        }
        x.if_nan_f32(x.splat(0x7f_u32), unsigned.or(sign))
    }
}
