//! The rest of NCCL's names. They exist because a program that imports one would not load without it.
//!
//! None reads its arguments, so none declares them: in the C calling conventions the caller cleans up.

use std::ffi::c_int;

use oxccl::{Error, Result};
use oxccl_core::{error, log};

use crate::export::{Outcome, export};
use crate::group;

macro_rules! not_built {
    ($refuse:ident -> $value:ty: $($name:ident)*) => {
        export! { $(fn $name() -> Result<$value> { $refuse(stringify!($name)) })* }
    };
}

not_built! { refuse_member -> ():
    ncclSend ncclRecv ncclAlltoAll ncclGather ncclScatter ncclPutSignal ncclSignal ncclWaitSignal
    ncclAllGatherConfig ncclAllReduceConfig ncclAlltoAllConfig ncclBroadcastConfig ncclGatherConfig ncclReduceConfig
    ncclReduceScatterConfig ncclScatterConfig
    ncclCommSplit ncclCommShrink ncclCommGrow ncclCommRevoke ncclCommSuspend ncclCommResume
    ncclCommWindowRegister ncclDevCommCreate
}

not_built! { refuse -> ():
    ncclCommGetUniqueId ncclCommMemStats ncclCommQueryProperties ncclSetEncryption
    ncclRedOpCreatePreMulSum ncclRedOpDestroy
    ncclMemAlloc ncclMemFree ncclCommWindowDeregister ncclWinGetUserPtr ncclDevCommDestroy
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
}

not_built! { refuse_group -> (): ncclGroupSimulateEnd }
not_built! { refuse_aloud -> Team: ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem }
not_built! { refuse_aloud -> Number: ncclTeamRankToWorld ncclTeamRankToLsa ncclLLA2ACalcSlots }

fn refuse<T>(function: &str) -> Result<T> {
    Err(error!(Unsupported, "{function} is not built yet in this version of oxccl"))
}

/// Callers often check only the end of their group.
fn refuse_member(function: &str) -> Result<()> {
    group::member(|| refuse(function))
}

/// The caller takes its group to be over. Left open, that would swallow all the thread's later calls.
fn refuse_group(function: &str) -> Result<()> {
    let refusal = refuse_member(function);
    group::cancel();
    refusal
}

/// For functions with no result code, whose callers have no reason to ask for the last error.
fn refuse_aloud<T>(function: &str) -> Result<T> {
    refuse(function).inspect_err(|error| log::warn(format_args!("{error}")))
}

/// `ncclTeam_t`: the number of ranks, this rank and the stride.
#[repr(C)]
struct Team([c_int; 3]);

/// A rank or a count.
#[repr(transparent)]
struct Number(c_int);

impl Outcome for Team {
    type C = Self;

    fn success(self) -> Self {
        self
    }

    fn failure(_: &Error) -> Self {
        Self([0, -1, 0])
    }
}

impl Outcome for Number {
    type C = Self;

    fn success(self) -> Self {
        self
    }

    fn failure(_: &Error) -> Self {
        Self(-1)
    }
}
