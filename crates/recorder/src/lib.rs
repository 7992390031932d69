//! The flight recorder: each rank's recent calls, its waits and its links' counters.
//!
//! A process keeps all its ranks' recorders in one nameless file. Others of the same user read that through `/proc`,
//! so a rank that is stuck or stopped is seen with no help from it.

mod clock;
mod deed;
mod dump;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod layout;
mod read;
mod record;
mod recorder;
mod shelf;
mod survey;
#[cfg(test)]
mod tests;

pub use deed::{Act, Deed, Place};
pub use dump::{DUMP_VERSION, Dump};
pub use layout::KEPT_CALLS;
pub use record::{CallState, Identity, LinkRecord, Record, RecordedCall, Waiting};
pub use recorder::{Counter, Recorder};
pub use survey::{Survey, survey};
