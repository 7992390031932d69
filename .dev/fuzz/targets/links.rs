//! Cards, a link's control messages, the frames, notes and puts of its stream, and the letters of ranks that wait.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_cluster::fuzzing::run(bytes);
    oxccl_watch::fuzzing::run(bytes);
});
