//! The calls that are about the library as a whole.

use std::ffi::{c_char, c_int};

use oxccl_core::error;

use crate::argument::put;
use crate::export::export;
use crate::handle::Handle;
use crate::layout::EncryptionConfig;
use crate::versioned::{MAGIC, Versioned, field};
use crate::{last_error, status};

/// The NCCL release whose ABI this is.
pub const VERSION: c_int = 23207;

const ENCRYPTION_NONE: c_int = 0;
const ENCRYPTION_PSK: c_int = 1;

export! {
    fn ncclGetVersion(version: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("version", version, VERSION) }
    }

    fn ncclGetErrorString(result: c_int) -> Result<*const c_char> {
        Ok(status::describe(result).as_ptr())
    }

    fn ncclGetLastError(comm: Handle) -> Result<*const c_char> {
        let failure = comm.hold().ok().and_then(|entry| entry.failure());
        Ok(failure.map_or_else(last_error::latest, |cause| last_error::keep(cause.message())).as_ptr())
    }

    fn ncclSetEncryption(config: *const EncryptionConfig) -> Result<()> {
        // SAFETY: the caller's promise.
        let config = unsafe { Versioned::new("config", config, MAGIC, "NCCL_ENCRYPTION_CONFIG_INITIALIZER")? };
        match config.get(field!(EncryptionConfig, mode)).unwrap_or(ENCRYPTION_NONE) {
            ENCRYPTION_NONE => Ok(()),
            ENCRYPTION_PSK => Err(error!(
                Unsupported,
                "encryption is not built into oxccl, whose data crosses the network in the clear: \
                 use an encrypted network, such as WireGuard, and name it in NCCL_SOCKET_IFNAME"
            )),
            mode => Err(error!(InvalidArgument, "config.mode {mode} is not an ncclEncryptionMode_t")),
        }
    }
}
