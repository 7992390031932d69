//! The vocabulary of oxccl: element types, calls, errors and settings.

mod call;
mod collective;
mod cores;
mod element;
mod error;
mod exchange;
mod file;
mod fork;
mod health;
pub mod interrupt;
pub mod limits;
pub mod log;
mod norm;
mod one_sided;
mod patience;
mod region;
mod route;
pub mod settings;
mod shards;
mod signature;
mod transfer;
pub mod tuning;
mod window;

pub use call::{Call, Scalar, StreamHandle};
pub use collective::{Collective, ReduceOp};
pub use cores::usable_cores;
pub use element::{Bool, DataType, Element, F8E4M3, F8E5M2};
pub use error::{Breach, Error, ErrorKind, Result, name_ranks, quote_failure, refused};
pub use exchange::Exchange;
pub use file::read_file;
pub use fork::{Birthplace, ForkSafe, forks};
pub use health::Health;
pub use limits::{spawn, spawn_scoped};
pub use norm::{ALL_REDUCE_RMSNORM, Norm};
pub use one_sided::{Put, SIGNALS, Wait};
pub use patience::Patience;
pub use region::{Region, Segment};
pub use route::{Algorithm, MemoryStats};
pub use settings::{DeviceKind, Settings, Simd};
pub use shards::Shards;
pub use signature::Signature;
pub use transfer::{Direction, SMALL_SEND_BYTES, SMALL_SENDS, Transfer};
pub use window::{MAX_WINDOWS, Mapping, Place, Places, Window, Windows};

/// The NCCL release whose interface oxccl has: major, minor and patch.
pub const NCCL_RELEASE: [u16; 3] = [2, 32, 7];

/// The most ranks that one host can hold in one communicator.
pub const MAX_LOCAL_RANKS: usize = 64;
