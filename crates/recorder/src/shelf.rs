//! The file in which a process keeps its recorders, side by side.

use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl_core::{Result, refused};
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Pid, Resource, getpid, getrlimit};

use crate::layout::{NAME, STATE, Words};

const BYTES: usize = size_of::<Words>();

/// A static that starts anew in a forked child, whose copy may be locked by a thread that it does not have.
pub struct ProcessLocal<T>(AtomicPtr<(Pid, T)>);

impl<T: Default + Sync> ProcessLocal<T> {
    /// With no value yet.
    #[expect(clippy::new_without_default, reason = "it is only of use as a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value. It takes a system call.
    pub fn get(&'static self) -> &'static T {
        // Acquire: pairs with the release below.
        let (pid, known) = (getpid(), self.0.load(Ordering::Acquire));
        // SAFETY: it is null, or a box that is never freed.
        if let Some((_, value)) = unsafe { known.as_ref() }.filter(|(owner, _)| *owner == pid) {
            return value;
        }
        let fresh = Box::into_raw(Box::new((pid, T::default())));
        if self.0.compare_exchange(known, fresh, Ordering::Release, Ordering::Relaxed).is_err() {
            // SAFETY: no other thread has seen it.
            drop(unsafe { Box::from_raw(fresh) });
        }
        self.get()
    }
}

/// It has a file only while it has a recorder.
#[derive(Default)]
struct Shelf {
    file: Option<OwnedFd>,
    is_taken: Vec<bool>,
}

fn shelf() -> MutexGuard<'static, Shelf> {
    static SHELF: ProcessLocal<Mutex<Shelf>> = ProcessLocal::new();
    SHELF.get().lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shelf {
    /// Maps a free place, which is all zeros.
    fn take(&mut self) -> Option<(usize, *mut std::ffi::c_void)> {
        let place = self.is_taken.iter().position(|is_taken| !is_taken).unwrap_or(self.is_taken.len());
        if self.file.is_none() {
            self.file = Some(fs::memfd_create(NAME, MemfdFlags::CLOEXEC).ok()?);
        }
        let (file, end) = (self.file.as_ref()?, ((place + 1) * BYTES) as u64);
        if place == self.is_taken.len() {
            // Passing that limit would end the process.
            getrlimit(Resource::Fsize).current.is_none_or(|limit| end <= limit).then_some(())?;
            fs::ftruncate(file, end).ok()?;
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
            *self = Self::default();
        }
    }
}

/// One recorder's memory.
pub struct Slot {
    words: NonNull<Words>,
    /// Its process and its place in the file, if it is in one.
    place: Option<(Pid, usize)>,
}

// SAFETY: it owns the mapping, which is all atomics.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

impl Slot {
    /// Zeros. Where the process has no descriptor to spare, they are memory that no other can read.
    pub fn new() -> Result<Self> {
        let mut shelf = shelf();
        let (place, base) = shelf.take().unzip();
        shelf.close_if_empty();
        // SAFETY: the kernel picks an unused address.
        let private = || unsafe {
            mm::mmap_anonymous(ptr::null_mut(), BYTES, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
        };
        let base = base.map_or_else(private, Ok).map_err(refused("map the flight recorder"))?;
        let words = NonNull::new(base.cast()).expect("mmap does not return null");
        Ok(Self { words, place: place.map(|place| (getpid(), place)) })
    }

    #[inline(always)]
    pub fn words(&self) -> &Words {
        // SAFETY: the mapping has that size, and any bytes are valid atomics.
        unsafe { self.words.as_ref() }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some((_, place)) = self.place.filter(|(owner, _)| *owner == getpid()) {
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
