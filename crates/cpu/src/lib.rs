//! Collectives on host memory, through shared memory.
//!
//! A call is a series of *steps*. In each, a rank fills its own part of the shared [`area`], posts the step's number
//! with the call's signature, and waits for every peer's post. All ranks count the same steps, so the first step of a
//! call is in the same place whatever algorithm each rank chose, and a disagreement is always seen.
//!
//! Sends, receives and signals concern two ranks only. They take no steps, and have memory of their own.

mod area;
mod copy;
mod direct;
mod engine;
mod moves;
mod one_shot;
mod prefetch;
mod ring;
mod rmsnorm;
mod signal;
mod step;
#[cfg(test)]
mod tests;
mod transfer;
mod tuning;
mod two_shot;
mod window;

pub use copy::Copier;
pub use engine::HostEngine;
pub use tuning::Tuning;
pub use window::window_allocation;
