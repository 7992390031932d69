//! Exporting device memory for a NIC. The file is no real dma-buf: it holds two words, the range's start and end.

use std::ffi::c_int;
use std::io::Write;
use std::os::fd::IntoRawFd;

use crate::abi::{Address, Error, Out, Result, require};
use crate::context;
use crate::memory::{Backing, Regions};
use crate::pages::page_bytes;

const HANDLE_TYPE_DMA_BUF: c_int = 1;

#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    descriptor: Out<c_int>,
    start: Address,
    bytes: usize,
    kind: c_int,
    _flags: u64,
) -> Result {
    context::current()?;
    require(kind == HANDLE_TYPE_DMA_BUF && bytes > 0 && (start | bytes).is_multiple_of(page_bytes()))?;
    let regions = Regions::lock();
    let (region, end) = regions.overlap(start, 1).ok_or(Error::INVALID_VALUE)?;
    // As on AMD's GPUs, an export covers one allocation.
    require(bytes <= end - start)?;
    require(match &region.backing {
        Backing::Allocated(allocation) => !allocation.is_managed,
        Backing::Mapped(mapping) => mapping.is_rdma_capable(),
        Backing::Registered => false,
    })?;
    let mut file = tempfile::tempfile().map_err(|_| Error::OPERATING_SYSTEM)?;
    file.write_all([start, start + bytes].map(usize::to_ne_bytes).as_flattened())
        .map_err(|_| Error::OPERATING_SYSTEM)?;
    descriptor.set(file.into_raw_fd())
}
