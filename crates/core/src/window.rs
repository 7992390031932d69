//! Windows: one buffer on each rank, which all ranks map.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Call, Collective, Put, Result, ensure, error};

/// The most windows that a communicator has at once.
pub const MAX_WINDOWS: usize = 1024;

/// Names a registered window on one rank. It lasts until it is deregistered or its communicator ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    slot: usize,
    /// No two windows of a process share one, so a stale or foreign handle is an error.
    serial: u64,
}

impl Window {
    /// For a kernel to carry.
    #[doc(hidden)]
    pub fn to_words(self) -> [u64; 2] {
        [self.slot as u64, self.serial]
    }

    #[doc(hidden)]
    pub fn from_words([slot, serial]: [u64; 2]) -> Self {
        Self { slot: slot as usize, serial }
    }

    /// The number that it has on every rank.
    #[doc(hidden)]
    pub fn slot(self) -> usize {
        self.slot
    }
}

/// A window's buffers, as one rank has mapped them.
pub struct Mapping {
    /// The addresses of each rank's buffer. Empty if the ranks cannot reach each other's memory.
    pub views: Vec<Range<usize>>,
    /// Keeps those addresses valid.
    pub owner: Box<dyn Any + Send>,
}

/// A spot in one rank's windows, in a form that means the same to its peers. Zero is none. Below 2^56.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Place(pub u64);

impl Place {
    /// The low bits are the offset in the rank's buffer, and the others the window's slot plus one.
    pub const OFFSET_BITS: u32 = 44;

    /// The spot `offset` bytes into `window`, if any window can be that long.
    pub fn new(window: Window, offset: usize) -> Option<Self> {
        (offset >> Self::OFFSET_BITS == 0).then_some(Self(((window.slot + 1) << Self::OFFSET_BITS | offset) as u64))
    }

    /// Whether it is in a window.
    #[inline]
    pub fn exists(self) -> bool {
        self.0 != 0
    }

    fn slot_and_offset(self) -> (usize, usize) {
        ((self.0 >> Self::OFFSET_BITS).wrapping_sub(1) as usize, (self.0 % (1 << Self::OFFSET_BITS)) as usize)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (slot, offset) = self.slot_and_offset();
        write!(f, "offset {offset} of window {slot}")
    }
}

/// Where the buffers of one rank's call are, if it uses them and they lie in symmetric windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Places {
    /// The input.
    pub send: Place,
    /// The output.
    pub recv: Place,
}

impl Places {
    /// Whether this rank can do `collective` without staging. Only buffers that every rank uses count, so ranks that
    /// treat those alike give the same answer.
    #[inline]
    pub fn allow_direct(self, collective: Collective) -> bool {
        use Collective::*;
        match collective {
            AllReduce => self.send.exists() && self.recv.exists(),
            ReduceScatter | Reduce | AllToAll | Gather => self.send.exists(),
            AllGather | Broadcast | Scatter => self.recv.exists(),
            Barrier => false,
        }
    }
}

/// The serial of a window that has been deregistered, which no handle has.
const RETIRED: u64 = 0;

struct Entry {
    serial: u64,
    /// The buffer, at the addresses that the user knows.
    own: Range<usize>,
    symmetric: bool,
    mapping: Mapping,
}

/// One rank's windows. A window has the same slot on every rank.
#[derive(Default)]
pub struct Windows {
    entries: BTreeMap<usize, Entry>,
    has_had_any: bool,
}

impl Windows {
    /// Whether one has ever been registered. Unlike their present number, all ranks agree on this at every call.
    #[inline]
    pub fn has_had_any(&self) -> bool {
        self.has_had_any
    }

    /// The slots that are taken on this rank.
    pub fn slots(&self) -> Vec<usize> {
        self.entries.keys().copied().collect()
    }

    /// Adds a window in a free slot. Collectives use it only if it is `symmetric`.
    pub fn insert(&mut self, slot: usize, own: Range<usize>, symmetric: bool, mapping: Mapping) -> Window {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        self.has_had_any = true;
        self.entries.insert(slot, Entry { serial, own, symmetric: symmetric && !mapping.views.is_empty(), mapping });
        Window { slot, serial }
    }

