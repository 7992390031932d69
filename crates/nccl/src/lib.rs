//! `libnccl.so`: the `oxccl` crate behind NCCL's C ABI.
//!
//! `include/nccl.h` and `include/oxccl.h` describe the calls, and what their pointers must point to. That is the
//! "caller's promise" of the safety comments here. Arguments keep the headers' names, which the messages use too.

#![allow(non_snake_case)]

mod argument;
mod collectives;
mod comm;
mod config;
mod export;
mod group;
mod guard;
mod handle;
mod init;
mod join;
mod last_error;
mod library;
mod not_built;
mod param;
mod status;
mod table;
