//! A Ctrl-C that Python cannot heed, since its main thread waits in another library for one of our threads.
//!
//! That is how PyTorch waits for a future. So a long wait on any other thread leaves a *probe*, which the main thread
//! takes when it next runs Python. If SIGINT comes and the probe stays, the wait ends, and frees the main thread.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use oxccl::background::ForkSafe;
use pyo3::ffi;
use pyo3::prelude::*;

const TIME_TO_HEED: Duration = Duration::from_millis(300);

/// The numbers of the last probe that was left, that was taken, and that had been left when SIGINT came.
static LEFT: AtomicUsize = AtomicUsize::new(0);
static TAKEN: AtomicUsize = AtomicUsize::new(0);
static SIGNALLED: AtomicUsize = AtomicUsize::new(0);
static PYTHON_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Whether a wait on a thread other than the main one is to end. Not if the program handles SIGINT itself.
pub fn is_ctrl_c_neglected() -> bool {
    /// A probe, and when it was first found to have outlasted SIGINT.
    static SUSPECT: ForkSafe<Option<(usize, Instant)>> = ForkSafe::new(|| None);
    let (mut suspect, probe) = (SUSPECT.lock(), LEFT.load(Relaxed));
    if TAKEN.load(Relaxed) >= probe {
        leave_probe(probe + 1);
        return false;
    }
    suspect.take_if(|(earlier, _)| *earlier != probe);
    let is_overdue =
        SIGNALLED.load(Relaxed) == probe && suspect.get_or_insert((probe, Instant::now())).1.elapsed() > TIME_TO_HEED;
    drop(suspect);
    is_overdue && Python::try_attach(|py| has_default_handler(py).unwrap_or(false)).unwrap_or(false)
}

/// Puts a handler in front of Python's. The GIL keeps `signal.signal` from running meanwhile.
pub fn watch_sigint(_: Python<'_>) {
    type Handler = extern "C" fn(c_int);
    extern "C" fn on_sigint(signal: c_int) {
        SIGNALLED.store(LEFT.load(Relaxed), Relaxed);
        // SAFETY: this was the signal's handler, of this type, and was stored before ours replaced it.
        unsafe { mem::transmute::<usize, Handler>(PYTHON_HANDLER.load(Relaxed))(signal) }
    }
    let ours = on_sigint as Handler as usize;
    // SAFETY: zeros are a valid `sigaction`, and our handler only touches atomics before it calls the old one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        let old = action.sa_sigaction;
        if action.sa_flags & libc::SA_SIGINFO != 0 || [libc::SIG_DFL, libc::SIG_IGN].contains(&old) {
            return;
        }
        // Only the first handler seen is ever replaced: a later one may itself lead to ours.
        if PYTHON_HANDLER.compare_exchange(0, old, Relaxed, Relaxed).err().is_none_or(|first| first == old) {
            action.sa_sigaction = ours;
            libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
        }
    }
}

fn leave_probe(number: usize) {
    extern "C" fn take(number: *mut c_void) -> c_int {
        TAKEN.store(number.addr(), Relaxed);
        0
    }
    // SAFETY: neither call needs the GIL, and the argument is only a number.
    if unsafe {
        ffi::Py_IsInitialized() != 0 && ffi::Py_AddPendingCall(Some(take), ptr::without_provenance_mut(number)) == 0
    } {
        LEFT.store(number, Relaxed);
    }
}

fn has_default_handler(py: Python<'_>) -> PyResult<bool> {
    let signal = py.import("signal")?;
    Ok(signal.call_method1("getsignal", (libc::SIGINT,))?.is(signal.getattr("default_int_handler")?))
}
