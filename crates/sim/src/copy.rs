//! Stream operations on memory: copies, fills, and writes of a value and waits for one.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::abi::{Address, Handle, Result, array, require};
use crate::memory::{MemoryType, type_of};
use crate::stream::{self, Streams};
use crate::threads::back_off;

/// `CUstreamBatchMemOpParams`, as a wait or a write.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemOp {
    operation: c_int,
    address: Address,
    value: u64,
    flags: c_uint,
    _reserved: [u64; 2],
}

const WAIT_VALUE_32: c_int = 1;
const WRITE_VALUE_32: c_int = 2;
const WAIT_VALUE_64: c_int = 4;
const WRITE_VALUE_64: c_int = 5;

impl MemOp {
    /// The only flags taken are zero: a wait for at least the value, and a write after all earlier ones.
    fn check(&self) -> Result {
        let is_wide = matches!(self.operation, WAIT_VALUE_64 | WRITE_VALUE_64);
        let is_narrow = matches!(self.operation, WAIT_VALUE_32 | WRITE_VALUE_32);
        require(self.flags == 0 && (is_narrow || is_wide && self.address.is_multiple_of(8)))?;
        require_words(self.address, 1 + usize::from(is_wide))
    }

    /// # Safety
    /// It has been checked, and its word is still there.
    unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        let narrow = || unsafe { AtomicU32::from_ptr(self.address as _) };
        // SAFETY: the caller's promise.
        let wide = || unsafe { AtomicU64::from_ptr(self.address as _) };
        let wait = |is_behind: &dyn Fn() -> bool| (0..).take_while(|_| is_behind()).for_each(|turn| back_off(turn));
        match self.operation {
            WAIT_VALUE_32 => wait(&|| (narrow().load(Ordering::Acquire).wrapping_sub(self.value as u32) as i32) < 0),
            WAIT_VALUE_64 => wait(&|| (wide().load(Ordering::Acquire).wrapping_sub(self.value) as i64) < 0),
            WRITE_VALUE_32 => narrow().store(self.value as u32, Ordering::Release),
            _ => wide().store(self.value, Ordering::Release),
        }
    }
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
    require(flags == 0 && (1..256).contains(&count))?;
    // SAFETY: the caller passes `count` operations.
    let operations = unsafe { array(first, count as usize) }.to_vec();
    operations.iter().try_for_each(MemOp::check)?;
    // SAFETY: they have been checked, and the caller keeps their words until they have run.
    stream::submit(stream, move || operations.iter().for_each(|operation| unsafe { operation.run() })).map(drop)
}
