//! The collectives.

use std::ffi::c_int;
use std::ptr;

use oxccl::Result;
use oxccl::raw::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use oxccl::raw::{Call, Collective, Norm, StreamHandle};
use oxccl_core::{ensure, error};

use crate::entry::Entry;
use crate::export::export;
use crate::handle::Handle;
use crate::layout::CollConfig;
use crate::{argument, call_config, group, operators};

/// Defines each collective and its twin, which also takes a config.
macro_rules! collectives {
    ($($plain:ident, $twin:ident: $collective:ident($($op:ident)?, $($root:ident)?);)*) => {$(export! {
        fn $plain(
            sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, $($op: c_int,)? $($root: c_int,)?
            comm: Handle, stream: StreamHandle,
        ) -> Result<()> {
            let arguments = Arguments { $($op,)? $($root,)? ..Arguments::new(sendbuff, recvbuff, count, datatype) };
            // SAFETY: the caller's promise.
            unsafe { submit(comm, stream, ptr::null(), |entry| arguments.call($collective, entry)) }
        }

        fn $twin(
            sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, $($op: c_int,)? $($root: c_int,)?
            comm: Handle, stream: StreamHandle, config: *const CollConfig,
        ) -> Result<()> {
            let arguments = Arguments { $($op,)? $($root,)? ..Arguments::new(sendbuff, recvbuff, count, datatype) };
            // SAFETY: the caller's promise.
            unsafe { submit(comm, stream, config, |entry| arguments.call($collective, entry)) }
        }
    })*};
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig: AllReduce(op,);
    ncclReduceScatter, ncclReduceScatterConfig: ReduceScatter(op,);
    ncclReduce, ncclReduceConfig: Reduce(op, root);
    ncclAllGather, ncclAllGatherConfig: AllGather(,);
    ncclAlltoAll, ncclAlltoAllConfig: AllToAll(,);
    ncclBroadcast, ncclBroadcastConfig: Broadcast(, root);
    ncclGather, ncclGatherConfig: Gather(, root);
    ncclScatter, ncclScatterConfig: Scatter(, root);
}

export! {
    fn ncclBcast(
        buff: *mut u8, count: usize, datatype: c_int, root: c_int, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let call = |entry: &Entry| {
            ensure!(count == 0 || !buff.is_null(), InvalidArgument, "buff is null");
            Arguments { root, ..Arguments::new(buff, buff, count, datatype) }.call(Broadcast, entry)
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, ptr::null(), call) }
    }

    fn ncclAllToAll(
        sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let arguments = Arguments::new(sendbuff, recvbuff, count, datatype);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, ptr::null(), |entry| arguments.call(AllToAll, entry)) }
    }

    fn ncclAllReduceWithBias(
        sendbuff: *const u8, recvbuff: *mut u8, count: usize, datatype: c_int, op: c_int,
        comm: Handle, stream: StreamHandle, acc: *const u8,
    ) -> Result<()> {
        let call = |entry: &Entry| {
            ensure!(count == 0 || !acc.is_null(), InvalidArgument, "acc, the bias, is null");
            let arguments = Arguments { op, ..Arguments::new(sendbuff, recvbuff, count, datatype) };
            Ok(arguments.call(AllReduce, entry)?.with_bias(acc))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, ptr::null(), call) }
    }

    fn oxcclAllReduceRmsNorm(
        input: *const u8, output: *mut u8, residual: *const u8, residual_out: *mut u8, weight: *const u8,
        scale: *const f32, tokens: usize, hidden: usize, epsilon: f32, datatype: c_int, output_type: c_int,
        comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        let call = |entry: &Entry| {
            let dtype = argument::datatype(datatype)?;
            let unknown = |_| error!(InvalidArgument, "outputType {output_type} is not a type");
            let output_type = entry.encoded(argument::datatype(output_type).map_err(unknown)?)?;
            let norm = Norm::new(hidden, weight, epsilon, output, output_type);
            Call::all_reduce_rmsnorm(input, (residual, residual_out), tokens, dtype, norm.with_scale(scale))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, ptr::null(), call) }
    }

    fn oxcclBarrier(comm: Handle, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { submit(comm, stream, ptr::null(), |_| Ok(Call::barrier())) }
    }
}

/// A collective's arguments, as C gave them.
pub struct Arguments {
    pub send: *const u8,
    pub recv: *mut u8,
    pub count: usize,
    pub datatype: c_int,
    pub op: c_int,
    pub root: c_int,
}

impl Arguments {
    /// With the sum and root 0.
    #[inline]
    pub fn new(send: *const u8, recv: *mut u8, count: usize, datatype: c_int) -> Self {
        Self { send, recv, count, datatype, op: 0, root: 0 }
    }

    #[inline(always)]
    pub fn call(self, collective: Collective, entry: &Entry) -> Result<Call> {
        let dtype = entry.encoded(argument::datatype(self.datatype)?)?;
        let call = Call::new(collective, self.send, self.recv, self.count, dtype);
        operators::apply(entry, self.op, call.with_root(argument::index("root", self.root)?))
    }
}

/// Makes the call now, or when this thread's group ends.
///
/// # Safety
/// As for `Communicator::submit`, and `config` is null or as [`call_config::apply`] needs it.
#[inline]
unsafe fn submit(
    comm: Handle,
    stream: StreamHandle,
    config: *const CollConfig,
    call: impl FnOnce(&Entry) -> Result<Call>,
) -> Result<()> {
    group::issue(comm, |entry, mut target| {
        let mut call = call(entry)?.with_stream(stream);
        // SAFETY: the caller's promise.
        unsafe {
            let event = if config.is_null() { None } else { call_config::apply(config, &mut call)? };
            match event {
                Some(event) => target.call_and_record(&call, event),
                None => target.call(&call),
            }
        }
    })
}
