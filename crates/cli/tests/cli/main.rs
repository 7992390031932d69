//! The `oxccl` command, as users run it.

mod bench;
mod doctor;
mod formats;
mod gpu;
mod hip;
mod kernels;
mod moe;
mod plan;
mod run;
mod status;
mod support;
mod troubleshooting;
mod tune;
