//! One element, as bytes, as bits and as a number.

use oxccl_core::DataType;

use crate::float::Float;

/// Writes `value` as one element. Floats round as a reduction's result does; integers round toward zero and saturate.
///
/// # Panics
/// If `out` is shorter than one element.
pub fn encode(dtype: DataType, value: f64, out: &mut [u8]) {
    let width = 8 * dtype.size();
    let bits = match kind(dtype) {
        Kind::Signed => (value as i128).clamp(-1 << (width - 1), (1 << (width - 1)) - 1) as u64,
        Kind::Bool => u64::from(value != 0.0),
        Kind::Unsigned => (value as i128).clamp(0, (1 << width) - 1) as u64,
        Kind::Float(_) if dtype == DataType::F64 => value.to_bits(),
        Kind::Float(format) => format.round(value),
    };
    write(dtype, out, 0, bits);
}

/// The value of the first element: exact, except for 64-bit integers beyond 2^53.
///
/// # Panics
/// If `bytes` is shorter than one element.
pub fn decode(dtype: DataType, bytes: &[u8]) -> f64 {
    let bits = read(dtype, bytes, 0);
    match kind(dtype) {
        Kind::Signed | Kind::Unsigned => integer(dtype, bits) as f64,
        Kind::Bool => f64::from(bits != 0),
        Kind::Float(_) if dtype == DataType::F64 => f64::from_bits(bits),
        Kind::Float(format) => format.value(bits),
    }
}

pub enum Kind {
    Signed,
    Unsigned,
    Bool,
    Float(Float),
}

pub fn kind(dtype: DataType) -> Kind {
    match dtype {
        DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64 => Kind::Signed,
        DataType::U8 | DataType::U16 | DataType::U32 | DataType::U64 => Kind::Unsigned,
        DataType::Bool => Kind::Bool,
        DataType::F64 => Kind::Float(Float::F64),
        DataType::F32 => Kind::Float(Float::F32),
        DataType::F16 => Kind::Float(Float::F16),
        DataType::Bf16 => Kind::Float(Float::BF16),
        DataType::F8E4M3 => Kind::Float(Float::E4M3),
        DataType::F8E5M2 => Kind::Float(Float::E5M2),
        DataType::F8E4M3Fnuz => Kind::Float(Float::fnuz(4, 3)),
        DataType::F8E5M2Fnuz => Kind::Float(Float::fnuz(5, 2)),
        _ => unimplemented!("the reference lacks {dtype}"),
    }
}

/// The integer that the low bits of `bits` stand for.
pub fn integer(dtype: DataType, bits: u64) -> i128 {
    let unused = 64 - 8 * dtype.size();
    match kind(dtype) {
        Kind::Signed => ((bits << unused) as i64 >> unused).into(),
        _ => (bits << unused >> unused).into(),
    }
}

/// How many elements `bytes` holds.
pub fn count(dtype: DataType, bytes: &[u8]) -> usize {
    assert!(bytes.len().is_multiple_of(dtype.size()), "{} bytes are no whole number of {dtype}", bytes.len());
    bytes.len() / dtype.size()
}

/// The bits of element `index`.
#[inline]
pub fn read(dtype: DataType, bytes: &[u8], index: usize) -> u64 {
    match dtype.size() {
        1 => bytes[index].into(),
        2 => u16::from_ne_bytes(bytes.as_chunks().0[index]).into(),
        4 => u32::from_ne_bytes(bytes.as_chunks().0[index]).into(),
        _ => u64::from_ne_bytes(bytes.as_chunks().0[index]),
    }
}

/// Sets element `index` to the low bits of `bits`.
#[inline]
pub fn write(dtype: DataType, bytes: &mut [u8], index: usize, bits: u64) {
    match dtype.size() {
        1 => bytes[index] = bits as u8,
        2 => bytes.as_chunks_mut().0[index] = (bits as u16).to_ne_bytes(),
        4 => bytes.as_chunks_mut().0[index] = (bits as u32).to_ne_bytes(),
        _ => bytes.as_chunks_mut().0[index] = bits.to_ne_bytes(),
    }
}
