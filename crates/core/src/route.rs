//! What a back end can say about itself.

/// How a collective's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// No other rank is involved.
    Local,
    /// On the host: every rank shares its input, and reads what it needs.
    OneShot,
    /// On the host: each rank combines one shard.
    TwoShot,
    /// On a GPU: data travels together with its flags.
    Packets,
    /// On a GPU: a kernel moves the data through staging buffers.
    Staged,
    /// Ranks reach each other's buffers in symmetric windows, and nothing is staged.
    Direct,
    /// On a GPU: the copy engines move the data, and kernels only add.
    CopyEngines,
    /// Among ranks that cannot all share memory: the planner's steps, over links.
    Planned,
    /// On the GPUs of several hosts: kernels within each host, and the planner's steps for each rank's share of the
    /// rest.
    Rails,
}

/// The memory that one rank of a communicator holds on its device, without the user's windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Bytes that suspending gives back.
    pub suspendable: usize,
    /// Bytes that it keeps.
    pub persistent: usize,
    /// Whether the communicator is suspended.
    pub is_suspended: bool,
}

impl MemoryStats {
    #[doc(hidden)]
    pub fn new(suspendable: usize, persistent: usize) -> Self {
        Self { suspendable, persistent, is_suspended: false }
    }
}
