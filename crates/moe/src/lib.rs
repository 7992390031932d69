//! Mixture of experts on CPUs and GPUs: dispatch, the experts, and combine.

#[doc(hidden)]
pub mod kernels;
