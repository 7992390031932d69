//! Asking about a communicator.

use std::ffi::c_int;

use oxccl::device_api::DEVICE_MAGIC;
use oxccl::{Communicator, Device, Error, ErrorKind, Result};
use oxccl_core::{ensure, error};

use crate::argument::put;
use crate::export::export;
use crate::handle::Handle;
use crate::layout::Properties;
use crate::library::VERSION;
use crate::requirements::{GIN_CONNECTION_FULL, GIN_TYPE_PROXY};
use crate::versioned::{MAGIC, Versioned, field};
use crate::{dev_comm, last_error, status, teams};

/// What CUDA calls the host where it expects a device.
const NO_DEVICE: c_int = -1;

export! {
    fn ncclCommCount(comm: Handle, count: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        comm.with(|comm| unsafe { put("count", count, comm.size() as c_int) })
    }

    fn ncclCommUserRank(comm: Handle, rank: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        comm.with(|comm| unsafe { put("rank", rank, comm.rank() as c_int) })
    }

    fn ncclCommCuDevice(comm: Handle, device: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        comm.with(|comm| unsafe { put("device", device, ordinal(comm)) })
    }

    fn ncclCommGetAsyncError(comm: Handle, asyncError: *mut c_int) -> Result<()> {
        let entry = comm.hold()?;
        // Asked first, since work records its failure before it ends.
        let code = if entry.is_in_progress() {
            status::IN_PROGRESS
        } else {
            // Clients go on to ask `ncclGetLastError(NULL)` for the cause.
            let failure = entry.state().err().inspect(|cause| last_error::record("ncclCommGetAsyncError", cause));
            failure.as_ref().map_or(status::SUCCESS, status::of)
        };
        // SAFETY: the caller's promise.
        unsafe { put("asyncError", asyncError, code) }
    }

    fn ncclCommMemStats(comm: Handle, stat: c_int, value: *mut u64) -> Result<()> {
        let memory = comm.with(Communicator::memory)?;
        let stats =
            [memory.suspendable, memory.is_suspended.into(), memory.persistent, memory.suspendable + memory.persistent];
        let found = usize::try_from(stat).ok().and_then(|stat| stats.get(stat));
        let found = found.ok_or_else(|| error!(InvalidArgument, "stat {stat} is not an ncclCommMemStat_t"))?;
        // SAFETY: the caller's promise.
        unsafe { put("value", value, *found as u64) }
    }

    fn ncclCommQueryProperties(comm: Handle, props: *mut Properties) -> Result<()> {
        ensure!(!props.is_null(), InvalidArgument, "props is null");
        // SAFETY: the caller's promise.
        let magic = unsafe { dev_comm::magic_of(props) }.filter(|&magic| dev_comm::is_from_our_headers(magic));
        let initializer = "NCCL_COMM_PROPERTIES_INITIALIZER";
        // SAFETY: the caller's promise.
        let props = unsafe { Versioned::new("props", props, magic.unwrap_or(MAGIC), initializer) }
            // NCCL's code for this one struct.
            .map_err(|cause| Error::new(ErrorKind::InvalidUsage, cause.message()))?;
        let version = props.version();
        let is_known = version <= VERSION as u32;
        ensure!(is_known, InvalidUsage, "props is from the headers of version {version}, and this is {VERSION}");
        // SAFETY: the caller's promise.
        comm.with(|comm| unsafe { describe(comm, &props, magic == Some(DEVICE_MAGIC)) })
    }
}

fn ordinal(comm: &Communicator) -> c_int {
    if let Device::Gpu(gpu) = comm.device() { gpu.ordinal() as c_int } else { NO_DEVICE }
}

/// The device API is only for a caller whose kernels `fit` this library.
///
/// # Safety
/// `props` can be written.
unsafe fn describe(comm: &Communicator, props: &Versioned<Properties>, fit: bool) -> Result<()> {
    let (reaches_peers, lsa_teams) = (comm.reaches_peers()?, teams::rail(comm)?.nRanks);
    let has_device_api = fit && comm.has_device_api()?;
    let device_api = field!(Properties, deviceApiSupport);
    let (multimem, has_multimem) = (field!(Properties, multimemSupport), has_device_api && comm.has_multimem()?);
    let numbers = [
        (field!(Properties, rank), comm.rank() as c_int),
        (field!(Properties, nRanks), comm.size() as c_int),
        (field!(Properties, cudaDev), ordinal(comm)),
        (field!(Properties, nvmlDev), NO_DEVICE),
        (field!(Properties, nLsaTeams, since 22904), lsa_teams),
    ];
    let gin = [
        (field!(Properties, ginType), GIN_TYPE_PROXY),
        (field!(Properties, railedGinType), GIN_TYPE_PROXY),
        (field!(Properties, ginMinStride), 1),
        (field!(Properties, ginConnectionType), GIN_CONNECTION_FULL),
    ];
    let gin_types = field!(Properties, ginSupport);
    let (rma, hash) = (field!(Properties, hostRmaSupport, since 22904), field!(Properties, commHash, since 23100));
    // SAFETY: the caller's promise.
    unsafe {
        // In every version, zeros say that there is no device API, multimem, GIN or CFT.
        props.clear();
        numbers.into_iter().for_each(|(field, value)| props.set(field, value));
        props.set(device_api, has_device_api);
        if has_device_api {
            gin.into_iter().for_each(|(field, value)| props.set(field, value));
            props.set(gin_types, std::array::from_fn(|it| it == GIN_TYPE_PROXY as usize));
        }
        props.set(multimem, has_multimem);
        props.set(rma, reaches_peers);
        props.set(hash, comm.fingerprint());
    }
    Ok(())
}
