//! Ordered letters to any rank, on a mesh of their own that one thread drives without pause.
//!
//! A letter is one note. A sender may be [`UNRECEIVED`] letters ahead of what its peer has taken, so a peer that takes
//! none holds the sender up, and no other.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use oxccl_core::{Error, Result};
use oxccl_transport::MIN_NOTE_BYTES;

use crate::mesh::{Fate, Loss, Mesh};
use crate::{Cluster, keys};

const UNRECEIVED: u64 = 512;
/// The letters that one receipt stands for.
const PER_RECEIPT: u64 = UNRECEIVED / 4;

/// One rank's end. Dropping it leaves the mesh to its attendant.
pub struct Conduit<'a> {
    mesh: MutexGuard<'a, Mesh>,
    /// By rank.
    tallies: Vec<Tally>,
    to_self: VecDeque<Vec<u8>>,
    first_loss: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    reserved: u64,
    sent: u64,
    receipts: u64,
    received: u64,
}

/// Why nothing more will come from a rank.
pub struct Absence {
    loss: Loss,
    own_rank: usize,
    ranks: Range<usize>,
}

impl Absence {
    /// That of a `call` that needs the rank.
    pub fn error(&self, call: &str) -> Error {
        self.loss.error(call, self.own_rank, false)
    }

    /// The rank, or all if the news is that all others have left.
    pub fn ranks(&self) -> Range<usize> {
        self.ranks.clone()
    }

    /// Whether it has destroyed its end, or may have.
    pub fn is_orderly(&self) -> bool {
        matches!(self.loss.fate, Fate::Left | Fate::Vanished)
    }
}

impl Cluster {
    /// The cluster must be used for nothing else.
    pub fn conduit(&self) -> Result<Conduit<'_>> {
        self.home.is_occupied.store(true, Ordering::Relaxed);
        let tallies = vec![Tally::default(); self.directory().topology().ranks()];
        Ok(Conduit { mesh: self.mesh()?, tallies, to_self: VecDeque::new(), first_loss: None })
    }
}

impl Conduit<'_> {
    /// Makes room for one letter to `peer`, and returns the most bytes that it may have: 64 more than a power of two,
    /// and at least [`MIN_NOTE_BYTES`]. `None` if the link is not open, or the peer is too far behind.
    pub fn reserve(&mut self, peer: usize) -> Result<Option<usize>> {
        let tally = &mut self.tallies[peer];
        let (limit, taken) = if peer == self.mesh.home.rank {
            (Some(1 << 20), tally.received)
        } else {
            let link = self.mesh.link(peer)?;
            while link.mailbox.take(keys::receipt(tally.receipts)).is_some() {
                tally.receipts += 1;
            }
            (link.note_limit().filter(|_| link.fate.is_none()), tally.receipts * PER_RECEIPT)
        };
        let limit = limit.filter(|_| tally.reserved < taken + UNRECEIVED);
        tally.reserved += u64::from(limit.is_some());
        Ok(limit.map(|limit| (1 << (limit.max(MIN_NOTE_BYTES) - 64).ilog2()) + 64))
    }

    /// Sends a copy of a letter for which there is room. It is lost if the peer has gone meanwhile.
    pub fn send(&mut self, peer: usize, parts: &[&[u8]]) -> Result<()> {
        if peer == self.mesh.home.rank {
            self.to_self.push_back(parts.concat());
        } else {
            self.mesh.link(peer)?.note(keys::envelope(self.tallies[peer].sent), parts);
        }
        self.tallies[peer].sent += 1;
        Ok(())
    }

    /// Gives `take` the letters that have come, each peer's in their order.
    pub fn receive(&mut self, mut take: impl FnMut(usize, Vec<u8>)) -> Result<()> {
        let rank = self.mesh.home.rank;
        self.tallies[rank].received += self.to_self.len() as u64;
        self.to_self.drain(..).for_each(|letter| take(rank, letter));
        for place in 0..self.mesh.peers().len() {
            let peer = self.mesh.peers()[place];
            let (link, received) = (self.mesh.link(peer)?, &mut self.tallies[peer].received);
            while let Some(letter) = link.mailbox.take(keys::envelope(*received)) {
                take(peer, letter);
                *received += 1;
                if received.is_multiple_of(PER_RECEIPT) {
                    link.note(keys::receipt(*received / PER_RECEIPT - 1), &[]);
                }
            }
        }
        Ok(())
    }

    /// Does what the links can do without waiting. Returns whether anything was.
    pub fn poll(&mut self) -> Result<bool> {
        self.mesh.poll_all()
    }

    /// After a poll that found nothing, sleeps until a link has something, or for `limit` at most.
    pub fn sleep(&mut self, limit: Duration) {
        self.mesh.sleep_at_most(limit);
    }

    /// Whether the letters so far arrive even if this rank now ends.
    pub fn is_delivered(&self) -> bool {
        self.mesh.is_delivered()
    }

    /// Why `peer` cannot be counted on, or for none, a letter from whichever rank. Ask again while it matters.
    pub fn absence(&mut self, peer: Option<usize>) -> Result<Option<Absence>> {
        let rank = self.mesh.home.rank;
        if peer.map_or(self.tallies.len() == 1, |peer| peer == rank || peer >= self.tallies.len()) {
            return Ok(None);
        }
        // Only a link is sure to tell.
        peer.map(|peer| self.mesh.link(peer)).transpose()?;
        self.mesh.dial_next()?;
        Ok(self.mesh.absence(peer, &mut self.first_loss).map(|loss| {
            let have_all_left = peer.is_none() && loss.fate == Fate::Left;
            let ranks = if have_all_left { 0..self.tallies.len() } else { loss.rank..loss.rank + 1 };
            Absence { loss, own_rank: rank, ranks }
        }))
    }

    /// Fails the communicator, and tells the peers why.
    pub fn fail(&mut self, error: Error) {
        self.mesh.fail(error);
    }
}
