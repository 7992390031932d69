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
    /// The weight, the scale and the output.
    pub(crate) norm_pageable: [bool; 3],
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
    pub const HOST: Self = Self {
        send_pageable: true,
        recv_pageable: true,
        bias_pageable: true,
        scalar_pageable: true,
        norm_pageable: [true; 3],
        any_known: false,
    };

    /// Looks at the buffers of a validated call, and refuses pageable ones on a stream.
    #[inline]
    pub fn of(gpu: Gpu, call: &Call, rank: usize, size: usize) -> Result<Self> {
        let [send_name, recv_name, bias_name] = match &call.norm {
            None => ["sendbuff", "recvbuff", "bias"],
            Some(norm) => ["input", if norm.output == call.recv { "output" } else { "residual_out" }, "residual"],
        };
        let is_pageable = |name: &str, buffer: *const u8, is_used: bool| {
            is_used.then(|| gpu.is_pageable(call.name(), name, buffer, call.stream)).transpose()
        };
        let send = is_pageable(send_name, call.send, call.send_bytes(rank, size) > 0)?;
        let recv = match send {
            Some(_) if call.send == call.recv && call.recv_bytes(rank, size) > 0 => send,
            _ => is_pageable(recv_name, call.recv, call.recv_bytes(rank, size) > 0)?,
        };
        let bias = is_pageable(bias_name, call.bias, !call.bias.is_null() && call.count > 0)?;
        let scalar = if let Some(Scalar::At(at)) = call.scale { is_pageable("scalar", at, true)? } else { None };
        let [weight, scale, output] = match &call.norm {
            Some(norm) if call.count > 0 => [
                is_pageable("weight", norm.weight, true)?,
                is_pageable("scale", norm.scale.cast(), !norm.scale.is_null())?,
                is_pageable("output", norm.output, true)?,
            ],
            _ => [None; 3],
        };
        let all = [send, recv, bias, scalar, weight, scale, output];
        let [send_pageable, recv_pageable, bias_pageable, scalar_pageable, norm_pageable @ ..] =
            all.map(|it| it == Some(true));
        let any_known = all.contains(&Some(false));
        Ok(Self { send_pageable, recv_pageable, bias_pageable, scalar_pageable, norm_pageable, any_known })
    }

    /// Whether the call must have finished when it returns.
    #[inline]
    pub fn blocks(self) -> bool {
        self.send_pageable
            || self.recv_pageable
            || self.bias_pageable
            || self.scalar_pageable
            || self.norm_pageable != [false; 3]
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

/// Those of one call. Each output's is kept with its buffer and size.
pub struct StandIns {
    gpu: Gpu,
    stream: StreamHandle,
    inputs: Vec<StandIn>,
    outputs: Vec<(StandIn, *mut u8, usize)>,
}

impl StandIns {
    pub fn new(gpu: Gpu, stream: StreamHandle) -> Self {
        Self { gpu, stream, inputs: Vec::new(), outputs: Vec::new() }
    }

    /// Where kernels find the `bytes` at `source`.
    ///
    /// # Safety
    /// As for [`StandIn::copy_of`].
    pub unsafe fn input(&mut self, is_pageable: bool, source: *const u8, bytes: usize) -> Result<*const u8> {
        if !is_pageable || source.is_null() || bytes == 0 {
            return Ok(source);
        }
        // SAFETY: the caller's promise.
        let stand_in = unsafe { StandIn::copy_of(self.gpu, source, bytes, self.stream)? };
        let address = stand_in.address;
        self.inputs.push(stand_in);
        Ok(address as _)
    }

    /// Where kernels put the `bytes` for `target`.
    ///
    /// # Safety
    /// As for [`StandIn::new`].
    pub unsafe fn output(&mut self, is_pageable: bool, target: *mut u8, bytes: usize) -> Result<*mut u8> {
        if !is_pageable || bytes == 0 {
            return Ok(target);
        }
        // SAFETY: the caller's promise.
        let stand_in = unsafe { StandIn::new(self.gpu, bytes, self.stream)? };
        let address = stand_in.address;
        self.outputs.push((stand_in, target, bytes));
        Ok(address as _)
    }

    /// Copies the outputs to their buffers, and returns whether there were any.
    ///
    /// # Safety
    /// The buffers stay valid until the stream has got this far.
    pub unsafe fn deliver(&self) -> Result<bool> {
        for (stand_in, target, bytes) in &self.outputs {
            // SAFETY: the caller's promise.
            unsafe { self.gpu.copy(*target as Address, stand_in.address, *bytes, self.stream)? };
        }
        Ok(!self.outputs.is_empty())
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
