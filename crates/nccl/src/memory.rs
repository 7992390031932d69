//! Allocating memory, and registering it with the network.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oxccl::Device;
use oxccl::raw::Memory;
use oxccl_core::{ensure, error};

use crate::argument::put;
use crate::export::export;
use crate::handle::Handle;
use crate::registry::Token;

/// Each allocation and its size, by address.
type Allocations = BTreeMap<usize, (Arc<Memory>, usize)>;

export! {
    fn ncclMemAlloc(ptr: *mut *mut u8, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("ptr", ptr, ptr::null_mut())? };
        if size > 0 {
            let memory = Memory::new(Device::current()?, size)?;
            // SAFETY: the caller's promise.
            unsafe { ptr.write(memory.as_ptr()) };
            allocations().insert(memory.as_ptr().addr(), (Arc::new(memory), size));
        }
        Ok(())
    }

    fn ncclMemFree(ptr: *mut u8) -> Result<()> {
        // Freeing can wait for the GPU, so it happens after the lock is released.
        let freed = allocations().remove(&ptr.addr());
        let is_known = freed.is_some() || ptr.is_null();
        ensure!(is_known, InvalidArgument, "ptr {ptr:p} is not from ncclMemAlloc, or has been freed");
        Ok(())
    }

    fn ncclCommRegister(comm: Handle, buff: *mut u8, size: usize, handle: *mut Token) -> Result<()> {
        let entry = comm.hold()?;
        // SAFETY: the caller's promise.
        unsafe { put("handle", handle, Token::NULL)? };
        // SAFETY: the caller's promise.
        unsafe {
            let registration = entry.communicator()?.register_buffer(buff, size)?;
            put("handle", handle, Token::new(entry.buffers.insert(registration)))
        }
    }

    fn ncclCommDeregister(comm: Handle, handle: Token) -> Result<()> {
        let entry = comm.hold()?;
        if handle.0.is_null() {
            return Ok(());
        }
        let unknown = || error!(InvalidArgument, "handle {:p} is not registered with this communicator", handle.0);
        handle.key().and_then(|key| entry.buffers.remove(key)).map(drop).ok_or_else(unknown)
    }
}

/// The memory from `ncclMemAlloc` that holds `address`, if any does.
pub fn around(address: usize) -> Option<Arc<Memory>> {
    let allocations = allocations();
    let (start, (memory, size)) = allocations.range(..=address).next_back()?;
    (address - start < *size).then(|| memory.clone())
}

fn allocations() -> MutexGuard<'static, Allocations> {
    static ALLOCATIONS: Mutex<Allocations> = Mutex::new(BTreeMap::new());
    ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}
