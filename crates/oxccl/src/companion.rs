//! What the project's libraries on top of this one need, beyond its public calls.

use std::sync::PoisonError;

use oxccl_core::{Error, Exchange, Result, SIGNALS, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Communicator;

#[doc(hidden)]
impl Communicator {
    /// Gives every rank every rank's `value`, once all have come for the same `purpose`. That has 16 letters at most.
    pub fn confer<T: Serialize + DeserializeOwned>(&self, purpose: &'static str, value: &T) -> Result<Vec<T>> {
        self.check()?;
        self.meet(purpose, &self.config, |forum, _| forum.all_gather(value))
    }

    /// Fails the communicator, and returns its first cause.
    pub fn fail(&self, cause: Error) -> Error {
        self.health.fail(cause)
    }

    /// The highest signal that no rank has borrowed. Every rank calls it.
    pub fn borrow_signal(&self) -> Result<usize> {
        let borrowed = || self.borrowed_signals.lock().unwrap_or_else(PoisonError::into_inner);
        let own = borrowed().clone();
        let all = self.confer("borrow_signal", &own)?;
        let signal = (0..SIGNALS).rev().find(|signal| all.iter().all(|taken| !taken.contains(signal)));
        let signal =
            signal.ok_or_else(|| error!(InvalidUsage, "a communicator on CPUs has {SIGNALS} exchanges at most"))?;
        borrowed().push(signal);
        Ok(signal)
    }

    /// This rank has waited for the signal as often as its peers are to raise it.
    pub fn return_signal(&self, signal: usize) {
        self.borrowed_signals.lock().unwrap_or_else(PoisonError::into_inner).retain(|&taken| taken != signal);
    }
}
