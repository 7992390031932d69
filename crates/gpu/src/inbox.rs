//! The memory through which ranks talk: on the GPUs if all can really reach each other, and else in host memory.
//!
//! A rank's *inbox* holds what must last between calls: its control words, its rings and its mail. Its *scratch* holds
//! packets and staging buffers, and can be given back.

use std::sync::Arc;

use oxccl_core::{Exchange, MAX_LOCAL_RANKS, MemoryStats, Result, SMALL_SEND_BYTES, SMALL_SENDS};
use oxccl_node::SharedMemory;

use crate::driver::table::Address;
use crate::ipc::Part;
use crate::layout::{Control, Launch, PACKET_BYTES, RINGS_OFFSET};
use crate::memory::{Allocation, Registered};
use crate::shareable::AddressRange;
use crate::{Stream, Vendor};

/// Room for every rank's small sends.
pub const MAIL_BYTES: usize = MAX_LOCAL_RANKS * SMALL_SENDS * SMALL_SEND_BYTES;

/// One rank's share, in the order of the parts.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub rings: usize,
    /// For the packets of one call, from all sources. There are two such sets.
    packets: usize,
    /// For the copy engines, where kernels run other calls. Sharing would let the copies of an aborted rank, which
    /// cannot be stopped, spoil what a peer's kernel is still reading.
    copies: usize,
    staging: usize,
}

pub const ON_DEVICE: Sizes = Sizes { rings: 6 << 20, packets: 4 << 20, copies: 2 << 20, staging: 34 << 20 };
const ON_HOST: Sizes = Sizes { rings: MAIL_BYTES, packets: 512 << 10, copies: 1 << 20, staging: 6 << 20 };

impl Sizes {
    /// With at most `bytes` for packets, but a line for each rank. Staging gets the rest.
    pub fn with_packets(self, bytes: usize) -> Self {
        const UNIT: usize = MAX_LOCAL_RANKS * 8 * PACKET_BYTES;
        let packets = self.packets.min((bytes / UNIT).max(1) * UNIT);
        Self { packets, staging: self.staging + 2 * (self.packets - packets), ..self }
    }

    /// Whole lines of them.
    pub fn packets_per_source(self, size: usize) -> usize {
        self.packets / PACKET_BYTES / size / 8 * 8
    }

    pub fn mail_offset(self) -> usize {
        RINGS_OFFSET + self.rings
    }

    /// The offset and size of the scratch that the copy engines use, if they run all calls or only some.
    pub fn for_copies(self, all_calls: bool) -> (usize, usize) {
        if all_calls { (0, self.scratch()) } else { (2 * self.packets, self.copies) }
    }

    fn inbox(self) -> usize {
        self.mail_offset() + MAIL_BYTES
    }

    fn scratch(self) -> usize {
        2 * self.packets + self.copies + self.staging
    }

    /// Stamps every packet in the scratch at `address` as one of an earlier call.
    ///
    /// # Safety
    /// No peer writes to it yet.
    unsafe fn stamp_packets(self, stream: &Stream, address: Address, calls: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { stream.fill(address, 2 * self.packets, calls as u32) }
    }
}

#[derive(Debug)]
pub struct Inboxes {
    sizes: Sizes,
    memory: Memory,
}

#[derive(Debug)]
enum Memory {
    Device {
        inboxes: AddressRange,
        scratches: AddressRange,
    },
    /// On AMD's GPUs. Each part is an inbox and a scratch. The table has the addresses of the former, then the latter.
    Scattered {
        parts: Vec<Part>,
        table: Allocation,
    },
    /// And the number of ranks.
    Host(Registered, usize),
}

impl Inboxes {
    /// Collective. The inner error, which only some ranks may get, says why this GPU cannot map them all.
    /// `calls` is the number of the call before the first.
    pub fn on_devices(
        exchange: &mut impl Exchange,
        stream: &Stream,
        packet_bytes: usize,
        calls: u64,
    ) -> Result<Result<Self>> {
        let sizes = ON_DEVICE.with_packets(packet_bytes);
        // SAFETY: it is passed memory that only this rank has yet.
        let clear = |own| unsafe { stream.fill(own, size_of::<Control>(), 0) };
        if stream.gpu.vendor() == Vendor::Amd {
            // SAFETY: likewise.
            let prepare =
                |own| clear(own).and(unsafe { sizes.stamp_packets(stream, own + sizes.inbox() as u64, calls) });
            let parts = Part::of_all(exchange, stream.gpu, sizes.inbox() + sizes.scratch(), prepare)?;
            return Ok(parts.and_then(|parts| Self::scattered(sizes, parts, stream)));
        }
        let mut inboxes = AddressRange::reserve(stream.gpu, exchange.size() * sizes.inbox());
        let mut scratches = AddressRange::reserve(stream.gpu, exchange.size() * sizes.scratch());
        let first = populate(inboxes.as_mut().map_err(|error| error.clone()), exchange, sizes.inbox(), clear)?;
        let range = scratches.as_mut().map_err(|error| error.clone());
        let second = populate_scratches(range, exchange, stream, sizes, calls)?;
        let memory = first.and(second).and_then(|()| Ok(Memory::Device { inboxes: inboxes?, scratches: scratches? }));
        Ok(memory.map(|memory| Self { sizes, memory }))
    }

