//! What the relay's kernels and the host both know.

use std::fmt::Write;
use std::sync::atomic::AtomicU64;

use super::declare::{CType, shared_structs};
use super::{Launch, MAX_MESSAGES, TransferList};

/// The most blocks that copy between a GPU and the host. A few fill PCIe.
pub const RELAY_BLOCKS: usize = 8;
/// The requests and the tasks that the relay's queues hold, and the words in each.
pub const REQUESTS: usize = 16;
pub const REQUEST_WORDS: usize = 64;
pub const TASKS: usize = 512;
pub const TASK_WORDS: usize = size_of::<Task>() / size_of::<u64>();
/// The words that describe one relayed message.
pub const MESSAGE_WORDS: usize = 3;
/// The proxy begins a step only once the step that many before it is done.
pub const STEPS_AHEAD: usize = 2;

shared_structs! {
    /// What the relay's kernel needs besides its [`Launch`].
    #[derive(Clone, Copy)]
    struct Errand {
        queues: u64,
        slots: u64,
        /// The first so many blocks of the grid are the relay's.
        blocks: u32,
        word_count: u32,
        /// The request, which only the proxy understands.
        words: [u64; REQUEST_WORDS],
    }

    struct Relayed {
        launch: Launch,
        errand: Errand,
    }

    struct RelayedBesideRings {
        list: TransferList,
        errand: Errand,
    }

    /// A copy of `rows` times `bytes`, which are `stride` apart in the buffer and packed in the slots.
    #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
    struct Task {
        buffer: u64,
        stride: u64,
        slot_offset: u32,
        bytes: u32,
        rows: u32,
        /// From the buffer to the slots, or else the other way.
        fetches: u16,
        ends_step: u16,
    }

    /// Where the relay's kernels and the proxy talk, in host memory. The counters only ever grow.
    struct Queues {
        /// From the proxy.
        tasks: [AtomicU64; TASKS * TASK_WORDS],
        issued: AtomicU64,
        /// From the kernels: the requests, and the words of one that is too long for its place.
        overflow: [AtomicU64; MAX_MESSAGES * MESSAGE_WORDS],
        requests: [AtomicU64; REQUESTS * REQUEST_WORDS],
        posted: AtomicU64,
        /// From each block: the tasks that it has done.
        done: [AtomicU64; RELAY_BLOCKS],
    }
}
