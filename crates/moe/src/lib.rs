//! Mixture of experts on CPUs and GPUs: dispatch, the experts, and combine.

mod buffer;
mod experts;
#[doc(hidden)]
pub mod kernels;

pub use experts::{ExpertShape, ExpertWeights, Experts, ExpertsOnStream};

/// The arguments of the calls on untyped pointers, for memory and streams that other libraries own.
pub mod raw {
    pub use crate::experts::call::{Grouped, Routed, Weights};
}
