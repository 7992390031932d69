//! Mapping windows in the back end, and unmapping them once no call can use them.

use std::ops::Range;

use oxccl_core::{Exchange, Mapping, Region, Result, Window};
use oxccl_gpu::device_api::Record;

use super::{Backend, Engine};

impl Engine {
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
}
