//! The ranks of all communicators that share one context with a sibling, and the threads that drive them.

use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

#[derive(Debug, Default)]
pub struct Sharers {
    entries_by_thread: Mutex<HashMap<usize, usize>>,
    /// The map's length, for every call to read.
    threads: AtomicUsize,
    ranks: AtomicUsize,
}

/// One rank's entry. It counts for the thread that made its last call, or at first for the one that set it up.
#[derive(Debug)]
pub struct Sharer {
    all: &'static Sharers,
    thread: usize,
    /// One, or none for a rank that launches no more.
    ranks: usize,
}

impl Sharer {
    pub fn new(all: &'static Sharers) -> Self {
        Self::of_ranks(all, 1)
    }

    /// For the thread that frees a rank's memory, which takes no share of the GPU.
    pub fn closing(all: &'static Sharers) -> Self {
        Self::of_ranks(all, 0)
    }

    fn of_ranks(all: &'static Sharers, ranks: usize) -> Self {
        let thread = this_thread();
        all.reassign(None, Some(thread));
        all.ranks.fetch_add(ranks, Ordering::Relaxed);
        Self { all, thread, ranks }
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
        self.all.ranks.fetch_sub(self.ranks, Ordering::Relaxed);
    }
}

impl Sharers {
    #[cold]
    fn reassign(&self, from: Option<usize>, to: Option<usize>) {
        let mut entries = self.entries_by_thread.lock().unwrap_or_else(PoisonError::into_inner);
        from.into_iter().for_each(|thread| *entries.entry(thread).or_default() -= 1);
        to.into_iter().for_each(|thread| *entries.entry(thread).or_default() += 1);
        entries.retain(|_, count| *count > 0);
        self.threads.store(entries.len(), Ordering::Relaxed);
    }
}

#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

#[test]
fn a_closing_thread_counts_as_a_thread_and_not_as_a_rank() {
    let all = Box::leak(Box::default());
    let (rank, mut closer) = (Sharer::new(all), Sharer::closing(all));
    let counts = || (rank.ranks_in_context(), rank.threads_in_context());
    let closer = std::thread::spawn(move || (closer.claim(), closer).1).join().unwrap();
    assert_eq!(counts(), (1, 2));
    drop(closer);
    assert_eq!(counts(), (1, 1));
}
