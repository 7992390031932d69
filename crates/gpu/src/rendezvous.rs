//! A barrier among the ranks' streams that needs no kernel: each writes a word on every peer's board, and waits for
//! theirs.
//!
//! A graph cannot vary the values, so a stream clears the words that it has waited for. That is safe because barriers
//! take turns on two sets, and a call has an even number of them.
//!
//! A stream can only wait for a word to be at least some value. So the first barrier of a call carries a hash of the
//! signature and also its complement, and passes only if they are equal. Streams write the low half of a word and wait
//! on all of it, which leaves the high half for the host to make it pass for good, or never again.

use std::hash::{DefaultHasher, Hasher};
use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use oxccl_core::{Error, MAX_LOCAL_RANKS, Place, Signature, error};
use oxccl_node::{RankSet, Roster};

use crate::driver::table::{Address, MemOp};
use crate::layout::{Board, Launch};
use crate::monitor::Boards;

/// The sets of words. The complement goes with the even set.
const EVEN: usize = 0;
const ODD: usize = 1;
const COMPLEMENT: usize = 2;

/// [`Board::rendezvous`] is the hash, and below it one of these.
const AT_EVEN: u32 = 1;
const AT_ODD: u32 = 2;
const AT_LAST: u32 = 3;
const HASHES: u32 = 1 << 30;

/// High halves.
const ALWAYS: u32 = 1;
const NEVER: u32 = 0xc000_0000;

/// The barriers of one call.
pub struct Rendezvous {
    launch: Launch,
    peers: RankSet,
    call: [u64; 3],
    place: Place,
    hash: u32,
    pub count: usize,
}

impl Rendezvous {
    /// At least `count` barriers for call `number`. The ranks must agree on `place` as well as on the signature.
    pub fn new(
        launch: Launch,
        roster: &Roster,
        (number, signature): (u64, Signature),
        place: Place,
        count: usize,
    ) -> Self {
        // Its keys are fixed, and ranks of one wire version are built alike.
        let mut hasher = DefaultHasher::new();
        [signature.shape, signature.count, place.0].into_iter().for_each(|word| hasher.write_u64(word));
        let hash = 1 + (hasher.finish() % u64::from(HASHES - 1)) as u32;
        let call = [number, signature.shape, signature.count];
        Self { launch, peers: roster.peers(), call, place, hash, count: count.next_multiple_of(2) }
    }

    /// The first half of the `nth` barrier.
    pub fn arrive(&self, nth: usize) -> Vec<MemOp> {
        let (rank, own) = (self.launch.rank as usize, self.launch.board(self.launch.rank as usize));
        let mut writes = Vec::new();
        if nth == 0 {
            let fields = (own + offset_of!(Board, copied_call) as u64..).step_by(size_of::<u64>());
            writes.extend(fields.zip(self.call).map(|(address, value)| MemOp::write_64(address, value)));
            let place = MemOp::write_64(own + offset_of!(Board, copied_place) as u64, self.place.0);
            writes.extend(self.place.exists().then_some(place));
        }
        let at = if nth + 1 == self.count { AT_LAST } else { [AT_EVEN, AT_ODD][nth % 2] };
        writes.push(MemOp::write(own + offset_of!(Board, rendezvous) as u64, self.hash << 2 | at));
        writes.extend(self.words(nth).map(|(peer, set, value)| MemOp::write(self.word(peer, set, rank), value)));
        writes
    }

    /// The second half.
    pub fn depart(&self, nth: usize) -> Vec<MemOp> {
        let rank = self.launch.rank as usize;
        let words = || self.words(nth).map(|(peer, set, value)| (self.word(rank, set, peer), value));
        let waits = words().map(|(word, value)| MemOp::wait_64(word, value.into()));
        let leave = MemOp::write(self.launch.board(rank) + offset_of!(Board, rendezvous) as u64, 0);
        waits.chain([leave]).chain(words().map(|(word, _)| MemOp::write(word, 0))).collect()
    }

