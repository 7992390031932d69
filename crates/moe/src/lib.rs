//! Mixture of experts on CPUs and GPUs: dispatch, the experts, and combine.
//!
//! An [`Exchange`] moves tokens to the ranks that hold their experts, and the results back. [`Experts`] computes one
//! rank's, and needs no communicator. A [`Layer`] is both. Each has safe calls on slices, the same on device buffers
//! through `on`, and calls on pointers, whose arguments are in [`raw`].

mod buffer;
mod exchange;
mod experts;
#[doc(hidden)]
pub mod kernels;
mod layer;

pub use exchange::{Exchange, ExchangeConfig, ExchangeOnStream, Routing};
pub use experts::{ExpertShape, ExpertWeights, Experts, ExpertsOnStream};
pub use layer::{Layer, LayerOnStream};

/// The arguments of the calls on untyped pointers, for memory and streams that other libraries own.
///
/// They are those of the calls in `oxccl_moe.h`, and like those they gain no fields.
pub mod raw {
    pub use crate::exchange::{Arrivals, Carries, Combine, Dispatch};
    pub use crate::experts::call::{Grouped, Routed, Weights};
}
