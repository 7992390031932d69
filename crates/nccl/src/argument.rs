//! C arguments as Rust values. Enums arrive as plain integers, since C lets them hold anything.

use std::ffi::c_int;
use std::ptr::NonNull;

use oxccl::{DataType, ReduceOp, Result};
use oxccl_core::{ensure, error};

#[inline]
pub fn datatype(code: c_int) -> Result<DataType> {
    by_code(DataType::NCCL, code).ok_or_else(|| error!(InvalidArgument, "datatype {code} is not a type"))
}

#[inline]
pub fn built_in_op(code: c_int) -> Option<ReduceOp> {
    by_code(ReduceOp::NCCL, code)
}

#[inline]
fn by_code<T: Copy>(values: &[T], code: c_int) -> Option<T> {
    values.get(usize::try_from(code).ok()?).copied()
}

#[inline]
pub fn index(name: &str, value: c_int) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(InvalidArgument, "{name} {value} is out of range: it is negative"))
}

/// A number from 1 to `most`.
pub fn count(name: &str, value: c_int, most: usize) -> Result<usize> {
    let count = usize::try_from(value).unwrap_or(0);
    ensure!((1..=most).contains(&count), InvalidArgument, "{name} {value} is out of range: it must be 1 to {most}");
    Ok(count)
}

pub fn non_null<T>(name: &str, pointer: *mut T) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| error!(InvalidArgument, "{name} is null"))
}

/// Gives the caller a result.
///
/// # Safety
/// `pointer` is null or can be written.
pub unsafe fn put<T>(name: &str, pointer: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    non_null(name, pointer).map(|pointer| unsafe { pointer.write(value) })
}
