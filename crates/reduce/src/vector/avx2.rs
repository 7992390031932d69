//! x86-64 with AVX2 and F16C.

use std::arch::x86_64::*;

use super::{Vector, short};
use crate::adjusted::{self, Recipe};
use crate::format::Format;
use crate::kernel::{self, Job};
use crate::operator::Operator;
use crate::rmsnorm::{self, Task};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx2(__m256i);

impl Avx2 {
    pub fn detected() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }
}

// SAFETY: it is 32 bytes of plain bits.
unsafe impl Vector for Avx2 {
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run<F: Format<K>, O: Operator, const K: usize>(job: &Job) {
        // SAFETY: the contract is the same.
        unsafe { kernel::run::<Self, F, O, K>(job) }
    }

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run_adjusted<F: Format<K>, const K: usize>(job: &Job, recipe: &Recipe) {
        // SAFETY: the contract is the same.
        unsafe { adjusted::run::<Self, F, K>(job, recipe) }
    }

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run_rmsnorm<F: Format<K>, const K: usize>(task: &Task) {
        // SAFETY: the contract is the same.
        unsafe { rmsnorm::run::<Self, F, K>(task) }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        // SAFETY: `self` proves the instruction set, and the caller vouches for the bytes and the fence.
        unsafe { _mm256_stream_si256(to.cast(), self.0) }
    }

    #[inline(always)]
    unsafe fn load_short(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller vouches for the instruction set and the bytes, and both parts lie within them.
        unsafe {
            let rest = bytemuck::cast(short::load(from.add(bytes & 16), bytes % 16));
            Self(if bytes < 16 {
                _mm256_zextsi128_si256(rest)
            } else {
                _mm256_set_m128i(rest, _mm_loadu_si128(from.cast()))
            })
        }
    }

    #[inline(always)]
    unsafe fn store_short(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for the bytes, and both parts lie within them.
        unsafe {
            let mut rest = _mm256_castsi256_si128(self.0);
            if bytes >= 16 {
                _mm_storeu_si128(to.cast(), rest);
                rest = _mm256_extracti128_si256::<1>(self.0);
            }
            short::store(bytemuck::cast(rest), to.add(bytes & 16), bytes % 16);
        }
    }

    instructions! {
        and = _mm256_and_si256,
        or = _mm256_or_si256,
        xor = _mm256_xor_si256,
        add_u16 = _mm256_add_epi16,
        mul_u16 = _mm256_mullo_epi16,
        min_i16 = _mm256_min_epi16,
        min_u16 = _mm256_min_epu16,
        max_i16 = _mm256_max_epi16,
        max_u16 = _mm256_max_epu16,
        add_u8 = _mm256_add_epi8,
        add_u32 = _mm256_add_epi32,
        add_u64 = _mm256_add_epi64,
        add_f32 = _mm256_add_ps,
        add_f64 = _mm256_add_pd,
        mul_u8 = mul_bytes,
        mul_u32 = _mm256_mullo_epi32,
        mul_f32 = _mm256_mul_ps,
        mul_f64 = _mm256_mul_pd,
        div_f32 = _mm256_div_ps,
        div_f64 = _mm256_div_pd,
        min_i8 = _mm256_min_epi8,
        min_u8 = _mm256_min_epu8,
        min_i32 = _mm256_min_epi32,
        min_u32 = _mm256_min_epu32,
        min_f32 = _mm256_min_ps,
        min_f64 = _mm256_min_pd,
        max_i8 = _mm256_max_epi8,
        max_u8 = _mm256_max_epu8,
        max_i32 = _mm256_max_epi32,
        max_u32 = _mm256_max_epu32,
        max_f32 = _mm256_max_ps,
        max_f64 = _mm256_max_pd,
    }

    #[inline(always)]
    fn shl_u32(self, bits: u32) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe { Self(_mm256_sllv_epi32(self.0, self.splat(bits).0)) }
    }

    #[inline(always)]
    fn shr_u32(self, bits: u32) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe { Self(_mm256_srlv_epi32(self.0, self.splat(bits).0)) }
    }

    #[inline(always)]
    fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let x = _mm256_castsi256_ps(self.0);
            Self(_mm256_blendv_epi8(otherwise.0, then.0, _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(x, x))))
        }
    }

    #[inline(always)]
    fn if_nan_f64(self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let x = _mm256_castsi256_pd(self.0);
            Self(_mm256_blendv_epi8(otherwise.0, then.0, _mm256_castpd_si256(_mm256_cmp_pd::<_CMP_UNORD_Q>(x, x))))
        }
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let low = _mm256_cvtph_ps(_mm256_castsi256_si128(self.0));
            let high = _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(self.0));
            [Self(_mm256_castps_si256(low)), Self(_mm256_castps_si256(high))]
        }
    }

    #[inline(always)]
    fn narrow_f16([low, high]: [Self; 2]) -> Self {
        // SAFETY: the vectors prove the instruction set.
        unsafe {
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(low.0));
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(high.0));
            Self(_mm256_set_m128i(high, low))
        }
    }

    // Packing first and rounding in 16-bit lanes takes 12 instructions for 15.
    #[inline(always)]
    fn narrow_bf16([even, odd]: [Self; 2]) -> Self {
        // SAFETY: the vectors prove the instruction set.
        unsafe {
            let all = |bits: u16| even.splat(bits).0;
            let dropped = _mm256_blend_epi16::<0xaa>(even.0, _mm256_slli_epi32::<16>(odd.0));
            let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even.0), odd.0);
            // The last bit kept tips a tie over the half, if it is odd. The comparison is signed, and gives -1.
            let over_half = _mm256_or_si256(_mm256_xor_si256(dropped, all(0x8000)), _mm256_and_si256(kept, all(1)));
            let rounded = _mm256_sub_epi16(kept, _mm256_cmpgt_epi16(over_half, all(0)));
            let nan = _mm256_cmpgt_epi16(_mm256_and_si256(kept, all(0x7fff)), all(0x7f80));
            Self(_mm256_blendv_epi8(rounded, all(0x7fff), nan))
        }
    }

    #[inline(always)]
    fn narrow_u16([low, high]: [Self; 2]) -> Self {
        // SAFETY: the vectors prove the instruction set.
        unsafe { Self(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low.0, high.0))) }
    }
}

/// There is no multiply of bytes, so the even and the odd ones each take a 16-bit multiply.
#[inline]
#[target_feature(enable = "avx2")]
fn mul_bytes(a: __m256i, b: __m256i) -> __m256i {
    let low = _mm256_set1_epi16(0xff);
    let even = _mm256_and_si256(low, _mm256_mullo_epi16(a, b));
    let odd = _mm256_mullo_epi16(_mm256_srli_epi16::<8>(a), _mm256_andnot_si256(low, b));
    _mm256_or_si256(even, odd)
}
