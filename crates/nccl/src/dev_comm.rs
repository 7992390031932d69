//! `ncclDevComm_t`.

use std::ffi::c_uint;

use oxccl::Result;
use oxccl::device_api::{DEVICE_MAGIC, DevComm};
use oxccl_core::{ensure, error};

use crate::argument::non_null;
use crate::export::export;
use crate::group;
use crate::handle::Handle;
use crate::job::Job;
use crate::layout::{DevCommRequirements, Preamble};
use crate::requirements;
use crate::status::Progress;
use crate::work::{Phase, Work};

export! {
    fn ncclDevCommCreate(comm: Handle, reqs: *const DevCommRequirements, outDevComm: *mut DevComm) -> Result<Progress> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::run, || unsafe { create(comm, reqs, outDevComm).map(Some) })
    }

    /// PyTorch calls this from a static destructor, even on a dead communicator and after a refusal.
    fn ncclDevCommDestroy(comm: Handle, devComm: *const DevComm) -> Result<()> {
        // SAFETY: the caller's promise. Whatever its headers, the struct is as long as the magic.
        if unsafe { non_null("devComm", devComm.cast_mut())?.cast::<c_uint>().read() } != DEVICE_MAGIC {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the magic says that it is ours.
        let (entry, described) = (comm.hold()?, unsafe { devComm.read() });
        // A failed communicator takes no more calls, and its device communicators go with it.
        comm.with(|comm| comm.destroy_dev_comm(&described)).or_else(|error| entry.failure().map(drop).ok_or(error))
    }
}

/// What a struct has in the magic's place. In NCCL 2.28 that is a part of a pointer.
///
/// # Safety
/// `start` is not null, and begins with a word that is its size or a pointer.
pub unsafe fn magic_of<S>(start: *const S) -> Option<c_uint> {
    // SAFETY: the caller's promise; the rest of the preamble is read only if that word covers it.
    unsafe { (start.cast::<usize>().read() >= size_of::<Preamble>()).then(|| start.cast::<Preamble>().read().magic) }
}

/// Whether `magic` is that of any release of ours.
pub fn is_from_our_headers(magic: c_uint) -> bool {
    magic >> 8 == DEVICE_MAGIC >> 8
}

/// # Safety
/// The outputs, those in the lists too, can be written until the job has run.
unsafe fn create(comm: Handle, reqs: *const DevCommRequirements, out: *mut DevComm) -> Result<Job> {
    // SAFETY: the caller's promise.
    let magic = unsafe { magic_of(non_null("reqs", reqs.cast_mut())?.as_ptr()) };
    if magic != Some(DEVICE_MAGIC) {
        let whose = if magic.is_some_and(is_from_our_headers) { "another oxccl's" } else { "NVIDIA's" };
        // Nothing is written, since the size of the output is theirs.
        return Err(error!(
            Unsupported,
            "ncclDevCommCreate: reqs is from {whose} nccl_device.h, or was not set up with \
             NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER. Kernels compiled against other headers cannot run on this \
             library: rebuild the program with this oxccl's headers"
        ));
    }
    ensure!(!out.is_null(), InvalidArgument, "outDevComm is null");
    let entry = comm.hold()?;
    // SAFETY: the caller's promise, and the magic says that the struct is ours.
    let (needs, outputs) = comm.with(|comm| unsafe { requirements::read(comm, &*reqs, out) })?;
    comm.with(|comm| comm.check_requirements(&needs))?;
    Ok(Job::new(entry, move |entry| {
        let created = entry.communicator()?.create_dev_comm(&needs)?;
        // SAFETY: the caller's promise.
        unsafe { outputs.write(&created) };
        Ok(())
    }))
}
