//! The crate's tests, in one program, since each program costs a link.

mod cpu_experts;
mod disassembly;
mod exchange;
mod gpu_experts;
mod layer;
mod support;
