//! Host memory that a rank can later give to its peers, as its part of a window.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, MutexGuard, Weak};

use oxccl_core::{ForkSafe, Result, refused};

use crate::memory::{SharedMemory, sealed_file};

/// Zeroed memory on a page boundary. It holds a file descriptor.
#[derive(Debug)]
pub struct HostAllocation {
    memory: SharedMemory,
    file: OwnedFd,
}

/// The live allocations, by their start.
fn registry() -> MutexGuard<'static, BTreeMap<usize, Weak<HostAllocation>>> {
    static LIVE: ForkSafe<BTreeMap<usize, Weak<HostAllocation>>> = ForkSafe::new(BTreeMap::new);
    LIVE.lock()
}

impl HostAllocation {
    /// At least `bytes`.
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        let file = sealed_file(bytes.max(1))?;
        let allocation = Arc::new(Self { memory: SharedMemory::map(&file)?, file });
        registry().insert(allocation.range().start, Arc::downgrade(&allocation));
        Ok(allocation)
    }

    /// The allocation that holds all of `range`.
    pub fn around(range: &Range<usize>) -> Option<Arc<Self>> {
        let nearest = registry().range(..=range.start).next_back()?.1.clone();
        nearest.upgrade().filter(|allocation| range.end <= allocation.range().end)
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    /// Its addresses.
    pub fn range(&self) -> Range<usize> {
        self.as_ptr().addr()..self.as_ptr().addr() + self.memory.bytes()
    }

    /// Gives its pages back to the system. They are zeros again.
    ///
    /// # Safety
    /// Nobody is using them, or needs what they hold.
    pub unsafe fn discard(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.memory.discard(0..self.memory.bytes()) }
    }

    /// A file for [`SharedMemory::map`].
    pub fn share(&self) -> Result<OwnedFd> {
        self.file.try_clone().map_err(refused("share memory"))
    }
}

impl Drop for HostAllocation {
    fn drop(&mut self) {
        registry().remove(&self.range().start);
    }
}
