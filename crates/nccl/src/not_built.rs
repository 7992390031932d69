//! The rest of NCCL's names. They exist because a program that imports one would not load without it.
//!
//! None reads its arguments, so none declares them: in the C calling conventions the caller cleans up.

use oxccl::Result;
use oxccl_core::{error, log};

use crate::export::export;
use crate::layout::Team;

macro_rules! not_built {
    ($refuse:ident -> $value:ty: $($name:ident)*) => {
        export! { $(fn $name() -> Result<$value> { $refuse(stringify!($name)) })* }
    };
}

not_built! { refuse -> ():
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
}

not_built! { refuse_aloud -> Team: ncclTeamCft ncclTeamCftMultimem }

fn refuse<T>(function: &str) -> Result<T> {
    Err(error!(Unsupported, "{function} is not built yet in this version of oxccl"))
}

/// For functions with no result code, whose callers have no reason to ask for the last error.
fn refuse_aloud<T>(function: &str) -> Result<T> {
    refuse(function).inspect_err(|error| log::warn(format_args!("{error}")))
}
