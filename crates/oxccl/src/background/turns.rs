//! One communicator's calls, in order: those that block on their callers' threads, and the others on a worker.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Instant;

use oxccl_core::{Result, ensure, error, interrupt};

use super::event::Event;
use super::work::{Callback, Doer, Ending, Work, lock};

type Task = Box<dyn FnOnce() -> Result<()> + Send>;

struct Job {
    task: Task,
    ending: Arc<Ending>,
}

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Call,
    Callback,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    /// Whose turn it is.
    holder: Option<(ThreadId, Activity)>,
    /// The jobs that are queued, under way or in their callbacks.
    unfinished: usize,
    has_worker: bool,
    is_closed: bool,
}

#[derive(Default)]
pub struct Turns {
    state: Mutex<State>,
    /// A job has ended, or the turn is free.
    progress: Event,
    /// The worker has something to do.
    summons: Event,
}

/// Gives the turn back, or to the callback that it was taken from.
struct Turn<'a> {
    turns: &'a Turns,
    outer: Option<(ThreadId, Activity)>,
    is_of_job: bool,
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut state = lock(&self.turns.state);
        state.holder = self.outer;
        state.unfinished -= usize::from(self.is_of_job);
        self.turns.progress.raise();
        if !state.queue.is_empty() {
            self.turns.summons.raise();
        }
    }
}

impl Turns {
    /// Runs `call` after all earlier ones, or in a callback at once.
    #[inline]
    pub fn take<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        let me = thread::current().id();
        let is_due =
            |state: &State| state.holder.map_or(state.queue.is_empty(), |holder| holder == (me, Activity::Callback));
        let mut state = lock(&self.state);
        if !is_due(&state) {
            drop(state);
            state = self.until(is_due, None)?;
        }
        let _turn = self.seize(state, me, false);
        Ok(call())
    }

    /// Has `task` run after all earlier ones, or in a callback runs it at once.
    pub fn start(self: &Arc<Self>, task: Task, callback: Option<Callback>) -> Result<Work> {
        let ending = Arc::new(Ending::default());
        callback.and_then(|callback| ending.add(callback));
        let (job, mut state) = (Job { task, ending: ending.clone() }, lock(&self.state));
        if !state.has_worker {
            let turns = self.clone();
            oxccl_core::spawn("oxccl-worker", move || turns.serve())?;
            state.has_worker = true;
        }
        state.unfinished += 1;
        if state.holder == Some((thread::current().id(), Activity::Callback)) {
            self.run(state, job);
        } else {
            state.queue.push_back(job);
            self.summons.raise();
        }
        Ok(Work::new(ending, Doer::Turns(self.clone())))
    }

    pub fn await_end(&self, ending: &Ending, deadline: Option<Instant>) -> Result<()> {
        self.until(|_| ending.is_done(), deadline).map(drop)
    }

    /// Returns whether all jobs have finished. A thread that has the turn cannot wait for them, and does not.
    pub fn drain(&self, deadline: Option<Instant>) -> Result<bool> {
        let me = thread::current().id();
        let is_over = |state: &State| state.unfinished == 0 || state.holder.is_some_and(|holder| holder.0 == me);
        self.until(is_over, deadline).map(|state| state.unfinished == 0)
    }

    pub fn is_busy(&self) -> bool {
        let state = lock(&self.state);
        state.holder.is_some() || state.unfinished > 0
    }

    /// Lets the worker end once it has nothing to do.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.summons.raise();
    }

    /// Waits for `is_over` or the deadline. With none it runs jobs itself, which saves two threads their wake-ups.
    #[inline(never)]
    fn until(&self, is_over: impl Fn(&State) -> bool, deadline: Option<Instant>) -> Result<MutexGuard<'_, State>> {
        let (me, start) = (thread::current().id(), Instant::now());
        loop {
            let (mut state, now) = (lock(&self.state), Instant::now());
            if is_over(&state) || deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(state);
            }
            ensure!(
                state.holder != Some((me, Activity::Call)),
                InvalidUsage,
                "a signal handler cannot wait for a call while its thread is in another of the same communicator"
            );
            let may_run = state.holder.map_or(deadline.is_none(), |holder| holder.0 == me);
            if may_run && let Some(job) = state.queue.pop_front() {
                self.run(state, job);
                continue;
            }
            let (sleep, grace) = (self.progress.listen(state), interrupt::ASK_AFTER.checked_sub(now - start));
            if grace.is_none() {
                interrupt::check(|| "a thread has waited for a call that goes on".into())?;
            }
            sleep(deadline.map(|deadline| deadline - now).into_iter().chain(grace).min());
        }
    }

    fn serve(&self) {
        loop {
            let mut state = lock(&self.state);
            let next = if state.holder.is_none() { state.queue.pop_front() } else { None };
            match next {
                Some(job) => self.run(state, job),
                None if state.is_closed && state.queue.is_empty() => return,
                None => self.summons.listen(state)(None),
            }
        }
    }

    fn run(&self, state: MutexGuard<'_, State>, Job { task, ending }: Job) {
        let me = thread::current().id();
        let _turn = self.seize(state, me, true);
        let outcome = panic::catch_unwind(AssertUnwindSafe(task));
        let outcome = outcome.unwrap_or_else(|_| Err(error!(Internal, "a call panicked")));
        let callbacks = ending.settle(outcome.map(|()| None));
        if !callbacks.is_empty() {
            let mut state = lock(&self.state);
            state.holder = Some((me, Activity::Callback));
            self.progress.raise();
            drop(state);
            callbacks.into_iter().for_each(|callback| ending.call(callback));
        }
    }

    #[inline]
    fn seize(&self, mut state: MutexGuard<'_, State>, me: ThreadId, is_of_job: bool) -> Turn<'_> {
        Turn { turns: self, outer: state.holder.replace((me, Activity::Call)), is_of_job }
    }
}
