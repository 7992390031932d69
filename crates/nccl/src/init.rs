//! Creating communicators.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::slice;

use oxccl::{Communicator, Device, Error, Result, UniqueId};
use oxccl_core::{MAX_LOCAL_RANKS, ensure, error};

use crate::argument::{count, index, non_null, put};
use crate::config::Options;
use crate::entry::Entry;
use crate::export::export;
use crate::group;
use crate::handle::{Handle, Held};
use crate::job::{self, Job, Promise};
use crate::layout::CommConfig;
use crate::status::Progress;
use crate::work::{Phase, Work};

const SPLIT_NOCOLOR: c_int = -1;

/// `ncclUniqueId`.
#[repr(C)]
pub struct RawId(pub [u8; UniqueId::BYTES]);

export! {
    fn ncclGetUniqueId(uniqueId: *mut RawId) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("uniqueId", uniqueId, RawId(*UniqueId::new()?.as_bytes())) }
    }

    /// It waits even under `NCCL_COMM_BLOCKING=0`, since callers that give no config do not poll.
    fn ncclCommInitRank(comm: *mut Handle, nranks: c_int, commId: RawId, rank: c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::finish, || unsafe { init_rank(comm, nranks, &commId, rank, ptr::null()) })
    }

    fn ncclCommInitRankConfig(
        comm: *mut Handle, nranks: c_int, commId: RawId, rank: c_int, config: *const CommConfig,
    ) -> Result<Progress> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::run, || unsafe { init_rank(comm, nranks, &commId, rank, config) })
    }

    /// More ids spread the load of a very large set-up. Every rank has them all, so the first is enough.
    fn ncclCommInitRankScalable(
        newcomm: *mut Handle, nranks: c_int, myrank: c_int, nId: c_int, commIds: *mut RawId, config: *const CommConfig,
    ) -> Result<Progress> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::run, || unsafe {
            let prepare = || {
                let out = cleared("newcomm", newcomm, 1)?;
                let (seat, options) = (seat("myrank", myrank, nranks)?, Options::read(config)?);
                let ids = slice::from_raw_parts(non_null("commIds", commIds)?.as_ptr(), count("nId", nId, seat.1)?);
                let read = |(nth, id): (usize, &RawId)| {
                    UniqueId::from_bytes(&id.0).map_err(|cause| error!(InvalidArgument, "commIds[{nth}]: {cause}"))
                };
                let ids = ids.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
                Ok([join(out, ids[0], seat, Device::current()?, options)?])
            };
            let first = if nId > 0 { commIds.as_ref() } else { None };
            prepare().inspect_err(|error| first.into_iter().for_each(|id| excuse(id, myrank, nranks, error)))
        })
    }

    fn ncclCommInitAll(comm: *mut Handle, ndev: c_int, devlist: *const c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::finish, || unsafe {
            let size = count("ndev", ndev, MAX_LOCAL_RANKS)?;
            let (out, id, options) = (cleared("comm", comm, size)?, UniqueId::local()?, Options::unset()?);
            let join = |rank| {
                let device =
                    if devlist.is_null() { Device::for_local_rank(rank) } else { listed(rank, *devlist.add(rank)) };
                join(out.add(rank), id, (rank, size), device?, options)
            };
            (0..size).map(join).collect::<Result<Vec<_>>>()
        })
    }

    /// The parent's mode decides whether this blocks.
    fn ncclCommSplit(
        comm: Handle, color: c_int, key: c_int, newcomm: *mut Handle, config: *const CommConfig,
    ) -> Result<Progress> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::run, || unsafe { split(comm, color, key, newcomm, config).map(Some) })
    }

    fn oxcclCommInitFromEnv(comm: *mut Handle) -> Result<()> {
        // Never deferred: the order of these calls is what matches them up between processes.
        group::member(|| {
            // SAFETY: the caller's promise.
            let out = unsafe { cleared("comm", comm, 1)? };
            let options = Options::unset().inspect_err(|error| _ = Communicator::from_env_with(Err(error.clone())))?;
            // SAFETY: the caller's promise.
            let (entry, promise) = unsafe { promised(out, options)? };
            let job = Job::new(entry, |entry| entry.settle(Communicator::from_env(&entry.config())));
            job::finish(vec![job.keeping(promise)])
        })
    }
}

