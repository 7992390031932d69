//! The few vector operations of the products, for each instruction set and element type.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use oxccl_core::{DataType, Result, Simd};
use oxccl_reduce::Reducer;

use super::product::{self, Kernels, Product, Term};

/// A vector of `f32`.
///
/// # Safety
/// For every method, the processor has the instruction set, and pointers reach a vector, or for 16-bit elements two.
pub trait Lanes: Copy {
    const COUNT: usize;

    unsafe fn zero() -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `half` 0 and 1 together give each element once, in whatever order is cheapest.
    unsafe fn of_bf16(from: *const u16, half: usize) -> Self;
    unsafe fn of_f16(from: *const u16, half: usize) -> Self;
    unsafe fn multiply_add(self, factor: Self, sum: Self) -> Self;
    unsafe fn total(self) -> f32;
    /// Any address will do.
    unsafe fn prefetch(_: *const u16) {}
}

pub trait Format {
    unsafe fn widen<L: Lanes>(from: *const u16, half: usize) -> L;
    fn widen_in_order(from: &[u16], to: &mut [f32]);
    fn narrow(from: &[f32], to: &mut [u16]);
}

struct Bf16;
struct F16;

impl Format for Bf16 {
    #[inline(always)]
    unsafe fn widen<L: Lanes>(from: *const u16, half: usize) -> L {
        // SAFETY: the contract is the same.
        unsafe { L::of_bf16(from, half) }
    }

    #[inline(always)]
    fn widen_in_order(from: &[u16], to: &mut [f32]) {
        to.iter_mut().zip(from).for_each(|(to, &bits)| *to = f32::from_bits(u32::from(bits) << 16));
    }

    #[inline(always)]
    fn narrow(from: &[f32], to: &mut [u16]) {
        for (to, value) in to.iter_mut().zip(from) {
            let bits = value.to_bits();
            *to = if value.is_nan() { 0x7fff } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 };
        }
    }
}

impl Format for F16 {
    #[inline(always)]
    unsafe fn widen<L: Lanes>(from: *const u16, half: usize) -> L {
        // SAFETY: the contract is the same.
        unsafe { L::of_f16(from, half) }
    }

    fn widen_in_order(from: &[u16], to: &mut [f32]) {
        from.reinterpret_cast::<half::f16>().convert_to_f32_slice(to);
    }

    fn narrow(from: &[f32], to: &mut [u16]) {
        to.reinterpret_cast_mut::<half::f16>().convert_from_f32_slice(from);
    }
}

