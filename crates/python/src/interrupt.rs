//! Ctrl-C during a wait.
//!
//! Python raises `KeyboardInterrupt` only on its main thread and between bytecodes, so a call that waits there must be
//! made to return. A handler in front of Python's notes the communicator that the main thread is in, and that
//! communicator's watcher aborts it if the call does not end by itself. A call pays a few stores for this.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{mem, ptr, thread};

use oxccl::Communicator;
use pyo3::prelude::*;

use crate::error::Error;

/// How often a wait looks for an interrupt, and how long an interrupted call has to end by itself.
const TICK: Duration = Duration::from_millis(200);

/// The address of the communicator that the main thread is in a call of, or 0.
static CALLED: AtomicUsize = AtomicUsize::new(0);
/// The same, once SIGINT has come during that call.
static INTERRUPTED: AtomicUsize = AtomicUsize::new(0);
static PYTHON_HANDLER: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    // SAFETY: neither call has a precondition.
    static IS_MAIN_THREAD: bool = unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
}

/// Runs a `call` of `comm` without the GIL, and raises what a signal's handler raises.
pub fn in_call<T: Send>(py: Python<'_>, comm: &Arc<Communicator>, call: impl FnOnce() -> T + Send) -> PyResult<T> {
    if !IS_MAIN_THREAD.with(|&is_main| is_main) {
        return Ok(py.detach(call));
    }
    CALLED.store(Arc::as_ptr(comm).addr(), Relaxed);
    // A signal that came just before the store would otherwise stay pending for the whole wait.
    let outcome = py.check_signals().map(|()| py.detach(call));
    CALLED.store(0, Relaxed);
    INTERRUPTED.store(0, Relaxed);
    py.check_signals().and(outcome)
}

/// Runs `work`, which nothing can abort. If a signal's handler raises, it is left to finish alone.
pub fn on_other_thread<T: Send + 'static>(py: Python<'_>, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    spawn(move || _ = sender.send(work()))?;
    loop {
        let lent = &mut receiver;
        match py.detach(move || lent.recv_timeout(TICK)) {
            Ok(outcome) => return Ok(outcome),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::new_err("set-up panicked")),
        }
    }
}

/// Lets Ctrl-C abort `comm`, unless the program handles SIGINT itself and so may mean to go on.
pub fn watch(py: Python<'_>, comm: &Arc<Communicator>) -> PyResult<()> {
    let signal = py.import("signal")?;
    if comm.size() == 1
        || !signal.call_method1("getsignal", (libc::SIGINT,))?.is(signal.getattr("default_int_handler")?)
    {
        return Ok(());
    }
    install_handler();
    let comm = Arc::downgrade(comm);
    spawn(move || abort_when_interrupted(&comm))
}

fn abort_when_interrupted(comm: &Weak<Communicator>) {
    let is_interrupted = || [&CALLED, &INTERRUPTED].iter().all(|which| which.load(Relaxed) == comm.as_ptr().addr());
    while comm.strong_count() > 0 {
        let was_interrupted = is_interrupted();
        thread::sleep(TICK);
        if was_interrupted
            && is_interrupted()
            && let Some(comm) = comm.upgrade()
        {
            comm.abort();
        }
    }
}

fn install_handler() {
    type Handler = extern "C" fn(c_int);
    extern "C" fn on_sigint(signal: c_int) {
        INTERRUPTED.store(CALLED.load(Relaxed), Relaxed);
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

fn spawn(work: impl FnOnce() + Send + 'static) -> PyResult<()> {
    let thread = thread::Builder::new().name("oxccl-python".into()).spawn(work);
    thread.map(drop).map_err(|cause| Error::new_err(format!("cannot start a thread: {cause}")))
}
