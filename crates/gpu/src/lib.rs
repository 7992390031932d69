//! Collectives on GPU memory.
//!
//! Every rank has an *inbox* that all ranks map, and launches its own kernel (`kernels/`), which exchanges signatures,
//! flags and data through the inboxes. Kernels and the host talk through a *board* in host memory.

mod buffer;
mod compile;
mod device;
mod driver;
mod engine;
mod foreign_event;
mod gate;
mod inbox;
mod kernels;
mod layout;
mod memory;
mod monitor;
mod order;
mod pageable;
mod pending;
mod plan;
mod pointer;
mod resources;
mod stream;
mod topology;

pub use buffer::DeviceBuffer;
pub use device::Gpu;
pub use engine::GpuEngine;
pub use memory::Allocation;
pub use pageable::Residence;
pub use pending::{MAX_FUSED, Rejoin};
pub use stream::{Event, Graph, Stream};
