//! The planner, through its public interface.

mod choice;
mod executor;
mod numbers;
mod random;
mod settings;
mod support;
mod verified;
