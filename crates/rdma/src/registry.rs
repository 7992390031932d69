//! The cache of registrations.
//!
//! An entry lasts exactly as long as someone holds a [`Registration`] for it, and answers only for the addresses that
//! were asked for. So none outlives its memory, and no allocator needs watching.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::process;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockWriteGuard, Weak};

use oxccl_core::{Region, Result, Segment, ensure, error, log};
use oxccl_transport::{Memory, Registration};

use crate::place::{Place, Span};
use crate::verbs::{Device, MemoryRegion, refusal};

/// Whether it is on a GPU, its start and its end.
type Extent = (bool, usize, usize);

/// What is registered with some NICs. The communicators of a process that use the same ones share it.
pub struct Registry {
    /// One for each port.
    pub devices: Vec<Arc<Device>>,
    is_relaxed: bool,
    entries: RwLock<BTreeMap<Extent, Entry>>,
}

struct Entry {
    spans: Arc<[Span]>,
    holders: usize,
}

/// What is behind a [`Registration`].
struct Hold(Arc<Registry>, Extent);

impl Registry {
    pub fn shared(devices: Vec<Arc<Device>>, is_relaxed: bool) -> Arc<Self> {
        /// Each with the process that made it, since a forked child cannot use its parent's devices.
        static ALL: Mutex<Vec<(u32, Weak<Registry>)>> = Mutex::new(Vec::new());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(maker, registry)| *maker == process::id() && registry.strong_count() > 0);
        let mut open = all.iter().filter_map(|(_, registry)| registry.upgrade());
        open.find(|other| other.devices == devices && other.is_relaxed == is_relaxed).unwrap_or_else(|| {
            let new = Arc::new(Self { devices, is_relaxed, entries: RwLock::default() });
            all.push((process::id(), Arc::downgrade(&new)));
            new
        })
    }

    pub fn register(self: &Arc<Self>, region: &Region, uses_dma_buf: bool) -> Result<Registration> {
        let range = region.range();
        if range.is_empty() {
            return Ok(Arc::new(()));
        }
        let has_gap = region.segments.windows(2).any(|pair| pair[0].range.end != pair[1].range.start);
        ensure!(!has_gap, InvalidUsage, "the segments from {:#x} on are not consecutive", range.start);
        let memory = Memory { address: range.start, len: range.len(), is_on_device: region.is_on_device };
        let spans = match self.find(memory) {
            Some(place) => place.touched(memory.len).into(),
            None => {
                let spans = region.segments.iter().map(|segment| self.pin(segment, uses_dma_buf, self.is_relaxed));
                let spans: Arc<[Span]> = spans.collect::<Result<_>>()?;
                let (count, ports) = (spans.len(), self.devices.len());
                log!(
                    Reg,
                    "IB: registered {} bytes at {:#x}: {count} segments on {ports} ports",
                    memory.len,
                    range.start
                );
                spans
            }
        };
        let extent = (region.is_on_device, range.start, range.end);
        self.write().entry(extent).or_insert(Entry { spans, holders: 0 }).holders += 1;
        Ok(Arc::new(Hold(self.clone(), extent)))
    }

    /// Where `memory` is, if one registration holds all of it.
    pub fn find(&self, Memory { address, len, is_on_device }: Memory) -> Option<Place> {
        let entries = self.entries.read().unwrap_or_else(PoisonError::into_inner);
        let mut before = entries.range((is_on_device, 0, 0)..=(is_on_device, address, usize::MAX));
        let (_, entry) = before.rfind(|((_, _, end), _)| address + len <= *end)?;
        Some(Place { address: address as u64, spans: entry.spans.clone() })
    }

    /// The place of a message's memory, or `None` if it is empty or is to be staged.
    pub fn find_for_message(&self, memory: Memory) -> Result<Option<Place>> {
        if memory.len == 0 {
            return Ok(None);
        }
        let place = self.find(memory);
        ensure!(place.is_some() || !memory.is_on_device, Internal, "GPU memory was given to RDMA unregistered");
        Ok(place)
    }

    /// Registers `segment` with every port, past the cache.
    pub fn pin(&self, segment: &Segment, uses_dma_buf: bool, is_relaxed: bool) -> Result<Span> {
        let range = &segment.range;
        let dma_buf = segment.dma_buf.as_ref().filter(|_| uses_dma_buf).map(|(fd, offset)| (fd.as_fd(), *offset));
        let pin = |device: &Arc<Device>| -> Result<MemoryRegion> {
            let first_try = match dma_buf.map(|dma_buf| device.register_dma_buf(range, dma_buf, is_relaxed)) {
                Some(Ok(region)) => return Ok(region),
                Some(Err(cause)) => format!("as a dma-buf, {}; by address, ", refusal(&cause)),
                None => String::new(),
            };
            device.register(range, is_relaxed).map_err(|cause| {
                let what = format!("{} bytes at {:#x}", range.len(), range.start);
                error!(InvalidUsage, "{} cannot register {what}: {first_try}{}", device.name, refusal(&cause))
            })
        };
        Ok(Span::new(range.end, self.devices.iter().map(pin).collect::<Result<_>>()?))
    }

    fn write(&self) -> RwLockWriteGuard<'_, BTreeMap<Extent, Entry>> {
        self.entries.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Self(registry, extent) = self;
        let mut entries = registry.write();
        let entry = entries.get_mut(extent).expect("a held entry stays");
        entry.holders -= 1;
        let last = if entry.holders == 0 { entries.remove(extent) } else { None };
        // Unpinning is slow, and channels wait for the lock.
        drop(entries);
        drop(last);
    }
}
