//! The numerics of oxccl in plain scalar code, to check results against.
//!
//! Nothing here is shared with the code that it checks. Buffers are bytes in native order, at any alignment, and must
//! hold whole elements. The calling thread must have the default floating-point mode.

mod compare;
mod element;
mod fill;
mod float;
pub mod moe;
mod random;
mod reduce;
mod rmsnorm;

pub use compare::{count_wrong, first_wrong};
pub use element::{decode, encode};
pub use fill::{Data, fill};
pub use random::Random;
pub use reduce::{reduce, reduce_across, reduce_with};
pub use rmsnorm::{rmsnorm, rmsnorm_error};
