//! The accounts of the byte stream that carries a channel's records. It does no I/O.
//!
//! Each end writes from its outbox into the peer's ring. A write's immediate value, its *bell*, wakes the peer and says
//! how far this end has written, how far it has read, and which rails it has given up. Bytes and bells both need
//! credit, so a peer that does not poll never makes a NIC wait.
//!
//! Positions count from the start of the stream. So after the loss of a rail, what is unconfirmed is written again to
//! the same place, and does no harm if it had arrived.

use std::collections::VecDeque;
use std::ops::Range;

use oxccl_core::{Result, ensure};

use crate::record::Record;

/// Every position is a multiple of this.
pub const ALIGNMENT: usize = 8;
/// Holds the 64 KiB that may be unread, beside what was read and not yet credited.
pub const RING_BYTES: usize = 3 * OUTBOX_BYTES;
/// It divides the ring, so a write that does not wrap here does not wrap there.
pub const OUTBOX_BYTES: usize = 32 << 10;
/// Bells with new bytes that the peer may have yet to hear.
const MAX_BELLS: usize = 128;
/// Credit goes by itself once so much is owed.
const CREDIT_BYTES: u64 = 16 << 10;
const CREDIT_BELLS: usize = 32;
/// Bells with no new bytes need no credit. Those that give it are at most 11, and those for lost rails 3.
pub const RECEIVES: usize = MAX_BELLS + 16;

/// What to post: these positions, which may be none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub range: Range<u64>,
    pub bell: Option<u32>,
}

/// A bell: two positions, each modulo 128 KiB, and a bit for each of four rails.
struct Bell(u32);

impl Bell {
    const BITS: u32 = 14;
    const MODULUS: u64 = (ALIGNMENT as u64) << Self::BITS;

    fn new(written: u64, read: u64, lost: u8) -> Self {
        let field = |position| (position % Self::MODULUS) as u32 / ALIGNMENT as u32;
        Self(field(written) | field(read) << Self::BITS | u32::from(lost) << (2 * Self::BITS))
    }

    /// The first position from `known` on that agrees with field `index`.
    fn position(&self, index: u32, known: u64) -> u64 {
        let remainder = u64::from(self.0 >> (index * Self::BITS)) * ALIGNMENT as u64;
        known + remainder.wrapping_sub(known) % Self::MODULUS
    }

    fn lost(&self) -> u8 {
        (self.0 >> (2 * Self::BITS)) as u8
    }
}

#[derive(Default)]
pub struct Stream {
    /// Records, of which the first `taken` bytes have gone to the outbox.
    backlog: Vec<u8>,
    taken: usize,
    /// The end of the last record that must arrive.
    promised: u64,
    posted: u64,
    completed: u64,
    peer_read: u64,
    /// Where each bell ended that the peer has not answered.
    bells: VecDeque<u64>,

    arrived: u64,
    read: u64,
    credited: u64,
    unread_bells: usize,
    uncredited_bells: usize,

    lost: u8,
    peer_lost: u8,
    /// Where writing again has got to.
    repeat_from: Option<u64>,
    /// Until the peer has closed a lost rail, our bytes from here on may still come out of it. So their room in the
    /// ring is not used again.
    pinned_from: Option<u64>,
}

impl Stream {
    pub fn push(&mut self, record: &Record, parts: &[&[u8]]) {
        if 2 * self.taken >= self.backlog.len() {
            self.backlog.drain(..std::mem::take(&mut self.taken));
        }
        record.write(parts, &mut self.backlog);
        // A peer that has all it wanted may leave without that one.
        if !matches!(record, Record::Emptied(_)) {
            self.promised = self.posted + self.backlog_len() as u64;
        }
    }

    /// The next write that is due and has credit, and the bytes that must be copied to the outbox for it.
    pub fn next_write(&mut self) -> Option<(Write, &[u8])> {
        let wraps_at = |position: u64| (position + 1).next_multiple_of(OUTBOX_BYTES as u64);
        if let Some(start) = self.repeat_from {
            let end = self.posted.min(wraps_at(start));
            self.repeat_from = (end < self.posted).then_some(end);
            // A bell must not go backwards.
            return Some((Write { range: start..end, bell: (end == self.posted).then(|| self.ring()) }, &[]));
        }
        let start = self.posted;
        let free_from = self.peer_read.min(self.pinned_from.unwrap_or(u64::MAX));
        let room_to = (free_from + RING_BYTES as u64).min(self.completed + OUTBOX_BYTES as u64).min(wraps_at(start));
        let has_bell = self.bells.len() < MAX_BELLS;
        let len = if has_bell { self.backlog_len().min(room_to.saturating_sub(start) as usize) } else { 0 };
        if len > 0 {
            (self.posted, self.taken) = (start + len as u64, self.taken + len);
            self.bells.push_back(self.posted);
        } else if self.read - self.credited < CREDIT_BYTES && self.uncredited_bells < CREDIT_BELLS {
            return None;
        }
        let write = Write { range: start..self.posted, bell: Some(self.ring()) };
        Some((write, &self.backlog[self.taken - len..self.taken]))
    }

    /// The write that ended at `end` has arrived.
    pub fn complete(&mut self, end: u64) {
        self.completed = end;
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// Takes in the peer's bell.
    pub fn hear(&mut self, bell: u32) -> Result<()> {
        let bell = Bell(bell);
        // A bell that knows of fewer losses took another rail, and has been overtaken.
        if self.peer_lost & !bell.lost() != 0 {
            return Ok(());
        }
        let (arrived, peer_read) = (bell.position(0, self.arrived), bell.position(1, self.peer_read));
        ensure!(arrived <= self.credited + RING_BYTES as u64, Remote, "the peer has written more than it may");
        ensure!(peer_read <= self.posted, Remote, "the peer has read more than was written");
        self.unread_bells += usize::from(arrived > self.arrived);
        (self.arrived, self.peer_read, self.peer_lost) = (arrived, peer_read, bell.lost());
        self.bells.drain(..self.bells.partition_point(|&end| end <= peer_read));
        self.pinned_from.take_if(|_| self.lost & !self.peer_lost == 0);
        Ok(())
    }

    /// The positions that have arrived. The caller copies them before the next write.
    pub fn take_arrived(&mut self) -> Range<u64> {
        self.uncredited_bells += std::mem::take(&mut self.unread_bells);
        std::mem::replace(&mut self.read, self.arrived)..self.arrived
    }

    /// These rails are closed at our end, and no write under way will be confirmed to the stream.
    pub fn lose(&mut self, rails: u8) {
        self.lost |= rails;
        self.repeat_from = Some(self.completed);
        if self.lost & !self.peer_lost != 0 {
            self.pinned_from.get_or_insert(self.completed);
        }
    }

    /// The rails that we have closed.
    pub fn lost(&self) -> u8 {
        self.lost
    }

    /// The rails that the peer has closed.
    pub fn peer_lost(&self) -> u8 {
        self.peer_lost
    }

    pub fn has_unread(&self) -> bool {
        self.read < self.arrived
    }

    pub fn is_delivered(&self) -> bool {
        self.completed.max(self.peer_read) >= self.promised
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len() - self.taken
    }

    /// Gives back the memory of a backlog that has gone.
    pub fn shrink(&mut self, capacity: usize) {
        if self.backlog_len() == 0 {
            self.backlog.drain(..std::mem::take(&mut self.taken));
            self.backlog.shrink_to(capacity);
        }
    }

    fn ring(&mut self) -> u32 {
        (self.credited, self.uncredited_bells) = (self.read, 0);
        Bell::new(self.posted, self.read, self.lost).0
    }
}
