//! The regions that may be used with no copy.
//!
//! A plugin registers memory with one connection, so each segment is *pinned* on a connection when that first uses it.
//! All its pins go with the region, at once: a plugin's cache knows memory by its address, and would otherwise take new
//! memory at the same address for the old.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use oxccl_core::{Region, Result, Segment, refused};
use oxccl_transport::{Memory, Registration};

use crate::abi::Opaque;
use crate::connection::{Connection, Unpinner};
use crate::lock;

#[derive(Default)]
pub struct Registry(Mutex<Vec<Entry>>);

type Entry = (Range<usize>, Weak<Arc<Registered>>);

/// A region. The registration holds it, and so does each message that uses it.
pub struct Registered {
    id: u64,
    segments: Vec<Segment>,
    is_on_device: bool,
    users: Mutex<Vec<Unpinner>>,
}

/// The handle for a message's bytes up to `end`, from the end of the span before.
#[derive(Clone, Copy)]
pub struct Span {
    pub end: usize,
    pub handle: Opaque,
}

impl Registry {
    /// The region is found until the registration is dropped, even if a message holds it for longer.
    pub fn add(&self, range: Range<usize>, region: Registered) -> Registration {
        let (registration, mut regions) = (Arc::new(Arc::new(region)), lock(&self.0));
        regions.retain(|(_, known)| known.strong_count() > 0);
        regions.insert(0, (range, Arc::downgrade(&registration)));
        regions.sort_by_key(|(range, _)| range.len());
        registration
    }

    /// The smallest region that holds all of `memory`.
    pub fn find(&self, memory: Memory) -> Option<Arc<Registered>> {
        let holds = |range: &Range<usize>| range.start <= memory.address && memory.address + memory.len <= range.end;
        let found = lock(&self.0).iter().filter(|(range, _)| holds(range)).find_map(|(_, region)| region.upgrade());
        found.as_deref().cloned()
    }
}

impl Registered {
    /// A copy of `region`, with no segment longer than `max_bytes`.
    pub fn new(region: &Region, max_bytes: usize) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let mut segments = Vec::new();
        for Segment { range, dma_buf } in &region.segments {
            for skipped in (0..range.len().max(1)).step_by(max_bytes) {
                let dma_buf =
                    dma_buf.as_ref().map(|(file, at)| file.try_clone().map(|file| (file, at + skipped as u64)));
                let (start, len) = (range.start + skipped, max_bytes.min(range.len() - skipped));
                let dma_buf = dma_buf.transpose().map_err(refused("keep a dma-buf"))?;
                segments.push(Segment { range: start..start + len, dma_buf });
            }
        }
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self { id, segments, is_on_device: region.is_on_device, users: Mutex::default() })
    }

    /// Pins the segments that `memory` touches, which lies within the region.
    pub fn pin(&self, connection: &Connection, memory: Memory) -> Result<Vec<Span>> {
        let (start, end) = (memory.address, memory.address + memory.len);
        let first = self.segments.partition_point(|segment| segment.range.end <= start);
        let touched = (first..).zip(&self.segments[first..]).take_while(|(_, segment)| segment.range.start < end);
        let span = |(index, segment): (usize, &Segment)| {
            let id = (self.id, index);
            let handle = connection.handle(id).map_or_else(|| self.pin_segment(connection, index), Ok)?;
            Ok(Span { end: segment.range.end.min(end) - start, handle })
        };
        touched.map(span).collect()
    }

    fn pin_segment(&self, connection: &Connection, index: usize) -> Result<Opaque> {
        let mut users = lock(&self.users);
        if !users.iter().any(|user| user.is_for(connection)) {
            users.push(connection.unpinner());
        }
        // SAFETY: the region is allocated while `self` lives, and it unpins itself when it is dropped.
        unsafe { connection.pin((self.id, index), &self.segments[index], self.is_on_device) }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&self.users).iter().for_each(|user| user.unpin(self.id));
    }
}
