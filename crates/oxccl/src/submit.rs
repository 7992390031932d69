//! Calls on pointers: the checks that all calls pass, and the path from there to the engine.

use std::borrow::Cow;
use std::ptr;
use std::sync::atomic::Ordering;

use oxccl_core::{Call, Collective, Put, Result, StreamHandle, Transfer, Wait, ensure, log};
use oxccl_gpu::Residence;
use oxccl_node::{Pace, block_on};

use crate::{Communicator, Device};

/// A collective that has passed its checks.
#[derive(Clone, Copy, Debug)]
pub struct Checked {
    pub call: Call,
    pub residence: Residence,
}

impl Communicator {
    /// Makes any collective call, with NCCL's rules for buffers and streams.
    ///
    /// Ordinary host memory takes a null stream, and the call has finished when it returns. On a GPU communicator, a
    /// call on memory that the driver knows (device, pinned or managed) is queued on its stream, which may be null and
    /// may be capturing a graph; so is a barrier.
    ///
    /// # Safety
    /// The buffers have the sizes that the call implies. They and the stream stay valid until the call is done, and
    /// until then nothing else writes an input or uses the output.
    #[inline]
    pub unsafe fn submit(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit_checked(call, self.check_call(call)?) }
    }

    /// Makes sends and receives together, so that their order cannot cause a deadlock. Memory and streams are treated
    /// as by [`Self::submit`].
    ///
    /// # Safety
    /// As for [`Self::submit`].
    #[inline]
    pub unsafe fn transfer(&self, transfers: &[Transfer]) -> Result<()> {
        let mut checked = Cow::Borrowed(transfers);
        for (index, transfer) in transfers.iter().enumerate() {
            if self.check_transfer(transfer)?.blocks != transfer.blocks {
                checked.to_mut()[index].blocks = true;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.check_together(&checked)? };
        if transfers.is_empty() {
            return self.check();
        }
        // SAFETY: the caller's promise.
        unsafe { self.engine()?.transfer_now(&checked) }
    }

    /// Writes to a peer's window and signals it, without waiting for the peer. On a GPU it is queued on its stream.
    ///
    /// # Safety
    /// As for [`Self::submit`]. Also nothing else, on any rank, uses the target from now until the signal is received.
    pub unsafe fn put(&self, put: &Put) -> Result<()> {
        self.check_put(put).and_then(|()| self.check_awake())?;
        // SAFETY: the caller's promise.
        unsafe { self.engine()?.put(put) }
    }

    /// Waits for signals. On a GPU it is the stream that waits.
    ///
    /// # Safety
    /// The stream stays valid until the wait is done.
    pub unsafe fn wait(&self, wait: &Wait) -> Result<()> {
        self.check_wait(wait).and_then(|()| self.check_awake())?;
        // SAFETY: the caller's promise.
        unsafe { self.engine()?.wait(wait) }
    }

    /// Returns where its buffers are.
    #[inline(always)]
    pub(crate) fn check_call(&self, call: &Call) -> Result<Residence> {
        self.check_use(call.name(), call.stream)?;
        call.validate(self.rank(), self.size())?;
        let residence = match self.device() {
            Device::Gpu(gpu) => Residence::of(gpu, call, self.rank(), self.size())?,
            Device::Cpu => Residence::HOST,
        };
        log!(Coll, "{self:?}: {call:?}");
        Ok(residence)
    }

    /// Returns the transfer, marked if its memory is pageable.
    #[inline(always)]
    pub(crate) fn check_transfer(&self, transfer: &Transfer) -> Result<Transfer> {
        let (mut checked, name) = (*transfer, transfer.direction.name());
        self.check_use(name, transfer.stream)?;
        transfer.validate(self.size())?;
        if let (Device::Gpu(gpu), false) = (self.device(), transfer.blocks || transfer.count == 0) {
            checked.blocks = gpu.is_pageable(name, transfer.buffer_name(), transfer.buffer, transfer.stream)?;
        }
        log!(P2p, "{self:?}: {transfer:?}");
        Ok(checked)
    }

    pub(crate) fn check_put(&self, put: &Put) -> Result<()> {
        self.check_use("put_signal", put.stream)?;
        put.validate(self.size()).and_then(|()| self.signals.claim("put_signal", put.signal))?;
        if let (Device::Gpu(gpu), true) = (self.device(), put.count > 0) {
            gpu.is_pageable("put_signal", "localbuff", put.source, put.stream)?;
        }
        log!(P2p, "{self:?}: {put:?}");
        self.engine()?.windows.destination(put).map(drop)
    }

    pub(crate) fn check_wait(&self, wait: &Wait) -> Result<()> {
        self.check_use("wait_signal", wait.stream)?;
        log!(P2p, "{self:?}: {wait:?}");
        wait.validate(self.size()).and_then(|()| self.signals.claim("wait_signal", wait.signal))
    }

    /// The checks that wait until calls are made, since a group may resume the communicator first.
    ///
    /// # Safety
    /// The transfers have been checked one by one, and their streams are alive.
    #[inline(always)]
    pub(crate) unsafe fn check_together(&self, transfers: &[Transfer]) -> Result<()> {
        self.check_awake()?;
        Transfer::validate_together(transfers, self.rank())?;
        match self.device() {
            // SAFETY: the caller's promise.
            Device::Gpu(gpu) if transfers.len() > 1 => unsafe { gpu.check_transfers(transfers) },
            _ => Ok(()),
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn check_awake(&self) -> Result<()> {
        ensure!(
            !self.is_suspended.load(Ordering::Relaxed),
            InvalidUsage,
            "the communicator is suspended: resume it first"
        );
        Ok(())
    }

    #[inline(always)]
    fn check_use(&self, operation: &str, stream: StreamHandle) -> Result<()> {
        self.check()?;
        ensure!(
            stream.is_null() || self.device() != Device::Cpu,
            InvalidArgument,
            "{operation}: stream must be null on a host communicator"
        );
        Ok(())
    }

    /// # Safety
    /// As for [`Self::submit`]. This communicator has checked the call, and `residence` is what that gave, or the host.
    #[inline(always)]
    pub(crate) unsafe fn submit_checked(&self, call: &Call, residence: Residence) -> Result<()> {
        self.check_awake()?;
        // SAFETY: the caller's promise.
        unsafe {
            match self.device() {
                _ if call.is_empty() => Ok(()),
                Device::Cpu if self.size() > 1 => self.engine()?.run_on_host(call),
                _ => block_on(self.run(call, residence, &[], Pace::Block)).map(drop),
            }
        }
    }

    /// Makes `call`, which is not empty, and perhaps some of those that follow it. Returns how many in all.
    ///
    /// # Safety
    /// As for [`Self::submit_checked`].
    #[inline]
    #[expect(clippy::await_holding_lock, reason = "a group has one call of a communicator under way at a time")]
    pub(crate) async unsafe fn run(
        &self,
        call: &Call,
        residence: Residence,
        following: &[Checked],
        pace: Pace<'_>,
    ) -> Result<usize> {
        // SAFETY: the caller's promise. With one rank, both buffers have `bytes`, and overlap wholly or not at all.
        unsafe {
            match self.device() {
                _ if self.size() > 1 || !call.is_plain() => {
                    return self.engine()?.run(call, residence, following, pace).await;
                }
                _ if call.collective == Collective::Barrier || call.send == call.recv => {}
                Device::Gpu(gpu) => residence.copy_alone(gpu, call)?,
                Device::Cpu => ptr::copy_nonoverlapping(call.send, call.recv, call.bytes()),
            }
        }
        Ok(1)
    }
}
