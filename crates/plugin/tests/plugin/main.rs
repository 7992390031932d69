//! The transport, over the toy plugin in `c/`.

mod contract;
mod failures;
mod job;
mod loading;
mod memory;
mod toy;
