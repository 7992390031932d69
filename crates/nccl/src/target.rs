//! Where a call that moves data goes: to its communicator at once, or into the open group.

use oxccl::raw::{Call, Group, Put, StreamHandle, Transfer, Wait};
use oxccl::{Communicator, Device, Result};
use oxccl_core::error;

use crate::call_config::Event;

pub enum Target<'a> {
    Now(&'a Communicator),
    Later(&'static Communicator, &'a mut Batch),
}

/// The calls of a group that move data.
#[derive(Default)]
pub struct Batch {
    pub calls: Group<'static>,
    marks: Vec<Mark>,
}

/// A caller's event, to be recorded after a call.
struct Mark {
    gpu: oxccl::gpu::Gpu,
    event: Event,
    stream: StreamHandle,
}

/// The unsafe methods need the promises of the `Communicator`'s, kept until the group ends if there is one.
impl Target<'_> {
    #[inline]
    pub fn comm(&self) -> &Communicator {
        let (Self::Now(comm) | Self::Later(comm, _)) = self;
        comm
    }

    #[inline]
    pub unsafe fn call(&mut self, call: &Call) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Now(comm) => unsafe { comm.submit(call) },
            Self::Later(comm, batch) => batch.calls.push(comm, call),
        }
    }

    /// Also `event` must be alive.
    pub unsafe fn call_and_record(&mut self, call: &Call, event: Event) -> Result<()> {
        let Device::Gpu(gpu) = self.comm().device() else {
            return Err(error!(InvalidArgument, "config.launchCompletionEvent must be null on a host communicator"));
        };
        let mark = Mark { gpu, event, stream: call.stream };
        // SAFETY: the caller's promise.
        unsafe { self.call(call)? };
        match self {
            // SAFETY: the caller's promise.
            Self::Now(_) => unsafe { mark.record()? },
            Self::Later(_, batch) => batch.marks.push(mark),
        }
        Ok(())
    }

    #[inline(always)]
    pub unsafe fn transfer(&mut self, transfers: &[Transfer]) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Now(comm) => unsafe { comm.transfer(transfers) },
            Self::Later(comm, batch) => batch.calls.push_transfers(comm, transfers),
        }
    }

    pub unsafe fn put(&mut self, put: &Put) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Now(comm) => unsafe { comm.put(put) },
            Self::Later(comm, batch) => batch.calls.push_put(comm, put),
        }
    }

    pub unsafe fn wait(&mut self, wait: &Wait) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Now(comm) => unsafe { comm.wait(wait) },
            Self::Later(comm, batch) => batch.calls.push_wait(comm, wait),
        }
    }
}

impl Batch {
    #[inline]
    pub fn clear(&mut self) {
        self.calls.clear();
        self.marks.clear();
    }

    /// Makes the calls, and returns the first error.
    ///
    /// # Safety
    /// The promises made to [`Target`] still hold. The batch is cleared before it is used again.
    #[inline]
    pub unsafe fn submit(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        let submitted = unsafe { self.calls.submit_in_place() };
        // One communicator's failure does not stop another's calls, whose events must not be left as they were.
        // SAFETY: the caller's promise.
        self.marks.iter().map(|mark| unsafe { mark.record() }).fold(submitted, Result::and)
    }
}

impl Mark {
    /// # Safety
    /// The event and the stream are alive.
    unsafe fn record(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gpu.record_raw_event(self.event.as_ptr(), self.stream) }
    }
}
