//! Collectives on GPU memory.
//!
//! Every rank has an *inbox* that all ranks map, and launches its own kernel (`kernels/`), which exchanges signatures,
//! flags and data through the inboxes. Kernels and the host talk through a *board* in host memory. Ranks that
//! cannot map the inboxes are reached through the *relay*.

mod buffer;
mod collective;
mod compile;
mod copy_engines;
mod device;
pub mod device_api;
mod driver;
mod engine;
mod foreign_event;
mod gate;
pub mod gin;
mod held_stream;
mod inbox;
mod inventory;
mod ipc;
mod kernels;
mod layout;
mod memory;
mod monitor;
mod one_sided;
mod operations;
mod order;
mod pageable;
mod plan;
mod pointer;
mod program;
mod relay;
mod rendezvous;
mod resources;
mod rings;
mod rmsnorm;
mod segments;
mod shareable;
mod sharers;
mod stream;
mod switchboard;
mod topology;
mod transfer;
mod window;

pub use buffer::DeviceBuffer;
pub use compile::{kernel_headers, kernel_supply};
pub use device::Gpu;
pub use driver::Vendor;
pub use engine::GpuEngine;
pub use inventory::{Abilities, driver_absence, driver_version};
pub use layout::{CType, MAX_FUSED};
pub use memory::{Allocation, Pinned};
pub use order::Succession;
pub use pageable::Residence;
pub use plan::algorithm;
pub use program::{Function, Program};
pub use relay::{Desk, Phase, Portion, Request, Rows, Spread, Ticket};
pub use rmsnorm::LoneNorm;
pub use stream::{Event, Graph, Stream};
pub use topology::Site;
pub use transfer::Rejoin;
