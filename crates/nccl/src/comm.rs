//! Asking about a communicator, and ending it.

use std::ffi::{c_int, c_void};
use std::ptr;

use oxccl::{Communicator, Device, Result};

use crate::argument::put;
use crate::export::export;
use crate::handle::Handle;
use crate::{group, last_error, status};

/// What CUDA calls the host where it expects a device.
const CPU_DEVICE: c_int = -1;

export! {
    fn ncclCommCount(comm: Handle, count: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("count", count, comm.hold()?.size() as c_int) }
    }

    fn ncclCommUserRank(comm: Handle, rank: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("rank", rank, comm.hold()?.rank() as c_int) }
    }

    fn ncclCommCuDevice(comm: Handle, device: *mut c_int) -> Result<()> {
        let ordinal = if let Device::Gpu(gpu) = comm.hold()?.device() { gpu.ordinal() as c_int } else { CPU_DEVICE };
        // SAFETY: the caller's promise.
        unsafe { put("device", device, ordinal) }
    }

    fn ncclCommGetAsyncError(comm: Handle, asyncError: *mut c_int) -> Result<()> {
        // Clients go on to ask `ncclGetLastError(NULL)` for the cause.
        let failure = comm.hold()?.check().err().inspect(|cause| last_error::record("ncclCommGetAsyncError", cause));
        // SAFETY: the caller's promise.
        unsafe { put("asyncError", asyncError, failure.as_ref().map_or(status::SUCCESS, status::of)) }
    }

    /// Registration is a hint, and a null handle is how NCCL too says that it was not taken.
    fn ncclCommRegister(comm: Handle, _buff: *mut c_void, _size: usize, handle: *mut *mut c_void) -> Result<()> {
        comm.hold()?;
        // SAFETY: the caller's promise.
        unsafe { put("handle", handle, ptr::null_mut()) }
    }

    fn ncclCommDeregister(comm: Handle, _handle: *mut c_void) -> Result<()> {
        comm.hold().map(drop)
    }

    fn ncclCommFinalize(comm: Handle) -> Result<()> {
        group::member(|| {
            if group::is_open() { group::defer(|work| work.add_flush(comm)) } else { comm.with(Communicator::flush) }
        })
    }

    fn ncclCommDestroy(comm: Handle) -> Result<()> {
        end(comm, |comm| {
            // The drop would wait for queued calls too, but with the handle gone no watchdog could abort that wait.
            // A failure has been reported by other means, and does not stop the communicator from being freed.
            if comm.device() != Device::Cpu {
                let _ = comm.flush();
            }
        })
    }

    fn ncclCommAbort(comm: Handle) -> Result<()> {
        end(comm, Communicator::abort)
    }
}

fn end(comm: Handle, last_act: impl FnOnce(&Communicator)) -> Result<()> {
    if comm.is_null() {
        return Ok(());
    }
    let outcome = comm.with(|comm| {
        last_act(comm);
        Ok(())
    });
    comm.close();
    outcome
}
