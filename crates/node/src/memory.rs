//! Memory that every rank of a host maps.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};

use oxccl_core::{Exchange, Result, ensure, limits, refused};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// A mapping of a file with no name: only ranks that were handed it can map it, and it goes with the last of them.
/// It starts as zeros, and a page takes no memory until it is touched.
#[derive(Debug)]
pub struct SharedMemory {
    base: NonNull<u8>,
    bytes: usize,
}

// SAFETY: this only owns the mapping. Whoever dereferences its pointer answers for the synchronisation.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Maps the same `bytes` on every rank.
    pub fn open(exchange: &mut impl Exchange, bytes: usize) -> Result<Self> {
        let file = (exchange.rank() == 0).then(|| sealed_file(bytes)).transpose()?;
        let memory = Self::map(&exchange.share_file(file)?)?;
        ensure!(memory.bytes == bytes, Internal, "shared memory has {} bytes, not {bytes}", memory.bytes);
        Ok(memory)
    }

    /// `bytes` that only this process maps.
    pub fn private(bytes: usize) -> Result<Self> {
        Self::map(&sealed_file(bytes)?)
    }

    /// Maps the whole of a file that some rank has made and shared.
    pub fn map(file: &OwnedFd) -> Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        ensure!(is_sealed, Remote, "the shared memory is not sealed, and could shrink while it is used");
        let bytes = fs::fstat(file).map_err(refused("inspect shared memory"))?.st_size as usize;
        let (access, action) = (ProtFlags::READ | ProtFlags::WRITE, format!("map {bytes} bytes of shared memory"));
        limits::check_address_space(bytes, &action)?;
        // SAFETY: the kernel picks an unused address, and the seals keep the file from shrinking under the mapping.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) }.map_err(refused(&action))?;
        Ok(Self { base: NonNull::new(base.cast()).expect("mmap does not return null"), bytes })
    }

    /// The first byte, on a page boundary.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    /// The size of the mapping.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives whole pages back to the system, in every rank's mapping. They are zeros again.
    ///
    /// # Safety
    /// No rank is using those bytes, or needs what they hold.
    pub unsafe fn discard(&self, range: Range<usize>) -> Result<()> {
        assert!(range.end <= self.bytes);
        // SAFETY: the range lies within the mapping, and the caller gives its contents up.
        unsafe { mm::madvise(self.as_ptr().add(range.start).cast(), range.len(), Advice::LinuxRemove) }
            .map_err(refused("give shared memory back"))
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and its users borrowed it from `self`.
        let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.bytes) };
    }
}

pub(crate) fn sealed_file(bytes: usize) -> Result<OwnedFd> {
    limits::check_file_size(bytes, "create shared memory")?;
    let create = || -> rustix::io::Result<OwnedFd> {
        let file = fs::memfd_create("oxccl", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, bytes as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    };
    create().map_err(refused("create shared memory"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_can_shrink_is_not_mapped() {
        let file = fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, 4096).unwrap();
        assert!(SharedMemory::map(&file).unwrap_err().message().contains("not sealed"));
    }
}
