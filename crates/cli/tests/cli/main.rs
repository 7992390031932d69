//! The `oxccl` command, as users run it.

mod bench;
mod gpu;
mod plan;
mod run;
mod support;
