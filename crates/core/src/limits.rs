//! The process's limits on address space, threads and file size.
//!
//! Past two of them a process gets no error: a small allocation that fails aborts it, and a file that grows too large
//! has it killed. So what takes much of either asks first.

use std::thread::{self, JoinHandle, Scope, ScopedJoinHandle};
use std::{io, str};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result, ensure, error, refused};

/// The address space that is left for the heap.
const HEADROOM: u64 = 8 << 20;
/// A thread's stack, and the heap that the C library reserves for it.
const THREAD_BYTES: usize = 67 << 20;

/// Refuses an `action` that takes `bytes` of address space, if that would leave next to none.
pub fn check_address_space(bytes: usize, action: &str) -> Result<()> {
    let Some(limit) = getrlimit(Resource::As).current else { return Ok(()) };
    let Some(used) = address_space_used() else { return Ok(()) };
    ensure!(
        used.saturating_add(bytes as u64).saturating_add(HEADROOM) <= limit,
        System,
        "cannot {action}: the process has {} MiB of address space left; raise `ulimit -v`",
        limit.saturating_sub(used) >> 20
    );
    Ok(())
}

/// Refuses an `action` that makes a file of `bytes`, if that is too large. Shared memory is such a file.
pub fn check_file_size(bytes: usize, action: &str) -> Result<()> {
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    ensure!(
        bytes as u64 <= limit,
        System,
        "cannot {action}: it takes a file of {bytes} bytes, and the limit is {limit}; raise `ulimit -f`"
    );
    Ok(())
}

/// Starts a thread.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    builder(name)?.spawn(work).map_err(no_thread)
}

/// As [`spawn`], in a scope.
pub fn spawn_scoped<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    builder(name)?.spawn_scoped(scope, work).map_err(no_thread)
}

/// Whether one of the process's limits is what `error` comes of.
pub fn is_limit(error: &Error) -> bool {
    error.message().contains("; raise `ulimit ")
}

/// What to add to an error's message.
pub(crate) fn remedy(cause: &io::Error) -> &'static str {
    match Errno::from_io_error(cause) {
        Some(Errno::MFILE | Errno::TOOMANYREFS) => "; raise `ulimit -n`",
        Some(Errno::NOMEM) if getrlimit(Resource::As).current.is_some() => "; raise `ulimit -v`",
        _ => "",
    }
}

fn builder(name: &str) -> Result<thread::Builder> {
    check_address_space(THREAD_BYTES, "start a thread").map(|()| thread::Builder::new().name(name.into()))
}

fn no_thread(cause: io::Error) -> Error {
    match Errno::from_io_error(&cause) {
        Some(Errno::AGAIN) => {
            error!(System, "cannot start a thread: {cause}; raise `ulimit -u`, or the container's pids.max")
        }
        _ => refused("start a thread")(cause),
    }
}

/// It allocates nothing.
fn address_space_used() -> Option<u64> {
    let file = rustix::fs::open(c"/proc/self/statm", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut text = [0; 32];
    rustix::io::read(file, &mut text).ok()?;
    let pages: u64 = str::from_utf8(&text).ok()?.split(' ').next()?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
