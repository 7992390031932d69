//! Whether one rank's communicator has failed, and why.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::{Error, Result};

type Listener = Box<dyn Fn(&Error) + Send>;

/// A rank's first failure, shared by all the parts that work for it.
#[derive(Default)]
pub struct Health {
    failure: OnceLock<Error>,
    aborted: AtomicBool,
    listeners: Mutex<Vec<Listener>>,
}

impl Health {
    /// The first failure, if there has been one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails the communicator for good. Returns the first cause, which may be an earlier one.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let listeners = self.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        if self.failure.set(error.clone()).is_ok() {
            listeners.iter().for_each(|listener| listener(&error));
        }
        self.failure.get().cloned().unwrap_or(error)
    }

    /// Fails the communicator, unless it has failed already, and gives up on the calls that are under way.
    pub fn abort(&self, error: Error) {
        self.fail(error);
        self.aborted.store(true, Ordering::Relaxed);
    }

    /// Whether [`Self::abort`] has been called.
    pub fn is_aborted(&self) -> bool {
        self.aborted.load(Ordering::Relaxed)
    }

    /// Calls `listener` with the first failure, on the thread that has it. It must not block for long, or fail
    /// anything.
    pub fn on_failure(&self, listener: impl Fn(&Error) + Send + 'static) {
        let mut listeners = self.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        match self.failure.get() {
            Some(error) => listener(error),
            None => listeners.push(Box::new(listener)),
        }
    }
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Health").field(&self.failure.get()).finish()
    }
}
