//! `nccl.conf`, every setting, and the lists of rings and trees.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_core::settings::fuzzing::run(bytes);
    oxccl_plan::fuzzing::run(bytes);
});
