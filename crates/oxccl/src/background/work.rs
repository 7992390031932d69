//! The handle of a call that was started.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use oxccl_cluster::Address;
use oxccl_core::{Birthplace, Error, Result, ensure};

use super::messages::Messages;
use super::turns::Turns;

/// What must live until a call is done.
pub type Keep = Box<dyn Any + Send>;

/// Is told a call's error, if it has one.
pub type Callback = Box<dyn FnOnce(Option<&Error>) + Send>;

/// How a call has ended, and who wants to know.
#[derive(Default)]
pub struct Ending {
    /// A message's peer.
    outcome: OnceLock<Result<Option<usize>>>,
    callbacks: Mutex<Vec<Callback>>,
}

impl Ending {
    pub fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Returns the callbacks that are now due.
    pub fn settle(&self, outcome: Result<Option<usize>>) -> Vec<Callback> {
        let mut callbacks = lock(&self.callbacks);
        self.outcome.get_or_init(|| outcome);
        std::mem::take(&mut callbacks)
    }

    /// Gives the callback back if the call has ended.
    pub fn add(&self, callback: Callback) -> Option<Callback> {
        let mut callbacks = lock(&self.callbacks);
        if self.is_done() {
            return Some(callback);
        }
        callbacks.push(callback);
        None
    }

    /// A panic in one is its own affair.
    pub fn call(&self, callback: Callback) {
        let _ = panic::catch_unwind(AssertUnwindSafe(|| callback(self.outcome.get().and_then(|it| it.as_ref().err()))));
    }
}

/// Who does the work.
pub enum Doer {
    Turns(Arc<Turns>),
    /// With the message's serial number.
    Post(Weak<Messages>, u64, Address),
}

/// A call or a message that goes on by itself.
pub struct Work {
    ending: Arc<Ending>,
    doer: Doer,
    birthplace: Birthplace,
}

impl Work {
    pub(super) fn new(ending: Arc<Ending>, doer: Doer) -> Self {
        Self { ending, doer, birthplace: Birthplace::here() }
    }

    /// How it has ended, if it has. A tagged message gives its peer.
    pub fn outcome(&self) -> Option<&Result<Option<usize>>> {
        self.ending.outcome.get()
    }

    /// Waits for its end, and returns its error. If the `timeout` comes first it returns false, and the work goes on.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        if !self.ending.is_done() {
            self.check_process()?;
            let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
            match &self.doer {
                Doer::Turns(turns) => turns.await_end(&self.ending, deadline)?,
                // Messages that are gone have all been cancelled.
                Doer::Post(messages, serial, address) => {
                    messages
                        .upgrade()
                        .map_or(Ok(()), |it| it.await_end(&self.ending, (*serial, *address), deadline))?;
                }
            }
        }
        self.outcome().map_or(Ok(false), |outcome| outcome.clone().map(|_| true))
    }

    /// Has `callback` called once it has ended, or calls it now if it has.
    ///
    /// The callback of a collective keeps that one's turn. So later calls wait for it, and its own are made at once.
    /// Those have one order on all ranks only if it is added before the next call is made. It may wait for later work,
    /// but not for that work's callbacks.
    pub fn then(&self, callback: Callback) -> Result<()> {
        self.check_process()?;
        let messages = if let Doer::Post(messages, ..) = &self.doer { messages.upgrade() } else { None };
        let due = match messages {
            Some(messages) => messages.add_callback(&self.ending, callback),
            None => self.ending.add(callback),
        };
        due.into_iter().for_each(|callback| self.ending.call(callback));
        Ok(())
    }

    fn check_process(&self) -> Result<()> {
        ensure!(self.birthplace.is_here(), InvalidUsage, "a forked process cannot wait for its parent's work");
        Ok(())
    }
}

#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
