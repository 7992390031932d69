//! The target's side of puts: its windows, and one peer's puts and signals in their order.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::{Pod, Zeroable};
use oxccl_core::{Result, SIGNALS, ensure, error};
use oxccl_transport::{Channel, Memory};
use rustc_hash::FxHashMap;

use super::mailbox::{Mailbox, fill};
use crate::chunks::Progress;
use crate::keys;

/// Precedes a put's bytes in its note, or its chunks.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct PutHeader {
    /// Which of the communicator's registrations, from 1. Unlike a slot, it is never used again.
    pub window: u64,
    pub offset: u64,
    pub bytes: u64,
    pub signal: u64,
}

/// One rank's part of a window, as its peers know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct WindowPart {
    /// Its size.
    pub bytes: usize,
    /// Whether it is a GPU's memory that the network has registered.
    pub is_registered_on_device: bool,
}

/// Bytes that were put to a GPU's window, and which the network could not write there.
#[derive(Debug)]
pub struct Parcel {
    /// Where they belong.
    pub address: usize,
    /// The bytes.
    pub bytes: Vec<u8>,
    window: u64,
}

pub struct Window {
    pub serial: u64,
    pub memory: Memory,
    pub parts: Vec<WindowPart>,
    /// Keeps the memory valid and registered.
    pub _keep: Box<dyn Any + Send + Sync>,
}

/// A rank's windows, by slot. They have a lock of their own, since a call that waits holds the mesh.
#[derive(Default)]
pub struct Windows(Mutex<(FxHashMap<usize, Arc<Window>>, u64)>);

impl Windows {
    pub fn add(&self, slot: usize, memory: Memory, parts: Vec<WindowPart>, keep: Box<dyn Any + Send + Sync>) {
        let (windows, serials) = &mut *self.lock();
        *serials += 1;
        windows.insert(slot, Arc::new(Window { serial: *serials, memory, parts, _keep: keep }));
    }

    pub fn remove(&self, slot: usize) {
        let removed = self.lock().0.remove(&slot);
        drop(removed);
    }

    pub fn in_slot(&self, slot: usize) -> Option<Arc<Window>> {
        self.lock().0.get(&slot).cloned()
    }

