//! The arithmetic on one row. The kernels do the same operations in the same order.

use std::slice;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use oxccl_core::DataType;
use oxccl_reduce::DefaultFloatMode;

use crate::exchange::layout::GROUP;

const LARGEST_E4M3: f32 = 448.0;
/// A group of zeros still needs a scale.
const LEAST_MAGNITUDE: f32 = 1e-4;
/// The sums in hand: few enough to stay in the first cache, and enough for the prefetcher to follow each row.
const STRETCH: usize = 1024;

#[derive(Clone, Copy)]
pub struct Arithmetic {
    is_bf16: bool,
    hidden: usize,
}

impl Arithmetic {
    pub fn new(dtype: DataType, hidden: usize) -> Self {
        Self { is_bf16: dtype == DataType::Bf16, hidden }
    }

    /// Adds up rows, each times its weight.
    ///
    /// # Safety
    /// All are aligned rows, and `output` overlaps no other.
    pub unsafe fn sum(self, terms: &[(*const u8, f32)], output: *mut u8) {
        // SAFETY: the caller's promise.
        let output = unsafe { slice::from_raw_parts_mut(output.cast(), self.hidden) };
        vectorized(
            #[inline(always)]
            || {
                let mut wide = [0.0; STRETCH];
                for (start, output) in (0..).step_by(STRETCH).zip(output.chunks_mut(STRETCH)) {
                    let sums = &mut [0.0; STRETCH][..output.len()];
                    for &(row, weight) in terms {
                        // SAFETY: the caller's promise.
                        let row = unsafe { slice::from_raw_parts(row.cast::<u16>().add(start), sums.len()) };
                        if self.is_bf16 {
                            sums.iter_mut().zip(row).for_each(|(sum, &bits)| *sum += weight * from_bf16(bits));
                        } else {
                            self.load(row, &mut wide[..row.len()]);
                            sums.iter_mut().zip(&wide).for_each(|(sum, value)| *sum += weight * value);
                        }
                    }
                    self.store(sums, output);
                }
            },
        );
    }

    /// Writes a row as e4m3, and then its scales.
    ///
    /// # Safety
    /// `row` is an aligned row, and `packed` is aligned and has room for that.
    pub unsafe fn quantize(self, row: *const u8, packed: *mut u8) {
        // SAFETY: the caller's promise.
        let (row, codes, scales) = unsafe {
            let scales = slice::from_raw_parts_mut(packed.add(self.hidden).cast::<f32>(), self.hidden.div_ceil(GROUP));
            (slice::from_raw_parts(row.cast(), self.hidden), slice::from_raw_parts_mut(packed, self.hidden), scales)
        };
        vectorized(
            #[inline(always)]
            || {
                for ((row, codes), scale) in row.chunks(GROUP).zip(codes.chunks_mut(GROUP)).zip(scales) {
                    let values = &mut [0.0; GROUP][..row.len()];
                    self.load(row, values);
                    // Magnitudes are ordered as their bits are, and a NaN has no say.
                    let bits = values.iter().map(|value| if value.is_nan() { 0 } else { value.abs().to_bits() });
                    let largest = f32::from_bits(bits.fold(LEAST_MAGNITUDE.to_bits(), u32::max));
                    let factor = LARGEST_E4M3 / largest;
                    codes.iter_mut().zip(values).for_each(|(code, value)| *code = to_e4m3(*value * factor));
                    *scale = largest / LARGEST_E4M3;
                }
            },
        );
    }

    /// The reverse.
    ///
    /// # Safety
    /// As for [`Self::quantize`].
    pub unsafe fn widen(self, packed: *const u8, row: *mut u8) {
        // SAFETY: the caller's promise.
        let (row, codes, scales) = unsafe {
            let scales = slice::from_raw_parts(packed.add(self.hidden).cast::<f32>(), self.hidden.div_ceil(GROUP));
            (slice::from_raw_parts_mut(row.cast(), self.hidden), slice::from_raw_parts(packed, self.hidden), scales)
        };
        vectorized(
            #[inline(always)]
            || {
                for ((row, codes), scale) in row.chunks_mut(GROUP).zip(codes.chunks(GROUP)).zip(scales) {
                    let values = &mut [0.0; GROUP][..row.len()];
                    values.iter_mut().zip(codes).for_each(|(value, &code)| *value = from_e4m3(code) * scale);
                    self.store(values, row);
                }
            },
        );
    }

    #[inline(always)]
    fn load(self, row: &[u16], values: &mut [f32]) {
        if self.is_bf16 {
            values.iter_mut().zip(row).for_each(|(value, &bits)| *value = from_bf16(bits));
        } else {
            row.reinterpret_cast::<f16>().convert_to_f32_slice(values);
        }
    }

    /// Every NaN gets the same bits.
    #[inline(always)]
    fn store(self, values: &[f32], row: &mut [u16]) {
        if self.is_bf16 {
            row.iter_mut().zip(values).for_each(|(bits, &value)| *bits = to_bf16(value));
        } else {
            row.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
            row.iter_mut().for_each(|bits| *bits = if *bits & 0x7fff > 0x7c00 { 0x7fff } else { *bits });
        }
    }
}

/// Runs `work`, which must be inlined, with the widest vectors that are common and the default rounding.
#[inline(always)]
fn vectorized(work: impl FnOnce()) {
    let _mode = DefaultFloatMode::enter();
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has them.
        return unsafe { with_avx2(work) };
    }
    work();
}

#[inline(always)]
fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

#[inline(always)]
fn from_e4m3(code: u8) -> f32 {
    let magnitude = u32::from(code & 0x7f);
    let value = match magnitude {
        0x7f => f32::NAN,
        0..8 => magnitude as f32 / 512.0,
        _ => f32::from_bits((magnitude + (120 << 3)) << 20),
    };
    f32::from_bits(value.to_bits() | u32::from(code >> 7) << 31)
}

/// Rounds to nearest even, and saturates.
#[inline(always)]
fn to_e4m3(value: f32) -> u8 {
    // The last place of this is a subnormal's, so an add to it rounds.
    const ANCHOR: f32 = 16384.0;
    let magnitude = value.abs().to_bits();
    let subnormal = (value.abs() + ANCHOR).to_bits().wrapping_sub(ANCHOR.to_bits());
    let normal = (magnitude.wrapping_add(0x7_ffff + (magnitude >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    let code = if magnitude < 121 << 23 { subnormal } else { normal.min(0x7e) };
    if value.is_nan() { 0x7f } else { (code | value.to_bits() >> 31 << 7) as u8 }
}
