//! The layout of the shared memory.
//!
//! After the bell come every rank's two mailboxes, then every rank's three slots. Both are used in turn by step.
//! A rank writes for step s only after all have posted s-1, by when they have finished with the mailboxes of s-2, and
//! with the slots of s-3: the two-shot reads a slot during the two steps after it was filled.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU64;

use oxccl_core::{Exchange, Result, Signature};
use oxccl_node::{Bell, SharedMemory};

/// The most that a rank can share in one step.
pub const SLOT_BYTES: usize = 2 << 20;
/// Payloads up to this size arrive in the cache line of their flag.
const INLINE_BYTES: usize = 40;

const MAILBOXES: usize = 2;
const SLOTS: usize = 3;
const PAGE_BYTES: usize = 4096;

/// Aligned to two cache lines, because processors fetch lines in pairs.
#[repr(C, align(128))]
pub struct Mailbox {
    /// The last step posted here. Storing it with release ordering publishes all that the rank wrote in that step.
    pub step: AtomicU64,
    pub signature: UnsafeCell<Signature>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

const _: () = assert!(std::mem::offset_of!(Mailbox, inline) + INLINE_BYTES == 64);

pub struct Area {
    memory: SharedMemory,
    size: usize,
    slots_offset: usize,
}

impl Area {
    pub fn open(exchange: &mut impl Exchange) -> Result<Self> {
        let size = exchange.size();
        let slots_offset = (size_of::<Bell>() + size * MAILBOXES * size_of::<Mailbox>()).next_multiple_of(PAGE_BYTES);
        let memory = SharedMemory::open(exchange, slots_offset + size * SLOTS * SLOT_BYTES)?;
        Ok(Self { memory, size, slots_offset })
    }

    #[inline]
    pub fn bell(&self) -> &Bell {
        // SAFETY: the mapping starts with the bell, which is an atomic.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    #[inline]
    pub fn mailbox(&self, rank: usize, step: u64) -> &Mailbox {
        assert!(rank < self.size);
        let index = rank * MAILBOXES + (step % MAILBOXES as u64) as usize;
        // SAFETY: the index is in range, zeros are a valid mailbox, and its fields are cells or atomics.
        unsafe { &*self.memory.as_ptr().add(size_of::<Bell>()).cast::<Mailbox>().add(index) }
    }

    /// The [`SLOT_BYTES`] that `rank` fills in `step`.
    #[inline]
    pub fn slot(&self, rank: usize, step: u64) -> *mut u8 {
        let index = rank * SLOTS + (step % SLOTS as u64) as usize;
        self.memory.as_ptr().wrapping_add(self.slots_offset + index * SLOT_BYTES)
    }

    /// Where `rank` puts `bytes` in `step` that peers read only during the next step.
    #[inline]
    pub fn payload(&self, rank: usize, step: u64, bytes: usize) -> *mut u8 {
        if bytes <= INLINE_BYTES { self.mailbox(rank, step).inline.get().cast() } else { self.slot(rank, step) }
    }
}
