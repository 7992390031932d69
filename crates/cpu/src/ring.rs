//! The queue from one rank to another: cells that are filled and emptied in turn.
//!
//! A message takes one cell for each fragment, and at least one. Counts are 64-bit, start at 0, and never wrap.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_core::SMALL_SENDS;

use crate::tuning::CACHE_LINE;

pub const CELLS: usize = 16;
const _: () = assert!(CELLS >= SMALL_SENDS);

/// Two cache lines, because processors fetch lines in pairs.
const PADDING: usize = 2 * CACHE_LINE;
/// Fragments up to this size arrive in the cache line of their header.
const INLINE_BYTES: usize = CACHE_LINE - size_of::<Header>();

#[repr(C)]
struct Header {
    /// How many cells had been filled once this one was. Storing it publishes the cell.
    filled: AtomicU64,
    /// The bytes in the whole message.
    total: AtomicU64,
}

/// In memory it is the count of emptied cells, then the cells, each a header and a fragment.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    start: *mut u8,
    fragment: usize,
    memory: PhantomData<&'a AtomicU64>,
}

/// The sender's state.
#[derive(Clone, Copy, Default)]
pub struct Writer {
    filled: u64,
    /// Cells up to this count are known to be free, so that the receiver's cache line is seldom read.
    free_until: u64,
}

/// The receiver's state.
#[derive(Clone, Copy, Default)]
pub struct Reader {
    emptied: u64,
}

impl<'a> Ring<'a> {
    /// The size of a ring whose cells hold `fragment` bytes.
    #[inline]
    pub fn bytes(fragment: usize) -> usize {
        PADDING + CELLS * (PADDING + fragment)
    }

    /// # Safety
    /// [`Self::bytes`] at `start` began as zeros, and are only this ring. Both arguments are multiples of 128.
    #[inline]
    pub unsafe fn at(start: *mut u8, fragment: usize) -> Self {
        Self { start, fragment, memory: PhantomData }
    }

    #[inline]
    fn emptied(self) -> &'a AtomicU64 {
        // SAFETY: the ring starts with this atomic.
        unsafe { &*self.start.cast() }
    }

    #[inline]
    fn cell(self, count: u64) -> *mut u8 {
        self.start.wrapping_add(PADDING + (count % CELLS as u64) as usize * (PADDING + self.fragment))
    }

    #[inline]
    fn header(self, count: u64) -> &'a Header {
        // SAFETY: each cell lies within the ring, and starts with a header, which is atomics.
        unsafe { &*self.cell(count).cast() }
    }

    #[inline]
    fn payload(self, count: u64, bytes: usize) -> *mut u8 {
        self.cell(count).wrapping_add(if bytes <= INLINE_BYTES { size_of::<Header>() } else { CACHE_LINE })
    }
}

impl Writer {
    #[inline]
    pub fn has_room(&self, ring: Ring) -> bool {
        self.filled < self.free_until || self.filled < Self::limit(ring)
    }

    /// Sends the fragment at `offset` of the `total` bytes at `message`, if there is room. Returns its length.
    ///
    /// # Safety
    /// This is the ring's only writer, and the message is readable.
    #[inline]
    pub unsafe fn push(&mut self, ring: Ring, message: *const u8, offset: usize, total: usize) -> Option<usize> {
        if self.filled == self.free_until {
            self.free_until = Some(Self::limit(ring)).filter(|&limit| limit > self.filled)?;
        }
        let (header, bytes) = (ring.header(self.filled), ring.fragment.min(total - offset));
        // SAFETY: the receiver has emptied the cell, and the fragment lies within both it and the message.
        unsafe { ptr::copy_nonoverlapping(message.wrapping_add(offset), ring.payload(self.filled, bytes), bytes) };
        header.total.store(total as u64, Ordering::Relaxed);
        self.filled += 1;
        // Release: pairs with the acquire load in `Reader::peek`.
        header.filled.store(self.filled, Ordering::Release);
        Some(bytes)
    }

    #[inline]
    fn limit(ring: Ring) -> u64 {
        // Acquire: pairs with the release store in `Reader::pop`.
        ring.emptied().load(Ordering::Acquire) + CELLS as u64
    }
}

impl Reader {
    /// The bytes in the message that the next fragment is part of, once that has come.
    #[inline]
    pub fn peek(&self, ring: Ring) -> Option<u64> {
        let header = ring.header(self.emptied);
        // Acquire: pairs with the release store in `Writer::push`.
        (header.filled.load(Ordering::Acquire) == self.emptied + 1).then(|| header.total.load(Ordering::Relaxed))
    }

    /// Receives the fragment at `offset` of the `total` bytes at `message`. Returns its length.
    ///
    /// # Safety
    /// This is the ring's only reader, [`Self::peek`] has found the fragment, and the message is writable.
    #[inline]
    pub unsafe fn pop(&mut self, ring: Ring, message: *mut u8, offset: usize, total: usize) -> usize {
        let bytes = ring.fragment.min(total - offset);
        // SAFETY: the sender has filled the cell, and the fragment lies within both it and the message.
        unsafe { ptr::copy_nonoverlapping(ring.payload(self.emptied, bytes), message.wrapping_add(offset), bytes) };
        self.emptied += 1;
        // Release: pairs with the acquire load in `Writer::limit`.
        ring.emptied().store(self.emptied, Ordering::Release);
        bytes
    }
}
