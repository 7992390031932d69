//! The reduction of one host's ranks, an element at a time.

use std::ops::{Add, Div, Mul};

use oxccl_core::{DataType, ReduceOp};

use crate::element::{Kind, count, integer, kind, read, write};

/// What ranks on one host must get from reducing `inputs`, which are in rank order. One input comes back unchanged.
///
/// # Panics
/// If there are no inputs, or their lengths differ.
pub fn reduce(dtype: DataType, op: ReduceOp, inputs: &[&[u8]]) -> Vec<u8> {
    let mut result = inputs.first().expect("a reduction needs an input").to_vec();
    assert!(inputs.iter().all(|input| input.len() == result.len()), "the inputs differ in length");
    if inputs.len() == 1 {
        return result;
    }
    let mut column = vec![0; inputs.len()];
    for index in 0..count(dtype, &result) {
        for (bits, input) in column.iter_mut().zip(inputs) {
            *bits = read(dtype, input, index);
        }
        let bits = match kind(dtype) {
            Kind::Signed | Kind::Unsigned => integers(dtype, op, &column),
            Kind::Float(_) if dtype == DataType::F64 => floats(op, &column, f64::from_bits).to_bits(),
            Kind::Float(_) if dtype == DataType::F32 => {
                floats(op, &column, |bits| f32::from_bits(bits as u32)).to_bits().into()
            }
            Kind::Float(format) => format.round(floats(op, &column, |bits| format.value(bits) as f32).into()),
        };
        write(dtype, &mut result, index, bits);
    }
    result
}

/// Wrapping at 64 bits leaves the same low bits as wrapping in the element type, and the order does not matter.
fn integers(dtype: DataType, op: ReduceOp, column: &[u64]) -> u64 {
    let all = column.iter().copied();
    match op {
        ReduceOp::Sum => all.fold(0, u64::wrapping_add),
        ReduceOp::Prod => all.fold(1, u64::wrapping_mul),
        ReduceOp::Max => all.max_by_key(|&bits| integer(dtype, bits)).unwrap(),
        ReduceOp::Min => all.min_by_key(|&bits| integer(dtype, bits)).unwrap(),
        ReduceOp::Avg => (integer(dtype, all.fold(0, u64::wrapping_add)) / column.len() as i128) as u64,
        _ => unimplemented!("the reference lacks {op}"),
    }
}

/// Combines in the width of `T`.
fn floats<T>(op: ReduceOp, column: &[u64], widen: impl Fn(u64) -> T) -> T
where
    T: Copy + Add<Output = T> + Mul<Output = T> + Div<Output = T> + From<f32> + Into<f64>,
{
    match op {
        ReduceOp::Sum => tree(column, &widen, &T::add),
        ReduceOp::Prod => tree(column, &widen, &T::mul),
        ReduceOp::Max => {
            tree(column, &widen, &|a, b| if a.into().is_nan() || below(a.into(), b.into()) { b } else { a })
        }
        ReduceOp::Min => {
            tree(column, &widen, &|a, b| if a.into().is_nan() || below(b.into(), a.into()) { b } else { a })
        }
        ReduceOp::Avg => tree(column, &widen, &T::add) / T::from(column.len() as f32),
        _ => unimplemented!("the reference lacks {op}"),
    }
}

/// `a < b`, with -0 below +0.
fn below(a: f64, b: f64) -> bool {
    a < b || (a == b && a.is_sign_negative() && b.is_sign_positive())
}

/// Splits after the largest power of two below the length, and combines each part by the same rule.
fn tree<T>(column: &[u64], widen: &impl Fn(u64) -> T, combine: &impl Fn(T, T) -> T) -> T {
    if let [only] = column {
        return widen(*only);
    }
    let (left, right) = column.split_at(1 << (column.len() - 1).ilog2());
    combine(tree(left, widen, combine), tree(right, widen, combine))
}
