//! The GPU's side of GIN, with which applications' kernels put to any rank.
//!
//! Kernels post [`Descriptor`]s in pinned memory, for a proxy thread. That cannot touch device memory, and must not ask
//! the driver to: a call, or a copy on a stream, can block behind the very kernel that waits for it. So it posts
//! *tasks* in turn, each a copy between a window and a pinned *slot* or an addition to a signal. Any thread that waits
//! in a GIN call takes them on, and so does the [`Porter`], a kernel that runs when none does. A task belongs to nobody
//! until a running thread has claimed it, so a porter that cannot start holds nothing up.

mod depot;
mod layout;
mod porter;

use std::sync::Arc;

use oxccl_core::{Health, Result, Settings};
use oxccl_node::SharedMemory;
use serde::{Deserialize, Serialize};

pub use self::depot::{Addition, Depot, Fetch, Mark};
pub use self::layout::Descriptor;
use self::layout::{CLAIMED_OFFSET, Handle, POSTED_OFFSET, PROGRESS_OFFSET, SIGNALS_OFFSET};
pub use self::porter::Porter;
use crate::memory::{Allocation, Registered};
use crate::{Gpu, Stream};

/// Kernels count descriptors and tasks in 32 bits. Starting here, every run soon shows that those may wrap.
const FIRST_COUNT: u32 = u32::MAX - 20;

/// What a device communicator has of GIN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    /// Each has signals and counters of its own.
    pub contexts: u32,
    /// In each context, with those of the barriers.
    pub signals: u32,
    /// In each context.
    pub counters: u32,
}

impl Needs {
    /// Those of all contexts.
    pub fn all_signals(self) -> usize {
        self.contexts as usize * self.signals as usize
    }

    fn all_counters(self) -> usize {
        self.contexts as usize * self.counters as usize
    }
}

/// Allocates one rank's queues, signals and counters. No kernel may be waiting.
pub fn open(gpu: Gpu, needs: Needs, settings: &Settings, health: &Health) -> Result<(Depot, Porter)> {
    let (_context, stream) = (gpu.enter_relaxed()?, Stream::new(gpu)?);
    let bytes = SIGNALS_OFFSET + size_of::<u64>() * (2 * needs.all_signals() + needs.all_counters());
    let state = Allocation::private(gpu, bytes)?;
    // SAFETY: all these lie within the allocation.
    unsafe {
        stream.fill(state.address, bytes, 0)?;
        for (offset, bytes) in [(POSTED_OFFSET, 4), (PROGRESS_OFFSET, 8), (CLAIMED_OFFSET, 4)] {
            stream.fill(state.address + offset as u64, bytes, FIRST_COUNT)?;
        }
    }
    let memory = Arc::new(SharedMemory::private(Depot::BYTES)?);
    let pinned = Registered::new(gpu, memory.clone())?;
    let Needs { contexts, signals, counters } = needs;
    let handle = Handle { queues: pinned.address, state: state.address, contexts, signals, counters, unused: 0 };
    let depot = Depot::new(memory, handle, needs, FIRST_COUNT);
    Ok((depot, Porter::start(stream, handle, (state, pinned), (settings, health))?))
}
