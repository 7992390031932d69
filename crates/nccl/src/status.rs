//! The values of `ncclResult_t`.

use std::ffi::{CStr, c_int};

use oxccl::{Error, ErrorKind};

use crate::export::Outcome;

pub const SUCCESS: c_int = 0;
pub const IN_PROGRESS: c_int = 7;

/// How far a call has got that may leave its work to a thread.
#[derive(Clone, Copy, Default)]
pub enum Progress {
    #[default]
    Done,
    Started,
}

impl Outcome for Progress {
    type C = c_int;

    fn success(self) -> c_int {
        match self {
            Self::Done => SUCCESS,
            Self::Started => IN_PROGRESS,
        }
    }

    fn failure(error: &Error) -> c_int {
        of(error)
    }
}

/// The code for `error`. A timeout is a remote error, because bindings older than `ncclTimeout` take that for success.
pub fn of(error: &Error) -> c_int {
    match error.kind() {
        ErrorKind::Device => 1,
        ErrorKind::System => 2,
        ErrorKind::InvalidArgument => 4,
        ErrorKind::InvalidUsage | ErrorKind::Unsupported | ErrorKind::Mismatch | ErrorKind::Revoked => 5,
        ErrorKind::Remote | ErrorKind::Timeout | ErrorKind::Aborted => 6,
        _ => 3,
    }
}

pub fn describe(code: c_int) -> &'static CStr {
    match code {
        SUCCESS => c"no error",
        1 => c"GPU driver error (ncclGetLastError has the cause)",
        2 => c"system error (ncclGetLastError has the cause)",
        3 => c"internal error: a bug in oxccl (ncclGetLastError has the cause)",
        4 => c"invalid argument (ncclGetLastError names it)",
        5 => c"invalid usage (ncclGetLastError has the cause)",
        6 => c"remote error: a rank has ended, aborted or timed out (ncclGetLastError names it)",
        IN_PROGRESS => c"still in progress",
        8 => c"timed out",
        _ => c"not a result code",
    }
}