/// # Safety
/// As for `ncclCommInitRankConfig`.
pub unsafe fn init_rank(
    comm: *mut Handle,
    nranks: c_int,
    id: &RawId,
    rank: c_int,
    config: *const CommConfig,
) -> Result<[Job; 1]> {
    // SAFETY: the caller's promise.
    let prepare = || unsafe {
        let out = cleared("comm", comm, 1)?;
        let (seat, options) = (seat("rank", rank, nranks)?, Options::read(config)?);
        Ok([join(out, UniqueId::from_bytes(&id.0)?, seat, Device::current()?, options)?])
    };
    prepare().inspect_err(|error| excuse(id, rank, nranks, error))
}

/// Tells the other ranks why this one does not come. A negative number is out of range, like any too large.
fn excuse(id: &RawId, rank: c_int, nranks: c_int, error: &Error) {
    if let Ok(id) = UniqueId::from_bytes(&id.0) {
        Communicator::excuse(&id, (rank as usize, nranks as usize), error);
    }
}

/// # Safety
/// As for [`promised`].
unsafe fn join(
    out: NonNull<Handle>,
    id: UniqueId,
    (rank, size): (usize, usize),
    device: Device,
    options: Options,
) -> Result<Job> {
    // SAFETY: the caller's promise.
    let (entry, promise) = unsafe { promised(out, options)? };
    let join = move |entry: &Entry| entry.settle(Communicator::join(&id, rank, size, &entry.config().device(device)));
    Ok(Job::new(entry, join).keeping(promise))
}

/// # Safety
/// As for `ncclCommSplit`.
unsafe fn split(comm: Handle, color: c_int, key: c_int, out: *mut Handle, config: *const CommConfig) -> Result<Job> {
    // SAFETY: the caller's promise.
    let (parent, out) = (comm.hold(), unsafe { cleared("newcomm", out, 1)? });
    let parent = parent?;
    parent.ready()?;
    // SAFETY: the caller's promise.
    let options = if config.is_null() { parent.options } else { unsafe { Options::read(config)? } };
    if color == SPLIT_NOCOLOR {
        return Ok(Job::new(parent, move |parent| {
            parent.communicator()?.split_or_recover(None, key.into(), None).map(drop)
        }));
    }
    // SAFETY: the caller's promise.
    let (child, promise) = unsafe { promised(out, options)? };
    let made = child.clone();
    let job = Job::new(parent, move |parent| {
        // NCCL takes other negative colours too.
        let comm =
            parent.communicator()?.split_or_recover(Some(color.cast_unsigned()), key.into(), Some(&made.config()))?;
        made.settle(Ok(comm.expect("a rank with a colour gets a communicator")))
    });
    Ok(job.making(child).keeping(promise))
}

/// A communicator that is yet to be set up. Its handle is written at once: wrappers copy it before their group ends,
/// and it is what a non-blocking caller polls and aborts.
///
/// # Safety
/// `out` can be written for as long as the promise lives.
pub unsafe fn promised(out: NonNull<Handle>, options: Options) -> Result<(Held, Promise)> {
    let (handle, entry) = Handle::open(Entry::new(options))?;
    // SAFETY: the caller's promise.
    unsafe { out.write(handle) };
    let take_back = move || {
        // SAFETY: the caller's promise.
        unsafe { out.write(Handle::NULL) };
        handle.close();
    };
    Ok((entry, Promise::new(take_back)))
}

/// Sets the caller's handles to null, which is what they hold after any failure.
///
/// # Safety
/// `handles` is null, or `len` of them can be written.
pub unsafe fn cleared(name: &str, handles: *mut Handle, len: usize) -> Result<NonNull<Handle>> {
    // SAFETY: the caller's promise, and zeros are a null handle.
    non_null(name, handles).inspect(|handles| unsafe { handles.write_bytes(0, len) })
}

/// The rank and the size. Joining checks them too, but in a group the other ranks would by then be waiting.
fn seat(name: &str, rank: c_int, nranks: c_int) -> Result<(usize, usize)> {
    let (size, rank) = (count("nranks", nranks, oxccl::MAX_RANKS)?, index(name, rank)?);
    ensure!(rank < size, InvalidArgument, "{name} {rank} is out of range for {size} ranks");
    Ok((rank, size))
}

/// The device that `devlist` gives to `rank`. Host ranks have no numbers to choose between.
fn listed(rank: usize, ordinal: c_int) -> Result<Device> {
    let name = format!("devlist[{rank}]");
    let ordinal = index(&name, ordinal)?;
    let device = Device::for_local_rank(ordinal)?;
    let exists = !matches!(device, Device::Gpu(gpu) if gpu.ordinal() != ordinal);
    ensure!(exists, InvalidArgument, "{name} {ordinal} is out of range: there is no such GPU");
    Ok(device)
}
