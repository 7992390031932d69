//! `libnccl.so`: the `oxccl` crate behind NCCL's C ABI.
//!
//! The headers in `include/` describe the calls, and what their pointers must point to. That is the
//! "caller's promise" of the safety comments here. Arguments keep the headers' names, which the messages use too.

#![allow(non_snake_case)]

mod argument;
mod busy;
mod call_config;
mod collectives;
mod comm;
mod config;
mod dev_comm;
mod dump;
mod entry;
mod export;
mod group;
mod guard;
mod handle;
mod init;
mod job;
mod last_error;
mod layout;
mod library;
mod memory;
mod moe;
mod not_built;
mod operators;
mod param;
mod pointers;
mod queries;
mod recovery;
mod registry;
mod requirements;
mod routes;
mod signals;
mod status;
mod table;
mod target;
mod teams;
mod transfers;
mod versioned;
mod windows;
mod work;
