//! A robust mutex, which the kernel marks when its holder's process ends in any way.
//!
//! Unlike a socket it takes no descriptor and no forked child keeps it open; unlike a process id it works across
//! namespaces.

use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;

/// It lives in shared memory.
#[repr(transparent)]
pub(crate) struct LifeLock(UnsafeCell<libc::pthread_mutex_t>);

impl LifeLock {
    /// Called once, by the thread that will call [`Self::release`], before any other uses it.
    pub fn take(&self) -> io::Result<()> {
        let check = |code| if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) };
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call initialises the attributes, and nobody else uses the mutex yet.
        unsafe {
            check(libc::pthread_mutexattr_init(attributes))?;
            check(libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED))?;
            check(libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST))?;
            check(libc::pthread_mutex_init(self.0.get(), attributes))?;
            check(libc::pthread_mutex_lock(self.0.get()))
        }
    }

    /// Takes it if it has been released, or if its holder has died.
    pub fn try_take(&self) -> bool {
        // SAFETY: the owner initialised the mutex before the barrier in `Roster::open`.
        matches!(unsafe { libc::pthread_mutex_trylock(self.0.get()) }, 0 | libc::EOWNERDEAD)
    }

    pub fn release(&self) {
        // SAFETY: it is initialised, and a robust mutex refuses a thread that does not hold it.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}
