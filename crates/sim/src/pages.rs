//! Address space, and the count of each GPU's memory.

use std::ffi::c_int;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::abi::{Address, Error, Result};
use crate::device::{Gpu, MAX_GPUS};

pub const GPU_BYTES: usize = 64 << 30;

/// A range of address space that faults until it is opened. Only raw pointers ever refer to it.
pub struct Pages {
    whole: Range<Address>,
    pub start: Address,
    pub bytes: usize,
}

impl Pages {
    /// Reserves `bytes` at a multiple of `alignment`, which is at least a page. The page after them always faults.
    pub fn reserve(bytes: usize, alignment: usize) -> Result<Self> {
        let length = bytes.checked_add(alignment).ok_or(Error::OUT_OF_MEMORY)?;
        // SAFETY: the system chooses an unused address.
        let first = unsafe { map(0, length, 0, None) }?;
        Ok(Self { whole: first..first + length, start: first.next_multiple_of(alignment), bytes })
    }

    pub fn holds(&self, start: Address, bytes: usize) -> bool {
        start >= self.start && start.saturating_add(bytes) <= self.start + self.bytes
    }

    /// Puts a file, or else fresh private memory, behind a part of the range, which then faults again.
    pub fn replace(&self, start: Address, bytes: usize, file: Option<&File>) -> Result {
        assert!(self.holds(start, bytes));
        // SAFETY: the range is ours.
        unsafe { map(start, bytes, libc::MAP_FIXED, file) }.map(drop)
    }

    pub fn open(&self, start: Address, bytes: usize) -> Result {
        assert!(self.holds(start, bytes));
        // SAFETY: the range is ours.
        let status = unsafe { libc::mprotect(start as *mut _, bytes, libc::PROT_READ | libc::PROT_WRITE) };
        if status == 0 { Ok(()) } else { Err(Error::OUT_OF_MEMORY) }
    }

    /// Opens a part of the range and fills it with garbage, as far as that is cheap: zeros would hide a missing
    /// initialisation, but touching all of a large allocation would cost real memory.
    pub fn open_dirty(&self, start: Address, bytes: usize) -> Result {
        const HEAD: usize = 1 << 20;
        const TAIL: usize = 4 << 10;

        self.open(start, bytes)?;
        for part in [0..bytes.min(HEAD), bytes.saturating_sub(TAIL)..bytes] {
            for address in (start + part.start..start + part.end).step_by(8) {
                let garbage = (address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 0x0101_0101_0101_0101;
                // SAFETY: the word is in the whole pages that were just opened.
                unsafe { (address as *mut u64).write(garbage) };
            }
        }
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours.
        unsafe { libc::munmap(self.whole.start as *mut _, self.whole.len()) };
    }
}

/// # Safety
///
/// With `MAP_FIXED`, the caller must own the range.
unsafe fn map(start: Address, bytes: usize, flags: c_int, file: Option<&File>) -> Result<Address> {
    let (sharing, descriptor) = match file {
        Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1),
    };
    // SAFETY: the caller's promise.
    let address = unsafe { libc::mmap(start as *mut _, bytes, libc::PROT_NONE, flags | sharing, descriptor, 0) };
    if address == libc::MAP_FAILED { Err(Error::OUT_OF_MEMORY) } else { Ok(address as Address) }
}

pub fn page_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Bytes that count against a GPU's memory until this is dropped.
pub struct Charge {
    gpu: Gpu,
    bytes: usize,
}

static CHARGED: [AtomicUsize; MAX_GPUS] = [const { AtomicUsize::new(0) }; MAX_GPUS];

impl Charge {
    pub fn new(gpu: Gpu, bytes: usize) -> Result<Self> {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= GPU_BYTES);
        CHARGED[gpu].fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|_| Error::OUT_OF_MEMORY)?;
        Ok(Self { gpu, bytes })
    }

    pub fn total(gpu: Gpu) -> usize {
        CHARGED[gpu].load(Ordering::Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        CHARGED[self.gpu].fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
