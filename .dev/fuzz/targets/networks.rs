//! The set-up, records and bells of RDMA, and the control frames over a plugin.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_rdma::fuzzing::run(bytes);
    oxccl_plugin::fuzzing::run(bytes);
});
