//! Who waits for whom, and the proof that a wait can never end.
//!
//! A call that has waited a while *asks* each peer that it lacks for what it *needs*: "have you begun your 3rd send to
//! me?". If not, and the peer cannot before one of its process's own waiting calls ends, that is a *fact*: this call
//! ends after that one. The answer also brings the facts that those calls have gathered.
//!
//! Facts are about counts and order, never about time, so they stay true however slow a rank or a message is, and need
//! no snapshot of all ranks at once. A cycle of them is a deadlock.

mod answer;
mod case;
mod census;
mod counts;
mod fact;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod letter;
mod lookout;
mod needs;
mod process;
mod report;
mod stall;

pub use letter::{MAX_ANSWER_BYTES, MAX_QUESTION_BYTES, Post};
pub use lookout::{Booking, Following, Lookout};
pub use needs::{Medium, Position, Waiter};
pub use oxccl_recorder::{Act, Counter, Deed};
pub use stall::{Needs, Sight, Stall};
