//! The memory through which ranks talk: on the GPUs if all can really reach each other, and else in host memory.
//!
//! A rank's *inbox* holds what must last between calls: its control words, its rings and its mail. Its *scratch* holds
//! packets and staging buffers, and can be given back.

use std::sync::Arc;

use oxccl_core::{Exchange, MAX_LOCAL_RANKS, MemoryStats, Result, SMALL_SEND_BYTES, SMALL_SENDS};
use oxccl_node::SharedMemory;

use crate::Stream;
use crate::driver::table::Address;
use crate::layout::{Control, Launch, PACKET_BYTES, RINGS_OFFSET};
use crate::memory::Registered;
use crate::shareable::AddressRange;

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

const ON_DEVICE: Sizes = Sizes { rings: 6 << 20, packets: 4 << 20, copies: 2 << 20, staging: 34 << 20 };
const ON_HOST: Sizes = Sizes { rings: MAIL_BYTES, packets: 512 << 10, copies: 1 << 20, staging: 6 << 20 };

impl Sizes {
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
pub enum Inboxes {
    Device { inboxes: AddressRange, scratches: AddressRange },
    Host(Registered, usize),
}

impl Inboxes {
    /// Collective. The inner error, which only some ranks may get, says why this GPU cannot map them all.
    /// `calls` is the number of the call before the first.
    pub fn on_devices(exchange: &mut impl Exchange, stream: &Stream, calls: u64) -> Result<Result<Self>> {
        let mut inboxes = AddressRange::reserve(stream.gpu, exchange.size() * ON_DEVICE.inbox());
        let mut scratches = AddressRange::reserve(stream.gpu, exchange.size() * ON_DEVICE.scratch());
        // SAFETY: `populate` passes memory that only this rank has yet.
        let clear = |own| unsafe { stream.fill(own, size_of::<Control>(), 0) };
        let first = populate(inboxes.as_mut().map_err(|error| error.clone()), exchange, ON_DEVICE.inbox(), clear)?;
        let second = populate_scratches(scratches.as_mut().map_err(|error| error.clone()), exchange, stream, calls)?;
        Ok(first.and(second).and_then(|()| Ok(Self::Device { inboxes: inboxes?, scratches: scratches? })))
    }

    /// Collective.
    pub fn on_host(exchange: &mut impl Exchange, stream: &Stream, calls: u64) -> Result<Self> {
        let (rank, size) = (exchange.rank(), exchange.size());
        let memory = SharedMemory::open(exchange, size * (ON_HOST.inbox() + ON_HOST.scratch()))?;
        let memory = Registered::new(stream.gpu, Arc::new(memory))?;
        let own = memory.address + (size * ON_HOST.inbox() + rank * ON_HOST.scratch()) as u64;
        // SAFETY: no rank's set-up has ended yet.
        unsafe { ON_HOST.stamp_packets(stream, own, calls) }.map(|()| Self::Host(memory, size))
    }

    pub fn sizes(&self) -> Sizes {
        if self.are_on_devices() { ON_DEVICE } else { ON_HOST }
    }

    pub fn are_on_devices(&self) -> bool {
        matches!(self, Self::Device { .. })
    }

    pub fn memory(&self) -> MemoryStats {
        if self.are_on_devices() {
            MemoryStats::new(ON_DEVICE.scratch(), ON_DEVICE.inbox())
        } else {
            MemoryStats::default()
        }
    }

    pub fn suspend(&mut self) {
        if let Self::Device { scratches, .. } = self {
            scratches.unmap();
        }
    }

    /// Collective.
    pub fn resume(&mut self, exchange: &mut impl Exchange, stream: &Stream, calls: u64) -> Result<()> {
        let Self::Device { scratches, .. } = self else { return Ok(()) };
        populate_scratches(Ok(scratches), exchange, stream, calls)?
    }

    /// `launch` with the fields that describe this memory.
    pub fn describe(&self, launch: Launch) -> Launch {
        let sizes = self.sizes();
        let (inboxes, scratches) = match self {
            Self::Device { inboxes, scratches } => (inboxes.address, scratches.address),
            Self::Host(memory, size) => (memory.address, memory.address + (size * sizes.inbox()) as u64),
        };
        Launch {
            inboxes,
            scratches,
            inbox_bytes: sizes.inbox() as u32,
            scratch_bytes: sizes.scratch() as u32,
            // Whole cache lines, so that no line has two writers.
            packets_per_source: (sizes.packets / PACKET_BYTES / launch.size as usize / 8 * 8) as u32,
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
    calls: u64,
) -> Result<Result<()>> {
    // SAFETY: `populate` passes memory that only this rank has yet.
    populate(range, exchange, ON_DEVICE.scratch(), |own| unsafe { ON_DEVICE.stamp_packets(stream, own, calls) })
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
