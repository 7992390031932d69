//! The process's latest error, and the strings that C is given.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, PoisonError};

use oxccl::{Error, ErrorKind};
use oxccl_core::log;

static LATEST: Mutex<String> = Mutex::new(String::new());

/// Notes that `function` met `error`, and prints it if `NCCL_DEBUG` asks for warnings.
#[cold]
pub fn record(function: &str, error: &Error) {
    // Other errors read the same whichever call meets them, so that a communicator's first cause is one string.
    let message = match error.kind() {
        ErrorKind::InvalidArgument => format!("{function}: {error}"),
        _ => error.to_string(),
    };
    let previous = std::mem::replace(&mut *LATEST.lock().unwrap_or_else(PoisonError::into_inner), message.clone());
    // A watchdog asks about the same failure many times a second.
    if message != previous {
        log::error(&message);
    }
}

/// The message last recorded, or an empty one.
pub fn latest() -> &'static CStr {
    keep(&LATEST.lock().unwrap_or_else(PoisonError::into_inner))
}

/// `message` as a string that is never changed or freed, since nothing says when C is done with it.
/// Only messages that somebody asked for are kept, and each once.
pub fn keep(message: &str) -> &'static CStr {
    static KEPT: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    kept.get(message.as_c_str()).copied().unwrap_or_else(|| {
        let message = &*Box::leak(message.into_boxed_c_str());
        kept.insert(message);
        message
    })
}
