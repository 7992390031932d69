//! What the ranks of one host share: memory, liveness and waits.

mod allocation;
mod bell;
mod letterbox;
mod life_lock;
mod lifeline;
mod memory;
mod notice;
mod rank_set;
mod roster;
mod seat;
pub mod sync;
mod wait;

pub use allocation::HostAllocation;
pub use bell::Bell;
pub use lifeline::Lifeline;
pub use memory::SharedMemory;
pub use oxccl_core::Birthplace;
pub use rank_set::RankSet;
pub use roster::Roster;
pub use wait::{Backoff, Pace, block_on};
