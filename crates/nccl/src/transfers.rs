//! Sends and receives, and the all-to-all that is made of them.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use oxccl::raw::{StreamHandle, Transfer};
use oxccl::{DataType, Result};
use oxccl_core::{MAX_LOCAL_RANKS, error};

use crate::argument::{self, index, non_null};
use crate::export::export;
use crate::group;
use crate::handle::Handle;

export! {
    fn ncclSend(
        sendbuff: *const u8, count: usize, datatype: c_int, peer: c_int, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        group::issue(comm, |_, mut target| {
            let send = Transfer::send(sendbuff, count, argument::datatype(datatype)?, index("peer", peer)?);
            // SAFETY: the caller's promise.
            unsafe { target.transfer(&[send.with_stream(stream)]) }
        })
    }

    fn ncclRecv(
        recvbuff: *mut u8, count: usize, datatype: c_int, peer: c_int, comm: Handle, stream: StreamHandle,
    ) -> Result<()> {
        group::issue(comm, |_, mut target| {
            let recv = Transfer::recv(recvbuff, count, argument::datatype(datatype)?, index("peer", peer)?);
            // SAFETY: the caller's promise.
            unsafe { target.transfer(&[recv.with_stream(stream)]) }
        })
    }
}

/// RCCL has spelled it in two ways.
macro_rules! all_to_all_v {
    ($($name:ident)*) => {$(export! {
        fn $name(
            sendbuff: *mut u8, sendcounts: *mut usize, sdispls: *mut usize,
            recvbuff: *mut u8, recvcounts: *mut usize, rdispls: *mut usize,
            datatype: c_int, comm: Handle, stream: StreamHandle,
        ) -> Result<()> {
            group::issue(comm, |_, mut target| {
                let (size, dtype) = (target.comm().size(), argument::datatype(datatype)?);
                // Filling all of it would take longer than a small call does.
                let mut few = [const { MaybeUninit::uninit() }; 2 * MAX_LOCAL_RANKS];
                let mut many = Vec::with_capacity(if size > MAX_LOCAL_RANKS { 2 * size } else { 0 });
                let transfers = if size > MAX_LOCAL_RANKS { many.spare_capacity_mut() } else { &mut few };
                // SAFETY: the caller's promise, and the loop writes the first `2 * size` transfers.
                unsafe {
                    let sent = Parts::new(sendbuff, ("sendcounts", sendcounts), ("sdispls", sdispls), size)?;
                    let received = Parts::new(recvbuff, ("recvcounts", recvcounts), ("rdispls", rdispls), size)?;
                    for peer in 0..size {
                        let send = Transfer::send(sent.start(peer, dtype)?, sent.counts[peer], dtype, peer);
                        let recv = Transfer::recv(received.start(peer, dtype)?, received.counts[peer], dtype, peer);
                        transfers[peer].write(send.with_stream(stream));
                        transfers[size + peer].write(recv.with_stream(stream));
                    }
                    target.transfer(slice::from_raw_parts(transfers.as_ptr().cast(), 2 * size))
                }
            })
        }
    })*};
}

all_to_all_v!(ncclAlltoAllv ncclAllToAllv);

/// A buffer with a part for each rank. The counts and the displacements are in elements.
struct Parts<'a> {
    buffer: *mut u8,
    counts: &'a [usize],
    displacements: (&'a str, &'a [usize]),
}

impl<'a> Parts<'a> {
    /// # Safety
    /// Each named array is null, or has `size` values.
    unsafe fn new(
        buffer: *mut u8,
        counts: (&str, *mut usize),
        displacements: (&'a str, *mut usize),
        size: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let read = |(name, array)| non_null(name, array).map(|it| unsafe { slice::from_raw_parts(it.as_ptr(), size) });
        Ok(Self { buffer, counts: read(counts)?, displacements: (displacements.0, read(displacements)?) })
    }

    /// Null if the buffer is, so that the transfer's own check says so, or if the part is empty.
    fn start(&self, peer: usize, dtype: DataType) -> Result<*mut u8> {
        if self.buffer.is_null() || self.counts[peer] == 0 {
            return Ok(ptr::null_mut());
        }
        let (name, displacement) = (self.displacements.0, self.displacements.1[peer]);
        let address = displacement.checked_mul(dtype.size()).and_then(|bytes| bytes.checked_add(self.buffer.addr()));
        let beyond = || error!(InvalidArgument, "{name}[{peer}] {displacement} is beyond any memory");
        address.map(|address| self.buffer.with_addr(address)).ok_or_else(beyond)
    }
}
