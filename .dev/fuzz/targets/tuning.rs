//! Tuning tables, and `OXCCL_TUNING`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| oxccl_core::tuning::fuzzing::run(bytes));
