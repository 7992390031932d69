//! Stream operations on memory: copies, fills and waits for a value.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::abi::{Address, Handle, Result, array, require};
use crate::memory::{MemoryType, type_of};
use crate::stream::{self, Streams};
use crate::threads::back_off;

/// `CUstreamBatchMemOpParams`, as a wait.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemOp {
    operation: c_int,
    address: Address,
    value: u32,
    _high_half: u32,
    flags: c_uint,
    _reserved: [u64; 2],
}

fn require_words(start: Address, count: usize) -> Result {
    require(start.is_multiple_of(4) && type_of(start, count.saturating_mul(4))?.is_some())
}

fn is_capturing(stream: Handle) -> Result<bool> {
    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    Ok(streams.capture_of(stream).is_some())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyAsync(to: Address, from: Address, bytes: usize, stream: Handle) -> Result {
    let capturing = is_capturing(stream)?;
    if bytes == 0 {
        return Ok(());
    }
    require(to != 0 && from != 0)?;
    let (to_type, from_type) = (type_of(to, bytes)?, type_of(from, bytes)?);
    // SAFETY: the caller keeps both ranges until the copy has run, or a pageable one until this call returns.
    let copy = move |from: *const u8| unsafe { from.copy_to(to as *mut u8, bytes) };

    if from_type.is_none() && to_type == Some(MemoryType::Device) && !capturing {
        // SAFETY: the source is readable during this call.
        let staged = unsafe { array(from as *const u8, bytes) }.to_vec();
        return stream::submit(stream, move || copy(staged.as_ptr())).map(drop);
    }
    let end = stream::submit(stream, move || copy(from as *const u8))?;
    if let Some(end) = end.filter(|_| to_type.is_none() || from_type.is_none()) {
        end.wait();
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemsetD32Async(start: Address, value: c_uint, count: usize, stream: Handle) -> Result {
    if count > 0 {
        require_words(start, count)?;
    }
    // SAFETY: the words are aligned and known to the driver, and the caller keeps them until the fill has run.
    let fill = move || (0..count).for_each(|index| unsafe { (start as *mut u32).add(index).write(value) });
    stream::submit(stream, fill).map(drop)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBatchMemOp_v2(
    stream: Handle,
    count: c_uint,
    first: *const MemOp,
    flags: c_uint,
) -> Result {
    const WAIT_VALUE_32: c_int = 1;
    const GEQ: c_uint = 0;

    require(flags == 0 && (1..256).contains(&count))?;
    // SAFETY: the caller passes `count` operations.
    let waits = unsafe { array(first, count as usize) }.to_vec();
    for wait in &waits {
        require(wait.operation == WAIT_VALUE_32 && wait.flags == GEQ)?;
        require_words(wait.address, 1)?;
    }
    let wait_for_all = move || {
        for wait in &waits {
            // SAFETY: the word is aligned and known to the driver, and the caller keeps it until the wait has ended.
            let word = unsafe { AtomicU32::from_ptr(wait.address as *mut u32) };
            let behind = || (word.load(Ordering::Acquire).wrapping_sub(wait.value) as i32) < 0;
            (0..).take_while(|_| behind()).for_each(|turn| back_off(turn));
        }
    };
    stream::submit(stream, wait_for_all).map(drop)
}
