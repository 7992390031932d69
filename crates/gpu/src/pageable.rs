//! Ordinary host memory on a GPU communicator. Kernels cannot reach it, so it goes through a copy on the device.

use std::ptr;

use oxccl_core::{Call, Result, Scalar, StreamHandle, ensure};

use crate::Gpu;
use crate::driver::cuda;
use crate::driver::table::Address;

/// Which of the buffers that a call uses are pageable, and whether the driver knows any.
#[derive(Clone, Copy, Debug)]
pub struct Residence {
    pub(crate) send_pageable: bool,
    pub(crate) recv_pageable: bool,
    pub(crate) bias_pageable: bool,
    pub(crate) scalar_pageable: bool,
    pub(crate) any_known: bool,
}

impl Gpu {
    /// Whether the argument `name` of `operation` is pageable memory, which is refused on a stream.
    #[doc(hidden)]
    #[inline]
    pub fn is_pageable(&self, operation: &str, name: &str, buffer: *const u8, stream: StreamHandle) -> Result<bool> {
        if stream.is_null() {
            return self.knows(buffer as Address).map(|is_known| !is_known);
        }
        ensure!(
            self.knows_or_knew(buffer as Address)?,
            InvalidArgument,
            "{operation}: {name} is pageable host memory, for which stream must be null"
        );
        Ok(false)
    }
}

impl Residence {
    /// Right for any host memory, pinned or not, and for a call with no buffers that is to block.
    pub const HOST: Self =
        Self { send_pageable: true, recv_pageable: true, bias_pageable: true, scalar_pageable: true, any_known: false };

    /// Looks at the buffers of a validated call, and refuses pageable ones on a stream.
    #[inline]
    pub fn of(gpu: Gpu, call: &Call, rank: usize, size: usize) -> Result<Self> {
        let is_pageable = |name: &str, buffer: *const u8, is_used: bool| {
            is_used.then(|| gpu.is_pageable(call.collective.name(), name, buffer, call.stream)).transpose()
        };
        let send = is_pageable("sendbuff", call.send, call.send_bytes(rank, size) > 0)?;
        let recv = match send {
            Some(_) if call.send == call.recv && call.recv_bytes(rank, size) > 0 => send,
            _ => is_pageable("recvbuff", call.recv, call.recv_bytes(rank, size) > 0)?,
        };
        let bias = is_pageable("bias", call.bias, !call.bias.is_null() && call.count > 0)?;
        let scalar = if let Some(Scalar::At(at)) = call.scale { is_pageable("scalar", at, true)? } else { None };
        let all = [send, recv, bias, scalar];
        let [send_pageable, recv_pageable, bias_pageable, scalar_pageable] = all.map(|it| it == Some(true));
        Ok(Self { send_pageable, recv_pageable, bias_pageable, scalar_pageable, any_known: all.contains(&Some(false)) })
    }

    /// Whether the call must have finished when it returns.
    #[inline]
    pub fn blocks(self) -> bool {
        self.send_pageable || self.recv_pageable || self.bias_pageable || self.scalar_pageable
    }

    /// The whole of a call for a communicator of one rank: the result is the input.
    ///
    /// # Safety
    /// `call` is the validated call that this was made for, and its buffers are alive and distinct.
    pub unsafe fn copy_alone(self, gpu: Gpu, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise. A copy is done with pageable memory when it returns.
        unsafe {
            if self.any_known {
                return gpu.copy(call.recv as Address, call.send as Address, call.bytes(), call.stream);
            }
            ptr::copy_nonoverlapping(call.send, call.recv, call.bytes());
        }
        Ok(())
    }
}

/// Device memory in the place of a pageable buffer. It comes and goes in stream order, so it waits for no kernel.
pub struct StandIn {
    gpu: Gpu,
    stream: StreamHandle,
    pub address: Address,
}

impl StandIn {
    /// # Safety
    /// `stream` outlives the result.
    pub unsafe fn new(gpu: Gpu, bytes: usize, stream: StreamHandle) -> Result<Self> {
        let _context = gpu.enter_relaxed()?;
        let mut address = 0;
        // SAFETY: the caller's promise, and the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuMemAllocAsync(&mut address, bytes, stream))? };
        Ok(Self { gpu, stream, address })
    }

    /// One that holds a copy of the `bytes` at `source`.
    ///
    /// # Safety
    /// As for [`Self::new`], and the source stays valid until the stream has got this far.
    pub unsafe fn copy_of(gpu: Gpu, source: *const u8, bytes: usize, stream: StreamHandle) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let stand_in = Self::new(gpu, bytes, stream)?;
            gpu.copy(stand_in.address, source as Address, bytes, stream).map(|()| stand_in)
        }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and all its uses are on this stream.
        self.gpu.clean_up(|driver| unsafe { (driver.cuMemFreeAsync)(self.address, self.stream) });
    }
}
