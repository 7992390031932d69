//! Sends and receives, through one [`ring`](crate::ring) for each ordered pair of ranks.
//!
//! A batch has a queue for each peer and direction. Each pass moves one fragment of every queue that can move, and the
//! rank waits only when none can, so no order of the transfers can deadlock.

use oxccl_core::{Direction, Result, SMALL_SEND_BYTES, Transfer};
use oxccl_node::{Bell, Pace, RankSet, block_on};

use crate::HostEngine;
use crate::ring::Ends;
use crate::tuning::Tuning;

/// This rank's state for one peer.
pub struct Link {
    ends: Ends,
    /// The heads of the current batch's queues, by direction.
    heads: [Head; 2],
    /// The peer's messages that have been received whole.
    received: u64,
}

impl Link {
    pub fn new(rank: usize, peer: usize, tuning: &Tuning) -> Self {
        Self { ends: Ends::new(rank > peer, tuning.adaptive_copier()), heads: Default::default(), received: 0 }
    }
}

#[derive(Clone, Copy, Default)]
struct Head {
    /// Which transfer of the batch.
    index: usize,
    /// How many of its bytes have moved.
    done: usize,
}

impl Head {
    /// Counts a fragment. Returns whether the queue has more.
    #[inline]
    fn advance(&mut self, bytes: usize, transfers: &[Transfer]) -> bool {
        let current = &transfers[self.index];
        self.done += bytes;
        if self.done < current.bytes() {
            return true;
        }
        let follows = |next: &Transfer| next.peer == current.peer && next.direction == current.direction;
        let next = (self.index + 1..transfers.len()).find(|&index| follows(&transfers[index]));
        next.map(|index| *self = Self { index, done: 0 }).is_some()
    }
}

/// The peers whose queues are not yet empty.
#[derive(Clone, Copy, Default)]
struct Unfinished {
    sends: RankSet,
    recvs: RankSet,
}

impl Unfinished {
    #[inline]
    fn peers(self) -> RankSet {
        self.sends.union(self.recvs)
    }

    fn name(self) -> String {
        let names = [(self.sends, Direction::Send), (self.recvs, Direction::Recv)];
        let names = names.into_iter().filter(|(peers, _)| !peers.is_empty()).map(|(_, direction)| direction.name());
        names.collect::<Vec<_>>().join(" and ")
    }
}

