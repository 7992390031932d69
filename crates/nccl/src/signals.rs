//! The one-sided calls.

use std::ffi::{c_int, c_uint};
use std::slice;

use oxccl::Result;
use oxccl::raw::{Put, SIGNALS, StreamHandle, Wait};
use oxccl_core::ensure;

use crate::argument::{self, count, index, non_null};
use crate::export::export;
use crate::handle::Handle;
use crate::layout::WaitDesc;
use crate::registry::Token;
use crate::{group, windows};

/// Every communicator has all of these, whatever its config asks for, so ranks cannot disagree about their numbers.
pub const CONTEXTS: usize = 4;
pub const SIGNALS_PER_CONTEXT: usize = SIGNALS / CONTEXTS;

export! {
    fn ncclPutSignal(
        localbuff: *const u8, count: usize, datatype: c_int, peer: c_int, peerWin: Token, peerWinOffset: usize,
        sigIdx: c_int, ctx: c_int, flags: c_uint, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        group::issue(comm, |entry, mut target| {
            let (dtype, window) = (argument::datatype(datatype)?, windows::find(entry, "peerWin", peerWin)?);
            let put = Put::new(localbuff, count, dtype, index("peer", peer)?, window, peerWinOffset);
            // SAFETY: the caller's promise.
            unsafe { target.put(&complete(put, sigIdx, ctx, flags, stream)?) }
        })
    }

    fn ncclSignal(
        peer: c_int, sigIdx: c_int, ctx: c_int, flags: c_uint, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        group::issue(comm, |_, mut target| {
            let put = Put::signal_only(index("peer", peer)?);
            // SAFETY: the caller's promise.
            unsafe { target.put(&complete(put, sigIdx, ctx, flags, stream)?) }
        })
    }

    fn ncclWaitSignal(nDesc: c_int, signalDescs: *mut WaitDesc, comm: Handle, stream: StreamHandle) -> Result<()> {
        group::issue(comm, |_, mut target| {
            let (start, len) = (non_null("signalDescs", signalDescs)?, count("nDesc", nDesc, c_int::MAX as usize)?);
            // SAFETY: the caller's promise.
            let descs = unsafe { slice::from_raw_parts(start.as_ptr(), len) };
            // A wait uses signals up, so none starts unless all are good.
            descs.iter().try_for_each(|desc| wait(desc)?.validate(target.comm().size()))?;
            // SAFETY: the caller's promise.
            descs.iter().try_for_each(|desc| unsafe { target.wait(&wait(desc)?.with_stream(stream)) })
        })
    }
}

fn complete(put: Put, sigIdx: c_int, ctx: c_int, flags: c_uint, stream: StreamHandle) -> Result<Put> {
    ensure!(flags == 0, InvalidArgument, "flags is {flags}, but must be 0");
    Ok(put.with_signal(signal(sigIdx, ctx)?).with_stream(stream))
}

fn wait(desc: &WaitDesc) -> Result<Wait> {
    let times = count("opCnt", desc.opCnt, c_int::MAX as usize)? as u32;
    Ok(Wait::new(index("peer", desc.peer)?, times).with_signal(signal(desc.sigIdx, desc.ctx)?))
}

fn signal(sigIdx: c_int, ctx: c_int) -> Result<usize> {
    let (signal, context) = (index("sigIdx", sigIdx)?, index("ctx", ctx)?);
    ensure!(context < CONTEXTS, InvalidArgument, "ctx {ctx} is out of range: there are {CONTEXTS} contexts");
    let most = SIGNALS_PER_CONTEXT;
    ensure!(signal < most, InvalidArgument, "sigIdx {sigIdx} is out of range: a context has {most} signals");
    Ok(context * SIGNALS_PER_CONTEXT + signal)
}
