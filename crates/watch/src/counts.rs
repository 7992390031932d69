//! How many calls of each kind a rank has begun.
//!
//! Any thread may count meetings and tagged messages. The rest has one writer: the thread whose turn it is on the rank.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_core::{Direction, Put, SIGNALS, Transfer, Wait};

use crate::needs::Of;

/// Each `add_` that returns a number gives that of the call, from 1.
pub struct Counts {
    collectives: AtomicU64,
    meetings: AtomicU64,
    peers: Box<[WithPeer]>,
}

#[derive(Default)]
struct WithPeer {
    /// Both by direction.
    transfers: [AtomicU64; 2],
    tagged: [AtomicU64; 2],
    signals: OnceLock<Box<[Signal; SIGNALS]>>,
}

#[derive(Default)]
struct Signal {
    raised: AtomicU64,
    awaited: AtomicU64,
}

impl Counts {
    pub fn new(size: usize) -> Self {
        Self { collectives: 0.into(), meetings: 0.into(), peers: (0..size).map(|_| WithPeer::default()).collect() }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn start_after(&self, collectives: u64) {
        self.collectives.store(collectives, Relaxed);
    }

    #[inline(always)]
    pub fn add_collective(&self) -> u64 {
        advance(&self.collectives, 1)
    }

    #[inline(always)]
    pub fn add_transfer(&self, transfer: &Transfer) -> u64 {
        advance(&self.peers[transfer.peer].transfers[transfer.direction as usize], 1)
    }

    pub fn add_put(&self, put: &Put) -> u64 {
        advance(&self.signal(put.peer, put.signal).raised, 1)
    }

    pub fn add_wait(&self, wait: &Wait) -> u64 {
        advance(&self.signal(wait.peer, wait.signal).awaited, wait.count.into())
    }

    pub fn add_meeting(&self) -> u64 {
        self.meetings.fetch_add(1, Relaxed) + 1
    }

    /// A receive from any rank counts for all.
    pub fn add_tagged(&self, direction: Direction, peer: Option<usize>) {
        let peers = peer.map_or(&self.peers[..], |peer| &self.peers[peer..=peer]);
        peers.iter().for_each(|peer| _ = peer.tagged[direction as usize].fetch_add(1, Relaxed));
    }

    pub fn meetings(&self) -> u64 {
        self.meetings.load(Relaxed)
    }

    /// Whether the rank has begun the call that `asker` needs. Room is no matter of counts.
    pub fn has_begun(&self, asker: usize, of: Of) -> bool {
        let WithPeer { transfers, tagged, signals } = &self.peers[asker];
        let (count, number) = match of {
            Of::Collective(number) => (Some(&self.collectives), number),
            Of::Meeting(number) => (Some(&self.meetings), number),
            Of::Send(number) => (Some(&transfers[Direction::Send as usize]), number),
            Of::Recv(number) => (Some(&transfers[Direction::Recv as usize]), number),
            Of::Tagged { is_send, number } => (Some(&tagged[usize::from(!is_send)]), number),
            Of::Signal(signal, number) => {
                (signals.get().and_then(|signals| signals.get(usize::from(signal))).map(|it| &it.raised), number)
            }
            Of::Room { .. } => return false,
        };
        count.map_or(0, |count| count.load(Relaxed)) >= number
    }

    fn signal(&self, peer: usize, signal: usize) -> &Signal {
        &self.peers[peer].signals.get_or_init(|| Box::new([(); SIGNALS].map(|()| Signal::default())))[signal]
    }
}

/// Adds to a count that has one writer, and returns the sum.
#[inline(always)]
fn advance(count: &AtomicU64, by: u64) -> u64 {
    let sum = count.load(Relaxed) + by;
    count.store(sum, Relaxed);
    sum
}
