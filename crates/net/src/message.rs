//! What ranks say to each other in set-up, after their greetings.

use oxccl_core::{Error, error, name_ranks};
use serde::{Deserialize, Serialize};

use crate::excuse::Excuse;

/// The most ranks that a message names.
const MAX_NAMED: usize = oxccl_core::MAX_LOCAL_RANKS;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// Down: the rank is taken as a child.
    Welcome,
    /// Down: the hub has children enough, and sends the rank on to this one of its neighbours.
    Referred(Neighbour),
    /// Up, to the hub that referred it: the rank has found its parent.
    Settled,
    /// Up: some ranks' parts of an exchange.
    Parts { round: u64, parts: Vec<(usize, Vec<u8>)> },
    /// Up: a claim on a rank was refused.
    Refused(Error),
    /// Down, while an exchange drags on.
    Missing(Missing),
    /// Down: every part.
    Whole { parts: Vec<Vec<u8>>, facts: Facts },
    /// Either way: the sender gives up, or turns the receiver away.
    Failed(Error),
    /// Up: a rank will not come.
    Excused(Excuse),
    /// Up: the excuses with these tokens no longer hold.
    Retracted(Vec<u64>),
}

/// A rank of this network namespace that takes children, and the name under which it listens for them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Neighbour {
    pub rank: usize,
    pub name: [u8; 8],
}

/// What only the top of the tree can tell.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Facts {
    /// No link of the tree is TCP.
    pub is_local: bool,
    /// Drawn for this set-up.
    pub nonce: [u8; 16],
}

/// The ranks that an exchange waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Missing {
    named: Vec<usize>,
    more: usize,
}

impl Missing {
    pub fn new(ranks: &[usize]) -> Self {
        let (named, more) = ranks.split_at(ranks.len().min(MAX_NAMED));
        Self { named: named.to_vec(), more: more.len() }
    }

    pub fn names(&self, rank: usize) -> bool {
        self.named.contains(&rank)
    }
}

impl std::fmt::Display for Missing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (name_ranks(self.named.iter().copied()), self.more) {
            (named, _) if named.is_empty() => f.write_str("the first rank that came to answer"),
            (named, 0) => f.write_str(&named),
            (named, more) => write!(f, "{named} and {more} more"),
        }
    }
}

pub fn claimed_twice(rank: usize) -> Error {
    error!(InvalidArgument, "rank {rank} is claimed twice")
}

pub fn claimed_late(rank: usize) -> Error {
    error!(InvalidArgument, "{}: this unique id has already been used", claimed_twice(rank))
}
