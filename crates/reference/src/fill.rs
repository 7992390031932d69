//! Seeded test data.

use oxccl_core::DataType;

use crate::Random;
use crate::element::{Kind, count, kind, write};
use crate::float::Float;

/// Which values [`fill`] draws.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Finite, never zero, of both signs. Integers span their range. Floats have magnitudes in [0.5, 2) and full
    /// mantissas, so that the order of adds shows in the bits. Truth values are 0 or 1.
    Ordinary,
    /// Ordinary values mixed with both zeros, subnormals, infinities, NaNs, all-ones bits, the largest and smallest
    /// values, and arbitrary bit patterns.
    Hostile,
}

/// Fills `out` with elements that depend only on the other arguments: a shorter buffer gets a prefix of a longer one.
pub fn fill(dtype: DataType, data: Data, seed: u64, out: &mut [u8]) {
    // Scrambled, so that no simple relation between seeds makes one stream a shifted copy of another.
    let mut random = Random(Random(seed).bits());
    let all_ones = u64::MAX >> (64 - 8 * dtype.size());
    for index in 0..count(dtype, out) {
        let bits = random.bits() & all_ones;
        let bits = match (kind(dtype), data) {
            (Kind::Float(format), Data::Ordinary) => ordinary_float(format, bits),
            (Kind::Float(format), Data::Hostile) => hostile_float(format, bits, random.bits()),
            (Kind::Bool, Data::Ordinary) => bits & 1,
            (Kind::Bool, Data::Hostile) => bits * (random.bits() & 1),
            (_, Data::Ordinary) => bits.max(1),
            (_, Data::Hostile) => hostile_integer(all_ones, bits, random.bits()),
        };
        write(dtype, out, index, bits);
    }
}

fn ordinary_float(format: Float, bits: u64) -> u64 {
    let half = (format.bias() as u64 - 1) << format.mantissa_bits;
    let two_binades = (2 << format.mantissa_bits) - 1;
    (bits & format.sign_bit()) | (half + (bits & two_binades))
}

fn hostile_float(format: Float, bits: u64, choice: u64) -> u64 {
    let sign = bits & format.sign_bit();
    let smallest_normal = 1 << format.mantissa_bits;
    let mantissa = bits & (smallest_normal - 1);
    match choice % 32 {
        0..4 => sign,
        4..7 => sign | mantissa,
        7 => sign | 1,
        8 => sign | smallest_normal,
        9 => sign | format.largest,
        // Infinity, or NaN in a format that has none.
        10 => sign | (format.largest + 1),
        // Quiet and signalling NaNs.
        11 => sign | (format.largest + 1) | mantissa,
        12 => u64::MAX,
        13..20 => bits,
        _ => ordinary_float(format, bits),
    }
}

fn hostile_integer(all_ones: u64, bits: u64, choice: u64) -> u64 {
    match choice % 16 {
        0 => 0,
        1 => 1,
        2 => all_ones,
        3 => all_ones / 2,
        4 => all_ones / 2 + 1,
        _ => bits,
    }
}
