//! Reading `ncclDevCommRequirements_t` and its lists, and making entries for those.

use std::ffi::c_int;
use std::ptr;

use oxccl::device_api::{Created, DevComm, Requirements, Resource};
use oxccl::{Communicator, MAX_RANKS, Result};
use oxccl_core::{ensure, error};

use crate::argument::{count, index, non_null};
use crate::export::export;
use crate::handle::Handle;
use crate::layout::{DevCommRequirements, ResourceRequirements, Team, TeamRequirements};
use crate::library::VERSION;
use crate::teams::Number;

pub const GIN_TYPE_PROXY: c_int = 2;
pub const GIN_CONNECTION_FULL: c_int = 1;
const GIN_CONNECTION_CUSTOM_ARRAY: c_int = 4;
/// A longer list is taken for one that leads back to itself.
const LONGEST_LIST: usize = 1 << 16;
/// The bytes of a value that one slot of an LL all-to-all holds.
const SLOT_BYTES: usize = 8;

/// A handle of barriers or slots: where they start, and their count.
type Counted = [u32; 2];

export! {
    fn ncclLsaBarrierCreateRequirement(
        team: Team, nBarriers: c_int, outHandle: *mut Counted, outReq: *mut ResourceRequirements,
    ) -> Result<()> {
        let resource = Resource::lsa_barriers(index("nBarriers", nBarriers)?, size_of_team(team)?);
        // SAFETY: the caller's promise.
        unsafe { require(resource, nBarriers, outHandle, outReq) }
    }

    fn ncclGinBarrierCreateRequirement(
        comm: Handle, team: Team, nBarriers: c_int, outHandle: *mut Counted, outReq: *mut ResourceRequirements,
    ) -> Result<()> {
        comm.hold()?;
        let resource = Resource::gin_barriers(index("nBarriers", nBarriers)?, size_of_team(team)?);
        // SAFETY: the caller's promise.
        unsafe { require(resource, nBarriers, outHandle, outReq) }
    }

    fn ncclLLA2ACreateRequirement(
        nBlocks: c_int, nSlots: c_int, outHandle: *mut Counted, outReq: *mut ResourceRequirements,
    ) -> Result<()> {
        let resource = Resource::ll_a2a(index("nBlocks", nBlocks)?, index("nSlots", nSlots)?);
        // SAFETY: the caller's promise.
        unsafe { require(resource, nSlots, outHandle, outReq) }
    }

    fn ncclLLA2ACalcSlots(maxElts: c_int, maxEltSize: c_int) -> Result<Number> {
        let slots = index("maxElts", maxElts)? * index("maxEltSize", maxEltSize)?.div_ceil(SLOT_BYTES);
        slots.try_into().map(Number).map_err(|_| error!(InvalidArgument, "maxElts {maxElts} needs too many slots"))
    }
}

/// Where the caller wants the answers. Those of the lists may be null.
pub struct Outputs {
    comm: *mut DevComm,
    grants: Vec<[*mut u32; 3]>,
    multimem_bases: Vec<*mut u64>,
}

// SAFETY: the caller leaves them alone until the call has finished, on whatever thread.
unsafe impl Send for Outputs {}

impl Outputs {
    /// # Safety
    /// The pointers that are not null can still be written.
    pub unsafe fn write(&self, created: &Created) {
        let grants = created.grants.iter().flat_map(|grant| [grant.buffer, grant.signal, grant.counter]);
        // SAFETY: the caller's promise.
        unsafe {
            let wanted = self.grants.iter().flatten().zip(grants).filter(|(to, _)| !to.is_null());
            wanted.for_each(|(to, value)| to.write(value));
            let wanted = self.multimem_bases.iter().zip(&created.multimem_bases).filter(|(to, _)| !to.is_null());
            wanted.for_each(|(to, &base)| to.write(base));
            self.comm.write(DevComm { version: VERSION as u32, ..created.comm });
        }
    }
}

