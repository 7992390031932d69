//! Collective communication on CPUs and GPUs: fast, reproducible, and never silently stuck.
//!
//! Ranks are threads or processes. Each holds a [`Communicator`], and all make the same calls in the same order:
//!
//! ```
//! use oxccl::{Communicator, Config, Device, ReduceOp};
//!
//! let ranks = Communicator::local(4, &Config::new().device(Device::Cpu))?;
//! std::thread::scope(|scope| {
//!     for comm in ranks {
//!         scope.spawn(move || {
//!             let mut values = [comm.rank() as f32, 1.0];
//!             comm.all_reduce_in_place(&mut values, ReduceOp::Sum).unwrap();
//!             assert_eq!(values, [6.0, 4.0]);
//!         });
//!     }
//! });
//! # Ok::<(), oxccl::Error>(())
//! ```
//!
//! Processes started by `oxccl run` call [`Communicator::from_env`]; others pass a [`UniqueId`] around and call
//! [`Communicator::join`]. The collectives take slices, and have finished when they return. For GPU memory,
//! [`Communicator::on`] queues the same calls on a [`gpu::Stream`]. A [`Group`] makes several together, and
//! the [`raw`] module takes pointers.
//!
//! # Results
//! Ranks are combined in a fixed order, with 16-bit and 8-bit floats widened to `f32`, so the same inputs give the same
//! bits on every rank, at any size and on any device.
//!
//! # Errors
//! [`ErrorKind::InvalidArgument`] means that nothing happened. Any other error of a collective fails the communicator
//! for good, and later calls return the same error. Ranks that disagree about a call, or wait for one that has ended,
//! get an error that names the rank, the call and the field. The others can then go on without it:
//! see [`Communicator::lost_ranks`], [`Communicator::shrink`] and [`Communicator::grow`].
//!
//! # Stability
//! What these pages show is the interface. Hidden items serve the project's other crates, and may change at any time.

#[doc(hidden)]
pub mod background;
mod collectives;
mod communicator;
mod companion;
mod config;
#[doc(hidden)]
pub mod device_api;
mod engine;
mod gin;
mod group;
mod join;
mod launchers;
mod lookout;
mod meeting;
mod memory;
mod operator;
mod proxy;
mod recovery;
mod rmsnorm;
mod route;
pub mod settings;
mod submit;
mod targets;
mod window;

pub use communicator::Communicator;
pub use config::{Config, Device};
pub use half::{bf16, f16};
pub use memory::HostBuffer;
pub use operator::{Operator, PreMulSum};
#[doc(hidden)]
pub use oxccl_cluster::MAX_RANKS;
pub use oxccl_core::{
    Bool, DataType, Element, Error, ErrorKind, F8E4M3, F8E5M2, MemoryStats, ReduceOp, Result, Window,
};
pub use oxccl_net::UniqueId;
pub use rmsnorm::Residual;
pub use targets::{Group, InGroup, InGroupOnStream, OnStream};

/// GPUs, with the streams and memory that the safe calls take.
pub mod gpu {
    pub use oxccl_gpu::{DeviceBuffer, Gpu, Stream};
}

/// Calls on untyped pointers, for memory and streams that other libraries own. See [`Communicator::submit`],
/// [`Communicator::transfer`] and [`Communicator::put`].
pub mod raw {
    pub use oxccl_core::{
        Algorithm, Call, Collective, Direction, Norm, Put, SIGNALS, Scalar, StreamHandle, Transfer, Wait,
    };

    pub use crate::group::Group;
    pub use crate::memory::Memory;
    pub use crate::route::Route;
    pub use crate::window::Registration;
}
