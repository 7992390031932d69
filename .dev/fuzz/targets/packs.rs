//! Kernel packs, and lists of targets.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| oxccl_packs::fuzzing::run(bytes));
