//! The vocabulary of oxccl: element types, calls, errors and settings.

mod call;
mod element;
mod error;
mod exchange;
pub mod log;
mod patience;
pub mod settings;
mod shards;
mod signature;

pub use call::{Call, Collective, ReduceOp, StreamHandle};
pub use element::{DataType, Element, F8E4M3, F8E5M2};
pub use error::{Error, ErrorKind, Result, name_ranks, refused};
pub use exchange::Exchange;
pub use patience::Patience;
pub use settings::{DeviceKind, Settings, Simd};
pub use shards::Shards;
pub use signature::Signature;

/// The NCCL release whose interface oxccl has: major, minor and patch.
pub const NCCL_RELEASE: [u16; 3] = [2, 32, 7];

/// The most ranks that one host can hold in one communicator.
pub const MAX_LOCAL_RANKS: usize = 64;
