//! AArch64, where NEON is part of the baseline.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{Vector, short};
use crate::adjusted::{self, Recipe};
use crate::format::Format;
use crate::kernel::{self, Job};
use crate::operator::Operator;
use crate::rmsnorm::{self, Task};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Neon(uint32x4_t);

// SAFETY: it is 16 bytes of plain bits.
unsafe impl Vector for Neon {
    unsafe fn run<F: Format<K>, O: Operator, const K: usize>(job: &Job) {
        // SAFETY: the contract is the same.
        unsafe { kernel::run::<Self, F, O, K>(job) }
    }

    unsafe fn run_adjusted<F: Format<K>, const K: usize>(job: &Job, recipe: &Recipe) {
        // SAFETY: the contract is the same.
        unsafe { adjusted::run::<Self, F, K>(job, recipe) }
    }

    unsafe fn run_rmsnorm<F: Format<K>, const K: usize>(task: &Task) {
        // SAFETY: the contract is the same.
        unsafe { rmsnorm::run::<Self, F, K>(task) }
    }

    // The intrinsics that reinterpret 128 bits ask for AES, which is not in the baseline.
    #[inline(always)]
    unsafe fn load_short(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the contract is the same.
        unsafe { Self(transmute::<u128, uint32x4_t>(short::load(from, bytes))) }
    }

    #[inline(always)]
    unsafe fn store_short(self, to: *mut u8, bytes: usize) {
        // SAFETY: the contract is the same.
        unsafe { short::store(transmute::<uint32x4_t, u128>(self.0), to, bytes) }
    }

    instructions! {
        and = vandq_u32,
        or = vorrq_u32,
        xor = veorq_u32,
        add_u16 = vaddq_u16,
        mul_u16 = vmulq_u16,
        min_i16 = vminq_s16,
        min_u16 = vminq_u16,
        max_i16 = vmaxq_s16,
        max_u16 = vmaxq_u16,
        add_u8 = vaddq_u8,
        add_u32 = vaddq_u32,
        add_u64 = vaddq_u64,
        add_f32 = vaddq_f32,
        add_f64 = vaddq_f64,
        mul_u8 = vmulq_u8,
        mul_u32 = vmulq_u32,
        mul_f32 = vmulq_f32,
        mul_f64 = vmulq_f64,
        div_f32 = vdivq_f32,
        div_f64 = vdivq_f64,
        min_i8 = vminq_s8,
        min_u8 = vminq_u8,
        min_i32 = vminq_s32,
        min_u32 = vminq_u32,
        min_f32 = vminq_f32,
        min_f64 = vminq_f64,
        max_i8 = vmaxq_s8,
        max_u8 = vmaxq_u8,
        max_i32 = vmaxq_s32,
        max_u32 = vmaxq_u32,
        max_f32 = vmaxq_f32,
        max_f64 = vmaxq_f64,
    }

    #[inline(always)]
    fn shl_u32(self, bits: u32) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe { Self(vshlq_u32(self.0, vdupq_n_s32(bits as i32))) }
    }

    #[inline(always)]
    fn shr_u32(self, bits: u32) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe { Self(vshlq_u32(self.0, vdupq_n_s32(-(bits as i32)))) }
    }

    #[inline(always)]
    fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let x = vreinterpretq_f32_u32(self.0);
            Self(vbslq_u32(vceqq_f32(x, x), otherwise.0, then.0))
        }
    }

    #[inline(always)]
    fn if_nan_f64(self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let x = vreinterpretq_f64_u32(self.0);
            Self(vbslq_u32(vreinterpretq_u32_u64(vceqq_f64(x, x)), otherwise.0, then.0))
        }
    }

    // Assembly, because the f16 intrinsics are not stable in the oldest Rust that we support.
    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        let (low, high);
        // SAFETY: these are baseline instructions, and touch only their registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {x:v}.4h",
                "fcvtl2 {high:v}.4s, {x:v}.8h",
                x = in(vreg) self.0, low = out(vreg) low, high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [Self(low), Self(high)]
    }

    #[inline(always)]
    fn narrow_f16([low, high]: [Self; 2]) -> Self {
        let x;
        // SAFETY: these are baseline instructions, and touch only their registers.
        unsafe {
            asm!(
                "fcvtn {x:v}.4h, {low:v}.4s",
                "fcvtn2 {x:v}.8h, {high:v}.4s",
                x = out(vreg) x, low = in(vreg) low.0, high = in(vreg) high.0,
                options(pure, nomem, nostack),
            );
        }
        Self(x)
    }

    #[inline(always)]
    fn narrow_u16([low, high]: [Self; 2]) -> Self {
        // SAFETY: the vectors prove the instruction set.
        unsafe { Self(vreinterpretq_u32_u16(vmovn_high_u32(vmovn_u32(low.0), high.0))) }
    }
}