    /// Each word of a barrier, as its peer, its set and its value.
    fn words(&self, nth: usize) -> impl Iterator<Item = (usize, usize, u32)> {
        let sets =
            [(nth % 2, self.hash), (COMPLEMENT, HASHES - self.hash)].into_iter().take(if nth == 0 { 2 } else { 1 });
        self.peers.flat_map(move |peer| sets.clone().map(move |(set, value)| (peer, set, value)))
    }

    fn word(&self, owner: usize, set: usize, source: usize) -> Address {
        self.launch.board(owner) + (offset_of!(Board, arrivals) + low_half(set, source) * size_of::<u32>()) as u64
    }
}

fn low_half(set: usize, source: usize) -> usize {
    2 * (set * MAX_LOCAL_RANKS + source)
}

fn halves(board: &Board, set: usize, source: usize) -> (&AtomicU32, &AtomicU32) {
    (&board.arrivals[low_half(set, source)], &board.arrivals[low_half(set, source) + 1])
}

/// Lets this rank's stream pass every barrier. After a failure it then copies rubbish and still arrives, so peers are
/// first kept from believing it, except at a last barrier, by when they have read all that they need.
pub fn release(boards: &Boards, has_failed: bool) {
    for peer in (0..boards.size).filter(|&peer| has_failed && peer != boards.rank) {
        let board = boards.of(peer);
        // Sequentially consistent, so that a peer which is seen at a last barrier is held at the next call's first.
        let block = |set| _ = halves(board, set, boards.rank).1.compare_exchange(0, NEVER, SeqCst, SeqCst);
        block(EVEN);
        if board.rendezvous.load(SeqCst) & 3 != AT_LAST {
            block(ODD);
        }
    }
    boards.own().arrivals.iter().skip(1).step_by(2).for_each(|high| high.store(ALWAYS, SeqCst));
}

/// One look at a call that may be waiting.
pub struct Standstill {
    pub number: u64,
    pub call: String,
    pub missing: RankSet,
    /// Why it will never go on, if it has not moved during the look.
    pub trouble: Option<Error>,
}

/// `None` unless this rank's stream is at a barrier.
pub fn standstill(boards: &Boards, roster: &Roster) -> Option<Standstill> {
    // First, since a rank may do its part and then exit.
    let gone = roster.peers().such_that(|peer| roster.is_gone(peer));
    let (own, at) = (boards.own(), boards.own().rendezvous.load(SeqCst));
    let (hash, set) = (at >> 2, if at & 3 == AT_EVEN { EVEN } else { ODD });
    if at == 0 {
        return None;
    }
    let (number, ours) = copied_call(own);
    let posted = |peer| {
        let (low, high) = halves(own, set, peer);
        if high.load(SeqCst) == NEVER { 0 } else { low.load(SeqCst) }
    };
    let (missing, call) = (roster.peers().such_that(|peer| posted(peer) != hash), ours.label(number));
    let disagreement = { missing }.find(|&peer| posted(peer) != 0).map(|peer| match copied_call(boards.of(peer)).1 {
        theirs if theirs != ours => Signature::mismatch(number, (boards.rank, ours), (peer, theirs)),
        _ => {
            let place = |rank| (rank, Place(boards.of(rank).copied_place.load(Relaxed)));
            let [(a, of_a), (b, of_b)] = [boards.rank.min(peer), boards.rank.max(peer)].map(place);
            error!(Mismatch, "ranks disagree: rank {a} called {call} with {of_a}, but rank {b} with {of_b}")
        }
    });
    let lost = gone.such_that(|peer| posted(peer) == 0);
    let trouble = disagreement.or_else(|| (!lost.is_empty()).then(|| roster.loss(lost, &call)));
    Some(Standstill { number, call, missing, trouble: trouble.filter(|_| own.rendezvous.load(SeqCst) == at) })
}

/// The call at whose first barrier `peer` waits for this rank, if it does. It has then finished all its earlier ones.
pub fn call_awaiting_us(boards: &Boards, peer: usize) -> Option<Signature> {
    (halves(boards.own(), EVEN, peer).0.load(SeqCst) != 0).then(|| copied_call(boards.of(peer)).1)
}

fn copied_call(board: &Board) -> (u64, Signature) {
    let [number, shape, count] = board.copied_call.each_ref().map(|word| word.load(Relaxed));
    (number, Signature { shape, count })
}
