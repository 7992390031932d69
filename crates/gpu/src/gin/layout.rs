//! What kernels and GIN's proxy share. `include/nccl_device/gin_queue.h` has the twins, which applications compile in.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

pub const DESCRIPTORS: usize = 4096;
pub const TASKS: usize = 1024;

/// The device memory starts with the kernels' own counts, each in a cache line.
pub const POSTED_OFFSET: usize = 0;
pub const PROGRESS_OFFSET: usize = 128;
pub const CLAIMED_OFFSET: usize = 256;
/// The signals of all contexts follow, then as many shadows, and then the counters.
pub const SIGNALS_OFFSET: usize = 640 + 4 * TASKS;

/// One call of a kernel's.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    /// Tells it from the last one in its place. The first word is written last.
    pub(super) stamp: u16,
    /// [`Self::PUT`] or one of the two after it.
    pub kind: u8,
    /// [`Self::SIGNALS`] and the three after it.
    pub flags: u8,
    /// The window that holds the signal, or 0 if it is one of the numbered ones.
    pub signal_window: u32,
    /// A rank of the communicator, unless the kernel is wrong.
    pub peer: i32,
    /// Among those of all contexts.
    pub counter: u32,
    /// The window on the peer. Each is named by its id.
    pub far_window: u32,
    /// The window on this rank.
    pub near_window: u32,
    /// Where in the first.
    pub far_offset: u64,
    /// Where in the second, or the value itself.
    pub near_offset: u64,
    /// How many to move.
    pub bytes: u64,
    /// Its number among those of all contexts, or its offset.
    pub signal: u64,
    /// What to add to it.
    pub amount: u64,
}

impl Descriptor {
    /// From the near window to the far one. With no bytes it is only a signal.
    pub const PUT: u8 = 0;
    /// The same for a value of up to 8 bytes.
    pub const PUT_VALUE: u8 = 1;
    /// From the far window to the near one.
    pub const GET: u8 = 2;

    /// It adds to a signal on the peer.
    pub const SIGNALS: u8 = 1;
    /// That follows all earlier puts to the peer.
    pub const STRONG: u8 = 2;
    /// It follows the earlier signals too, but for other barriers'.
    pub const BARRIER: u8 = 4;
    /// It adds one to a counter on this rank.
    pub const COUNTS: u8 = 8;
}

/// A copy, and then an addition unless `add_at` is 0. Either end of the copy is a slot.
#[repr(C, align(64))]
pub struct Task {
    pub from: AtomicU64,
    pub to: AtomicU64,
    pub add_at: AtomicU64,
    pub amount: AtomicU64,
    pub bytes: AtomicU64,
    /// From the kernel.
    pub is_done: AtomicU64,
}

/// The start of the pinned memory.
#[repr(C)]
pub struct Queues {
    pub descriptors: [[AtomicU64; 8]; DESCRIPTORS],
    pub tasks: [Task; TASKS],
    /// From the proxy: in the high half the descriptors that are finished, and in the low half the tasks so far.
    pub progress: AtomicU64,
    /// From the proxy: not zero if even lone threads that pass by should take tasks.
    pub is_neglected: AtomicU64,
}

/// GIN's part of a device communicator.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Handle {
    pub queues: u64,
    pub state: u64,
    pub contexts: u32,
    pub signals: u32,
    pub counters: u32,
    pub unused: u32,
}

const _: () = assert!(size_of::<Descriptor>() == 64 && size_of::<Task>() == 64 && size_of::<Handle>() == 32);
