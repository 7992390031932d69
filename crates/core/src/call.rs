//! One rank's part in a collective, and the checks on its arguments.

use std::ffi::c_void;
use std::{fmt, ptr};

use crate::{DataType, Result, ensure, error};

/// The operations in which every rank takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all ranks' buffers.
    AllReduce,
    /// Rank r gets the r-th part of the reduction.
    ReduceScatter,
    /// Every rank gets all ranks' buffers, in rank order.
    AllGather,
    /// Every rank gets the root's buffer.
    Broadcast,
    /// The root gets the reduction.
    Reduce,
    /// No rank goes on until all have come.
    Barrier,
}

impl Collective {
    /// Every collective.
    pub const ALL: &[Self] =
        &[Self::AllReduce, Self::ReduceScatter, Self::AllGather, Self::Broadcast, Self::Reduce, Self::Barrier];

    /// The name used in messages, such as `all_reduce`.
    pub const fn name(self) -> &'static str {
        ["all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce", "barrier"][self as usize]
    }

    /// Whether it takes an operator.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// Whether it takes a root.
    pub const fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How the ranks' elements are combined. The discriminants are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum; integers wrap.
    Sum,
    /// The product; integers wrap.
    Prod,
    /// The largest. A number beats a NaN, and +0 beats -0.
    Max,
    /// The smallest. A number beats a NaN, and -0 beats +0.
    Min,
    /// The sum divided by the number of ranks; integers round toward zero.
    Avg,
}

impl ReduceOp {
    /// Every operator, in the order of NCCL's codes.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];

    /// The name used in messages, such as `sum`.
    pub const fn name(self) -> &'static str {
        ["sum", "prod", "max", "min", "avg"][self as usize]
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A `cudaStream_t`. Null is the default stream, and the only one that host memory takes.
pub type StreamHandle = *mut c_void;

/// The arguments of one collective on one rank, with NCCL's meanings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call {
    /// What to do.
    pub collective: Collective,
    /// The input. It may be null where this rank sends nothing.
    pub send: *const u8,
    /// The output. It may be null where this rank receives nothing.
    pub recv: *mut u8,
    /// Elements: those that each rank sends to an all-gather or gets from a reduce-scatter, else those of a buffer.
    pub count: usize,
    /// The type of the elements.
    pub dtype: DataType,
    /// The operator, for the collectives that reduce.
    pub op: ReduceOp,
    /// The root, for broadcast and reduce.
    pub root: usize,
    /// The stream that orders the call, for memory that the GPU driver knows.
    pub stream: StreamHandle,
}

/// No buffer can be larger than the address space, and a signature has room for no more.
const MAX_BYTES: usize = (1 << 56) - 1;

impl Call {
    /// A call that sums, has root 0 and is on the null stream, until told otherwise.
    pub fn new(collective: Collective, send: *const u8, recv: *mut u8, count: usize, dtype: DataType) -> Self {
        Self { collective, send, recv, count, dtype, op: ReduceOp::Sum, root: 0, stream: ptr::null_mut() }
    }

