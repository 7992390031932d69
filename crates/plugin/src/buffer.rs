//! A channel's own memory.

use std::ptr;

use oxccl_core::{Result, Segment, refused};
use oxccl_transport::Memory;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::abi::Opaque;
use crate::connection::{Connection, OWN_BUFFER};

/// Equal slots that are used in turn. They have whole pages to themselves, which some plugins need.
pub struct Buffer {
    memory: Memory,
    slot_bytes: usize,
}

impl Buffer {
    pub fn new(slots: usize, slot_bytes: usize) -> Result<Self> {
        let len = (slots * slot_bytes).next_multiple_of(rustix::param::page_size());
        // SAFETY: the kernel chooses the addresses.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
        let start = start.map_err(refused("allocate buffers for the network plugin"))?;
        Ok(Self { memory: Memory::host(start.cast(), slots * slot_bytes), slot_bytes })
    }

    /// # Safety
    /// The connection is dropped first.
    pub unsafe fn pin(&self, connection: &Connection) -> Result<Opaque> {
        let len = self.memory.len.next_multiple_of(rustix::param::page_size());
        let segment = Segment { range: self.memory.address..self.memory.address + len, dma_buf: None };
        // SAFETY: the caller's promise.
        unsafe { connection.pin(OWN_BUFFER, &segment, false) }
    }

    /// The first `len` bytes of the slot whose turn it is.
    pub fn slot(&self, turn: usize, len: usize) -> Memory {
        assert!(len <= self.slot_bytes);
        self.memory.part(turn % (self.memory.len / self.slot_bytes) * self.slot_bytes, len)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it was mapped by `new`, and the connections that used it are closed.
        let _ = unsafe { mm::munmap(self.memory.at(0).cast(), self.memory.len) };
    }
}
