//! The settings that a communicator made now would have, from the environment and `nccl.conf`.
//!
//! ```
//! for setting in oxccl::settings::list()? {
//!     println!("{}={} ({})", setting.name(), setting.value(), setting.source());
//! }
//! # Ok::<(), oxccl::Error>(())
//! ```
//!
//! If a value is bad, both functions give the [`InvalidUsage`](crate::ErrorKind::InvalidUsage) that a set-up would.

pub use oxccl_core::settings::{Setting, Source, list, reload};
