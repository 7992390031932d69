//! RCCL's calls that tell how a collective would travel.

use std::ffi::{CStr, c_char, c_int};

use oxccl::raw::{Algorithm, Collective};
use oxccl_core::error;

use crate::argument::{non_null, put};
use crate::collectives::Arguments;
use crate::export::export;
use crate::handle::Handle;

/// Our algorithms are numbered from here, so that a caller never takes one for one of RCCL's.
const FIRST_ALGORITHM: usize = 100;

const ALGORITHMS: [(Algorithm, &CStr); 9] = [
    (Algorithm::Local, c"Local"),
    (Algorithm::OneShot, c"OneShot"),
    (Algorithm::TwoShot, c"TwoShot"),
    (Algorithm::Packets, c"Packets"),
    (Algorithm::Staged, c"Staged"),
    (Algorithm::Direct, c"Direct"),
    (Algorithm::CopyEngines, c"CopyEngines"),
    (Algorithm::Planned, c"Planned"),
    (Algorithm::Rails, c"Rails"),
];

/// The protocol in which data carries its own flags.
const PROTOCOL_LL: c_int = 0;
const PROTOCOL_SIMPLE: c_int = 2;

export! {
    /// A captured call travels as any other does.
    fn rcclGetCollImplInfo(
        comm: Handle, coll: c_int, count: usize, dataType: c_int, op: c_int, sendbuff: *const u8, recvbuff: *mut u8,
        _graphCapturing: c_int, algo: *mut c_int, protocol: *mut c_int, maxChannels: *mut c_int,
    ) -> Result<()> {
        let outputs = [non_null("algo", algo)?, non_null("protocol", protocol)?, non_null("maxChannels", maxChannels)?];
        let collective = collective(coll).ok_or_else(|| error!(InvalidArgument, "coll {coll} is not a collective"))?;
        let op = if collective.reduces() { op } else { 0 };
        let arguments = Arguments { op, ..Arguments::new(sendbuff, recvbuff, count, dataType) };
        let call = arguments.call(collective, &*comm.hold()?)?;
        let route = comm.with(|comm| comm.route(&call))?;
        let place = ALGORITHMS.iter().position(|known| known.0 == route.algorithm).expect("each algorithm is listed");
        let protocol = if route.algorithm == Algorithm::Packets { PROTOCOL_LL } else { PROTOCOL_SIMPLE };
        let values = [(FIRST_ALGORITHM + place) as c_int, protocol, route.blocks as c_int];
        // SAFETY: the caller's promise.
        outputs.into_iter().zip(values).for_each(|(output, value)| unsafe { output.write(value) });
        Ok(())
    }

    fn rcclGetAlgoName(algo: c_int, algoName: *mut *const c_char) -> Result<()> {
        let found = usize::try_from(algo).ok().and_then(|algo| ALGORITHMS.get(algo.checked_sub(FIRST_ALGORITHM)?));
        let (_, name) = found.ok_or_else(|| error!(InvalidArgument, "algo {algo} is not an algorithm of oxccl"))?;
        // SAFETY: the caller's promise.
        unsafe { put("algoName", algoName, name.as_ptr()) }
    }
}

/// The collective of an `ncclFunc_t`. The gaps are sends and receives.
fn collective(code: c_int) -> Option<Collective> {
    Some(match code {
        0 => Collective::Broadcast,
        1 => Collective::Reduce,
        2 => Collective::AllGather,
        3 => Collective::ReduceScatter,
        4 => Collective::AllReduce,
        8 => Collective::AllToAll,
        9 => Collective::Scatter,
        10 => Collective::Gather,
        _ => return None,
    })
}
