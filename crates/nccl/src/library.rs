//! The calls that are about the library as a whole.

use std::ffi::{c_char, c_int};

use crate::argument::put;
use crate::export::export;
use crate::handle::Handle;
use crate::{last_error, status};

/// The NCCL release whose ABI this is.
const VERSION: c_int = 23207;

export! {
    fn ncclGetVersion(version: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("version", version, VERSION) }
    }

    fn ncclGetErrorString(result: c_int) -> Result<*const c_char> {
        Ok(status::describe(result).as_ptr())
    }

    fn ncclGetLastError(comm: Handle) -> Result<*const c_char> {
        let failure = comm.hold().ok().and_then(|comm| comm.check().err());
        Ok(failure.map_or_else(last_error::latest, |cause| last_error::keep(cause.message())).as_ptr())
    }
}