/// # Safety
/// The lists of `reqs` can be read.
pub unsafe fn read(
    comm: &Communicator,
    reqs: &DevCommRequirements,
    out: *mut DevComm,
) -> Result<(Requirements, Outputs)> {
    let DevCommRequirements { ginType, ginConnectionType, .. } = *reqs;
    ensure!(reqs.cftCaps == 0 && reqs.cftBarrierCount == 0, Unsupported, "CFT is not supported");
    ensure!(
        matches!(ginType, 0 | GIN_TYPE_PROXY),
        Unsupported,
        "ginType {ginType} is not supported: only the proxy is"
    );
    let is_known = (0..=GIN_CONNECTION_CUSTOM_ARRAY).contains(&ginConnectionType);
    ensure!(is_known, InvalidArgument, "ginConnectionType {ginConnectionType} is not an ncclGinConnectionType_t");
    // SAFETY: the caller's promise.
    let (resources, mut teams) = unsafe {
        (
            list("resourceRequirementsList", reqs.resourceRequirementsList, |entry| entry.next)?,
            list("teamRequirementsList", reqs.teamRequirementsList, |entry| entry.next)?,
        )
    };
    teams.retain(|entry: &TeamRequirements| entry.multimem != 0);
    let resource = |entry: &ResourceRequirements| {
        let signals = index("ginSignalCount", entry.ginSignalCount)?;
        let counters = index("ginCounterCount", entry.ginCounterCount)?;
        Ok(Resource { bytes: entry.bufferSize, alignment: entry.bufferAlign, signals, counters })
    };
    let needs = Requirements {
        lsa_barriers: index("lsaBarrierCount", reqs.lsaBarrierCount)?,
        hybrid_barriers: index("barrierCount", reqs.barrierCount)?,
        rail_gin_barriers: index("railGinBarrierCount", reqs.railGinBarrierCount)?,
        world_gin_barriers: index("worldGinBarrierCount", reqs.worldGinBarrierCount)?,
        connects_gin: ginConnectionType != 0 || reqs.ginForceEnable != 0,
        gin_contexts: index("ginContextCount", reqs.ginContextCount)?,
        gin_signals: index("ginSignalCount", reqs.ginSignalCount)?,
        gin_counters: index("ginCounterCount", reqs.ginCounterCount)?,
        resources: resources.iter().map(resource).collect::<Result<_>>()?,
        lsa_multimem: reqs.lsaMultimem != 0,
        multimem_teams: teams.iter().map(|entry| shape_of(entry.team, comm)).collect::<Result<_>>()?,
    };
    let grants = resources.iter().map(|it| [it.outBufferHandle, it.outGinSignalStart, it.outGinCounterStart]).collect();
    let multimem_bases = teams.iter().map(|entry| entry.outMultimemHandle).collect();
    Ok((needs, Outputs { comm: out, grants, multimem_bases }))
}

/// # Safety
/// The list can be read.
unsafe fn list<T: Copy>(name: &str, first: *const T, next: fn(&T) -> *const T) -> Result<Vec<T>> {
    // SAFETY: the caller's promise.
    let entry = |pointer: *const T| unsafe { pointer.as_ref().copied() };
    let entries = Vec::from_iter(std::iter::successors(entry(first), |it| entry(next(it))).take(LONGEST_LIST + 1));
    ensure!(entries.len() <= LONGEST_LIST, InvalidArgument, "{name} has no end within {LONGEST_LIST} entries");
    Ok(entries)
}

fn size_of_team(team: Team) -> Result<usize> {
    count("team.nRanks", team.nRanks, MAX_RANKS)
}

/// The size and the stride of a team, which must be one of those into which that shape divides the LSA team.
fn shape_of(team: Team, comm: &Communicator) -> Result<(usize, usize)> {
    let (size, stride) = (size_of_team(team)?, count("team.stride", team.stride, MAX_RANKS)?);
    let lsa_size = comm.lsa_size()?;
    ensure!(size > 1, InvalidArgument, "teamRequirementsList: multimem needs a team of at least 2 ranks");
    ensure!(
        lsa_size.is_multiple_of(size * stride) && team.rank as usize == comm.rank() / stride % size,
        InvalidArgument,
        "teamRequirementsList: a team of {size} ranks, {stride} apart, of which this is rank {}, is not a factor of \
         the LSA team of {lsa_size}",
        team.rank
    );
    Ok((size, stride))
}

/// Makes the entry that has `ncclDevCommCreate` put the start of `resource` in `handle`.
///
/// # Safety
/// Both pointers are null or can be written.
unsafe fn require(
    resource: Resource,
    count: c_int,
    handle: *mut Counted,
    out: *mut ResourceRequirements,
) -> Result<()> {
    let (handle, out) = (non_null("outHandle", handle)?, non_null("outReq", out)?);
    let start_if = |is_needed: bool| if is_needed { handle.as_ptr().cast() } else { ptr::null_mut() };
    let signals = c_int::try_from(resource.signals);
    let entry = ResourceRequirements {
        next: ptr::null(),
        bufferSize: resource.bytes,
        bufferAlign: resource.alignment,
        outBufferHandle: start_if(resource.bytes > 0),
        ginSignalCount: signals.map_err(|_| error!(InvalidArgument, "nBarriers {count} needs too many signals"))?,
        ginCounterCount: 0,
        outGinSignalStart: start_if(resource.signals > 0),
        outGinCounterStart: ptr::null_mut(),
    };
    // SAFETY: the caller's promise.
    unsafe {
        handle.write([0, count as u32]);
        out.write(entry);
    }
    Ok(())
}
