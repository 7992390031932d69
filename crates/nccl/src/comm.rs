//! Pausing and ending a communicator.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use oxccl::{Communicator, Device, Result};
use oxccl_core::ensure;

use crate::entry::{Entry, in_progress};
use crate::export::export;
use crate::handle::Handle;
use crate::job::Job;
use crate::status::Progress;
use crate::work::{Phase, Work};
use crate::{group, guard};

const SUSPEND_MEM: c_int = 1;

export! {
    fn ncclCommSuspend(comm: Handle, flags: c_int) -> Result<Progress> {
        group::schedule(Phase::After, Work::run, || {
            ensure!(matches!(flags, 0 | SUSPEND_MEM), InvalidArgument, "flags is {flags}, not NCCL_SUSPEND_MEM or 0");
            job(comm, Communicator::suspend).map(|job| (flags == SUSPEND_MEM).then_some(job))
        })
    }

    fn ncclCommResume(comm: Handle) -> Result<Progress> {
        group::schedule(Phase::Before, Work::run, || job(comm, Communicator::resume).map(Some))
    }

    fn ncclCommFinalize(comm: Handle) -> Result<Progress> {
        group::schedule(Phase::After, Work::run, || {
            if comm.is_null() { Ok(None) } else { finalize(comm) }
        })
    }

    fn ncclCommDestroy(comm: Handle) -> Result<()> {
        if !comm.is_null() && comm.hold()?.is_in_progress() {
            return Err(in_progress());
        }
        end(comm, |entry| {
            // The drop would wait for queued calls too, but with the handle gone no watchdog could abort that wait.
            // A failure has been reported by other means, and does not stop the communicator from being freed.
            if let Some(comm) = entry.communicator().ok().filter(|comm| comm.device() != Device::Cpu) {
                // If the drop comes later, a failure must let go of its stream now.
                if comm.flush().is_err() && entry.outlives_handle.load(Ordering::Relaxed) {
                    comm.abort();
                }
            }
        })
    }

    fn ncclCommAbort(comm: Handle) -> Result<()> {
        end(comm, Entry::abort)
    }
}

fn job(comm: Handle, act: fn(&Communicator) -> Result<()>) -> Result<Job> {
    let entry = comm.hold()?;
    entry.ready()?;
    Ok(Job::new(entry, move |entry| act(entry.communicator()?)))
}

fn finalize(comm: Handle) -> Result<Option<Job>> {
    let entry = comm.hold()?;
    let has_given_up = {
        let recovery = entry.recovery();
        ensure!(!recovery.was_revoked, InvalidArgument, "comm has been revoked: destroy or abort it");
        recovery.state.is_some()
    };
    // PyTorch finalizes the parent of a shrink, even if that has given its calls up.
    job(comm, if has_given_up { |_| Ok(()) } else { Communicator::flush }).map(Some)
}

fn end(comm: Handle, last_act: impl FnOnce(&Entry)) -> Result<()> {
    if comm.is_null() {
        return Ok(());
    }
    let entry = [comm.hold()?];
    let outcome = guard::contain(&entry, || {
        last_act(&entry[0]);
        Ok(())
    });
    comm.close();
    outcome
}
