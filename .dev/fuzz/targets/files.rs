//! What oxccl writes and reads back: cached kernels, dumps, and another process's recorder.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_packs::fuzzing::run_cache(bytes);
    oxccl_recorder::fuzzing::run(bytes);
});
