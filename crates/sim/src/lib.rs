//! A simulated GPU for tests: one shared library that stands for the CUDA driver, the HIP runtime and NVRTC.
//!
//! Point `OXCCL_CUDA_LIBRARY` or `OXCCL_HIP_LIBRARY`, and `OXCCL_NVRTC_LIBRARY`, at [`library`]. The real kernel source
//! is then compiled as host C++ (by `$CXX`, or `c++`) and run on threads. That proves indexing, protocol and
//! arithmetic, and that the driver is called by its rules. It proves nothing about memory ordering or speed. All GPUs
//! share the process's address space, so a kernel can reach memory that a real one could not, and a wild access is a
//! crash of the process.
//!
//! The first `cuInit` reads the machine from the environment:
//!
//! | Variable | Values | Default |
//! |---|---|---|
//! | `OXCCL_SIM_GPUS` | 1 to 8, or 0 for a driver that finds no device | 1 |
//! | `OXCCL_SIM_WAVE` | 32 or 64; a block has at most four waves, and the GPU reports two | 32 |
//! | `OXCCL_SIM_SMS` | the multiprocessors that each GPU reports | 4 |
//! | `OXCCL_SIM_PEER_ACCESS` | `yes`; `no`, which refuses it; `broken`, which grants it to other memory | `yes` |
//! | `OXCCL_SIM_MULTICAST` | `yes` or `no` | `no` |
//! | `OXCCL_SIM_MATRIX` | the matrix unit: at wave 32 `mma`, `rdna3`, `rdna4` or `gfx1250`; at 64 `cdna` or `cdna1`; or `none` | the first |

// The exported functions have the vendor's names.
#![allow(non_snake_case)]

mod abi;
mod capture;
mod context;
mod copy;
mod device;
mod dma_buf;
mod event;
mod graph;
mod hip;
mod kernel;
mod memory;
mod module;
mod multicast;
mod nvrtc;
mod pages;
mod queue;
mod shareable;
mod stack;
mod stream;
mod threads;

use std::path::PathBuf;

/// The shared library, which Cargo builds beside the test executables of any crate that depends on this one.
///
/// The loaded library has its own state: nothing in it refers to the copy of this crate that a test links.
///
/// # Panics
///
/// If the library is not there.
pub fn library() -> PathBuf {
    let executable = std::env::current_exe().expect("the running executable has a path");
    // Tests are in `deps`, programs above it, and examples beside it.
    let mut candidates = executable.ancestors().skip(1).take(2).map(|folder| folder.join("deps/liboxccl_sim.so"));
    candidates
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("liboxccl_sim.so was not built beside {}", executable.display()))
}
