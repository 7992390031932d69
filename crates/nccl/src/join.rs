//! Communicators that are promised to the caller but not yet made.

use std::ptr::NonNull;
use std::sync::OnceLock;
use std::thread;

use oxccl::{Communicator, Result};
use oxccl_core::{error, refused};

use crate::guard;
use crate::handle::{Handle, Place};

/// One rank's wait for the others.
pub struct Join {
    promise: Promise,
    make: Box<dyn FnOnce() -> Result<Communicator> + Send>,
}

/// A handle that the caller already has. Unless the promise is kept, the caller's variable goes back to null.
struct Promise {
    out: NonNull<Handle>,
    place: Option<Place>,
}

impl Join {
    /// Writes the handle at once, as NCCL does: wrappers copy it before their group ends.
    ///
    /// # Safety
    /// `out` can be written for as long as the result lives.
    pub unsafe fn new(
        out: NonNull<Handle>,
        make: impl FnOnce() -> Result<Communicator> + Send + 'static,
    ) -> Result<Self> {
        let (handle, place) = Handle::reserve()?;
        // SAFETY: the caller's promise.
        unsafe { out.write(handle) };
        Ok(Self { promise: Promise { out, place: Some(place) }, make: Box::new(make) })
    }
}

/// Runs the joins at the same time, since they may wait for each other, and returns the first error.
pub fn together(mut joins: Vec<Join>) -> Result<()> {
    let Some(last) = joins.pop() else { return Ok(()) };
    // No rank may start to wait for the others before all their threads exist.
    let all_started = &OnceLock::<bool>::new();
    thread::scope(|scope| {
        let start = |Join { promise, make }| {
            let join = move || all_started.wait().then(|| guard::contain(&[], make));
            Ok((promise, thread::Builder::new().spawn_scoped(scope, join).map_err(refused("start a thread"))?))
        };
        let threads = guard::contain(&[], || joins.into_iter().map(start).collect::<Result<Vec<_>>>());
        all_started.get_or_init(|| threads.is_ok());
        let threads = threads?;
        let own = last.promise.settle(guard::contain(&[], last.make));
        let lost = || Err(error!(Internal, "a rank's thread ended during set-up"));
        let settle = |(promise, thread): (Promise, thread::ScopedJoinHandle<_>)| {
            promise.settle(thread.join().ok().flatten().unwrap_or_else(lost))
        };
        threads.into_iter().map(settle).fold(Ok(()), Result::and).and(own)
    })
}

impl Promise {
    fn settle(mut self, outcome: Result<Communicator>) -> Result<()> {
        outcome.map(|comm| self.place.take().expect("a promise is settled once").fill(comm))
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if self.place.is_some() {
            // SAFETY: the promise made to `Join::new`.
            unsafe { self.out.write(Handle::NULL) };
        }
    }
}
