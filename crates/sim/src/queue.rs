//! Work that runs in order, in the background.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use crate::abi::lock;
use crate::threads;

/// One operation with its arguments frozen. A graph runs it many times.
pub type Work = Arc<dyn Fn() + Send + Sync>;

/// Holds a thread only while it has work.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    advanced: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Work>,
    issued: u64,
    finished: u64,
    /// The nearest position that anyone waits for, so that earlier work wakes nobody.
    awaited: Option<u64>,
}

/// The point at which a queue has finished all that it held at some moment.
#[derive(Clone)]
pub struct Mark {
    queue: Arc<Queue>,
    position: u64,
}

impl Queue {
    pub fn push(self: &Arc<Self>, work: Work) {
        let mut state = lock(&self.state);
        let idle = state.finished == state.issued;
        state.waiting.push_back(work);
        state.issued += 1;
        drop(state);
        if idle {
            let queue = self.clone();
            threads::spawn(move || queue.drain());
        }
    }

    pub fn end(self: &Arc<Self>) -> Mark {
        Mark { queue: self.clone(), position: lock(&self.state).issued }
    }

    fn drain(&self) {
        let mut state = lock(&self.state);
        while let Some(work) = state.waiting.pop_front() {
            drop(state);
            work();
            // Memory that the work kept alive must be free before the work counts as finished.
            drop(work);
            state = lock(&self.state);
            state.finished += 1;
            if state.awaited.is_some_and(|position| position <= state.finished) {
                state.awaited = None;
                self.advanced.notify_all();
            }
        }
    }
}

impl Mark {
    pub fn reached(&self) -> bool {
        lock(&self.queue.state).finished >= self.position
    }

    pub fn wait(&self) {
        let mut state = lock(&self.queue.state);
        while state.finished < self.position {
            state.awaited = Some(state.awaited.map_or(self.position, |other| other.min(self.position)));
            state = self.queue.advanced.wait(state).expect("a panic in the simulator ends the process");
        }
    }

    /// Waits until no more than a queue's worth of work is unfinished before this mark.
    pub fn wait_for_room(&self) {
        const DEPTH: u64 = 1024;
        Self { queue: self.queue.clone(), position: self.position.saturating_sub(DEPTH) }.wait();
    }

    /// Work that holds its queue until this mark is reached.
    pub fn into_work(self) -> Work {
        Arc::new(move || self.wait())
    }
}
