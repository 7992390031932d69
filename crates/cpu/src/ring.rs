//! The queue from one rank to another: cells that are filled and emptied in turn.
//!
//! A message takes one cell for each fragment, and at least one. Counts are 64-bit, start at 0, and never wrap.
//!
//! A fragment that does not fit its cell lies in a *buffer*, from a pool that the pair's two rings share. The receiver
//! keeps that buffer as its *spare*, and gives the cell its old spare instead. Its next fragment to that peer goes in
//! the spare, whose cache lines it has just fetched, so ranks that exchange data need not also take lines back.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::{array, mem};

use oxccl_core::SMALL_SENDS;
use oxccl_node::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use crate::copy::{AdaptiveCopier, Copier};
use crate::prefetch;
use crate::tuning::CACHE_LINE;

pub const CELLS: usize = 16;
const _: () = assert!(CELLS >= SMALL_SENDS);

/// One for each cell of either ring, and each rank's spare.
const BUFFERS: usize = 2 * (CELLS + 1);
/// Fragments up to this size lie in their cell, so that the receiver can fetch them together with their flag.
/// The tests that try many orders can afford only small buffers, and must still use them.
const INLINE_BYTES: usize = if cfg!(test) { 48 } else { 368 };
/// No message has as many bytes as this shift leaves room for.
const BUFFER_SHIFT: u32 = 56;

/// Aligned to two cache lines, because processors fetch lines in pairs.
#[repr(C, align(128))]
struct Cell {
    /// How many cells had been filled once this one was. Storing it publishes the cell.
    filled: AtomicU64,
    /// The bytes in the whole message, and above them the fragment's buffer.
    label: AtomicU64,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

const _: () = assert!((mem::offset_of!(Cell, inline) + INLINE_BYTES).is_multiple_of(CACHE_LINE));

#[repr(C)]
struct Ring {
    /// Storing it publishes `returned`.
    emptied: AtomicU64,
    /// The buffer that the receiver gave each cell when it last emptied it.
    returned: [AtomicU8; CELLS],
    cells: [Cell; CELLS],
}

/// A pair's shared memory, as one of its ranks sees it: two rings, and then the buffers.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    start: *mut u8,
    fragment: usize,
    /// Which ring this rank writes.
    side: usize,
    memory: PhantomData<&'a Ring>,
}

impl<'a> Pair<'a> {
    /// The size of a pair's memory, with buffers of `fragment` bytes.
    #[inline]
    pub fn bytes(fragment: usize) -> usize {
        2 * size_of::<Ring>() + BUFFERS * fragment
    }

    /// # Safety
    /// [`Self::bytes`] at `start` began as zeros, and are only this pair's. `start` and `fragment` are multiples of
    /// 128, and `is_higher` holds for just one of the ranks.
    #[inline]
    pub unsafe fn at(start: *mut u8, fragment: usize, is_higher: bool) -> Self {
        Self { start, fragment, side: is_higher.into(), memory: PhantomData }
    }

    #[inline]
    fn outgoing(self) -> &'a Ring {
        // SAFETY: the memory starts with two rings, which are atomics and cells.
        unsafe { &*self.start.cast::<Ring>().add(self.side) }
    }

    #[inline]
    fn incoming(self) -> &'a Ring {
        Self { side: 1 - self.side, ..self }.outgoing()
    }

    #[inline]
    fn payload(self, cell: &Cell, buffer: u8, bytes: usize) -> *mut u8 {
        assert!(usize::from(buffer) < BUFFERS);
        let offset = 2 * size_of::<Ring>() + usize::from(buffer) * self.fragment;
        if bytes <= INLINE_BYTES { cell.inline.get().cast() } else { self.start.wrapping_add(offset) }
    }
}

/// One rank's ends of a pair's rings.
#[derive(Clone, Copy)]
pub struct Ends {
    filled: u64,
    emptied: u64,
    /// Cells up to this count are known to be free, so that the receiver's cache line is seldom read.
    free_until: u64,
    /// The buffers of those cells.
    free: [u8; CELLS],
    spare: u8,
    /// The spare has just come from the peer, so its lines are in this rank's cache.
    pub has_warm_spare: bool,
    copier: AdaptiveCopier,
}

impl Ends {
    pub fn new(is_higher: bool, copier: AdaptiveCopier) -> Self {
        let spare = if is_higher { BUFFERS as u8 / 2 } else { 0 };
        let free = array::from_fn(|cell| spare + 1 + cell as u8);
        Self { filled: 0, emptied: 0, free_until: CELLS as u64, free, spare, has_warm_spare: false, copier }
    }

