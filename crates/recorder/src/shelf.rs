//! The file in which a process keeps its recorders, side by side.

use std::mem;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering;

use oxccl_core::{Birthplace, ForkSafe, Result, limits, refused};
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::layout::{NAME, STATE, Words};

const BYTES: usize = size_of::<Words>();

/// It has a file only while it has a recorder.
struct Shelf {
    file: Option<OwnedFd>,
    is_taken: Vec<bool>,
    birthplace: Birthplace,
}

fn shelf() -> MutexGuard<'static, Shelf> {
    static SHELF: ForkSafe<Shelf> = ForkSafe::new(Shelf::empty);
    let mut shelf = SHELF.lock();
    if !shelf.birthplace.is_here() {
        // A forked child may have closed the descriptor, and used its number again.
        mem::forget(mem::replace(&mut *shelf, Shelf::empty()));
    }
    shelf
}

impl Shelf {
    fn empty() -> Self {
        Self { file: None, is_taken: Vec::new(), birthplace: Birthplace::here() }
    }

    /// Maps a free place, which is all zeros.
    fn take(&mut self) -> Option<(usize, *mut std::ffi::c_void)> {
        let place = self.is_taken.iter().position(|is_taken| !is_taken).unwrap_or(self.is_taken.len());
        if self.file.is_none() {
            self.file = Some(fs::memfd_create(NAME, MemfdFlags::CLOEXEC).ok()?);
        }
        let (file, end) = (self.file.as_ref()?, (place + 1) * BYTES);
        if place == self.is_taken.len() {
            limits::check_file_size(end, "grow the flight recorder").ok()?;
            fs::ftruncate(file, end as u64).ok()?;
            self.is_taken.push(false);
        }
        let (access, offset) = (ProtFlags::READ | ProtFlags::WRITE, (place * BYTES) as u64);
        // SAFETY: the kernel picks an unused address, and the file never shrinks.
        let base = unsafe { mm::mmap(ptr::null_mut(), BYTES, access, MapFlags::SHARED, file, offset) }.ok()?;
        self.is_taken[place] = true;
        Some((place, base))
    }

    fn close_if_empty(&mut self) {
        if !self.is_taken.contains(&true) {
            *self = Self::empty();
        }
    }
}

/// One recorder's memory.
pub struct Slot {
    words: NonNull<Words>,
    /// Its process and its place in the file, if it is in one.
    place: Option<(Birthplace, usize)>,
}

// SAFETY: it owns the mapping, which is all atomics.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

impl Slot {
    /// Zeros. Where the process has no descriptor to spare, they are memory that no other can read.
    pub fn new() -> Result<Self> {
        limits::check_address_space(BYTES, "map the flight recorder")?;
        let mut shelf = shelf();
        let (place, base) = shelf.take().unzip();
        shelf.close_if_empty();
        // SAFETY: the kernel picks an unused address.
        let private = || unsafe {
            mm::mmap_anonymous(ptr::null_mut(), BYTES, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
        };
        let base = base.map_or_else(private, Ok).map_err(refused("map the flight recorder"))?;
        let words = NonNull::new(base.cast()).expect("mmap does not return null");
        Ok(Self { words, place: place.map(|place| (Birthplace::here(), place)) })
    }

    #[inline(always)]
    pub fn words(&self) -> &Words {
        // SAFETY: the mapping has that size, and any bytes are valid atomics.
        unsafe { self.words.as_ref() }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some((_, place)) = self.place.filter(|(owner, _)| owner.is_here()) {
            self.words()[STATE].store(0, Ordering::Relaxed);
            let (mut shelf, hole) = (shelf(), FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE);
            let punch = |file| fs::fallocate(file, hole, (place * BYTES) as u64, BYTES as u64);
            if shelf.file.as_ref().is_none_or(|file| punch(file).is_err()) {
                self.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
            }
            shelf.is_taken[place] = false;
            shelf.close_if_empty();
        }
        // SAFETY: this is the range that `new` mapped, and its users borrowed it from `self`.
        let _ = unsafe { mm::munmap(self.words.as_ptr().cast(), BYTES) };
    }
}
