//! Where a GPU's code comes from: a kernel pack, else the cache, else a compiler. None of it needs a driver.
//!
//! A *program* is one source file of kernels, and its *image* is the code for one [`Target`]. A [`Pack`] holds the
//! images of all programs for one target. `docs/kernels.md` describes the format.

mod cache;
mod compiler;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod list;
mod pack;
mod shelves;
mod sources;
mod supply;
mod target;

pub use compiler::{Compiler, Image};
pub use list::{TARGET_VARIABLES, parse_targets};
pub use pack::{Entry, Pack};
pub use shelves::{default_folder, folders};
pub use sources::{Source, Sources};
pub use supply::Supply;
pub use target::Target;
