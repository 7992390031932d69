//! Cards, a link's control messages, and the frames, notes and puts of its stream.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_cluster::fuzzing::run(bytes);
});
