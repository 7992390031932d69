//! The files that oxccl writes and reads back.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_gpu::fuzzing::run(bytes);
});
