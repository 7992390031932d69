//! Comparing results: bit for bit, except that a NaN's sign and payload are unspecified.

use oxccl_core::DataType;

use crate::element::{count, decode, read};

/// How many elements differ in their bits, taking any NaN as equal to any other.
///
/// # Panics
/// If the lengths differ.
pub fn count_wrong(dtype: DataType, expected: &[u8], actual: &[u8]) -> usize {
    wrong(dtype, expected, actual).count()
}

/// The index of the first element that [`count_wrong`] would count.
///
/// # Panics
/// If the lengths differ.
pub fn first_wrong(dtype: DataType, expected: &[u8], actual: &[u8]) -> Option<usize> {
    wrong(dtype, expected, actual).next()
}

fn wrong(dtype: DataType, expected: &[u8], actual: &[u8]) -> impl Iterator<Item = usize> {
    assert_eq!(expected.len(), actual.len(), "the buffers differ in length");
    let is_nan = move |bytes: &[u8], index: usize| decode(dtype, &bytes[index * dtype.size()..]).is_nan();
    let suspects = if expected == actual { 0 } else { count(dtype, expected) };
    (0..suspects).filter(move |&index| {
        read(dtype, expected, index) != read(dtype, actual, index)
            && !(is_nan(expected, index) && is_nan(actual, index))
    })
}
