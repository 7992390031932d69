//! Addresses in windows, as kernels would work them out.

use std::ffi::c_int;
use std::slice;

use oxccl::{Communicator, Result, Window};
use oxccl_core::ensure;

use crate::argument::{index, put};
use crate::export::export;
use crate::registry::Token;
use crate::{guard, windows};

export! {
    fn ncclGetLsaDevicePointer(window: Token, offset: usize, lsaRank: c_int, outPtr: *mut usize) -> Result<()> {
        let find = |comm: &Communicator, window| comm.lsa_address(window, offset, index("lsaRank", lsaRank)?).map(Some);
        // SAFETY: the caller's promise.
        unsafe { answer(window, outPtr, find) }
    }

    fn ncclGetPeerDevicePointer(window: Token, offset: usize, peer: c_int, outPtr: *mut usize) -> Result<()> {
        let find = |comm: &Communicator, window| {
            let (peer, size, team) = (index("peer", peer)?, comm.size(), comm.lsa_size()?);
            ensure!(peer < size, InvalidArgument, "peer {peer} is out of range: the communicator has {size} ranks");
            (peer / team == comm.rank() / team).then(|| comm.lsa_address(window, offset, peer % team)).transpose()
        };
        // SAFETY: the caller's promise.
        unsafe { answer(window, outPtr, find) }
    }

    fn ncclGetLsaMultimemDevicePointer(window: Token, offset: usize, outPtr: *mut usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { answer(window, outPtr, |comm, window| comm.multimem_address(window, offset, None)) }
    }

    /// The handle is a struct of one pointer, which travels as that would.
    fn ncclGetMultimemDevicePointer(window: Token, offset: usize, multimem: u64, outPtr: *mut usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { answer(window, outPtr, |comm, window| comm.multimem_address(window, offset, Some(multimem))) }
    }
}

/// # Safety
/// `out` is null or can be written.
unsafe fn answer(
    window: Token,
    out: *mut usize,
    find: impl FnOnce(&Communicator, Window) -> Result<Option<usize>>,
) -> Result<()> {
    let (entry, window) = windows::find_anywhere("window", window)?;
    let address = guard::contain(slice::from_ref(&entry), || find(entry.ready()?, window))?;
    // SAFETY: the caller's promise.
    unsafe { put("outPtr", out, address.unwrap_or(0)) }
}
