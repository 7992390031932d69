//! What the project's libraries on top of this one need, beyond its public calls.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_core::{Error, Exchange, Put, Result, SIGNALS, Wait, ensure, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Communicator;

const FREE: u8 = 0;
const USED: u8 = 1;
const BORROWED: u8 = 2;

/// Whose each signal is.
pub struct Signals([AtomicU8; SIGNALS]);

impl Signals {
    pub fn new() -> Self {
        Self([const { AtomicU8::new(FREE) }; SIGNALS])
    }

    /// For a validated call of the program's own.
    pub fn claim(&self, call: &str, signal: usize) -> Result<()> {
        let state = self.0[signal].load(Relaxed);
        ensure!(state != BORROWED, InvalidArgument, "{call}: signal {signal} is in use by an exchange of tokens");
        self.0[signal].store(USED, Relaxed);
        Ok(())
    }
}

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

    /// The highest signal that no rank of a host communicator has used or borrowed. Every rank calls it.
    pub fn borrow_signal(&self) -> Result<usize> {
        let states = &self.signals.0;
        let own = Vec::from_iter((0..SIGNALS).filter(|&signal| states[signal].load(Relaxed) != FREE));
        let all = self.confer("borrow_signal", &own)?;
        let signal = (0..SIGNALS).rev().find(|signal| all.iter().all(|taken| !taken.contains(signal)));
        let signal = signal.ok_or_else(|| {
            error!(InvalidUsage, "an exchange on CPUs needs a signal of its own, but all {SIGNALS} have been used")
        })?;
        states[signal].store(BORROWED, Relaxed);
        Ok(signal)
    }

    /// This rank has waited for the signal as often as its peers are to raise it.
    pub fn return_signal(&self, signal: usize) {
        self.signals.0[signal].store(FREE, Relaxed);
    }

    /// As [`Self::put`], with a borrowed signal.
    ///
    /// # Safety
    /// As there, and the put is valid.
    pub unsafe fn put_borrowed(&self, put: &Put) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.engine()?.put(put) }
    }

    /// As [`Self::wait`], with a borrowed signal.
    ///
    /// # Safety
    /// As there, and the wait is valid.
    pub unsafe fn wait_borrowed(&self, wait: &Wait) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.engine()?.wait(wait) }
    }
}
