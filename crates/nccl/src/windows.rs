//! `ncclWindow_t`.

use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, OnceLock};

use oxccl::raw::Memory;
use oxccl::{Result, Window};
use oxccl_core::{ensure, error};

use crate::argument::put;
use crate::entry::Entry;
use crate::export::export;
use crate::handle::Handle;
use crate::job::{Job, Promise};
use crate::registry::Token;
use crate::work::{Phase, Work};
use crate::{group, memory};

const COLL_SYMMETRIC: c_int = 1;
/// Puts arrive in order anyway.
const STRICT_ORDERING: c_int = 2;
const GIN_ONLY: c_int = 4;
const CFT_COUNTED: c_int = 8;

pub struct Registration {
    /// Set once all ranks have come.
    window: OnceLock<Window>,
    /// If the memory were freed first, a new buffer at its address would be taken for the window.
    _memory: Option<Arc<Memory>>,
}

export! {
    /// As in NCCL, this succeeds where the other calls that leave a communicator in progress say so: PyTorch takes any
    /// other result for a failure.
    fn ncclCommWindowRegister(
        comm: Handle, buff: *mut u8, size: usize, win: *mut Token, winFlags: c_int,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::run, || unsafe { register(comm, buff, size, win, winFlags).map(Some) })
            .map(drop)
    }

    /// PyTorch does this just before it aborts, and gets no further unless it succeeds.
    fn ncclCommWindowDeregister(comm: Handle, win: Token) -> Result<()> {
        let entry = comm.hold()?;
        if win.0.is_null() {
            return Ok(());
        }
        let window = find(&entry, "win", win)?;
        // A failed communicator takes no more calls, and its windows go with it.
        entry.communicator()?.deregister_window(window).or_else(|error| entry.failure().map(drop).ok_or(error))?;
        win.key().and_then(|key| entry.windows.remove(key));
        Ok(())
    }

    fn ncclWinGetUserPtr(comm: Handle, win: Token, outUserPtr: *mut *mut u8) -> Result<()> {
        let window = find(&*comm.hold()?, "win", win)?;
        let buffer = comm.with(|comm| comm.window_buffer(window))?;
        // SAFETY: the caller's promise.
        unsafe { put("outUserPtr", outUserPtr, ptr::with_exposed_provenance_mut(buffer.start)) }
    }
}

/// The window that the argument called `name` stands for.
pub fn find(entry: &Entry, name: &str, token: Token) -> Result<Window> {
    let unknown = || {
        error!(InvalidArgument, "{name} {:p} is not a window of this communicator, or has been deregistered", token.0)
    };
    let registration = token.key().and_then(|key| entry.windows.get(key)).ok_or_else(unknown)?;
    let unfinished = || error!(InvalidArgument, "{name} is not registered yet: its group or its call is in progress");
    registration.window.get().copied().ok_or_else(unfinished)
}

/// # Safety
/// `win` is null, or can be written for as long as the result lives.
unsafe fn register(comm: Handle, buff: *mut u8, size: usize, win: *mut Token, flags: c_int) -> Result<Job> {
    // SAFETY: the caller's promise.
    unsafe { put("win", win, Token::NULL)? };
    let is_known = flags & !(COLL_SYMMETRIC | STRICT_ORDERING | GIN_ONLY | CFT_COUNTED) == 0;
    ensure!(is_known, InvalidArgument, "winFlags is {flags}, which is not made of NCCL_WIN flags");
    let is_for_kernels = flags & (GIN_ONLY | CFT_COUNTED) != 0;
    ensure!(!is_for_kernels, Unsupported, "windows for GIN or CFT are not built yet in this version of oxccl");
    let (entry, start) = (comm.hold()?, buff.expose_provenance());
    comm.with(|comm| comm.check_window(start, size))?;

    let registration = Arc::new(Registration { window: OnceLock::new(), _memory: memory::around(start) });
    let (key, owner) = (entry.windows.insert(registration.clone()), entry.clone());
    // SAFETY: the caller's promise.
    unsafe { win.write(Token::new(key)) };
    let promise = Promise::new(move || {
        owner.windows.remove(key);
        // SAFETY: the caller's promise.
        unsafe { win.write(Token::NULL) };
    });
    let job = Job::new(entry, move |entry| {
        let (comm, start) = (entry.communicator()?, ptr::with_exposed_provenance_mut(start));
        // SAFETY: the registration keeps our own memory, and for any other it is the promise of the C caller.
        let window = unsafe { comm.register_raw_window(start, size, flags & COLL_SYMMETRIC != 0)? };
        registration.window.get_or_init(|| window);
        Ok(())
    });
    Ok(job.keeping(promise))
}
