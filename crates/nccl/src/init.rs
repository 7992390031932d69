//! Creating communicators.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::slice;

use oxccl::{Communicator, Config, Device, Result, UniqueId};
use oxccl_core::{MAX_LOCAL_RANKS, ensure, error};

use crate::argument::{count, index, non_null, put};
use crate::config::{self, RawConfig};
use crate::export::export;
use crate::group;
use crate::handle::Handle;
use crate::join::{self, Join};

/// `ncclUniqueId`.
#[repr(C)]
struct RawId([u8; UniqueId::BYTES]);

export! {
    fn ncclGetUniqueId(uniqueId: *mut RawId) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("uniqueId", uniqueId, RawId(*UniqueId::new()?.as_bytes())) }
    }

    fn ncclCommInitRank(comm: *mut Handle, nranks: c_int, commId: RawId, rank: c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        start(|| unsafe { init_rank(comm, nranks, &commId, rank, ptr::null()) })
    }

    fn ncclCommInitRankConfig(
        comm: *mut Handle, nranks: c_int, commId: RawId, rank: c_int, config: *const RawConfig,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        start(|| unsafe { init_rank(comm, nranks, &commId, rank, config) })
    }

    /// More ids spread the load of a very large set-up. Every rank has them all, so the first is enough.
    fn ncclCommInitRankScalable(
        newcomm: *mut Handle, nranks: c_int, myrank: c_int, nId: c_int, commIds: *mut RawId, config: *const RawConfig,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        start(|| unsafe {
            let out = cleared("newcomm", newcomm, 1)?;
            let (rank, size) = seat("myrank", myrank, nranks)?;
            config::check(config)?;
            let ids = slice::from_raw_parts(non_null("commIds", commIds)?.as_ptr(), count("nId", nId, size)?);
            let read = |(nth, id): (usize, &RawId)| {
                UniqueId::from_bytes(&id.0).map_err(|cause| error!(InvalidArgument, "commIds[{nth}]: {cause}"))
            };
            let ids = ids.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
            Ok(vec![join_as(out, ids[0], rank, size, Device::current()?)?])
        })
    }

    fn ncclCommInitAll(comm: *mut Handle, ndev: c_int, devlist: *const c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        start(|| unsafe {
            let size = count("ndev", ndev, MAX_LOCAL_RANKS)?;
            let (out, id) = (cleared("comm", comm, size)?, UniqueId::new()?);
            let join = |rank| {
                let device =
                    if devlist.is_null() { Device::for_local_rank(rank) } else { listed(rank, *devlist.add(rank)) };
                join_as(out.add(rank), id, rank, size, device?)
            };
            (0..size).map(join).collect()
        })
    }

    fn oxcclCommInitFromEnv(comm: *mut Handle) -> Result<()> {
        // Never deferred: the order of these calls is what matches them up between processes.
        group::member(|| {
            // SAFETY: the caller's promise.
            let join = unsafe { Join::new(cleared("comm", comm, 1)?, || Communicator::from_env(&Config::new()))? };
            join::together(vec![join])
        })
    }
}

/// Runs the joins that `prepare` gives, now or when this thread's group ends.
fn start(prepare: impl FnOnce() -> Result<Vec<Join>>) -> Result<()> {
    group::member(|| {
        let joins = prepare()?;
        if group::is_open() { group::defer(|work| work.add_joins(joins)) } else { join::together(joins) }
    })
}

/// # Safety
/// As for `ncclCommInitRankConfig`.
unsafe fn init_rank(
    comm: *mut Handle,
    nranks: c_int,
    id: &RawId,
    rank: c_int,
    config: *const RawConfig,
) -> Result<Vec<Join>> {
    // SAFETY: the caller's promise.
    unsafe {
        let out = cleared("comm", comm, 1)?;
        let (rank, size) = seat("rank", rank, nranks)?;
        config::check(config)?;
        Ok(vec![join_as(out, UniqueId::from_bytes(&id.0)?, rank, size, Device::current()?)?])
    }
}

/// # Safety
/// As for [`Join::new`].
unsafe fn join_as(out: NonNull<Handle>, id: UniqueId, rank: usize, size: usize, device: Device) -> Result<Join> {
    // SAFETY: the caller's promise.
    unsafe { Join::new(out, move || Communicator::join(&id, rank, size, &Config::new().device(device))) }
}

/// Sets the caller's handles to null, which is what they hold after any failure.
///
/// # Safety
/// `handles` is null, or `len` of them can be written.
unsafe fn cleared(name: &str, handles: *mut Handle, len: usize) -> Result<NonNull<Handle>> {
    // SAFETY: the caller's promise, and zeros are a null handle.
    non_null(name, handles).inspect(|handles| unsafe { handles.write_bytes(0, len) })
}

/// The rank and the size. Joining checks them too, but in a group the other ranks would by then be waiting.
fn seat(name: &str, rank: c_int, nranks: c_int) -> Result<(usize, usize)> {
    let (size, rank) = (count("nranks", nranks, MAX_LOCAL_RANKS)?, index(name, rank)?);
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