    /// A barrier on the null stream.
    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, ptr::null(), ptr::null_mut(), 0, DataType::U8)
    }

    /// The same call with another operator.
    #[must_use]
    pub fn with_op(self, op: ReduceOp) -> Self {
        Self { op, ..self }
    }

    /// The same call with another root.
    #[must_use]
    pub fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// The same call on another stream.
    #[must_use]
    pub fn with_stream(self, stream: StreamHandle) -> Self {
        Self { stream, ..self }
    }

    /// The bytes in `count` elements. This and the next two are only meaningful once `validate` has passed.
    #[doc(hidden)]
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The bytes that `rank` of `size` reads at `send`.
    #[doc(hidden)]
    #[inline]
    pub fn send_bytes(&self, rank: usize, size: usize) -> usize {
        match self.collective {
            Collective::ReduceScatter => self.bytes() * size,
            Collective::Broadcast if rank != self.root => 0,
            Collective::Barrier => 0,
            _ => self.bytes(),
        }
    }

    /// The bytes that `rank` of `size` writes at `recv`.
    #[doc(hidden)]
    #[inline]
    pub fn recv_bytes(&self, rank: usize, size: usize) -> usize {
        match self.collective {
            Collective::AllGather => self.bytes() * size,
            Collective::Reduce if rank != self.root => 0,
            Collective::Barrier => 0,
            _ => self.bytes(),
        }
    }

    /// Checks all that can be checked without touching the buffers or another rank.
    #[doc(hidden)]
    #[inline]
    pub fn validate(&self, rank: usize, size: usize) -> Result<()> {
        let Self { collective, count, dtype, root, .. } = *self;
        ensure!(
            !collective.has_root() || root < size,
            InvalidArgument,
            "{collective}: root {root} is out of range for {size} ranks"
        );
        ensure!(
            count.checked_mul(dtype.size() * size).is_some_and(|bytes| bytes <= MAX_BYTES),
            InvalidArgument,
            "{collective}: count {count} of {dtype} is more than any memory holds"
        );
        let (send, send_bytes) = (self.send.addr(), self.send_bytes(rank, size));
        let (recv, recv_bytes) = (self.recv.addr(), self.recv_bytes(rank, size));
        self.validate_buffer("sendbuff", send, send_bytes)?;
        self.validate_buffer("recvbuff", recv, recv_bytes)?;

        // Every algorithm has read offset i of each part before it writes offset i of any, so whole parts may coincide.
        let overlap = send_bytes > 0 && recv_bytes > 0 && send < recv + recv_bytes && recv < send + send_bytes;
        if overlap && send != recv && send.abs_diff(recv) % self.bytes() != 0 {
            return Err(error!(
                InvalidArgument,
                "{collective}: sendbuff {send:#x} and recvbuff {recv:#x} overlap, but not as an in-place call's do"
            ));
        }
        Ok(())
    }

    #[inline]
    fn validate_buffer(&self, name: &str, address: usize, bytes: usize) -> Result<()> {
        let Self { collective, dtype, .. } = *self;
        if bytes == 0 {
            return Ok(());
        }
        ensure!(address != 0, InvalidArgument, "{collective}: {name} is null");
        ensure!(
            address.checked_add(bytes).is_some(),
            InvalidArgument,
            "{collective}: {name} {address:#x} is not the address of {bytes} bytes"
        );
        ensure!(
            !collective.reduces() || address & (dtype.size() - 1) == 0,
            InvalidArgument,
            "{collective}: {name} {address:#x} is not aligned for {dtype}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(collective: Collective, send: usize, recv: usize, count: usize) -> Call {
        Call::new(collective, ptr::without_provenance(send), ptr::without_provenance_mut(recv), count, DataType::F32)
    }

    #[test]
    fn bad_arguments_are_named() {
        for (call, expected) in [
            (call(Collective::AllReduce, 0, 64, 1), "sendbuff is null"),
            (call(Collective::AllGather, 64, 0, 1), "recvbuff is null"),
            (call(Collective::Broadcast, 64, 64, 0).with_root(4), "root 4 is out of range"),
            (call(Collective::AllReduce, 66, 128, 1), "sendbuff 0x42 is not aligned"),
            (call(Collective::AllReduce, 64, 68, 2), "overlap"),
            (call(Collective::ReduceScatter, 64, 68, 2), "overlap"),
            (call(Collective::AllGather, 64, 128, usize::MAX / 2), "count"),
            (call(Collective::AllGather, 64, usize::MAX - 3, 1), "recvbuff"),
        ] {
            let error = call.validate(1, 4).unwrap_err();
            assert_eq!(error.kind(), crate::ErrorKind::InvalidArgument);
            assert!(error.message().contains(expected), "{error}");
        }
    }

    #[test]
    fn what_nccl_allows_is_allowed() {
        for call in [
            call(Collective::AllReduce, 0, 0, 0),
            call(Collective::Broadcast, 0, 64, 8),
            call(Collective::Reduce, 64, 0, 8),
            call(Collective::AllGather, 72, 64, 2),
            call(Collective::ReduceScatter, 64, 72, 2),
            call(Collective::ReduceScatter, 64, 64, 2),
        ] {
            assert_eq!(call.validate(1, 4), Ok(()), "{call:?}");
        }
    }
}
