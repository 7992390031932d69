//! The back end of one rank, whichever it is. An error from it fails the communicator.

mod calls;
mod windows;

use std::sync::Arc;

use oxccl_cluster::Cluster;
use oxccl_core::{Algorithm, Call, Exchange, MemoryStats, Result, Windows};
use oxccl_cpu::HostEngine;
use oxccl_gpu::GpuEngine;
use oxccl_net::Watch;
use oxccl_node::{Lifeline, Roster};
use oxccl_watch::Lookout;

use crate::device_api::DeviceComm;
use crate::proxy::Proxy;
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
        Self::new(backend, None, comm)
    }

    /// For all others. Every rank calls this.
    pub fn in_cluster(cluster: &Arc<Cluster>, comm: &Communicator, watch: Watch) -> Result<Self> {
        let on_gpu = if cluster.directory().has_gpus() { Proxy::open(cluster, comm, watch)? } else { None };
        match on_gpu {
            Some((gpu, proxy)) => Self::new(Backend::Gpu(gpu.into()), Some(proxy), comm),
            None => Self::new(Backend::Cluster(cluster.clone()), None, comm),
        }
    }

    fn new(backend: Backend, proxy: Option<Proxy>, comm: &Communicator) -> Result<Self> {
        let (windows, device_comms) = Default::default();
        Ok(Self { backend, proxy, windows, device_comms, lookout: comm.lookout()?.clone() })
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

    /// A meeting takes its turns among a proxy's collectives, so it must not overlap a replay.
    pub fn await_relayed_replays(&self) -> Result<()> {
        match (&self.backend, &self.proxy) {
            (Backend::Gpu(gpu), Some(_)) => self.settle(gpu.await_replays()),
            _ => Ok(()),
        }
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
