//! Errors as the exceptions of the Python package.

use oxccl::ErrorKind;
use pyo3::{PyErr, import_exception};

import_exception!(oxccl, Error);
import_exception!(oxccl, AbortedError);
import_exception!(oxccl, InvalidArgumentError);
import_exception!(oxccl, InvalidUsageError);
import_exception!(oxccl, MismatchError);
import_exception!(oxccl, RemoteError);
import_exception!(oxccl, RevokedError);
import_exception!(oxccl, TimedOutError);
import_exception!(oxccl, UnsupportedError);

/// The exception for `error`, with its whole message.
pub fn exception(error: oxccl::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Aborted => AbortedError::new_err(message),
        ErrorKind::InvalidArgument => InvalidArgumentError::new_err(message),
        ErrorKind::InvalidUsage => InvalidUsageError::new_err(message),
        ErrorKind::Mismatch => MismatchError::new_err(message),
        ErrorKind::Remote => RemoteError::new_err(message),
        ErrorKind::Revoked => RevokedError::new_err(message),
        ErrorKind::Timeout => TimedOutError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        _ => Error::new_err(message),
    }
}
