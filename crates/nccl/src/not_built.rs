//! The rest of NCCL's names. They exist because a program that imports one would not load without it.
//!
//! None reads its arguments, so none declares them: in the C calling conventions the caller cleans up.

use oxccl::Result;
use oxccl_core::{error, log};

use crate::export::export;
use crate::group;
use crate::layout::Team;
use crate::teams::Number;

macro_rules! not_built {
    ($refuse:ident -> $value:ty: $($name:ident)*) => {
        export! { $(fn $name() -> Result<$value> { $refuse(stringify!($name)) })* }
    };
}

not_built! { refuse -> ():
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
}

not_built! { refuse_aloud -> Team: ncclTeamCft ncclTeamCftMultimem }
not_built! { refuse_aloud -> Number: ncclLLA2ACalcSlots }

export! {
    /// It writes nothing, since the size of its output depends on the caller's headers.
    fn ncclDevCommCreate() -> Result<()> {
        group::member(|| {
            Err(error!(
                Unsupported,
                "ncclDevCommCreate is not built yet in this version of oxccl, and kernels compiled against NVIDIA's \
                 nccl_device.h cannot run on it: rebuild the program without them, or turn them off"
            ))
        })
    }

    /// None was ever made, so none is left. PyTorch calls this from a static destructor, even on a dead communicator.
    fn ncclDevCommDestroy() -> Result<()> {
        Ok(())
    }
}

fn refuse<T>(function: &str) -> Result<T> {
    Err(error!(Unsupported, "{function} is not built yet in this version of oxccl"))
}

/// For functions with no result code, whose callers have no reason to ask for the last error.
fn refuse_aloud<T>(function: &str) -> Result<T> {
    refuse(function).inspect_err(|error| log::warn(format_args!("{error}")))
}