    fn scattered(sizes: Sizes, parts: Vec<Part>, stream: &Stream) -> Result<Self> {
        let at = |offset: usize| parts.iter().map(move |part| part.address() + offset as u64);
        let addresses = Vec::from_iter(at(0).chain(at(sizes.inbox())));
        let bytes = size_of_val(&*addresses);
        let table = Allocation::private(stream.gpu, bytes)?;
        // SAFETY: both have that size, and outlive the wait.
        unsafe { stream.gpu.copy(table.address, addresses.as_ptr() as Address, bytes, stream.as_raw())? };
        stream.synchronize().map(|()| Self { sizes, memory: Memory::Scattered { parts, table } })
    }

    /// Collective.
    pub fn on_host(exchange: &mut impl Exchange, stream: &Stream, packet_bytes: usize, calls: u64) -> Result<Self> {
        let (sizes, size) = (ON_HOST.with_packets(packet_bytes), exchange.size());
        let memory = SharedMemory::open(exchange, size * (sizes.inbox() + sizes.scratch()))?;
        let inboxes = Self { sizes, memory: Memory::Host(Registered::new(stream.gpu, Arc::new(memory))?, size) };
        // SAFETY: no rank's set-up has ended yet.
        unsafe { sizes.stamp_packets(stream, inboxes.scratch(exchange.rank()), calls) }.map(|()| inboxes)
    }

    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    pub fn are_on_devices(&self) -> bool {
        !matches!(self.memory, Memory::Host(..))
    }

    pub fn inbox(&self, rank: usize) -> Address {
        let offset = (rank * self.sizes.inbox()) as u64;
        match &self.memory {
            Memory::Device { inboxes, .. } => inboxes.address + offset,
            Memory::Scattered { parts, .. } => parts[rank].address(),
            Memory::Host(memory, _) => memory.address + offset,
        }
    }

    pub fn scratch(&self, rank: usize) -> Address {
        let offset = (rank * self.sizes.scratch()) as u64;
        match &self.memory {
            Memory::Device { scratches, .. } => scratches.address + offset,
            Memory::Scattered { .. } => self.inbox(rank) + self.sizes.inbox() as u64,
            Memory::Host(_, size) => self.inbox(*size) + offset,
        }
    }

    pub fn memory(&self) -> MemoryStats {
        let (inbox, scratch) = (self.sizes.inbox(), self.sizes.scratch());
        match self.memory {
            Memory::Device { .. } => MemoryStats::new(scratch, inbox),
            // It could not come back at the same addresses, which graphs hold.
            Memory::Scattered { .. } => MemoryStats::new(0, inbox + scratch),
            Memory::Host(..) => MemoryStats::default(),
        }
    }

    pub fn suspend(&mut self) {
        if let Memory::Device { scratches, .. } = &mut self.memory {
            scratches.unmap();
        }
    }

    /// Collective.
    pub fn resume(&mut self, exchange: &mut impl Exchange, stream: &Stream, calls: u64) -> Result<()> {
        let Memory::Device { scratches, .. } = &mut self.memory else { return Ok(()) };
        populate_scratches(Ok(scratches), exchange, stream, self.sizes, calls)?
    }

    /// `launch` with the fields that describe this memory.
    pub fn describe(&self, launch: Launch) -> Launch {
        let sizes = self.sizes;
        let [(inboxes, inbox_bytes), (scratches, scratch_bytes)] = match &self.memory {
            Memory::Scattered { parts, table } => {
                [0, parts.len()].map(|first| (table.address + (first * size_of::<Address>()) as u64, 0))
            }
            _ => [(self.inbox(0), sizes.inbox() as u32), (self.scratch(0), sizes.scratch() as u32)],
        };
        Launch {
            inboxes,
            scratches,
            inbox_bytes,
            scratch_bytes,
            // Whole cache lines, so that no line has two writers.
            packets_per_source: sizes.packets_per_source(launch.size as usize) as u32,
            staging_offset: (sizes.scratch() - sizes.staging) as u32,
            staging_half_bytes: (sizes.staging / 2) as u32,
            ..launch
        }
    }
}

fn populate_scratches(
    range: Result<&mut AddressRange>,
    exchange: &mut impl Exchange,
    stream: &Stream,
    sizes: Sizes,
    calls: u64,
) -> Result<Result<()>> {
    // SAFETY: `populate` passes memory that only this rank has yet.
    populate(range, exchange, sizes.scratch(), |own| unsafe { sizes.stamp_packets(stream, own, calls) })
}

/// Collective: gives `range` a part of `bytes` from each rank, which has first run `prepare` on its own.
/// The inner error is this rank's alone.
fn populate(
    mut range: Result<&mut AddressRange>,
    exchange: &mut impl Exchange,
    bytes: usize,
    prepare: impl FnOnce(Address) -> Result<()>,
) -> Result<Result<()>> {
    let rank = exchange.rank();
    let mut file = None;
    range = range.and_then(|range| {
        file = Some(range.create(rank * bytes, bytes)?.export()?);
        prepare(range.address + (rank * bytes) as u64).map(|()| range)
    });
    for owner in 0..exchange.size() {
        let (file, ours) = (file.take_if(|_| owner == rank), range.as_deref_mut().map_err(|error| error.clone()));
        range = AddressRange::share(ours, exchange, file, (owner * bytes, bytes))?.and(range);
    }
    Ok(range.map(drop))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_packets_leave_the_scratch_its_size_and_each_rank_a_line() {
        for sizes in [ON_DEVICE, ON_HOST] {
            let packets = |bytes| sizes.with_packets(bytes).packets;
            assert_eq!([packets(0), packets(20_000), packets(usize::MAX)], [8192, 16_384, sizes.packets]);
            assert_eq!(sizes.with_packets(20_000).scratch(), sizes.scratch());
        }
    }
}
