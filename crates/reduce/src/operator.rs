//! The operators, as types, so that each gets its own kernel.

use crate::number::Number;
use crate::vector::Vector;

pub trait Operator {
    /// Whether it is used enough to deserve a loop for each common number of inputs.
    const HOT: bool;

    fn combine<V: Vector, N: Number>(a: V, b: V) -> V;

    /// What happens to the total of `n` inputs before it is rounded.
    #[inline(always)]
    fn finish<V: Vector, N: Number>(total: V, _n: usize) -> V {
        total
    }
}

macro_rules! operator {
    ($name:ident, $combine:ident, hot: $hot:literal $(, finish: $finish:ident)?) => {
        pub struct $name;

        impl Operator for $name {
            const HOT: bool = $hot;

            #[inline(always)]
            fn combine<V: Vector, N: Number>(a: V, b: V) -> V {
                N::$combine(a, b)
            }

            $(#[inline(always)]
            fn finish<V: Vector, N: Number>(total: V, n: usize) -> V {
                N::$finish(total, n)
            })?
        }
    };
}

operator!(Sum, add, hot: true);
operator!(Prod, mul, hot: false);
operator!(Max, max, hot: false);
operator!(Min, min, hot: false);
operator!(Avg, add, hot: true, finish: divide);

macro_rules! bitwise {
    ($($name:ident = $combine:ident),*) => {$(
        pub struct $name;

        impl Operator for $name {
            const HOT: bool = false;

            #[inline(always)]
            fn combine<V: Vector, N: Number>(a: V, b: V) -> V {
                a.$combine(b)
            }
        }
    )*};
}

bitwise!(And = and, Or = or, Xor = xor);
