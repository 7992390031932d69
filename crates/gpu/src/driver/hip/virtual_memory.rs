//! The calls for virtual memory in which HIP's releases differ from CUDA, and from each other.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::adapters::{Outcome, current_device};
use super::table::ALLOCATION_UNCACHED;
use super::{hip, runtime, version};
use crate::driver::table::{AllocationProperties, ERROR_OUT_OF_MEMORY, LOCATION_DEVICE, Location};

/// Kernels poll words in windows, so these are uncached if the runtime can do that.
pub fn create(handle: &mut u64, bytes: usize, properties: &AllocationProperties) -> Outcome {
    let kind = if has_uncached(properties.location.id) { ALLOCATION_UNCACHED } else { properties.kind };
    // SAFETY: the pointers are to live values.
    unsafe { hip!(hipMemCreate(handle, bytes, &AllocationProperties { kind, ..*properties }, 0)) }
}

/// Whether virtual memory can be uncached. The version does not tell, since it came in a patch release.
pub fn has_uncached(device: c_int) -> bool {
    let location = Location { kind: LOCATION_DEVICE, id: device };
    let kind = ALLOCATION_UNCACHED;
    let properties =
        AllocationProperties { kind, handle_types: 0, location, before: [0; _], is_rdma_capable: false, after: [0; _] };
    // SAFETY: the pointers are to live locals.
    unsafe { hip!(hipMemGetAllocationGranularity(&mut 0, &properties, 0)).is_ok() }
}

/// Handles that were retained before HIP 7.12, which takes no hold for that. Only their mappings keep them.
fn borrowed() -> MutexGuard<'static, Vec<u64>> {
    static BORROWED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
    BORROWED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn retain(handle: &mut u64, address: *mut c_void) -> Outcome {
    let location = Location { kind: LOCATION_DEVICE, id: current_device()? };
    // SAFETY: HIP only looks the address up, and the pointers are to live values. Before 7.14 the second call crashes
    // on memory that is not virtual, for which the first fails.
    unsafe {
        hip!(hipMemGetAccess(&mut 0, &location, address))?;
        hip!(hipMemRetainAllocationHandle(handle, address))?;
    }
    if runtime().version < version(7, 12) {
        borrowed().push(*handle);
    }
    Ok(())
}

/// # Safety
/// The caller has created, imported or retained `handle`.
pub unsafe fn release(handle: u64) -> Outcome {
    let mut borrowed = borrowed();
    match borrowed.iter().position(|&other| other == handle) {
        Some(index) => _ = borrowed.swap_remove(index),
        // SAFETY: the caller's promise.
        None => unsafe { hip!(hipMemRelease(handle))? },
    }
    Ok(())
}

/// HIP 6 takes the address of a descriptor. Later ones take a descriptor in an address's place, and cut that to 32
/// bits. Backports blur the line between them, so this passes an address that is both.
pub fn import(handle: &mut u64, file: c_int, kind: c_int) -> Outcome {
    const ROUND: usize = 1 << u32::BITS;
    let page = rustix::param::page_size();
    let (bytes, flags) = (ROUND + 2 * page, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the system chooses unused addresses. `both` is less than `ROUND` into them, so its two pages are ours.
    unsafe {
        let start =
            mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), flags).map_err(|_| ERROR_OUT_OF_MEMORY)?;
        let both = start.byte_add((file as usize).wrapping_sub(start.addr()) % ROUND);
        let opened = mprotect(both.byte_sub(both.addr() % page), 2 * page, MprotectFlags::READ | MprotectFlags::WRITE);
        let outcome = opened.map_err(|_| ERROR_OUT_OF_MEMORY).and_then(|()| {
            both.cast::<c_int>().write_unaligned(file);
            hip!(hipMemImportFromShareableHandle(handle, both, kind))
        });
        let _ = munmap(start, bytes);
        outcome
    }
}
