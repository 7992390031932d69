//! A channel's own registered memory.

use std::ptr;

use oxccl_core::{Result, Segment, error, refused};
use oxccl_transport::Memory;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::place::Place;
use crate::registry::Registry;

/// A staging buffer has so many slots.
pub const SLOTS: u8 = 8;
/// The most that one of them holds.
pub const SLOT_BYTES: usize = 64 << 10;
pub const STAGING_BYTES: usize = SLOTS as usize * SLOT_BYTES;

/// Whole pages, so that they share none with memory that a forked child needs.
pub struct Buffer {
    pub place: Place,
    pages: Pages,
}

struct Pages(Memory);

impl Buffer {
    pub fn new(registry: &Registry, len: usize) -> Result<Self> {
        // SAFETY: it is a new mapping.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
        let pages = Pages(Memory::host(start.map_err(refused("allocate a buffer for RDMA"))?.cast(), len));
        let segment = Segment { range: pages.0.address..pages.0.address + len, dma_buf: None };
        let span = registry.pin(&segment, false, false).map_err(|cause| error!(System, "{cause}"))?;
        Ok(Self { place: Place { address: pages.0.address as u64, spans: [span].into() }, pages })
    }

    /// The first of `len` bytes at `offset`. NICs write here, so no reference may outlast a copy.
    pub fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        self.pages.0.part(offset, len).at(0)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { munmap(self.0.at(0).cast(), self.0.len) };
    }
}

/// Where `slot` starts in a staging buffer.
pub fn slot_offset(slot: u8) -> usize {
    usize::from(slot) * SLOT_BYTES
}

/// The slots of a staging buffer that are in use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slots(u8);

impl Slots {
    pub fn are_full(self) -> bool {
        self.0.trailing_ones() == SLOTS.into()
    }

    /// One must be free.
    pub fn take(&mut self) -> u8 {
        let slot = self.0.trailing_ones() as u8;
        self.0 |= 1 << slot;
        slot
    }

    /// Returns whether it was in use.
    pub fn free(&mut self, slot: u8) -> bool {
        let bit = 1u8.checked_shl(slot.into()).unwrap_or(0) & self.0;
        self.0 ^= bit;
        bit != 0
    }
}
