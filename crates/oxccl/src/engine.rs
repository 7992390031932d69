//! The back end of one rank, whichever it is. An error from it fails the communicator.

use std::ops::Range;
use std::sync::Arc;

use oxccl_cluster::{Cluster, InPlace};
use oxccl_core::{
    Algorithm, Call, Exchange, Mapping, MemoryStats, Put, Region, Result, Transfer, Wait, Window, Windows,
};
use oxccl_cpu::HostEngine;
use oxccl_gpu::device_api::Record;
use oxccl_gpu::{GpuEngine, Rejoin, Residence};
use oxccl_net::Watch;
use oxccl_node::{Lifeline, Pace, Roster, block_on};
use oxccl_watch::Lookout;

use crate::device_api::DeviceComm;
use crate::proxy::Proxy;
use crate::submit::Checked;
use crate::{Communicator, Device};

pub struct Engine {
    backend: Backend,
    /// That of a GPU rank in a cluster. It outlives the back end.
    proxy: Option<Proxy>,
    pub windows: Windows,
    pub device_comms: Vec<DeviceComm>,
    lookout: Arc<Lookout>,
}

enum Backend {
    Host(Box<HostEngine>),
    Gpu(Box<GpuEngine>),
    /// A rank on the CPU that has links to its peers.
    Cluster(Arc<Cluster>),
}

impl Engine {
    /// For ranks that are alike and share memory. Every rank calls this.
    pub fn on_host(
        exchange: &mut impl Exchange,
        comm: &Communicator,
        (roster, lifeline): (&Arc<Roster>, &Lifeline),
    ) -> Result<Self> {
        let first_count = comm.config.first_count;
        let backend = match comm.device() {
            Device::Cpu => Backend::Host(HostEngine::open(exchange, roster.clone(), first_count)?.into()),
            Device::Gpu(gpu) => {
                Backend::Gpu(GpuEngine::open(exchange, gpu, roster.clone(), lifeline, first_count)?.into())
            }
        };
        Ok(Self {
            backend,
            proxy: None,
            windows: Windows::default(),
            device_comms: Vec::new(),
            lookout: comm.lookout()?.clone(),
        })
    }

