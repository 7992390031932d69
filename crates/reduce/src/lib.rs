//! Ordered many-input reductions with run-time SIMD dispatch.
