//! Ctrl-C, and other signals, during a wait.
//!
//! Python runs a signal's handler only on its main thread, and only when asked to. So a long wait there takes the GIL
//! now and then to ask, and ends if the handler raises. A short call pays a few stores for this.

use std::cell::Cell;

use oxccl::background::interrupt;
use pyo3::prelude::*;

use crate::error::exception;
use crate::neglect::is_ctrl_c_neglected;

thread_local!(static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) });

/// Runs `call` without the GIL, and raises its error, or what a signal's handler has raised meanwhile.
#[inline]
pub fn waiting<T: Send>(py: Python<'_>, call: impl FnOnce() -> oxccl::Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(|| interrupt::during(is_interrupted, call));
    RAISED.take().map_or_else(|| outcome.map_err(exception), Err)
}

/// Has the wait that this thread is in end with `error`.
pub fn raise_later(error: PyErr) {
    RAISED.set(Some(error));
}

pub fn is_main_thread() -> bool {
    // SAFETY: neither call has a precondition.
    unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) }
}

/// On the main thread, once it is, it stays so until the call returns.
pub fn is_interrupted() -> bool {
    if !is_main_thread() {
        return is_ctrl_c_neglected();
    }
    let handle_signals = || Python::try_attach(|py| py.check_signals().err()).flatten();
    RAISED.take().or_else(handle_signals).map(raise_later).is_some()
}
