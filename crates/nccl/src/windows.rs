//! `ncclWindow_t`. On a GPU it is the address of the record that kernels read, and else a token.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use oxccl::raw::Memory;
use oxccl::{Result, Window};
use oxccl_core::{ensure, error};

use crate::argument::put;
use crate::entry::Entry;
use crate::export::export;
use crate::handle::{Handle, Held};
use crate::job::{Job, Promise};
use crate::registry::{Key, Token};
use crate::work::{Phase, Work};
use crate::{group, memory};

const COLL_SYMMETRIC: c_int = 1;
/// A signal follows its puts without it. The pieces of GIN's puts land in any order, even with it.
const STRICT_ORDERING: c_int = 2;
/// It saves nothing here.
const GIN_ONLY: c_int = 4;
const CFT_COUNTED: c_int = 8;

pub struct Registration {
    /// Set once all ranks have come.
    window: OnceLock<Window>,
    /// If the memory were freed first, a new buffer at its address would be taken for the window.
    _memory: Option<Arc<Memory>>,
    /// Its `ncclWindow_t`, and its key among its communicator's windows.
    names: OnceLock<(usize, Key)>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (Some(&(address, key)), mut owners) = (self.names.get(), owners()) else { return };
        // A communicator's memory goes before its registrations do, so another may have the address by now.
        if owners.get(&address).is_some_and(|owner| owner.1 == key) {
            owners.remove(&address);
        }
    }
}

/// The communicator and the key of every `ncclWindow_t`.
fn owners() -> MutexGuard<'static, BTreeMap<usize, (Handle, Key)>> {
    static OWNERS: Mutex<BTreeMap<usize, (Handle, Key)>> = Mutex::new(BTreeMap::new());
    OWNERS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn owner_of(win: Token) -> Option<(Handle, Key)> {
    owners().get(&win.0.addr()).copied()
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
        owner_of(win).and_then(|(_, key)| entry.windows.remove(key));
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
    let registration = owner_of(token).and_then(|(_, key)| entry.windows.get(key)).ok_or_else(unknown)?;
    let unfinished = || error!(InvalidArgument, "{name} is not registered yet: its group or its call is in progress");
    registration.window.get().copied().ok_or_else(unfinished)
}

/// The same, and its communicator, for a call that names none.
pub fn find_anywhere(name: &str, token: Token) -> Result<(Held, Window)> {
    let unknown = || error!(InvalidArgument, "{name} {:p} is not a window, or has been deregistered", token.0);
    let entry = owner_of(token).ok_or_else(unknown)?.0.hold()?;
    find(&entry, name, token).map(|window| (entry, window))
}

/// # Safety
/// `win` is null, or can be written for as long as the result lives.
unsafe fn register(comm: Handle, buff: *mut u8, size: usize, win: *mut Token, flags: c_int) -> Result<Job> {
    // SAFETY: the caller's promise.
    unsafe { put("win", win, Token::NULL)? };
    let is_known = flags & !(COLL_SYMMETRIC | STRICT_ORDERING | GIN_ONLY | CFT_COUNTED) == 0;
    ensure!(is_known, InvalidArgument, "winFlags is {flags}, which is not made of NCCL_WIN flags");
    ensure!(flags & CFT_COUNTED == 0, Unsupported, "windows for CFT are not built yet in this version of oxccl");
    let (entry, start) = (comm.hold()?, buff.expose_provenance());
    let record = comm.with(|comm| comm.check_window(start, size).and_then(|_| comm.reserve_record()))?;

    let registration =
        Arc::new(Registration { window: OnceLock::new(), _memory: memory::around(start), names: OnceLock::new() });
    let (key, owner) = (entry.windows.insert(registration.clone()), entry.clone());
    let address = record.as_ref().map_or(Token::new(key).0.addr(), |record| record.address() as usize);
    registration.names.get_or_init(|| (address, key));
    owners().insert(address, (comm, key));
    // SAFETY: the caller's promise.
    unsafe { win.write(Token(ptr::without_provenance_mut(address))) };
    let promise = Promise::new(move || {
        owner.windows.remove(key);
        // SAFETY: the caller's promise.
        unsafe { win.write(Token::NULL) };
    });
    let job = Job::new(entry, move |entry| {
        let (comm, is_symmetric) = (entry.communicator()?, flags & COLL_SYMMETRIC != 0);
        // SAFETY: the registration keeps our own memory, and for any other it is the promise of the C caller.
        let window = unsafe { comm.register_recorded_window((start, size), is_symmetric, record)? };
        registration.window.get_or_init(|| window);
        Ok(())
    });
    Ok(job.keeping(promise))
}
