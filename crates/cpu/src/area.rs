//! The layout of the shared memory.
//!
//! For collectives there are the bell, every rank's two mailboxes, and every rank's three slots. Both are used in turn
//! by step. A rank writes for step s only after all have posted s-1, by when they have finished with the mailboxes of
//! s-2, and with the slots of s-3: the two-shot reads a slot during the two steps after it was filled.
//!
//! Two ranks *trade* a step's slots once each has read the other's. Reading a line takes it from its writer's cache, so
//! the reader can fill it next without fetching it again.
//!
//! For calls between two ranks, each rank has a bell of its own, and each pair has signals and rings.

use std::cell::UnsafeCell;

use oxccl_core::{Exchange, MemoryStats, Result, SIGNALS, Signature};
use oxccl_node::sync::atomic::AtomicU64;
use oxccl_node::{Bell, SharedMemory};

use crate::prefetch;
use crate::ring::Pair;
use crate::tuning::CACHE_LINE;

/// The most that a rank can share in one step.
pub const SLOT_BYTES: usize = 2 << 20;
/// Payloads up to this size arrive in the cache line of their flag.
const INLINE_BYTES: usize = 40;
/// Taking more lines than this would outlast a wait.
const MOST_CLAIMED_BYTES: usize = 2 << 10;
/// Fetching more than this with every look would take lines that the peer has yet to write.
const MOST_POLLED_BYTES: usize = 256;

const MAILBOXES: usize = 2;
const SLOTS: usize = 3;
/// The largest page of any processor that we run on.
const PAGE_BYTES: usize = 64 << 10;

/// Aligned to two cache lines, because processors fetch lines in pairs.
#[repr(C, align(128))]
pub struct Mailbox {
    /// The last step posted here. Storing it with release ordering publishes all that the rank wrote in that step.
    pub step: AtomicU64,
    pub signature: UnsafeCell<Signature>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

const _: () = assert!(std::mem::offset_of!(Mailbox, inline) + INLINE_BYTES == 64);

type Signals = [AtomicU64; SIGNALS];

pub struct Area {
    memory: SharedMemory,
    size: usize,
    /// The most that a ring moves at once.
    fragment: usize,
    /// For each turn of the slots, whether the two ranks have each other's.
    traded: [bool; SLOTS],
    own_bells_offset: usize,
    signals_offset: usize,
    rings_offset: usize,
    slots_offset: usize,
}

impl Area {
    pub fn open(exchange: &mut impl Exchange, fragment: usize) -> Result<Self> {
        let size = exchange.size();
        let own_bells_offset = size_of::<Bell>() + size * MAILBOXES * size_of::<Mailbox>();
        let signals_offset = own_bells_offset + size * size_of::<Bell>();
        let rings_offset = signals_offset + size * size * size_of::<Signals>();
        let slots_offset = (rings_offset + pairs_among(size) * Pair::bytes(fragment)).next_multiple_of(PAGE_BYTES);
        let memory = SharedMemory::open(exchange, slots_offset + size * SLOTS * SLOT_BYTES)?;
        Ok(Self {
            memory,
            size,
            fragment,
            traded: [false; SLOTS],
            own_bells_offset,
            signals_offset,
            rings_offset,
            slots_offset,
        })
    }

    /// The most that one rank of `size` fills.
    pub fn share_of_memory(size: usize, fragment: usize) -> MemoryStats {
        let flags = size_of::<Bell>() + MAILBOXES * size_of::<Mailbox>() + size * size_of::<Signals>();
        MemoryStats::new(if size > 1 { SLOTS * SLOT_BYTES } else { 0 }, flags + (size - 1) * Pair::bytes(fragment))
    }

    /// # Safety
    /// No rank is in a collective.
    pub unsafe fn discard_slots(&self, rank: usize) -> Result<()> {
        let start = self.slots_offset + rank * SLOTS * SLOT_BYTES;
        // SAFETY: slots hold nothing between collectives.
        unsafe { self.memory.discard(start..start + SLOTS * SLOT_BYTES) }
    }

