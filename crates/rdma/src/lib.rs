//! The transport over RDMA verbs. `docs/rdma.md` describes its protocol.
//!
//! From the top: a `channel` has a `sender` and a `receiver`, which exchange `record`s and start `job`s. Its `rails`
//! carry the records as one `stream`, give the jobs to `lane`s as the `scheduler` says, and outlast the loss of a port.

mod buffer;
mod channel;
mod connect;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod gid;
mod job;
mod lane;
mod place;
mod ports;
mod rails;
mod receiver;
mod record;
mod registry;
mod scheduler;
mod sender;
mod stream;
#[cfg(test)]
mod tests;
mod verbs;

use std::sync::Arc;
use std::time::Duration;

use oxccl_core::settings::RdmaSettings;
use oxccl_core::{Region, Result, Settings, ensure, error};
use oxccl_transport::{Channel, Registration, Transport, Wire};

use crate::buffer::Buffer;
use crate::channel::RdmaChannel;
use crate::place::MAX_SEGMENTS;
use crate::ports::Port;
use crate::registry::Registry;
use crate::verbs::Verbs;

/// Opens the NICs that the settings allow, of which it takes those that come first in `nearest`, a list of groups of
/// equally near devices. `Unsupported` says why this machine has none to use.
pub fn open(settings: &Settings, nearest: &[Vec<String>]) -> Result<Arc<dyn Transport>> {
    ensure!(!settings.rdma.is_disabled, Unsupported, "NCCL_IB_DISABLE is set");
    Ok(Arc::new(Rdma::open(Verbs::get()?, settings, nearest)?))
}

/// Enough for a dozen staged links, and more than the usual limit of 8 MiB, under which a job would fail halfway.
const LEAST_PINNED: usize = 16 << 20;

/// A rank's ports.
struct Rdma {
    ports: Vec<Port>,
    /// Has each port's device, in the same order.
    registry: Arc<Registry>,
    settings: RdmaSettings,
    is_cast: bool,
    /// How long a NIC may leave a request unfinished before its port counts as lost.
    deadline: Duration,
}

impl Rdma {
    fn open(verbs: &'static Verbs, settings: &Settings, nearest: &[Vec<String>]) -> Result<Self> {
        let (devices, ports) = ports::choose(verbs, &settings.rdma, nearest)?.into_iter().unzip();
        let registry = Registry::shared(devices, settings.rdma.relaxes_ordering);
        // Containers often may pin next to nothing. Now another network can still be chosen.
        Buffer::new(&registry, LEAST_PINNED).map_err(|cause| error!(Unsupported, "{cause}"))?;
        let is_cast = settings.net.as_ref().is_some_and(|net| net.eq_ignore_ascii_case("IB-CAST"));
        Ok(Self { ports, registry, settings: settings.rdma.clone(), is_cast, deadline: deadline(settings) })
    }
}

impl Transport for Rdma {
    fn describe(&self) -> String {
        let ports: Vec<_> = self.ports.iter().map(|port| port.name.as_str()).collect();
        format!("{} ({})", if self.is_cast { "IB-CAST" } else { "IB" }, ports.join(", "))
    }

    fn megabytes_per_s(&self) -> Option<u32> {
        self.ports.iter().map(|port| port.megabytes_per_s).sum()
    }

    fn connect(&self, wire: &mut dyn Wire) -> Result<Box<dyn Channel>> {
        let (rails, max_segments) = connect::connect(self, wire)?;
        Ok(Box::new(RdmaChannel::new(rails, &self.registry, max_segments, self.settings.flushes)))
    }

    unsafe fn register(&self, region: &Region) -> Result<Registration> {
        let (count, settings) = (region.segments.len(), &self.settings);
        let is_allowed = !region.is_on_device || settings.uses_gpu_direct;
        ensure!(is_allowed, InvalidUsage, "NCCL_NET_GDR_LEVEL keeps NICs from GPU memory");
        let spans = format_args!("the buffer lies in {count} allocations");
        ensure!(count == 1 || settings.is_multi_segment, InvalidUsage, "{spans}, and NCCL_MULTI_SEGMENT_REGISTER is 0");
        ensure!(count <= MAX_SEGMENTS, InvalidUsage, "{spans}, and RDMA takes at most {MAX_SEGMENTS}");
        self.registry.register(region, settings.uses_dma_buf)
    }
}

/// The time that the NIC's own tries should take. Some never give up.
fn deadline(settings: &Settings) -> Duration {
    let RdmaSettings { timeout, retries, .. } = settings.rdma;
    let tries = Duration::from_nanos(4096 << timeout) * (u32::from(retries) + 1);
    if timeout == 0 { settings.socket.silence_timeout } else { tries.max(Duration::from_secs(1)) }
}
