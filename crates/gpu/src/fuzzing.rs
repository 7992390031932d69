//! The fuzzer's entry: a file in the kernel cache.

use oxccl_fuzzing::{Input, with_file};

use crate::compile::{sealed, stored};

/// An image is given back exactly as it was stored, or not at all.
pub fn run(bytes: &[u8]) {
    assert!(with_file(bytes, stored).is_none_or(|image| sealed(&image) == bytes));
    let mut input = Input(bytes);
    let place = usize::from(u16::from_le_bytes(input.array()));
    let mut file = sealed(input.0);
    assert_eq!(with_file(&file, stored).as_deref(), Some(input.0));
    let byte = place / 8 % file.len();
    assert_eq!(with_file(&file[..byte], stored), None);
    file[byte] ^= 1 << (place % 8);
    assert_eq!(with_file(&file, stored), None);
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("files", run);
}
