//! The kernel for each instruction set, element type and operator.

use oxccl_core::{DataType, ReduceOp, Simd};

use crate::adjusted::Recipe;
use crate::format::{Bf16, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, F16, Format, Plain, Truth};
use crate::kernel::Job;
use crate::operator::{And, Avg, Max, Min, Or, Prod, Sum, Xor};
use crate::rmsnorm::Task;
use crate::vector::{self, Vector};

/// Indexed by element type.
pub type Table = [Row; DataType::ALL.len()];

type Kernel = unsafe fn(&Job);

pub struct Row {
    /// In the order of [`ReduceOp::ALL`].
    pub plain: [Kernel; ReduceOp::ALL.len()],
    pub adjusted: unsafe fn(&Job, &Recipe),
    pub rmsnorm: Option<unsafe fn(&Task)>,
}

pub static PORTABLE: Table = table::<vector::Portable>();

/// The kernels for `simd`, if this processor can run them.
pub fn detect(simd: Simd) -> Option<&'static Table> {
    match simd {
        Simd::Portable => Some(&PORTABLE),
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2 if vector::Avx2::detected() => Some(&const { table::<vector::Avx2>() }),
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512 if vector::Avx512::detected() => Some(&const { table::<vector::Avx512>() }),
        #[cfg(target_arch = "aarch64")]
        Simd::Neon => Some(&const { table::<vector::Neon>() }),
        _ => None,
    }
}

/// In the order of [`DataType::ALL`].
const fn table<V: Vector>() -> Table {
    [
        signed_row::<V, Plain<i8>, Plain<u8>>(),
        row::<V, Plain<u8>, 1>(),
        signed_row::<V, Plain<i32>, Plain<u32>>(),
        row::<V, Plain<u32>, 1>(),
        signed_row::<V, Plain<i64>, Plain<u64>>(),
        row::<V, Plain<u64>, 1>(),
        normed_row::<V, F16, 2>(),
        normed_row::<V, Plain<f32>, 1>(),
        row::<V, Plain<f64>, 1>(),
        normed_row::<V, Bf16, 2>(),
        row::<V, E4M3, 4>(),
        row::<V, E5M2, 4>(),
        signed_row::<V, Plain<i16>, Plain<u16>>(),
        row::<V, Plain<u16>, 1>(),
        truth_row::<V>(),
        // Only gfx942's calls across hosts need these, which is not worth compiling them for each instruction set.
        row::<vector::Portable, E4M3Fnuz, 4>(),
        row::<vector::Portable, E5M2Fnuz, 4>(),
    ]
}

const fn row<V: Vector, F: Format<K>, const K: usize>() -> Row {
    let plain =
        [V::run::<F, Sum, K>, V::run::<F, Prod, K>, V::run::<F, Max, K>, V::run::<F, Min, K>, V::run::<F, Avg, K>];
    Row { plain: with_bitwise::<V>(plain), adjusted: V::run_adjusted::<F, K>, rmsnorm: None }
}

const fn normed_row<V: Vector, F: Format<K>, const K: usize>() -> Row {
    Row { rmsnorm: Some(V::run_rmsnorm::<F, K>), ..row::<V, F, K>() }
}

/// Wrapping sums and products do not depend on the sign, so they share the unsigned kernels.
const fn signed_row<V: Vector, S: Format<1>, U: Format<1>>() -> Row {
    let plain =
        [V::run::<U, Sum, 1>, V::run::<U, Prod, 1>, V::run::<S, Max, 1>, V::run::<S, Min, 1>, V::run::<S, Avg, 1>];
    Row { plain: with_bitwise::<V>(plain), adjusted: V::run_adjusted::<S, 1>, rmsnorm: None }
}

/// The bitwise operators see only bytes, so all numbers share their kernels.
const fn with_bitwise<V: Vector>([sum, prod, max, min, avg]: [Kernel; 5]) -> [Kernel; ReduceOp::ALL.len()] {
    [sum, prod, max, min, avg, V::run::<Plain<u8>, And, 1>, V::run::<Plain<u8>, Or, 1>, V::run::<Plain<u8>, Xor, 1>]
}

/// No call asks for an average, a scale or a bias of these. So `adjusted` only ever gets one input.
const fn truth_row<V: Vector>() -> Row {
    let (and, or): (Kernel, Kernel) = (V::run::<Truth, And, 1>, V::run::<Truth, Or, 1>);
    Row {
        plain: [or, and, or, and, or, and, or, V::run::<Truth, Xor, 1>],
        adjusted: V::run_adjusted::<Truth, 1>,
        rmsnorm: None,
    }
}
