//! Unique ids, greetings, proofs, set-up and matchmaker messages, and what launchers say.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_net::fuzzing::run(bytes);
});
