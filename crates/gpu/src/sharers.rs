//! The ranks of all communicators that share one context with a sibling, and the threads that drive them.

use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

#[derive(Debug, Default)]
pub struct Sharers {
    ranks_by_thread: Mutex<HashMap<usize, usize>>,
    /// The map's totals, for every call to read.
    ranks: AtomicUsize,
    threads: AtomicUsize,
}

/// One rank's entry. It counts for the thread that made its last call, or at first for the one that set it up.
#[derive(Debug)]
pub struct Sharer {
    all: &'static Sharers,
    thread: usize,
}

impl Sharer {
    pub fn new(all: &'static Sharers) -> Self {
        let thread = this_thread();
        all.reassign(None, Some(thread));
        Self { all, thread }
    }

    /// Notes that this thread drives the rank, and returns a number that tells it from the other live threads.
    #[inline]
    pub fn claim(&mut self) -> usize {
        let thread = this_thread();
        if thread != self.thread {
            self.all.reassign(Some(self.thread), Some(thread));
            self.thread = thread;
        }
        thread
    }

    #[inline]
    pub fn ranks_in_context(&self) -> usize {
        self.all.ranks.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn threads_in_context(&self) -> usize {
        self.all.threads.load(Ordering::Relaxed)
    }
}

impl Drop for Sharer {
    fn drop(&mut self) {
        self.all.reassign(Some(self.thread), None);
    }
}

impl Sharers {
    #[cold]
    fn reassign(&self, from: Option<usize>, to: Option<usize>) {
        let mut ranks = self.ranks_by_thread.lock().unwrap_or_else(PoisonError::into_inner);
        from.into_iter().for_each(|thread| *ranks.entry(thread).or_default() -= 1);
        to.into_iter().for_each(|thread| *ranks.entry(thread).or_default() += 1);
        ranks.retain(|_, count| *count > 0);
        self.ranks.store(ranks.values().sum(), Ordering::Relaxed);
        self.threads.store(ranks.len(), Ordering::Relaxed);
    }
}

#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}
