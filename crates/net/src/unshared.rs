//! Descriptors that a forked child does not keep.
//!
//! A socket's end-of-file is how its owner's death is seen, and it comes only when the last copy is closed.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::{Mutex, MutexGuard, PoisonError};

type Guard = MutexGuard<'static, BTreeSet<RawFd>>;

/// In a forked child it is a socket that leads nowhere. Its number stays taken, so the child may still drop it.
#[derive(Debug)]
pub struct Unshared(ManuallyDrop<OwnedFd>);

impl Unshared {
    /// Forks wait while `open` runs, so it must not block.
    pub fn open(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> rustix::io::Result<Self> {
        watch_forks();
        let mut live = lock();
        let fd = open()?;
        live.insert(fd.as_raw_fd());
        Ok(Self(ManuallyDrop::new(fd)))
    }
}

impl AsFd for Unshared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        let mut live = lock();
        live.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again. It is closed under the lock, so that no fork comes in between.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

fn watch_forks() {
    extern "C" fn register() {
        // SAFETY: the child's handler makes only calls that are allowed between fork and exec.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    static REGISTERED: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
    // SAFETY: nothing else uses the word. Unlike a `Once`, it starts again in a child that was forked meanwhile.
    unsafe { libc::pthread_once(REGISTERED.as_ptr(), register) };
}

fn lock() -> Guard {
    static LIVE: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// The lock, while this thread forks. With no destructor, it can be used at any time and allocates nothing.
    static HELD: Cell<Option<ManuallyDrop<Guard>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    // Such a child may have the handlers twice.
    HELD.set(HELD.take().or_else(|| Some(ManuallyDrop::new(lock()))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut all) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    // The child may close the stand-ins and use their numbers again. It must not free memory yet.
    let live = ManuallyDrop::new(std::mem::take(&mut *all));
    let Some(&first) = live.first() else { return };
    // SAFETY: each descriptor belongs to an `Unshared`, and is open again before anything else runs.
    unsafe {
        // Closing one first leaves room for the stand-in, however full the table is.
        libc::close(first);
        let stand_in = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK, 0);
        for &fd in live.iter().filter(|&&fd| fd != stand_in) {
            libc::dup3(stand_in, fd, libc::O_CLOEXEC);
        }
        if stand_in != first {
            libc::close(stand_in);
        }
    }
}
