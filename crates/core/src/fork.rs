//! Telling a forked child from its parent without a system call, and locks that such a child can take.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// It differs in a forked child from what it was in the parent.
pub fn forks() -> u32 {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // No `Once`, for which a child that was forked meanwhile would wait for ever. A second handler does no harm.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    // Acquire: pairs with the release below.
    if !IS_WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handler only touches an atomic, which is allowed between fork and exec.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_WATCHING.store(true, Ordering::Release);
    }
    FORKS.load(Ordering::Relaxed)
}

/// The process in which something was made. A forked child holds copies of communicators that it must leave alone.
#[derive(Clone, Copy, Debug)]
pub struct Birthplace(u32);

impl Birthplace {
    /// This process.
    pub fn here() -> Self {
        Self(forks())
    }

    /// Whether this is still that process.
    #[inline]
    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A mutex for a `static`. A forked child inherits the value, or starts afresh if another thread held the lock, since
/// that thread will never release it.
pub struct ForkSafe<T> {
    /// Null, or a box that is never freed.
    current: AtomicPtr<(Birthplace, Mutex<T>)>,
    fresh: fn() -> T,
}

impl<T: Send + 'static> ForkSafe<T> {
    /// One that holds what `fresh` gives, from when it is first locked.
    pub const fn new(fresh: fn() -> T) -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), fresh }
    }

    /// It ignores poison.
    pub fn lock(&self) -> MutexGuard<'static, T> {
        loop {
            // Acquire: pairs with the release below.
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: see the field.
            let parents = match unsafe { seen.as_ref() } {
                Some((birthplace, mutex)) if birthplace.is_here() => {
                    return mutex.lock().unwrap_or_else(PoisonError::into_inner);
                }
                other => other.map(|(_, mutex)| mutex),
            };
            // If another thread is quicker, this one is lost.
            let own: &(_, _) = Box::leak(Box::new((Birthplace::here(), Mutex::new((self.fresh)()))));
            let mut guard = own.1.lock().unwrap_or_else(PoisonError::into_inner);
            let address = ptr::from_ref(own).cast_mut();
            if self.current.compare_exchange(seen, address, Ordering::Release, Ordering::Relaxed).is_ok() {
                if let Some(mut inherited) = parents.and_then(|mutex| mutex.try_lock().ok()) {
                    mem::swap(&mut *guard, &mut *inherited);
                }
                return guard;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static NUMBER: ForkSafe<u8> = ForkSafe::new(|| 1);

    fn seen_by_a_child() -> i32 {
        let mut status = -1;
        // SAFETY: the child only takes the lock, which allocates, as the C library allows.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                libc::_exit((*NUMBER.lock()).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        libc::WEXITSTATUS(status)
    }

    #[test]
    fn a_child_inherits_the_value_unless_it_was_locked() {
        *NUMBER.lock() = 2;
        assert_eq!(seen_by_a_child(), 2);
        let held = NUMBER.lock();
        assert_eq!((seen_by_a_child(), *held), (1, 2));
    }
}
