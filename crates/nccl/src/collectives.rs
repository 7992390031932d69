//! The collectives.

use std::ffi::c_int;

use oxccl::Result;
use oxccl::raw::Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
use oxccl::raw::{Call, StreamHandle};
use oxccl_core::ensure;

use crate::export::export;
use crate::handle::Handle;
use crate::{argument, group};

export! {
    fn ncclAllReduce(
        sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, op: c_int,
        comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let call = || {
            let call = Call::new(AllReduce, sendbuff, recvbuff, count, argument::datatype(datatype)?);
            Ok(call.with_op(argument::op(op)?))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, call) }
    }

    fn ncclReduceScatter(
        sendbuff: *const u8, recvbuff: *mut u8, recvcount: usize, datatype: c_int, op: c_int,
        comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let call = || {
            let call = Call::new(ReduceScatter, sendbuff, recvbuff, recvcount, argument::datatype(datatype)?);
            Ok(call.with_op(argument::op(op)?))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, call) }
    }

    fn ncclAllGather(
        sendbuff: *const u8, recvbuff: *mut u8, sendcount: usize, datatype: c_int, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let call = || Ok(Call::new(AllGather, sendbuff, recvbuff, sendcount, argument::datatype(datatype)?));
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, call) }
    }

    fn ncclBroadcast(
        sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, root: c_int,
        comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, || broadcast(sendbuff, recvbuff, count, datatype, root)) }
    }

    fn ncclBcast(
        buff: *mut u8, count: usize, datatype: c_int, root: c_int, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let call = || {
            ensure!(count == 0 || !buff.is_null(), InvalidArgument, "buff is null");
            broadcast(buff, buff, count, datatype, root)
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, call) }
    }

    fn ncclReduce(
        sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, op: c_int, root: c_int,
        comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let call = || {
            let call = Call::new(Reduce, sendbuff, recvbuff, count, argument::datatype(datatype)?);
            Ok(call.with_op(argument::op(op)?).with_root(argument::index("root", root)?))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, call) }
    }

    fn oxcclBarrier(comm: Handle, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, || Ok(Call::barrier())) }
    }
}

fn broadcast(send: *const u8, recv: *mut u8, count: usize, datatype: c_int, root: c_int) -> Result<Call> {
    Ok(Call::new(Broadcast, send, recv, count, argument::datatype(datatype)?).with_root(argument::index("root", root)?))
}

/// Makes the call now, or when this thread's group ends.
///
/// # Safety
/// As for `Communicator::submit`.
#[inline]
unsafe fn submit(comm: Handle, stream: StreamHandle, call: impl FnOnce() -> Result<Call>) -> Result<()> {
    group::member(|| {
        let call = call()?.with_stream(stream);
        // SAFETY: the caller's promise.
        unsafe {
            if group::is_open() {
                group::defer(|work| work.add_call(comm, &call))
            } else {
                comm.with(|comm| comm.submit(&call))
            }
        }
    })
}
