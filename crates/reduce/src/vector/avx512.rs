//! x86-64 with AVX-512 F, BW, DQ and VL.

use std::arch::x86_64::*;

use super::Vector;
use crate::adjusted::{self, Recipe};
use crate::format::Format;
use crate::kernel::{self, Job};
use crate::operator::Operator;
use crate::rmsnorm::{self, Task};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512(__m512i);

impl Avx512 {
    pub fn detected() -> bool {
        is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

/// The 16-bit indices of the low halves of two vectors' 32-bit lanes, taken in turn.
const LOW_HALVES: __m512i = {
    let mut indices = [0; 32];
    let mut i = 0;
    while i < 32 {
        indices[i] = (i / 2 * 2 + i % 2 * 32) as u16;
        i += 1;
    }
    // SAFETY: both are 64 bytes of plain bits.
    unsafe { std::mem::transmute::<[u16; 32], __m512i>(indices) }
};

// SAFETY: it is 64 bytes of plain bits.
unsafe impl Vector for Avx512 {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn run<F: Format<K>, O: Operator, const K: usize>(job: &Job) {
        // SAFETY: the contract is the same.
        unsafe { kernel::run::<Self, F, O, K>(job) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn run_adjusted<F: Format<K>, const K: usize>(job: &Job, recipe: &Recipe) {
        // SAFETY: the contract is the same.
        unsafe { adjusted::run::<Self, F, K>(job, recipe) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn run_rmsnorm<F: Format<K>, const K: usize>(task: &Task) {
        // SAFETY: the contract is the same.
        unsafe { rmsnorm::run::<Self, F, K>(task) }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        // SAFETY: `self` proves the instruction set, and the caller vouches for the bytes and the fence.
        unsafe { _mm512_stream_si512(to.cast(), self.0) }
    }

    #[inline(always)]
    unsafe fn load_short(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller vouches for the instruction set and the bytes, and the mask leaves out all others.
        unsafe { Self(_mm512_maskz_loadu_epi8((1 << bytes) - 1, from.cast())) }
    }

    #[inline(always)]
    unsafe fn store_short(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for the bytes, and the mask leaves out all others.
        unsafe { _mm512_mask_storeu_epi8(to.cast(), (1 << bytes) - 1, self.0) }
    }

    instructions! {
        and = _mm512_and_si512,
        or = _mm512_or_si512,
        xor = _mm512_xor_si512,
        add_u16 = _mm512_add_epi16,
        mul_u16 = _mm512_mullo_epi16,
        min_i16 = _mm512_min_epi16,
        min_u16 = _mm512_min_epu16,
        max_i16 = _mm512_max_epi16,
        max_u16 = _mm512_max_epu16,
        add_u8 = _mm512_add_epi8,
        add_u32 = _mm512_add_epi32,
        add_u64 = _mm512_add_epi64,
        add_f32 = _mm512_add_ps,
        add_f64 = _mm512_add_pd,
        mul_u8 = mul_bytes,
        mul_u32 = _mm512_mullo_epi32,
        mul_u64 = _mm512_mullo_epi64,
        mul_f32 = _mm512_mul_ps,
        mul_f64 = _mm512_mul_pd,
        div_f32 = _mm512_div_ps,
        div_f64 = _mm512_div_pd,
        min_i8 = _mm512_min_epi8,
        min_u8 = _mm512_min_epu8,
        min_i32 = _mm512_min_epi32,
        min_u32 = _mm512_min_epu32,
        min_i64 = _mm512_min_epi64,
        min_u64 = _mm512_min_epu64,
        min_f32 = _mm512_min_ps,
        min_f64 = _mm512_min_pd,
        max_i8 = _mm512_max_epi8,
        max_u8 = _mm512_max_epu8,
        max_i32 = _mm512_max_epi32,
        max_u32 = _mm512_max_epu32,
        max_i64 = _mm512_max_epi64,
        max_u64 = _mm512_max_epu64,
        max_f32 = _mm512_max_ps,
        max_f64 = _mm512_max_pd,
    }

    #[inline(always)]
    fn shl_u32(self, bits: u32) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe { Self(_mm512_sllv_epi32(self.0, self.splat(bits).0)) }
    }

    #[inline(always)]
    fn shr_u32(self, bits: u32) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe { Self(_mm512_srlv_epi32(self.0, self.splat(bits).0)) }
    }

    #[inline(always)]
    fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let x = _mm512_castsi512_ps(self.0);
            Self(_mm512_mask_blend_epi32(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(x, x), otherwise.0, then.0))
        }
    }

    #[inline(always)]
    fn if_nan_f64(self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let x = _mm512_castsi512_pd(self.0);
            Self(_mm512_mask_blend_epi64(_mm512_cmp_pd_mask::<_CMP_UNORD_Q>(x, x), otherwise.0, then.0))
        }
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let low = _mm512_cvtph_ps(_mm512_castsi512_si256(self.0));
            let high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(self.0));
            [Self(_mm512_castps_si512(low)), Self(_mm512_castps_si512(high))]
        }
    }

    #[inline(always)]
    fn narrow_f16([low, high]: [Self; 2]) -> Self {
        // SAFETY: the vectors prove the instruction set.
        unsafe {
            let low = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(low.0));
            let high = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(high.0));
            Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high))
        }
    }

    // `vcvtne2ps2bf16` flushes subnormals. Packing first and rounding in 16-bit lanes is the next shortest way.
    #[inline(always)]
    fn narrow_bf16([even, odd]: [Self; 2]) -> Self {
        // SAFETY: the vectors prove the instruction set.
        unsafe {
            let all = |bits: u16| even.splat(bits).0;
            let dropped = _mm512_permutex2var_epi16(even.0, LOW_HALVES, odd.0);
            let kept = _mm512_permutex2var_epi16(even.0, _mm512_or_si512(LOW_HALVES, all(1)), odd.0);
            // The last bit kept tips a tie over the half, if it is odd.
            let up = _mm512_cmpgt_epu16_mask(_mm512_or_si512(dropped, _mm512_and_si512(kept, all(1))), all(0x8000));
            let nan = _mm512_cmpgt_epu16_mask(_mm512_and_si512(kept, all(0x7fff)), all(0x7f80));
            Self(_mm512_mask_mov_epi16(_mm512_mask_add_epi16(kept, up, kept, all(1)), nan, all(0x7fff)))
        }
    }

    #[inline(always)]
    fn narrow_u16([low, high]: [Self; 2]) -> Self {
        // SAFETY: the vectors prove the instruction set.
        unsafe {
            let (low, high) = (_mm512_cvtepi32_epi16(low.0), _mm512_cvtepi32_epi16(high.0));
            Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high))
        }
    }
}

/// There is no multiply of bytes, so the even and the odd ones each take a 16-bit multiply.
#[inline]
#[target_feature(enable = "avx512bw")]
fn mul_bytes(a: __m512i, b: __m512i) -> __m512i {
    let low = _mm512_set1_epi16(0xff);
    let even = _mm512_and_si512(low, _mm512_mullo_epi16(a, b));
    let odd = _mm512_mullo_epi16(_mm512_srli_epi16::<8>(a), _mm512_andnot_si512(low, b));
    _mm512_or_si512(even, odd)
}