/// The kernels for `bf16` and `f16`, with tiles of `$columns`: four rows of them, and one, must fit the registers.
macro_rules! kernels {
    ($lanes:ty, $columns:literal $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn widen<F: Format>(from: *const u16, len: usize, to: *mut f32) {
            // SAFETY: the contract is the same.
            unsafe { product::widen::<$lanes, F>(from, len, to) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply<F: Format>(product: &Product) {
            // SAFETY: the contract is the same.
            unsafe { product::multiply::<$lanes, F, $columns>(product) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn narrow<F: Format>(values: &[f32], to: *mut u16) {
            // SAFETY: the contract is the same.
            unsafe { product::narrow::<F>(values, to) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn weighted_sum<F: Format>(terms: &[Term], to: *mut u16, len: usize) {
            // SAFETY: the contract is the same.
            unsafe { product::weighted_sum::<F>(terms, to, len) }
        }
        const fn of<F: Format>() -> Kernels {
            Kernels { widen: widen::<F>, multiply: multiply::<F>, narrow: narrow::<F>, weighted_sum: weighted_sum::<F> }
        }
        &const { [of::<Bf16>(), of::<F16>()] }
    }};
}

/// Those of `simd`, or of the best that this processor has.
pub fn kernels(simd: Option<Simd>, dtype: DataType) -> Result<&'static Kernels> {
    let both: &[Kernels; 2] = match Reducer::new(simd)?.simd() {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512 => kernels!(std::arch::x86_64::__m512, 6, "avx512f"),
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2 if is_x86_feature_detected!("fma") => kernels!(std::arch::x86_64::__m256, 3, "avx2,fma,f16c"),
        _ => kernels!([f32; 4], 3),
    };
    Ok(&both[usize::from(dtype == DataType::F16)])
}

/// Plain Rust, which the compiler turns into SSE2 or NEON.
impl Lanes for [f32; 4] {
    const COUNT: usize = 4;

    #[inline(always)]
    unsafe fn zero() -> Self {
        [0.0; 4]
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: see the trait.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: see the trait.
        unsafe { to.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn of_bf16(from: *const u16, half: usize) -> Self {
        // SAFETY: see the trait.
        unsafe { upper_halves(from, half) }.map(f32::from_bits)
    }

    #[inline(always)]
    unsafe fn of_f16(from: *const u16, half: usize) -> Self {
        // SAFETY: see the trait.
        unsafe { upper_halves(from, half) }.map(|bits| {
            // In the place of an f32's, the fields give 2^-112 of the value, subnormal or not.
            let magnitude = (bits & 0x7fff_0000) >> 3;
            let finite = (f32::from_bits(magnitude) * f32::from_bits((127 + 112) << 23)).to_bits();
            f32::from_bits(bits & 1 << 31 | finite | if magnitude >= 31 << 23 { 255 << 23 } else { 0 })
        })
    }

    #[inline(always)]
    unsafe fn multiply_add(self, factor: Self, sum: Self) -> Self {
        // Without an instruction for it, fusing would be a call.
        std::array::from_fn(|lane| match cfg!(target_arch = "aarch64") {
            true => self[lane].mul_add(factor[lane], sum[lane]),
            false => self[lane] * factor[lane] + sum[lane],
        })
    }

    #[inline(always)]
    unsafe fn total(self) -> f32 {
        (self[0] + self[2]) + (self[1] + self[3])
    }
}

/// One element of each of four pairs, in the upper half of a word.
#[inline(always)]
unsafe fn upper_halves(from: *const u16, half: usize) -> [u32; 4] {
    // SAFETY: the caller has eight elements.
    unsafe { from.cast::<[u32; 4]>().read_unaligned() }
        .map(|pair| if half == 0 { pair << 16 } else { pair >> 16 << 16 })
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Lanes;

    /// Methods whose bodies are intrinsics.
    macro_rules! intrinsics {
        ($(fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
            #[inline(always)]
            unsafe fn $name($($arguments)*) $(-> $result)? {
                // SAFETY: see the trait.
                unsafe { $body }
            }
        )*};
    }

    impl Lanes for __m256 {
        const COUNT: usize = 8;

        intrinsics! {
            fn zero() -> Self { _mm256_setzero_ps() }
            fn load(from: *const f32) -> Self { _mm256_loadu_ps(from) }
            fn store(self, to: *mut f32) { _mm256_storeu_ps(to, self) }
            // Picking the halves of pairs would keep the pairs in registers, of which there are too few.
            fn of_bf16(from: *const u16, half: usize) -> Self {
                let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.add(8 * half).cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
            }
            fn of_f16(from: *const u16, half: usize) -> Self {
                _mm256_cvtph_ps(_mm_loadu_si128(from.add(8 * half).cast()))
            }
            fn multiply_add(self, factor: Self, sum: Self) -> Self { _mm256_fmadd_ps(self, factor, sum) }
            fn total(self) -> f32 {
                let four = _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self));
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            }
            fn prefetch(at: *const u16) { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }
        }
    }

    impl Lanes for __m512 {
        const COUNT: usize = 16;

        intrinsics! {
            fn zero() -> Self { _mm512_setzero_ps() }
            fn load(from: *const f32) -> Self { _mm512_loadu_ps(from) }
            fn store(self, to: *mut f32) { _mm512_storeu_ps(to, self) }
            fn of_bf16(from: *const u16, half: usize) -> Self {
                let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.add(16 * half).cast()));
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
            }
            fn of_f16(from: *const u16, half: usize) -> Self {
                _mm512_cvtph_ps(_mm256_loadu_si256(from.add(16 * half).cast()))
            }
            fn multiply_add(self, factor: Self, sum: Self) -> Self { _mm512_fmadd_ps(self, factor, sum) }
            fn total(self) -> f32 { _mm512_reduce_add_ps(self) }
            fn prefetch(at: *const u16) { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }
        }
    }
}