    fn with_serial(&self, serial: u64) -> Option<Arc<Window>> {
        self.lock().0.values().find(|window| window.serial == serial).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, (FxHashMap<usize, Arc<Window>>, u64)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What one peer has put and signalled.
#[derive(Default)]
pub struct Landing {
    /// How often each signal has been raised and not yet waited for. It is empty until the first.
    signals: Vec<u64>,
    parcels: Vec<Parcel>,
    /// The puts in chunks so far.
    large_puts: u64,
    current: Option<LargePut>,
}

struct LargePut {
    target: Target,
    progress: Progress,
    /// For the chunks under way, unless they land in the window.
    buffers: VecDeque<Vec<u8>>,
}

struct Target {
    header: PutHeader,
    /// `None` if it has been deregistered. The put is then dropped, but its signal still counts.
    window: Option<Arc<Window>>,
}

impl Target {
    fn new(header: PutHeader, windows: &Windows) -> Result<Self> {
        let window = (header.bytes > 0).then(|| windows.with_serial(header.window)).flatten();
        let room = window.as_ref().map_or(isize::MAX as u64, |window| window.memory.len as u64);
        let fits = header.offset.checked_add(header.bytes).is_some_and(|end| end <= room);
        ensure!(fits && header.signal < SIGNALS as u64, Remote, "the peer's put is out of range: {header:?}");
        Ok(Self { header, window })
    }

    fn memory(&self, offset: usize, len: usize) -> Option<Memory> {
        Some(self.window.as_ref()?.memory.part(self.header.offset as usize + offset, len))
    }

    fn parcel(&self, offset: usize, bytes: Vec<u8>) -> Option<Parcel> {
        Some(Parcel { address: self.memory(offset, bytes.len())?.address, bytes, window: self.header.window })
    }
}

impl Landing {
    pub fn is_idle(&self) -> bool {
        self.current.is_none()
    }

    /// Uses up `count` raisings of `signal`, if there are so many.
    pub fn take_signals(&mut self, signal: usize, count: u32) -> bool {
        let raised = self.signals.get_mut(signal).filter(|raised| **raised >= count.into());
        raised.map(|raised| *raised -= u64::from(count)).is_some()
    }

    pub fn has_signal(&self, signal: usize) -> bool {
        self.signals.get(signal).is_some_and(|&raised| raised > 0)
    }

    /// In their order, without those whose windows have gone.
    pub fn take_parcels(&mut self, windows: &Windows) -> Vec<Parcel> {
        self.parcels.drain(..).filter(|parcel| windows.with_serial(parcel.window).is_some()).collect()
    }

    /// A whole put.
    pub fn land(&mut self, header: PutHeader, bytes: &[u8], windows: &Windows) -> Result<()> {
        let target = Target::new(header, windows)?;
        match target.memory(0, header.bytes as usize) {
            // SAFETY: a window's memory is valid, and the putter answers for its having no other user.
            Some(memory) if !memory.is_on_device => unsafe { fill(memory, bytes)? },
            _ => {
                ensure!(bytes.len() as u64 == header.bytes, Remote, "the peer's put has {} bytes", bytes.len());
                self.parcels.extend(target.parcel(0, bytes.to_vec()));
            }
        }
        self.raise(header);
        Ok(())
    }

    /// Goes on with the puts whose headers have come. Returns whether any got further.
    pub fn advance(
        &mut self,
        (channel, mailbox): (&mut dyn Channel, &mut Mailbox),
        windows: &Windows,
        reaches_device: impl Fn(&Window) -> bool,
    ) -> Result<bool> {
        let mut has_moved = false;
        loop {
            if let Some(LargePut { target, progress, buffers }) = &mut self.current {
                let key = |index| keys::put_chunk(self.large_puts, index);
                while let Some(index) = progress.oldest().filter(|&index| mailbox.has_come(key(index))) {
                    let parcel = buffers.pop_front().and_then(|it| target.parcel(progress.range(index).start, it));
                    self.parcels.extend(parcel);
                    (progress.finished, has_moved) = (index + 1, true);
                }
                let is_direct = target.window.as_ref().is_some_and(|it| !it.memory.is_on_device || reaches_device(it));
                while let Some(index) = progress.next() {
                    let range = progress.range(index);
                    let memory = target.memory(range.start, range.len()).filter(|_| is_direct).unwrap_or_else(|| {
                        buffers.push_back(vec![0; range.len()]);
                        Memory::host(buffers.back_mut().expect("it was just pushed").as_mut_ptr(), range.len())
                    });
                    mailbox.offered.insert(key(index));
                    // SAFETY: the put holds its window or buffer, and is dropped only after the channel.
                    unsafe { channel.offer(key(index), memory)? };
                    (progress.started, has_moved) = (index + 1, true);
                }
                let Some(put) = self.current.take_if(|put| put.progress.is_done()) else { return Ok(has_moved) };
                self.large_puts += 1;
                self.raise(put.target.header);
            }
            let Some(note) = mailbox.take(keys::PUT_HEADER) else { return Ok(has_moved) };
            let short = || error!(Remote, "the peer's put has no header");
            let (header, bytes) = note.split_at_checked(size_of::<PutHeader>()).ok_or_else(short)?;
            let header: PutHeader = bytemuck::pod_read_unaligned(header);
            if bytes.is_empty() && header.bytes > 0 {
                let (target, progress) = (Target::new(header, windows)?, Progress::new(header.bytes as usize));
                self.current = Some(LargePut { target, progress, buffers: VecDeque::new() });
            } else {
                self.land(header, bytes, windows)?;
            }
            has_moved = true;
        }
    }

    fn raise(&mut self, header: PutHeader) {
        self.signals.resize(SIGNALS, 0);
        self.signals[header.signal as usize] += 1;
    }
}
