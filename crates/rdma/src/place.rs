//! Registered memory, ours or a peer's, as requests name it.

use std::sync::Arc;

use oxccl_core::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::ports::MAX_PORTS;
use crate::verbs::MemoryRegion;

/// The most allocations behind one region.
pub const MAX_SEGMENTS: usize = 1024;

/// A key for each port of the memory's owner.
pub type Keys = [u32; MAX_PORTS];

/// One registered segment. It starts where the one before it ends.
#[derive(Clone, Default)]
pub struct Span {
    pub end: u64,
    pub lkeys: Keys,
    pub rkeys: Keys,
    /// Keeps our own memory registered.
    _regions: Option<Arc<[MemoryRegion]>>,
}

impl Span {
    /// `regions` has one for each port.
    pub fn new(end: usize, regions: Vec<MemoryRegion>) -> Self {
        let (mut lkeys, mut rkeys) = (Keys::default(), Keys::default());
        regions.iter().enumerate().for_each(|(port, region)| (lkeys[port], rkeys[port]) = region.keys());
        Self { end: end as u64, lkeys, rkeys, _regions: Some(regions.into()) }
    }
}

/// An address, with the segments from there on.
#[derive(Clone)]
pub struct Place {
    pub address: u64,
    pub spans: Arc<[Span]>,
}

/// A [`Place`] as it is sent. It has only the segments that one message touches, so no end keeps a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directions {
    pub address: u64,
    /// Each one's end and remote keys.
    pub segments: Vec<(u64, Keys)>,
}

impl Place {
    /// Checks that a peer's directions lead to `len` bytes in at most `max_segments`.
    pub fn of_peer(Directions { address, segments }: Directions, len: usize, max_segments: usize) -> Result<Self> {
        let count = segments.len();
        ensure!(count <= max_segments, Remote, "the peer offered {count} segments, where {max_segments} were agreed");
        let end = segments.iter().try_fold(address, |start, &(end, _)| (start < end).then_some(end));
        let is_covered = count > 0 && end.is_some_and(|end| end - address >= len as u64);
        ensure!(is_covered, Remote, "the peer's segments do not hold the {len} bytes that it offered");
        let spans = segments.into_iter().map(|(end, rkeys)| Span { end, rkeys, ..Span::default() });
        Ok(Self { address, spans: spans.collect() })
    }

    pub fn directions(&self, len: usize) -> Directions {
        let segments = self.touched(len).iter().map(|span| (span.end, span.rkeys)).collect();
        Directions { address: self.address, segments }
    }

    pub fn at(&self, offset: usize) -> Self {
        Self { address: self.address + offset as u64, spans: self.spans.clone() }
    }

    /// The segments of the first `len` bytes, of which there is at least one.
    pub fn touched(&self, len: usize) -> &[Span] {
        &self.spans[self.index(0)..=self.index(len - 1)]
    }

    /// The address of the byte at `offset`, its segment, and the bytes from there to that segment's end.
    pub fn locate(&self, offset: usize) -> (u64, &Span, usize) {
        let (address, span) = (self.address + offset as u64, &self.spans[self.index(offset)]);
        (address, span, (span.end - address) as usize)
    }

    fn index(&self, offset: usize) -> usize {
        self.spans.partition_point(|span| span.end <= self.address + offset as u64)
    }
}
