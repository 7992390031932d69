//! Ordinary host memory on a GPU communicator. Kernels cannot reach it, so it goes through a copy on the device.

use std::ptr;

use oxccl_core::{Call, Result, StreamHandle, ensure};

use crate::Gpu;
use crate::driver::cuda;
use crate::driver::table::Address;

/// Which of the buffers that a call uses are pageable, and which the driver knows.
#[derive(Clone, Copy, Debug)]
pub struct Residence {
    pub(crate) send_pageable: bool,
    pub(crate) recv_pageable: bool,
    pub(crate) any_known: bool,
}

impl Residence {
    /// Right for any host memory, pinned or not, and for a call with no buffers that is to block.
    pub const HOST: Self = Self { send_pageable: true, recv_pageable: true, any_known: false };

    /// Looks at the buffers of a validated call, and refuses pageable ones on a stream.
    #[inline]
    pub fn of(gpu: Gpu, call: &Call, rank: usize, size: usize) -> Result<Self> {
        let is_pageable = |name: &str, address: Address, bytes: usize| {
            if bytes == 0 {
                return Ok(None);
            }
            let is_known = if call.stream.is_null() { gpu.knows(address)? } else { gpu.knows_or_knew(address)? };
            ensure!(
                is_known || call.stream.is_null(),
                InvalidArgument,
                "{}: {name} is pageable host memory, for which stream must be null",
                call.collective
            );
            Ok(Some(!is_known))
        };
        let send = is_pageable("sendbuff", call.send as Address, call.send_bytes(rank, size))?;
        let recv = match send {
            Some(_) if call.send == call.recv && call.recv_bytes(rank, size) > 0 => send,
            _ => is_pageable("recvbuff", call.recv as Address, call.recv_bytes(rank, size))?,
        };
        let any_known = send == Some(false) || recv == Some(false);
        Ok(Self { send_pageable: send == Some(true), recv_pageable: recv == Some(true), any_known })
    }

    /// Whether the call must have finished when it returns.
    #[inline]
    pub(crate) fn blocks(self) -> bool {
        self.send_pageable || self.recv_pageable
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
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and all its uses are on this stream.
        self.gpu.clean_up(|driver| unsafe { (driver.cuMemFreeAsync)(self.address, self.stream) });
    }
}
