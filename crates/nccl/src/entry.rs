//! What an `ncclComm_t` stands for: a communicator that may not exist yet, and the handles that it has given out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use oxccl::{Communicator, Config, DataType, Device, Error, Result, UniqueId};
use oxccl_core::error;

use crate::busy::Busy;
use crate::config::Options;
use crate::operators::PreMulSum;
use crate::registry::Registry;
use crate::windows::Registration;

pub struct Entry {
    /// The outcome of set-up. It comes first, so that it is dropped before the memory of its windows.
    comm: OnceLock<Result<Communicator>>,
    abort_flag: Arc<AtomicBool>,
    recovery: Mutex<Recovery>,
    has_fnuz: OnceLock<bool>,
    pub busy: Busy,
    /// Whether a mixture of experts may keep it after its destroy.
    pub outlives_handle: AtomicBool,
    pub options: Options,
    pub operators: Registry<PreMulSum>,
    pub buffers: Registry<oxccl::raw::Registration>,
    pub windows: Registry<Arc<Registration>>,
}

/// What NCCL's calls for going on after a failure leave behind.
#[derive(Default)]
pub struct Recovery {
    /// By `ncclCommRevoke` itself.
    pub was_revoked: bool,
    /// Once the calls have been given up, this is the communicator's state and not their failure: callers poll for
    /// success, unless the latest work in the background has failed.
    pub state: Option<Result<()>>,
    /// For the next grow.
    pub id: Option<UniqueId>,
}

impl Entry {
    pub fn new(options: Options) -> Self {
        let (comm, abort_flag, recovery, has_fnuz, busy, outlives_handle) = Default::default();
        let (operators, buffers, windows) = (Registry::new(), Registry::new(), Registry::new());
        Self { comm, abort_flag, recovery, has_fnuz, busy, outlives_handle, options, operators, buffers, windows }
    }

    /// The config for its set-up, which [`Self::abort`] can end.
    pub fn config(&self) -> Config {
        self.options.config().abort_flag(self.abort_flag.clone())
    }

    /// Keeps the outcome of its set-up.
    pub fn settle(&self, outcome: Result<Communicator>) -> Result<()> {
        let comm = self.comm.get_or_init(|| outcome).as_ref().map_err(Error::clone)?;
        // The revoke may have come too late to end the set-up, and too early to find the communicator.
        if self.recovery().was_revoked {
            comm.revoke();
        }
        Ok(())
    }

    #[inline]
    pub fn is_in_progress(&self) -> bool {
        self.busy.is_set() || self.comm.get().is_none()
    }

    /// The communicator, for a call of the user's.
    #[inline(always)]
    pub fn ready(&self) -> Result<&Communicator> {
        if self.busy.is_set() { Err(in_progress()) } else { self.communicator() }
    }

    /// The communicator, even if it is busy.
    #[inline(always)]
    pub fn communicator(&self) -> Result<&Communicator> {
        self.comm.get().ok_or_else(in_progress)?.as_ref().map_err(Error::clone)
    }

    /// What `dtype` means here. On gfx942, RCCL's 8-bit floats have that GPU's own encoding.
    #[inline(always)]
    pub fn encoded(&self, dtype: DataType) -> Result<DataType> {
        Ok(if dtype.is_fp8() && self.has_fnuz()? { dtype.as_fnuz() } else { dtype })
    }

    fn has_fnuz(&self) -> Result<bool> {
        if let Some(&known) = self.has_fnuz.get() {
            return Ok(known);
        }
        let has_fnuz = matches!(self.communicator()?.device(), Device::Gpu(gpu) if gpu.target()? == "gfx942");
        Ok(*self.has_fnuz.get_or_init(|| has_fnuz))
    }

    /// Its first failure, in set-up or since.
    pub fn failure(&self) -> Option<Error> {
        self.comm.get()?.as_ref().map_err(Error::clone).and_then(Communicator::check).err()
    }

    /// What `ncclCommGetAsyncError` gives when nothing is in progress.
    pub fn state(&self) -> Result<()> {
        let state = self.recovery().state.clone().filter(|_| self.communicator().is_ok());
        state.unwrap_or_else(|| self.failure().map_or(Ok(()), Err))
    }

    pub fn recovery(&self) -> MutexGuard<'_, Recovery> {
        self.recovery.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives up on its calls, or on its set-up.
    pub fn revoke(&self) {
        self.recovery().state = Some(Ok(()));
        match self.communicator() {
            Ok(comm) => comm.revoke(),
            Err(_) => self.abort_flag.store(true, Ordering::Relaxed),
        }
    }

    /// Once the calls have been given up, callers poll for the outcome of the latest job.
    pub fn note_outcome(&self, outcome: Result<()>) {
        self.recovery().state.iter_mut().for_each(|state| *state = outcome.clone());
    }

    /// Keeps the error of work in the background.
    pub fn fail_in_background(&self, cause: &Error) {
        self.note_outcome(Err(cause.clone()));
        // Failing it a second time would let go of the stream that its first failure holds.
        if self.failure().is_none() {
            self.fail(cause.clone());
        }
    }

    pub fn fail(&self, cause: Error) {
        if let Ok(comm) = self.comm.get_or_init(|| Err(cause.clone())) {
            comm.abort_with(cause);
        }
    }

    pub fn abort(&self) {
        self.abort_flag.store(true, Ordering::Relaxed);
        if let Ok(comm) = self.communicator() {
            comm.abort();
        }
    }
}

#[cold]
pub fn in_progress() -> Error {
    error!(
        InvalidArgument,
        "comm is still in progress: the group that creates it has not ended, or ncclCommGetAsyncError has yet to give \
         ncclSuccess"
    )
}