    /// For all others. Every rank calls this.
    pub fn in_cluster(cluster: &Arc<Cluster>, comm: &Communicator, watch: Watch) -> Result<Self> {
        let on_gpu = if cluster.directory().has_gpus() { Proxy::open(cluster, comm, watch)? } else { None };
        let (backend, proxy) = match on_gpu {
            Some((gpu, proxy)) => (Backend::Gpu(gpu.into()), Some(proxy)),
            None => (Backend::Cluster(cluster.clone()), None),
        };
        Ok(Self {
            backend,
            proxy,
            windows: Windows::default(),
            device_comms: Vec::new(),
            lookout: comm.lookout()?.clone(),
        })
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
                Backend::Cluster(cluster) => {
                    Box::pin(run_in_cluster(cluster, &self.lookout, call, pace)).await.map(|()| 1)
                }
                Backend::Gpu(gpu) if residence.blocks() => {
                    gpu.run_to_end(call, residence, windows, pace).await.map(|()| 1)
                }
                Backend::Gpu(gpu) => {
                    let queued = following.iter().take_while(|next| !next.residence.blocks());
                    gpu.queue(call, queued.map(|next| &next.call), windows, pace).await
                }
            }
        };
        self.conclude(made)
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn run_on_host(&mut self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match &mut self.backend {
                Backend::Host(host) => host.run_now(call, &self.windows),
                Backend::Cluster(cluster) => run_in_cluster_now(cluster, &self.lookout, call),
                Backend::Gpu(_) => unreachable!("the rank is on the host"),
            }
        };
        self.conclude(outcome)
    }

    /// [`Self::transfer`], for a rank that has the thread to itself. That future has room for every back end's.
    ///
    /// # Safety
    /// As for [`Self::transfer`].
    #[inline(always)]
    pub unsafe fn transfer_now(&mut self, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let Backend::Host(host) = &mut self.backend else { return self.transfer_elsewhere(transfers) };
            let outcome = block_on(host.transfer(transfers, Pace::Block));
            self.conclude(outcome)
        }
    }

    #[inline(never)]
    unsafe fn transfer_elsewhere(&mut self, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        block_on(unsafe { self.transfer(transfers, false, Pace::Block) }).map(drop)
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
                Backend::Cluster(cluster) => {
                    self.lookout.transfers(transfers);
                    self.lookout.recorder.time_the_end();
                    Transfer::copy_to_self(transfers, cluster.rank());
                    let mut buffers = InPlace(|message: usize| transfers[message].buffer.cast_const());
                    Box::pin(cluster.transfer(transfers, &mut buffers, pace)).await.map(|()| None)
                }
                Backend::Gpu(gpu) => gpu.transfer(transfers, aside, pace).await,
            }
        };
        self.conclude(outcome)
    }

    /// # Safety
    /// As for `Communicator::put`, and this rank has checked the put.
    pub unsafe fn put(&mut self, put: &Put) -> Result<()> {
        let destination = self.windows.destination(put)?;
        self.lookout.put(put);
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match &mut self.backend {
                Backend::Host(host) => {
                    host.put(put, destination);
                    Ok(())
                }
                Backend::Cluster(cluster) => block_on(cluster.put(put, &mut InPlace(|_| put.source), Pace::Block)),
                Backend::Gpu(gpu) => gpu.put(put, destination),
            }
        };
        self.conclude(outcome)
    }

    /// # Safety
    /// As for `Communicator::wait`, and this rank has checked the wait.
    pub unsafe fn wait(&mut self, wait: &Wait) -> Result<()> {
        self.lookout.wait(wait);
        let outcome = match &mut self.backend {
            Backend::Host(host) => host.wait(wait),
            Backend::Cluster(cluster) => block_on(cluster.wait(wait, Pace::Block)),
            // SAFETY: the caller's promise.
            Backend::Gpu(gpu) => unsafe { gpu.wait(wait) },
        };
        self.conclude(outcome)
    }

    pub fn flush(&mut self) -> Result<()> {
        if let Backend::Gpu(gpu) = &self.backend {
            self.settle(gpu.flush())?;
        }
        self.release_retired_windows()
    }

    /// The algorithm that a checked call would take, and the blocks in its kernel.
    pub fn route(&self, call: &Call) -> (Algorithm, usize) {
        match &self.backend {
            Backend::Host(host) => (host.algorithm(call, &self.windows), 0),
            Backend::Cluster(_) => (Algorithm::Planned, 0),
            Backend::Gpu(gpu) => gpu.route(call, &self.windows),
        }
    }

    /// The back end, if it is a GPU's, and its proxy.
    pub fn on_gpu(&mut self) -> Option<(&mut GpuEngine, Option<&mut Proxy>)> {
        if let Backend::Gpu(gpu) = &mut self.backend { Some((gpu, self.proxy.as_mut())) } else { None }
    }

    pub fn reaches_peers(&self) -> bool {
        if let Backend::Gpu(gpu) = &self.backend { self.proxy.is_some() || gpu.reaches_peers() } else { true }
    }

    /// A refusal leaves the communicator usable.
    pub fn check_window(&self, buffer: &Range<usize>) -> Result<()> {
        match &self.backend {
            Backend::Host(_) | Backend::Cluster(_) => oxccl_cpu::window_allocation(buffer).map(drop),
            Backend::Gpu(gpu) => gpu.check_window(buffer),
        }
    }

    pub fn map_window(
        &mut self,
        exchange: &mut impl Exchange,
        buffer: &Range<usize>,
        (slot, record): (usize, Option<Record>),
    ) -> Result<Mapping> {
        match &mut self.backend {
            Backend::Host(host) => host.map_window(exchange, buffer),
            Backend::Cluster(cluster) => {
                let allocation = oxccl_cpu::window_allocation(buffer)?;
                // SAFETY: the window holds the allocation, and drops it after the registration.
                unsafe { cluster.share_window(exchange, slot, &Region::host(buffer.clone()), Box::new(allocation)) }
            }
            Backend::Gpu(gpu) => match &mut self.proxy {
                Some(proxy) => proxy.map_window(gpu, exchange, buffer, (slot, record)),
                None => gpu.map_window(exchange, buffer, (slot, record)),
            },
        }
    }

    /// Hides a window from later calls, and unmaps it if none is queued. A proxy could go on writing it, or sending
    /// from its old pages, so one that has a proxy waits for that.
    pub fn retire_window(&mut self, window: Window) -> Result<()> {
        self.windows.retire(window)?;
        if self.proxy.is_some() { self.flush() } else { self.release_retired_windows() }
    }

    /// A meeting takes its turns among a proxy's collectives, so it must not overlap a replay.
    pub fn await_relayed_replays(&self) -> Result<()> {
        match (&self.backend, &self.proxy) {
            (Backend::Gpu(gpu), Some(_)) => self.settle(gpu.await_replays()),
            _ => Ok(()),
        }
    }

    /// Unmaps the windows that have been deregistered, unless queued calls may still use them.
    pub fn release_retired_windows(&mut self) -> Result<()> {
        for slot in self.windows.retired() {
            if let Backend::Gpu(gpu) = &mut self.backend {
                let forgotten = gpu.is_idle().and_then(|is_idle| is_idle.then(|| gpu.forget_window(slot)).transpose());
                if self.settle(forgotten)?.is_none() {
                    break;
                }
            }
            self.windows.remove(slot);
        }
        Ok(())
    }

    /// No rank may be in a call.
    pub fn suspend(&mut self) -> Result<()> {
        match &mut self.backend {
            Backend::Host(host) => host.suspend(),
            Backend::Cluster(cluster) => cluster.suspend(),
            Backend::Gpu(gpu) => gpu.suspend().and_then(|()| self.proxy.as_ref().map_or(Ok(()), Proxy::suspend)),
        }
    }

    pub fn resume(&mut self, exchange: &mut impl Exchange) -> Result<()> {
        match (&mut self.backend, &mut self.proxy) {
            (Backend::Gpu(gpu), Some(proxy)) => proxy.resume(gpu),
            (Backend::Gpu(gpu), None) => gpu.resume(exchange),
            _ => Ok(()),
        }
    }

    pub fn staging_cause(&self) -> Option<oxccl_core::Error> {
        if let Backend::Gpu(gpu) = &self.backend { gpu.staging_cause() } else { None }
    }

    pub fn memory(&self) -> MemoryStats {
        match &self.backend {
            Backend::Host(host) => host.memory(),
            Backend::Cluster(cluster) => cluster.memory(),
            Backend::Gpu(gpu) => gpu.memory(),
        }
    }

    #[inline]
    fn settle<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.lookout.health.fail(error))
    }

    /// Ends the calls that the lookout was last told of.
    #[inline(always)]
    fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        self.settle(outcome).inspect(|_| self.lookout.end())
    }
}

/// # Safety
/// As for [`Engine::run`].
async unsafe fn run_in_cluster(cluster: &Cluster, lookout: &Lookout, call: &Call, pace: Pace<'_>) -> Result<()> {
    lookout.collective(call, false);
    lookout.recorder.time_the_end();
    // SAFETY: the caller's promise.
    unsafe { cluster.run(call, pace) }.await
}

/// Apart, so that the future's size costs the calls of one host nothing.
///
/// # Safety
/// As for [`Engine::run`].
#[inline(never)]
unsafe fn run_in_cluster_now(cluster: &Cluster, lookout: &Lookout, call: &Call) -> Result<()> {
    // SAFETY: the caller's promise.
    block_on(unsafe { run_in_cluster(cluster, lookout, call, Pace::Block) })
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Backend::Gpu(gpu) = &mut self.backend {
            if !self.device_comms.is_empty() {
                gpu.await_last_kernels();
                self.device_comms.clear();
            }
            self.proxy.iter().for_each(Proxy::await_silence);
            gpu.keep_until_idle(Box::new(std::mem::take(&mut self.windows)));
        }
    }
}
