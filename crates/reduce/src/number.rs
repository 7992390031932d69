//! Arithmetic in each combining type.

use crate::vector::Vector;

/// The NaN that every f32 result is turned into. Which NaN the hardware gives depends on the processor, and on the
/// order in which the compiler put the operands. This one stays all ones when it is cut to a narrower format.
pub const NAN_F32: u32 = u32::MAX >> 1;
const NAN_F64: u64 = u64::MAX >> 1;

/// The most ranks of an average.
pub const MAX_DIVISOR: usize = 1 << 20;

/// A type that elements are combined in. Each function treats its vectors as lanes of that type.
pub trait Number: Sized {
    /// Whether it is used enough to deserve a loop for each common number of inputs.
    const HOT: bool = false;

    fn add<V: Vector>(a: V, b: V) -> V;
    fn mul<V: Vector>(a: V, b: V) -> V;
    fn min<V: Vector>(a: V, b: V) -> V;
    fn max<V: Vector>(a: V, b: V) -> V;
    /// Divides by `n`, which is from 2 to [`MAX_DIVISOR`].
    fn divide<V: Vector>(total: V, n: usize) -> V;

    /// Only floats are ever scaled so.
    #[inline(always)]
    fn times_power_of_two<V: Vector>(total: V, _exponent: i8) -> V {
        total
    }

    /// Gives every NaN the same bits.
    #[inline(always)]
    fn canonical<V: Vector>(total: V) -> V {
        total
    }
}

macro_rules! forward {
    ($($name:ident = $method:ident),*) => {$(
        #[inline(always)]
        fn $name<V: Vector>(a: V, b: V) -> V {
            a.$method(b)
        }
    )*};
}

macro_rules! integer {
    ($type:ty: $add:ident, $mul:ident, $min:ident, $max:ident $(, divide in $float:ty)?) => {
        impl Number for $type {
            forward!(add = $add, mul = $mul, min = $min, max = $max);

            #[inline(always)]
            fn divide<V: Vector>(total: V, n: usize) -> V {
                total.map(|lane: $type| quotient!(lane, n, $type $(, $float)?))
            }
        }
    };
}

/// No instruction set divides vectors of integers, but a float with bits to spare gives the same quotient.
macro_rules! quotient {
    ($lane:ident, $n:ident, $type:ty) => {
        $lane / $n as $type
    };
    ($lane:ident, $n:ident, $type:ty, $float:ty) => {
        // SAFETY: n is at least 2, so even the quotient of a u32 fits an i32.
        unsafe { (<$float>::from($lane) / $n as $float).to_int_unchecked::<i32>() as $type }
    };
}

integer!(i8: add_u8, mul_u8, min_i8, max_i8, divide in f32);
integer!(u8: add_u8, mul_u8, min_u8, max_u8, divide in f32);
integer!(i16: add_u16, mul_u16, min_i16, max_i16, divide in f32);
integer!(u16: add_u16, mul_u16, min_u16, max_u16, divide in f32);
integer!(i32: add_u32, mul_u32, min_i32, max_i32, divide in f64);
integer!(u32: add_u32, mul_u32, min_u32, max_u32, divide in f64);
integer!(i64: add_u64, mul_u64, min_i64, max_i64);
integer!(u64: add_u64, mul_u64, min_u64, max_u64);

macro_rules! float {
    ($type:ty: $add:ident, $mul:ident, $div:ident, $min:ident, $max:ident, $if_nan:ident, $nan:ident,
     hot: $hot:literal) => {
        impl Number for $type {
            const HOT: bool = $hot;

            forward!(add = $add, mul = $mul);

            // A NaN gives way to the other operand. Then the two orders differ only for +0 and -0, in the sign bit.
            #[inline(always)]
            fn min<V: Vector>(a: V, b: V) -> V {
                let a = a.$if_nan(b, a);
                let b = b.$if_nan(a, b);
                a.$min(b).or(b.$min(a))
            }

            #[inline(always)]
            fn max<V: Vector>(a: V, b: V) -> V {
                let a = a.$if_nan(b, a);
                let b = b.$if_nan(a, b);
                a.$max(b).and(b.$max(a))
            }

            #[inline(always)]
            fn divide<V: Vector>(total: V, n: usize) -> V {
                total.$div(total.splat(n as $type))
            }

            #[inline(always)]
            fn times_power_of_two<V: Vector>(total: V, exponent: i8) -> V {
                total.$mul(total.splat(f64::from_bits(((1023 + i64::from(exponent)) as u64) << 52) as $type))
            }

            #[inline(always)]
            fn canonical<V: Vector>(total: V) -> V {
                total.$if_nan(total.splat($nan), total)
            }
        }
    };
}

float!(f32: add_f32, mul_f32, div_f32, min_f32, max_f32, if_nan_f32, NAN_F32, hot: true);
float!(f64: add_f64, mul_f64, div_f64, min_f64, max_f64, if_nan_f64, NAN_F64, hot: false);