    #[inline]
    pub fn has_room(&self, pair: Pair) -> bool {
        self.filled < self.free_until || self.filled < limit(pair.outgoing())
    }

    /// Sends the fragment at `offset` of the `total` bytes at `message`, if there is room. Returns its length.
    ///
    /// # Safety
    /// These are this rank's only ends of `pair`, and the message is readable.
    #[inline(always)]
    pub unsafe fn push(&mut self, pair: Pair, message: *const u8, (offset, total): (usize, usize)) -> Option<usize> {
        let ring = pair.outgoing();
        if self.filled == self.free_until {
            self.free_until = Some(limit(ring)).filter(|&limit| limit > self.filled)?;
            self.free = array::from_fn(|cell| ring.returned[cell].load(Ordering::Relaxed));
        }
        let (cell, bytes) = (&ring.cells[index(self.filled)], pair.fragment.min(total - offset));
        let buffer = mem::replace(&mut self.spare, self.free[index(self.filled)]);
        // SAFETY: the cell is empty, the spare was ours alone, and the fragment fits both its place and the message.
        unsafe { self.copier.copy(message.wrapping_add(offset), pair.payload(cell, buffer, bytes), bytes) };
        cell.label.store(total as u64 | u64::from(buffer) << BUFFER_SHIFT, Ordering::Relaxed);
        (self.filled, self.has_warm_spare) = (self.filled + 1, false);
        // Release: pairs with the acquire load in `peek`.
        cell.filled.store(self.filled, Ordering::Release);
        Some(bytes)
    }

    /// The bytes in the message that the next incoming fragment is part of, once that has come.
    #[inline]
    pub fn peek(&self, pair: Pair) -> Option<u64> {
        let cell = &pair.incoming().cells[index(self.emptied)];
        // Acquire: pairs with the release store in `push`.
        let has_come = cell.filled.load(Ordering::Acquire) == self.emptied + 1;
        has_come.then(|| cell.label.load(Ordering::Relaxed) % (1 << BUFFER_SHIFT))
    }

    /// Whether the next incoming fragment has come. If it has `bytes`, they are fetched together with its flag.
    #[inline(always)]
    pub fn is_there(&self, pair: Pair, bytes: usize) -> bool {
        lines_of(&pair.incoming().cells[index(self.emptied)], bytes).skip(1).for_each(prefetch::to_read);
        self.peek(pair).is_some()
    }

    /// Receives the fragment at `offset` of the `total` bytes at `message`. Returns its length.
    ///
    /// # Safety
    /// These are this rank's only ends of `pair`, [`Self::peek`] has found the fragment, and the message is writable.
    #[inline(always)]
    pub unsafe fn pop(
        &mut self,
        pair: Pair,
        message: *mut u8,
        (offset, total): (usize, usize),
        output: Copier,
    ) -> usize {
        let (ring, bytes) = (pair.incoming(), pair.fragment.min(total - offset));
        // An answer may follow.
        let next = std::ptr::from_ref(&pair.outgoing().cells[index(self.filled)]);
        lines_of(next, bytes).for_each(prefetch::to_write);
        let cell = &ring.cells[index(self.emptied)];
        let buffer = (cell.label.load(Ordering::Relaxed) >> BUFFER_SHIFT) as u8;
        // SAFETY: the sender has handed the cell and the buffer over, and the fragment fits them and the message.
        unsafe { output.copy(pair.payload(cell, buffer, bytes), message.wrapping_add(offset), bytes) };
        ring.returned[index(self.emptied)].store(mem::replace(&mut self.spare, buffer), Ordering::Relaxed);
        (self.emptied, self.has_warm_spare) = (self.emptied + 1, true);
        // Release: pairs with the acquire load in `limit`.
        ring.emptied.store(self.emptied, Ordering::Release);
        bytes
    }
}

/// The lines of `cell` that a fragment of `bytes` fills.
#[inline]
fn lines_of(cell: *const Cell, bytes: usize) -> impl Iterator<Item = *const u8> {
    let end = mem::offset_of!(Cell, inline) + if bytes <= INLINE_BYTES { bytes } else { 0 };
    (0..end.div_ceil(CACHE_LINE)).map(move |line| cell.cast::<u8>().wrapping_add(line * CACHE_LINE))
}

/// The count up to which the sender may fill cells.
#[inline]
fn limit(ring: &Ring) -> u64 {
    // Acquire: pairs with the release store in `Ends::pop`.
    ring.emptied.load(Ordering::Acquire) + CELLS as u64
}

#[inline]
fn index(count: u64) -> usize {
    (count % CELLS as u64) as usize
}
