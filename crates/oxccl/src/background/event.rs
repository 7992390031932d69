//! A sleep that a signal ends, which that of a `Condvar` does not.

use std::sync::MutexGuard;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::thread::futex;

/// Tells of changes to something under a mutex. It is a count of them, times two, and odd while a thread may sleep.
#[derive(Default)]
pub struct Event(AtomicU32);

impl Event {
    /// Call it after a change, with the mutex held.
    #[inline]
    pub fn raise(&self) {
        let word = self.0.load(Relaxed);
        if word & 1 == 1 {
            self.0.store(word.wrapping_add(1), Relaxed);
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }

    /// Releases the mutex. The result then sleeps until a change, a signal or its limit.
    pub fn listen<T>(&self, _guard: MutexGuard<'_, T>) -> impl FnOnce(Option<Duration>) + use<'_, T> {
        let word = self.0.fetch_or(1, Relaxed) | 1;
        move |limit| {
            let limit = limit.and_then(|limit| futex::Timespec::try_from(limit).ok());
            let _ = futex::wait(&self.0, futex::Flags::PRIVATE, word, limit.as_ref());
        }
    }
}