impl HostEngine {
    /// Does all of `transfers` together. The future must be polled to its end. The caller must fail the communicator
    /// with any error.
    ///
    /// # Safety
    /// They have passed [`Transfer::validate`] and [`Transfer::validate_together`], and their buffers are host memory
    /// that nothing else uses meanwhile.
    pub async unsafe fn transfer(&mut self, transfers: &[Transfer], pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let unfinished = self.first_pass(transfers, pace)?;
            self.later_passes(transfers, unfinished, pace).await
        }
    }

    /// [`Self::transfer`], for a rank that has the thread to itself. Small messages then seldom need a future.
    ///
    /// # Safety
    /// As for [`Self::transfer`].
    #[inline]
    pub unsafe fn transfer_now(&mut self, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.first_pass(transfers, Pace::Block)? {
                unfinished if unfinished.peers().is_empty() => Ok(()),
                unfinished => block_on(self.later_passes(transfers, unfinished, Pace::Block)),
            }
        }
    }

    /// # Safety
    /// As for [`Self::transfer`].
    #[inline(always)]
    unsafe fn first_pass(&mut self, transfers: &[Transfer], pace: Pace<'_>) -> Result<Unfinished> {
        let (rank, mut unfinished) = (self.roster.rank(), self.start_queues(transfers));
        // SAFETY: the caller's promise.
        unsafe {
            let served = self.send_fragments(transfers, &mut unfinished);
            // Here it is free: the fence at the end of the pass would only wait for those stores.
            self.lookout.transfers(transfers);
            if transfers.iter().any(|transfer| transfer.bytes() > SMALL_SEND_BYTES) {
                self.finish_pass(transfers, &mut unfinished, served, pace)?;
                Transfer::copy_to_self(transfers, rank);
                return Ok(unfinished);
            }
            // These take too little time to keep a sleeping peer waiting.
            Transfer::copy_to_self(transfers, rank);
            if !served.is_empty() && !unfinished.recvs.is_empty() {
                self.tuning.pause_before_polling();
            }
            let has_come = |peer: usize| {
                let Link { ends, heads: [_, head], .. } = &self.links[peer];
                ends.is_there(self.area.pair(rank, peer), transfers[head.index].bytes())
            };
            self.roster.linger(unfinished.recvs, pace, has_come);
            self.finish_pass(transfers, &mut unfinished, served, pace).map(|()| unfinished)
        }
    }

    /// # Safety
    /// As for [`Self::send_fragments`].
    async unsafe fn later_passes(
        &mut self,
        transfers: &[Transfer],
        mut unfinished: Unfinished,
        pace: Pace<'_>,
    ) -> Result<()> {
        let rank = self.roster.rank();
        // Ranks that exchange data are faster in turns, each sending in the buffer that has just come. A rank stops
        // waiting for its turn once that has been in vain.
        let mut takes_turns = true;
        while !unfinished.peers().is_empty() {
            let Self { area, links, roster, .. } = &*self;
            let has_come = |peer: usize| links[peer].ends.peek(area.pair(rank, peer)).is_some();
            let ahead =
                unfinished.sends.such_that(|peer| unfinished.recvs.contains(peer) && !links[peer].ends.has_warm_spare);
            if takes_turns && ahead == unfinished.peers() {
                takes_turns = roster.any_comes_soon(ahead, pace, has_come);
                // SAFETY: the caller's promise.
                unsafe { self.finish_pass(transfers, &mut unfinished, RankSet::default(), pace)? };
                continue;
            }
            let can_move = |peer: usize| {
                unfinished.recvs.contains(peer) && has_come(peer)
                    || unfinished.sends.contains(peer) && links[peer].ends.has_room(area.pair(rank, peer))
            };
            roster.wait_for_any(unfinished.peers(), area.own_bell(rank), pace, can_move, || unfinished.name()).await?;
            // SAFETY: the caller's promise.
            unsafe {
                let served = self.send_fragments(transfers, &mut unfinished);
                self.finish_pass(transfers, &mut unfinished, served, pace)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn start_queues(&mut self, transfers: &[Transfer]) -> Unfinished {
        let (rank, mut unfinished) = (self.roster.rank(), Unfinished::default());
        for (index, transfer) in transfers.iter().enumerate().rev().filter(|(_, transfer)| transfer.peer != rank) {
            self.links[transfer.peer].heads[transfer.direction as usize] = Head { index, done: 0 };
            match transfer.direction {
                Direction::Send => unfinished.sends.insert(transfer.peer),
                Direction::Recv => unfinished.recvs.insert(transfer.peer),
            }
        }
        unfinished
    }

    /// The first half of a pass. Returns the peers that got a fragment.
    ///
    /// # Safety
    /// As for [`Self::transfer`], and the queues are those of `transfers`.
    #[inline(always)]
    unsafe fn send_fragments(&mut self, transfers: &[Transfer], unfinished: &mut Unfinished) -> RankSet {
        let (rank, mut served) = (self.roster.rank(), RankSet::default());
        for peer in unfinished.sends {
            let Link { ends, heads: [head, _], .. } = &mut self.links[peer];
            let (send, pair) = (&transfers[head.index], self.area.pair(rank, peer));
            // SAFETY: the ends are ours, and the caller vouches for the buffer.
            let Some(bytes) = (unsafe { ends.push(pair, send.buffer, (head.done, send.bytes())) }) else { continue };
            served.insert(peer);
            if !head.advance(bytes, transfers) {
                unfinished.sends.remove(peer);
            }
        }
        served
    }

    /// Receives the fragments that have come, and wakes their senders and the peers already `served`.
    ///
    /// # Safety
    /// As for [`Self::send_fragments`].
    #[inline(always)]
    unsafe fn finish_pass(
        &mut self,
        transfers: &[Transfer],
        unfinished: &mut Unfinished,
        mut served: RankSet,
        pace: Pace<'_>,
    ) -> Result<()> {
        let (rank, mut outcome) = (self.roster.rank(), Ok(()));
        for peer in unfinished.recvs {
            let Link { ends, heads: [_, head], received } = &mut self.links[peer];
            let (recv, pair) = (&transfers[head.index], self.area.pair(rank, peer));
            let Some(sent) = ends.peek(pair) else { continue };
            if sent != recv.bytes() as u64 {
                outcome = Err(Transfer::mismatch(*received, (peer, sent), (rank, recv.bytes() as u64)));
                break;
            }
            let output = self.tuning.output_for(recv.bytes());
            // SAFETY: the ends are ours, the fragment has come, and the caller vouches for the buffer.
            let bytes = unsafe { ends.pop(pair, recv.buffer, (head.done, recv.bytes()), output) };
            *received += u64::from(head.done + bytes == recv.bytes());
            served.insert(peer);
            if !head.advance(bytes, transfers) {
                unfinished.recvs.remove(peer);
            }
        }
        if !served.is_empty() {
            pace.note_progress();
            Bell::ring(served.map(|peer| self.area.own_bell(peer)));
        }
        outcome
    }
}