    /// Hides a window from later calls. It keeps its slot and its mapping, for those that are queued.
    pub fn retire(&mut self, window: Window) -> Result<()> {
        self.entry(window)?;
        self.entries.entry(window.slot).and_modify(|entry| (entry.serial, entry.symmetric) = (RETIRED, false));
        Ok(())
    }

    /// The slots of the retired windows.
    pub fn retired(&self) -> Vec<usize> {
        self.entries.iter().filter(|(_, entry)| entry.serial == RETIRED).map(|(slot, _)| *slot).collect()
    }

    /// Frees a slot, and unmaps its window.
    pub fn remove(&mut self, slot: usize) {
        self.entries.remove(&slot);
    }

    /// The addresses that this rank registered.
    pub fn buffer(&self, window: Window) -> Result<Range<usize>> {
        self.entry(window).map(|entry| entry.own.clone())
    }

    /// The places of a validated call's buffers. There are none if peers could see this rank overwrite its input, or if
    /// it is not plain.
    #[inline]
    pub fn places(&self, call: &Call, rank: usize, size: usize) -> Places {
        if self.entries.is_empty() || call.ignores_windows || !call.is_plain() || call.overlaps_oddly(rank, size) {
            return Places::default();
        }
        let send = self.place(call.send.addr(), call.send_bytes(rank, size));
        Places { send, recv: self.place(call.recv.addr(), call.recv_bytes(rank, size)) }
    }

    /// The place of the input of a validated call that has a norm. Peers read no other buffer of it.
    pub fn input_place(&self, call: &Call) -> Place {
        if call.ignores_windows { Place::default() } else { self.place(call.send.addr(), call.bytes()) }
    }

    /// Where this rank finds `bytes` at a place in `owner`'s windows, if it does.
    pub fn address(&self, owner: usize, place: Place, bytes: usize) -> Option<usize> {
        let (slot, offset) = place.slot_and_offset();
        within(self.entries.get(&slot)?.mapping.views.get(owner)?, offset, bytes)
    }

    /// The error for a place that `owner` named in `call`, and that `rank` cannot find.
    #[cold]
    pub fn unknown_place(call: &str, rank: usize, (owner, place): (usize, Place)) -> crate::Error {
        error!(
            Mismatch,
            "ranks disagree: rank {owner} called {call} with {place}, but rank {rank} has deregistered that window"
        )
    }

    /// Where a validated put writes. Null if it only signals.
    pub fn destination(&self, put: &Put) -> Result<usize> {
        let Some((window, offset)) = put.target else { return Ok(0) };
        let (views, bytes, peer) = (&self.entry(window)?.mapping.views, put.bytes(), put.peer);
        ensure!(!views.is_empty(), Unsupported, "put_signal: the GPUs cannot reach each other's memory");
        within(&views[peer], offset, bytes).ok_or_else(|| {
            let room = views[peer].len();
            error!(
                InvalidArgument,
                "put_signal: {bytes} bytes at offset {offset} do not fit rank {peer}'s window of {room}"
            )
        })
    }

    fn place(&self, address: usize, bytes: usize) -> Place {
        let holds = |entry: &Entry| entry.own.start <= address && address.saturating_add(bytes) <= entry.own.end;
        let found = self.entries.iter().find(|(_, entry)| bytes > 0 && entry.symmetric && holds(entry));
        Place(found.map_or(0, |(slot, entry)| ((slot + 1) << Place::OFFSET_BITS | (address - entry.own.start)) as u64))
    }

    fn entry(&self, window: Window) -> Result<&Entry> {
        let entry = self.entries.get(&window.slot).filter(|entry| entry.serial == window.serial);
        entry.ok_or_else(|| error!(InvalidArgument, "the window has been deregistered, or is another communicator's"))
    }
}

fn within(view: &Range<usize>, offset: usize, bytes: usize) -> Option<usize> {
    (offset <= view.len() && bytes <= view.len() - offset).then(|| view.start + offset)
}
