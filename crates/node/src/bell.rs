//! Sleeping and waking across processes, with no system call unless someone sleeps.

use std::time::Duration;

use crate::sync::atomic::{AtomicU32, Ordering, fence};
use crate::sync::{sleep_on, wake_all};

/// Where ranks that wait for the same event sleep. It lives in shared memory, and starts as zeros.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Bell {
    /// A count of rings, times two; odd while a rank may be asleep.
    word: AtomicU32,
}

impl Bell {
    /// Wakes those who sleep on `bells`, if any. Their condition must already hold.
    #[inline(always)]
    pub fn ring<'a>(bells: impl IntoIterator<Item = &'a Self>) {
        Self::fence();
        bells.into_iter().for_each(Self::wake);
    }

    /// [`Self::ring`] if `wait` says that the condition has come to hold, of which this rank has done its own part. The
    /// fence then costs nothing, since it comes before the wait.
    #[inline(always)]
    pub fn ring_after(&self, wait: impl FnOnce() -> bool) -> bool {
        Self::fence();
        let holds = wait();
        if holds {
            self.wake();
        }
        holds
    }

    #[inline(always)]
    fn fence() {
        // Pairs with the fence in `sleep_unless`: either the sleeper sees our arrival, or we see its mark.
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn wake(&self) {
        let word = self.word.load(Ordering::Relaxed);
        if word & 1 == 1
            && self.word.compare_exchange(word, word.wrapping_add(1), Ordering::Relaxed, Ordering::Relaxed).is_ok()
        {
            wake_all(&self.word);
        }
    }

    /// Sleeps until a ring, for at most `limit`, unless `done` says that there is no need.
    pub(crate) fn sleep_unless(&self, limit: Duration, done: impl FnOnce() -> bool) {
        let word = self.word.fetch_or(1, Ordering::Relaxed) | 1;
        // Pairs with the fence in `ring`.
        fence(Ordering::SeqCst);
        if !done() {
            // A signal, the limit and a changed word all mean the same: look again.
            sleep_on(&self.word, word, limit);
        }
    }
}
