//! The back end of one rank, whichever it is. An error from it fails the communicator.

use std::ops::Range;
use std::sync::Arc;

use oxccl_core::{Algorithm, Call, Exchange, Mapping, MemoryStats, Put, Result, Transfer, Wait, Windows};
use oxccl_cpu::HostEngine;
use oxccl_gpu::{GpuEngine, Rejoin, Residence};
use oxccl_node::{Lifeline, Pace, Roster};

use crate::Device;
use crate::submit::Checked;

pub struct Engine {
    backend: Backend,
    pub windows: Windows,
    roster: Arc<Roster>,
}

enum Backend {
    Host(Box<HostEngine>),
    Gpu(Box<GpuEngine>),
}

impl Engine {
    /// Every rank calls this.
    pub fn open(
        exchange: &mut impl Exchange,
        device: Device,
        (roster, lifeline): (&Arc<Roster>, &Lifeline),
        first_count: u64,
    ) -> Result<Self> {
        let backend = match device {
            Device::Cpu => Backend::Host(HostEngine::open(exchange, roster.clone(), first_count)?.into()),
            Device::Gpu(gpu) => {
                Backend::Gpu(GpuEngine::open(exchange, gpu, roster.clone(), lifeline, first_count)?.into())
            }
        };
        Ok(Self { backend, windows: Windows::default(), roster: roster.clone() })
    }

    /// Makes `call`, and as many of those that follow it as it can fuse with it. Returns how many it made.
    ///
    /// # Safety
    /// As for `Communicator::submit`, and this rank has checked the calls.
    #[inline]
    pub async unsafe fn run(
        &mut self,
        call: &Call,
        residence: Residence,
        following: &[Checked],
        pace: Pace<'_>,
    ) -> Result<usize> {
        let windows = &self.windows;
        // SAFETY: the caller's promise.
        let made = unsafe {
            match &mut self.backend {
                Backend::Host(host) => host.run(call, windows, pace).await.map(|()| 1),
                Backend::Gpu(gpu) if residence.blocks() => {
                    gpu.run_to_end(call, residence, windows, pace).await.map(|()| 1)
                }
                Backend::Gpu(gpu) => {
                    let queued = following.iter().take_while(|next| !next.residence.blocks());
                    gpu.queue(call, queued.map(|next| &next.call), windows, pace).await
                }
            }
        };
        self.settle(made)
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn run_on_host(&mut self, call: &Call) -> Result<()> {
        let Backend::Host(host) = &mut self.backend else { unreachable!("the rank is on the host") };
        // SAFETY: the caller's promise.
        let outcome = unsafe { host.run_now(call, &self.windows) };
        self.settle(outcome)
    }

    /// Makes all of `transfers` together. If `aside`, their streams go on without them until the result is finished.
    ///
    /// # Safety
    /// As for `Communicator::transfer`, and this rank has checked the transfers.
    #[inline]
    pub async unsafe fn transfer(
        &mut self,
        transfers: &[Transfer],
        aside: bool,
        pace: Pace<'_>,
    ) -> Result<Option<Rejoin>> {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match &mut self.backend {
                Backend::Host(host) => host.transfer(transfers, pace).await.map(|()| None),
                Backend::Gpu(gpu) => gpu.transfer(transfers, aside, pace).await,
            }
        };
        self.settle(outcome)
    }

    /// # Safety
    /// As for `Communicator::put`, and this rank has checked the put.
    pub unsafe fn put(&mut self, put: &Put) -> Result<()> {
        let destination = self.windows.destination(put)?;
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match &mut self.backend {
                Backend::Host(host) => {
                    host.put(put, destination);
                    Ok(())
                }
                Backend::Gpu(gpu) => gpu.put(put, destination),
            }
        };
        self.settle(outcome)
    }

    /// # Safety
    /// As for `Communicator::wait`, and this rank has checked the wait.
    pub unsafe fn wait(&mut self, wait: &Wait) -> Result<()> {
        let outcome = match &mut self.backend {
            Backend::Host(host) => host.wait(wait),
            // SAFETY: the caller's promise.
            Backend::Gpu(gpu) => unsafe { gpu.wait(wait) },
        };
        self.settle(outcome)
    }

    pub fn flush(&mut self) -> Result<()> {
        if let Backend::Gpu(gpu) = &self.backend {
            gpu.flush()?;
        }
        self.release_retired_windows()
    }

    /// The algorithm that a checked call would take, and the blocks in its kernel.
    pub fn route(&self, call: &Call) -> (Algorithm, usize) {
        match &self.backend {
            Backend::Host(host) => (host.algorithm(call, &self.windows), 0),
            Backend::Gpu(gpu) => gpu.route(call, &self.windows),
        }
    }

    pub fn reaches_peers(&self) -> bool {
        if let Backend::Gpu(gpu) = &self.backend { gpu.reaches_peers() } else { true }
    }

    /// A refusal leaves the communicator usable.
    pub fn check_window(&self, buffer: &Range<usize>) -> Result<()> {
        match &self.backend {
            Backend::Host(host) => host.check_window(buffer),
            Backend::Gpu(gpu) => gpu.check_window(buffer),
        }
    }

    pub fn map_window(&mut self, exchange: &mut impl Exchange, buffer: &Range<usize>, slot: usize) -> Result<Mapping> {
        match &mut self.backend {
            Backend::Host(host) => host.map_window(exchange, buffer),
            Backend::Gpu(gpu) => gpu.map_window(exchange, buffer, slot),
        }
    }

    /// Unmaps the windows that have been deregistered, unless queued calls may still use them.
    pub fn release_retired_windows(&mut self) -> Result<()> {
        for slot in self.windows.retired() {
            if let Backend::Gpu(gpu) = &self.backend {
                if !self.settle(gpu.is_idle())? {
                    break;
                }
                self.settle(gpu.forget_window(slot))?;
            }
            self.windows.remove(slot);
        }
        Ok(())
    }

    /// No rank may be in a call.
    pub fn suspend(&mut self) -> Result<()> {
        match &mut self.backend {
            Backend::Host(host) => host.suspend(),
            Backend::Gpu(gpu) => gpu.suspend(),
        }
    }

    pub fn resume(&mut self, exchange: &mut impl Exchange) -> Result<()> {
        if let Backend::Gpu(gpu) = &mut self.backend { gpu.resume(exchange) } else { Ok(()) }
    }

    pub fn memory(&self) -> MemoryStats {
        match &self.backend {
            Backend::Host(host) => host.memory(),
            Backend::Gpu(gpu) => gpu.memory(),
        }
    }

    #[inline]
    fn settle<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.roster.fail(error))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Backend::Gpu(gpu) = &mut self.backend {
            gpu.keep_until_idle(Box::new(std::mem::take(&mut self.windows)));
        }
    }
}
