//! Topology files.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_topo::fuzzing::run(bytes);
});
