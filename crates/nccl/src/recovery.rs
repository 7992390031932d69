//! Going on after a failure: revoking, shrinking and growing.

use std::ffi::c_int;
use std::{mem, slice};

use oxccl::{Communicator, Result, UniqueId};
use oxccl_core::ensure;

use crate::argument::{index, non_null, put};
use crate::config::Options;
use crate::entry::Entry;
use crate::export::export;
use crate::handle::{Handle, Held};
use crate::init::{RawId, cleared, init_rank, promised};
use crate::job::Job;
use crate::layout::CommConfig;
use crate::status::Progress;
use crate::work::{Phase, Work};
use crate::{group, guard};

const SHRINK_ABORT: c_int = 1;
/// The `rank` of those that are in the communicator already.
const SAME_RANK: c_int = -1;

export! {
    /// Never deferred: the rest of its group may wait for what it ends.
    fn ncclCommRevoke(comm: Handle, revokeFlags: c_int) -> Result<()> {
        group::member(|| if comm.is_null() { Ok(()) } else { revoke(comm.hold()?, revokeFlags) })
    }

    /// The parent's mode decides whether this blocks.
    fn ncclCommShrink(
        comm: Handle, excludeRanksList: *mut c_int, excludeRanksCount: c_int, newcomm: *mut Handle,
        config: *const CommConfig, shrinkFlags: c_int,
    ) -> Result<Progress> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::run, || unsafe {
            let (parent, out) = (comm.hold(), cleared("newcomm", newcomm, 1)?);
            let parent = parent?;
            let excluded = excluded(parent.ready()?, excludeRanksList, excludeRanksCount)?;
            let is_known = matches!(shrinkFlags, 0 | SHRINK_ABORT);
            ensure!(is_known, InvalidArgument, "shrinkFlags is {shrinkFlags}, not NCCL_SHRINK_ABORT or 0");
            let (child, promise) = promised(out, options(&parent, config)?)?;
            if shrinkFlags == SHRINK_ABORT {
                parent.revoke();
            }
            let made = child.clone();
            let job = Job::new(parent, move |parent| {
                made.settle(parent.communicator()?.shrink(&excluded, Some(&made.config())))
            });
            Ok([job.making(child).sparing_comm().keeping(promise)])
        })
    }

    fn ncclCommGetUniqueId(comm: Handle, uniqueId: *mut RawId) -> Result<()> {
        let entry = comm.hold()?;
        entry.ready().and_then(|_| non_null("uniqueId", uniqueId))?;
        let id = UniqueId::random()?;
        entry.recovery().id = Some(id);
        // SAFETY: the caller's promise.
        unsafe { put("uniqueId", uniqueId, RawId(*id.as_bytes())) }
    }

    /// The new communicator's mode decides whether this blocks.
    fn ncclCommGrow(
        comm: Handle, nRanks: c_int, uniqueId: *const RawId, rank: c_int, newcomm: *mut Handle,
        config: *const CommConfig,
    ) -> Result<Progress> {
        // SAFETY: the caller's promise.
        group::schedule(Phase::Before, Work::run, || unsafe {
            let out = cleared("newcomm", newcomm, 1)?;
            if comm.is_null() {
                return init_rank(newcomm, nRanks, non_null("uniqueId", uniqueId.cast_mut())?.as_ref(), rank, config);
            }
            let (parent, size) = (comm.hold()?, index("nRanks", nRanks)?);
            parent.ready()?.check_growth("nRanks", size)?;
            ensure!(rank == SAME_RANK, InvalidArgument, "rank is {rank}, but the ranks of comm pass -1");
            let id = uniqueId.as_ref().map(|id| UniqueId::from_bytes(&id.0)).transpose()?;
            let (child, promise) = promised(out, options(&parent, config)?)?;
            let id = id.or(parent.recovery().id.take());
 let outset = parent.communicator()?.outset();
            let grow = move |child: &Entry| {
                child.settle(parent.communicator()?.grow_from(outset, id.as_ref(), size, Some(&child.config())))
            };
            Ok([Job::new(child, grow).keeping(promise)])
        })
    }

    fn oxcclCommLostRanks(comm: Handle, ranks: *mut c_int, capacity: c_int, count: *mut c_int) -> Result<()> {
        comm.with(|comm| {
            // Refused before the others are waited for, since the call cannot be made again.
            let (ranks, count, most) = (non_null("ranks", ranks)?, non_null("count", count)?, comm.size() - 1);
            let fits = index("capacity", capacity)? >= most;
            ensure!(fits, InvalidArgument, "capacity is {capacity}, but up to {most} ranks may be lost");
            let lost = comm.lost_ranks()?;
            // SAFETY: the caller's promise, and this rank is not in the list.
            unsafe {
                lost.iter().take(most).enumerate().for_each(|(nth, &rank)| ranks.add(nth).write(rank as c_int));
                count.write(lost.len().min(most) as c_int);
            }
            Ok(())
        })
    }
}

fn revoke(entry: Held, flags: c_int) -> Result<()> {
    ensure!(flags == 0, InvalidArgument, "revokeFlags is {flags}, not NCCL_REVOKE_DEFAULT");
    let was_revoked = mem::replace(&mut entry.recovery().was_revoked, true);
    ensure!(!was_revoked, InvalidArgument, "comm has been revoked already");
    guard::contain(slice::from_ref(&entry), || {
        entry.revoke();
        Ok(())
    })
}

/// # Safety
/// `list` is null, or has `count` elements.
unsafe fn excluded(comm: &Communicator, list: *mut c_int, count: c_int) -> Result<Vec<usize>> {
    let (list, size) = (non_null("excludeRanksList", list)?, comm.size());
    let fits = usize::try_from(count).is_ok_and(|count| (1..size).contains(&count));
    ensure!(fits, InvalidArgument, "excludeRanksCount {count} is out of range: of {size} ranks, some go and some stay");
    // SAFETY: the caller's promise.
    let list = unsafe { slice::from_raw_parts(list.as_ptr(), count as usize) };
    let ranks = list.iter().map(|&rank| index("excludeRanksList: rank", rank)).collect::<Result<Vec<_>>>()?;
    comm.check_excluded("excludeRanksList", &ranks).map(|_| ranks)
}

/// # Safety
/// As for [`Options::read`].
unsafe fn options(parent: &Entry, config: *const CommConfig) -> Result<Options> {
    // SAFETY: the caller's promise.
    if config.is_null() { Ok(parent.options) } else { unsafe { Options::read(config) } }
}