    /// Where ranks sleep in a collective.
    #[inline]
    pub fn bell(&self) -> &Bell {
        // SAFETY: the mapping starts with the bell, which is an atomic.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// Where `rank` sleeps while it waits for a ring or a signal.
    #[inline]
    pub fn own_bell(&self, rank: usize) -> &Bell {
        assert!(rank < self.size);
        // SAFETY: the index is in range, and a bell is an atomic.
        unsafe { &*self.memory.as_ptr().add(self.own_bells_offset).cast::<Bell>().add(rank) }
    }

    /// How often `from` has raised each of its signals to `to`.
    pub fn signals(&self, from: usize, to: usize) -> &Signals {
        assert!(from < self.size && to < self.size);
        // SAFETY: the index is in range, and signals are atomics.
        unsafe { &*self.memory.as_ptr().add(self.signals_offset).cast::<Signals>().add(from * self.size + to) }
    }

    /// The rings between `rank` and `peer`, as `rank` sees them.
    #[inline]
    pub fn pair(&self, rank: usize, peer: usize) -> Pair<'_> {
        let (lower, higher) = (rank.min(peer), rank.max(peer));
        assert!(lower < higher && higher < self.size);
        let offset = self.rings_offset + (pairs_among(higher) + lower) * Pair::bytes(self.fragment);
        // SAFETY: these bytes of the mapping are this pair's alone, and all sizes before them are multiples of 128.
        unsafe { Pair::at(self.memory.as_ptr().add(offset), self.fragment, rank > peer) }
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
        let turn = (step % SLOTS as u64) as usize;
        let index = (rank ^ usize::from(self.traded[turn])) * SLOTS + turn;
        self.memory.as_ptr().wrapping_add(self.slots_offset + index * SLOT_BYTES)
    }

    /// Gets `rank` ready to share `bytes` in the step after `step` as well, if that is a few lines.
    #[inline]
    pub fn claim_next_slot(&self, rank: usize, step: u64, bytes: usize) {
        if (INLINE_BYTES + 1..=MOST_CLAIMED_BYTES).contains(&bytes) {
            let slot = self.slot(rank, step + 1);
            (0..bytes).step_by(CACHE_LINE).for_each(|at| prefetch::to_write(slot.wrapping_add(at)));
        }
    }

    /// The lines to fetch with each look for the flag of `rank`, the only peer, which shares `bytes` in `step`.
    /// Otherwise they would cross only after the flag has.
    #[inline(always)]
    pub fn lines_beside_flag(&self, rank: usize, step: u64, bytes: usize) -> impl Iterator<Item = *const u8> + Clone {
        let is_worth_it = self.size == 2 && (INLINE_BYTES + 1..=MOST_POLLED_BYTES).contains(&bytes);
        let (slot, lines) =
            (self.slot(rank, step).cast_const(), if is_worth_it { bytes.div_ceil(CACHE_LINE) } else { 0 });
        (0..lines).map(move |line| slot.wrapping_add(line * CACHE_LINE))
    }

    /// Says that every rank has shared `bytes` in `step`, and that this one has finished reading them. All ranks must
    /// say so for the same steps.
    #[inline]
    pub fn trade_slots(&mut self, step: u64, bytes: usize) {
        if bytes > INLINE_BYTES && self.size == 2 {
            self.traded[(step % SLOTS as u64) as usize] ^= true;
        }
    }

    /// Where `rank` puts `bytes` in `step` that peers read only during the next step.
    #[inline]
    pub fn payload(&self, rank: usize, step: u64, bytes: usize) -> *mut u8 {
        if bytes <= INLINE_BYTES { self.mailbox(rank, step).inline.get().cast() } else { self.slot(rank, step) }
    }
}

#[inline]
fn pairs_among(ranks: usize) -> usize {
    ranks * (ranks - 1) / 2
}
