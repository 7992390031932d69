//! The layer under the algorithm: one register of an instruction set.
//!
//! Each operation is defined here lane by lane. An instruction set overrides those that it has instructions for.
//! The definitions are not `inline(always)`, so that the compiler simplifies each once, and not at every use.

/// Overrides operations on two vectors with the intrinsics, or functions of intrinsics, that do the same.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! instructions {
    ($($name:ident = $intrinsic:ident,)*) => {$(
        #[inline(always)]
        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        fn $name(self, other: Self) -> Self {
            use std::mem::transmute;
            // SAFETY: `self` proves the instruction set, and all its register types are plain bits of one size.
            unsafe { transmute($intrinsic(transmute(self), transmute(other))) }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod short;

use std::mem::transmute_copy;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul};

use bytemuck::Pod;
use half::f16;

#[cfg(target_arch = "aarch64")]
pub use self::neon::Neon;
pub use self::portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use self::{avx2::Avx2, avx512::Avx512};
use crate::adjusted::Recipe;
use crate::format::Format;
use crate::kernel::Job;
use crate::number::NAN_F32;
use crate::operator::Operator;
use crate::rmsnorm::Task;

/// Defines operations on two vectors by what they do to each pair of lanes.
macro_rules! lanewise {
    ($($name:ident = $lane:expr,)*) => {$(
        #[inline]
        fn $name(self, other: Self) -> Self {
            self.zip(other, $lane)
        }
    )*};
}

/// The bits of one register. Only loads make one from nothing, so holding one proves that the processor has its
/// instruction set, and the other operations are safe.
///
/// # Safety
/// The type must be plain bits with no padding, a multiple of 8 bytes in size.
pub unsafe trait Vector: Copy {
    const BYTES: usize = size_of::<Self>();
    /// Whether it is used enough to deserve a loop for each common number of inputs.
    const HOT: bool = true;

    /// [`kernel::run`](crate::kernel::run), with the same contract, compiled with the instruction set enabled.
    unsafe fn run<F: Format<K>, O: Operator, const K: usize>(job: &Job);

    /// The same for [`adjusted::run`](crate::adjusted::run).
    unsafe fn run_adjusted<F: Format<K>, const K: usize>(job: &Job, recipe: &Recipe);

    /// The same for [`rmsnorm::run`](crate::rmsnorm::run).
    unsafe fn run_rmsnorm<F: Format<K>, const K: usize>(task: &Task);

    /// # Safety
    /// The processor must have the instruction set, and a vector's bytes must be readable, at any alignment.
    #[inline]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the bytes, and any bits are valid.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// A vector's bytes must be writable, at any alignment.
    #[inline]
    unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller vouches for the bytes.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// [`store`](Self::store) past the caches, if the instruction set can.
    ///
    /// # Safety
    /// A vector's bytes must be writable and aligned. On x86-64 an `sfence` must come before their next use.
    #[inline]
    unsafe fn stream(self, to: *mut u8) {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.store(to) }
    }

    /// [`load`](Self::load) that touches only `bytes` bytes, fewer than a vector's. The rest are zero.
    unsafe fn load_short(from: *const u8, bytes: usize) -> Self;

    /// [`store`](Self::store) that touches only `bytes` bytes, fewer than a vector's.
    unsafe fn store_short(self, to: *mut u8, bytes: usize);

    lanewise! {
        and = u32::bitand,
        or = u32::bitor,
        xor = u32::bitxor,
        add_u8 = u8::wrapping_add,
        add_u16 = u16::wrapping_add,
        add_u32 = u32::wrapping_add,
        add_u64 = u64::wrapping_add,
        add_f32 = f32::add,
        add_f64 = f64::add,
        mul_u16 = u16::wrapping_mul,
        mul_u32 = u32::wrapping_mul,
        mul_u64 = u64::wrapping_mul,
        mul_u8 = u8::wrapping_mul,
        mul_f32 = f32::mul,
        mul_f64 = f64::mul,
        div_f32 = f32::div,
        div_f64 = f64::div,
        min_i8 = i8::min,
        min_u8 = u8::min,
        min_i16 = i16::min,
        min_u16 = u16::min,
        min_i32 = i32::min,
        min_u32 = u32::min,
        min_i64 = i64::min,
        min_u64 = u64::min,
        max_i8 = i8::max,
        max_u8 = u8::max,
        max_i16 = i16::max,
        max_u16 = u16::max,
        max_i32 = i32::max,
        max_u32 = u32::max,
        max_i64 = i64::max,
        max_u64 = u64::max,
        // An override may also put -0 below +0. They see a NaN only if both operands are the same one.
        min_f32 = |a: f32, b| if a < b { a } else { b },
        min_f64 = |a: f64, b| if a < b { a } else { b },
        max_f32 = |a: f32, b| if a > b { a } else { b },
        max_f64 = |a: f64, b| if a > b { a } else { b },
    }

    /// `value` in every lane. `self` is only the proof of the instruction set.
    #[inline]
    fn splat<T: Pod>(self, value: T) -> Self {
        // SAFETY: no vector has more than 64 lanes, and any bits are valid.
        unsafe { transmute_copy(&[value; 64]) }
    }

    #[inline(always)]
    fn mask(self, bits: u32) -> Self {
        self.and(self.splat(bits))
    }

    #[inline]
    fn shl_u32(self, bits: u32) -> Self {
        self.map(|lane: u32| lane << bits)
    }

    #[inline]
    fn shr_u32(self, bits: u32) -> Self {
        self.map(|lane: u32| lane >> bits)
    }

    /// The lanes of `then` where `self` is NaN, and of `otherwise` elsewhere.
    #[inline]
    fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
        self.build(|i| if self.lanes::<f32>()[i].is_nan() { then.lanes::<u32>()[i] } else { otherwise.lanes()[i] })
    }

    #[inline]
    fn if_nan_f64(self, then: Self, otherwise: Self) -> Self {
        self.build(|i| if self.lanes::<f64>()[i].is_nan() { then.lanes::<u64>()[i] } else { otherwise.lanes()[i] })
    }

    /// The first and the second half of the f16 lanes, as f32.
    #[inline]
    fn widen_f16(self) -> [Self; 2] {
        let widen = |i: usize| f16::from_bits(self.lanes()[i]).to_f32_const();
        [self.build(widen), self.build(|i| widen(i + Self::BYTES / 4))]
    }

    /// Undoes [`widen_f16`](Self::widen_f16), rounding to nearest even. A quiet NaN keeps its top bits.
    #[inline]
    fn narrow_f16(halves: [Self; 2]) -> Self {
        let lanes = Self::BYTES / 4;
        halves[0].build(|i| f16::from_f32_const(halves[i / lanes].lanes()[i % lanes]).to_bits())
    }

    /// Rounds f32 lanes to nearest even, into the even and the odd bf16 lanes. A NaN must be quiet or come from a
    /// bf16, and gets all bits set but the sign.
    #[inline(always)]
    fn narrow_bf16(mut totals: [Self; 2]) -> Self {
        for x in &mut totals {
            // Just under half a unit, and the last bit kept, so that a tie carries only out of an odd value.
            let rounded = x.add_u32(x.splat(0x7fff_u32)).add_u32(x.shr_u32(16).mask(1));
            *x = x.if_nan_f32(x.splat(NAN_F32), rounded);
        }
        totals[0].shr_u32(16).or(totals[1].mask(0xffff_0000))
    }

    /// Packs u32 lanes that fit a u16, in the order of [`narrow_f16`](Self::narrow_f16).
    #[inline]
    fn narrow_u16(halves: [Self; 2]) -> Self {
        let lanes = Self::BYTES / 4;
        halves[0].build(|i| halves[i / lanes].lanes::<u32>()[i % lanes] as u16)
    }

    /// The even and the odd u32 lanes of two vectors in a row.
    #[inline]
    fn unzip_u32(halves: [Self; 2]) -> [Self; 2] {
        let lanes = Self::BYTES / 4;
        let lane = |i: usize| halves[i / lanes].lanes::<u32>()[i % lanes];
        [halves[0].build(|i| lane(2 * i)), halves[0].build(|i| lane(2 * i + 1))]
    }

    /// Undoes [`unzip_u32`](Self::unzip_u32).
    #[inline]
    fn zip_u32(parts: [Self; 2]) -> [Self; 2] {
        let lane = |i: usize| parts[i % 2].lanes::<u32>()[i / 2];
        [parts[0].build(lane), parts[0].build(|i| lane(i + Self::BYTES / 4))]
    }

    #[inline]
    fn map<T: Pod>(self, f: impl Fn(T) -> T) -> Self {
        self.build(|i| f(self.lanes()[i]))
    }

    #[inline(always)]
    fn zip<T: Pod>(self, other: Self, f: impl Fn(T, T) -> T) -> Self {
        self.build(|i| f(self.lanes()[i], other.lanes()[i]))
    }

    /// The vector whose lane `i` is `lane(i)`.
    #[inline(always)]
    fn build<T: Pod>(mut self, lane: impl Fn(usize) -> T) -> Self {
        const { assert!(align_of::<Self>() >= align_of::<T>()) };
        for i in 0..Self::BYTES / size_of::<T>() {
            // SAFETY: the lane is aligned and lies within `self`, and any bits are valid.
            unsafe { (&raw mut self).cast::<T>().wrapping_add(i).write(lane(i)) };
        }
        self
    }

    #[inline(always)]
    fn lanes<T: Pod>(&self) -> &[T] {
        const { assert!(align_of::<Self>() >= align_of::<T>()) };
        // SAFETY: the lanes are aligned and cover `self` exactly, and any bits are valid.
        unsafe { &*std::ptr::slice_from_raw_parts((&raw const *self).cast(), Self::BYTES / size_of::<T>()) }
    }
}
