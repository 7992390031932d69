//! The inboxes: on the GPUs if all can really reach each other, and else in host memory.

use std::sync::Arc;

use oxccl_core::{Exchange, Result};
use oxccl_node::SharedMemory;

use crate::driver::table::Address;
use crate::layout::{Launch, PACKET_BYTES, PACKETS_OFFSET};
use crate::memory::{PeerRange, Registered};
use crate::{Gpu, Stream};

/// The sizes of one inbox.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    total: usize,
    /// For the packets of one call, from all sources.
    packets: usize,
}

const ON_DEVICE: Sizes = Sizes { total: 54 << 20, packets: 4 << 20 };
const ON_HOST: Sizes = Sizes { total: 14 << 20, packets: 512 << 10 };

impl Sizes {
    fn staging_offset(self) -> usize {
        PACKETS_OFFSET + 2 * self.packets
    }
}

#[derive(Debug)]
pub enum Inboxes {
    Device(PeerRange),
    Host(Registered),
}

impl Inboxes {
    /// Collective. The inner error, which only some ranks may get, says why this GPU cannot map them all.
    pub fn on_devices(exchange: &mut impl Exchange, stream: &Stream) -> Result<Result<Self>> {
        let (gpu, rank, size) = (stream.gpu, exchange.rank(), exchange.size());
        let own = PeerRange::reserve(gpu, size, ON_DEVICE.total).and_then(|mut range| {
            let file = range.create(rank)?;
            let start = range.address + (rank * ON_DEVICE.total) as u64;
            // SAFETY: the stream is alive, and the range has just been mapped.
            unsafe { stream.fill(start, ON_DEVICE.staging_offset(), 0) }.map(|()| (range, file))
        });
        let (mut range, mut file) = match own {
            Ok((range, file)) => (Ok(range), Some(file)),
            Err(error) => (Err(error), None),
        };
        // One file at a time: 64 threads that each held 64 would pass the usual limit on descriptors.
        for owner in 0..size {
            let (_, theirs) = exchange.exchange(Vec::new(), file.take_if(|_| owner == rank))?;
            if let Some(theirs) = theirs.filter(|_| owner != rank) {
                range = range.and_then(|mut range| range.import(owner, &theirs).map(|()| range));
            }
        }
        Ok(range.map(Self::Device))
    }

    /// Collective.
    pub fn on_host(exchange: &mut impl Exchange, gpu: Gpu) -> Result<Self> {
        let memory = SharedMemory::open(exchange, exchange.size() * ON_HOST.total)?;
        Registered::new(gpu, Arc::new(memory)).map(Self::Host)
    }

    /// `launch` with the fields that describe the inboxes.
    pub fn describe(&self, launch: Launch) -> Launch {
        let (inboxes, sizes): (Address, _) = match self {
            Self::Device(range) => (range.address, ON_DEVICE),
            Self::Host(memory) => (memory.address, ON_HOST),
        };
        Launch {
            inboxes,
            inbox_bytes: sizes.total as u32,
            // Whole cache lines, so that no line has two writers.
            packets_per_source: (sizes.packets / PACKET_BYTES / launch.size as usize / 8 * 8) as u32,
            staging_offset: sizes.staging_offset() as u32,
            staging_half_bytes: ((sizes.total - sizes.staging_offset()) / 2) as u32,
            ..launch
        }
    }
}
