//! The `oxccl` command, as users run it.

mod bench;
mod gpu;
mod run;
mod support;
