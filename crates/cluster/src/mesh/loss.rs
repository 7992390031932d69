//! What has become of ranks that are gone, and which collectives that dooms.
//!
//! A rank has links to few others, so news of a loss is passed on until all have it. An exit after the last call is no
//! error, so the news says from which turn on it matters. A rank that leaves or fails says that itself. Of one that
//! dies, each witness knows only this: it cannot have finished a collective that needs every rank, if the witness has
//! not yet begun it.

use std::fmt;

use oxccl_core::{Error, ErrorKind, error, quote_failure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Ended,
    /// A death does that to a connection with bytes unread, but so can a firewall.
    Reset,
    Silent,
    Aborted,
    Unreachable(String),
    Failed(Error),
    /// Its port or a half-made link is closed, so it could not say why.
    Vanished,
    Left,
}

impl Fate {
    pub fn after(failure: Error) -> Self {
        if failure.kind() == ErrorKind::Aborted { Self::Aborted } else { Self::Failed(failure) }
    }

    /// A rank that died or aborted is a likelier cause than one that then failed or left.
    fn blame(&self) -> u8 {
        match self {
            Self::Ended | Self::Silent | Self::Aborted => 4,
            Self::Reset => 3,
            Self::Unreachable(_) | Self::Failed(_) => 2,
            Self::Left => 1,
            Self::Vanished => 0,
        }
    }
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ended => f.write_str("whose process has ended"),
            Self::Reset => f.write_str("whose process has ended, or whose connection was reset"),
            Self::Silent => f.write_str("whose host has gone silent"),
            Self::Aborted => f.write_str("which aborted its communicator"),
            Self::Unreachable(why) => write!(f, "which cannot be reached: {why}"),
            Self::Failed(cause) if cause.kind() == ErrorKind::Revoked => f.write_str("which revoked its communicator"),
            Self::Failed(cause) => f.write_str(&quote_failure(cause.message())),
            Self::Vanished => f.write_str("whose process has ended, or which has destroyed its communicator"),
            Self::Left => f.write_str("which has destroyed its communicator"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loss {
    pub rank: usize,
    pub fate: Fate,
    /// The rank that saw it. Only the way between the two may be broken.
    pub witness: usize,
    /// The first collective that cannot finish.
    pub from_turn: u64,
    /// If not, it says nothing of collectives with a root, in which some ranks finish before others begin.
    pub is_certain: bool,
}

impl Loss {
    /// For `call` on `rank`. All ranks of a collective report a disagreement in the same words.
    pub fn error(&self, call: &str, rank: usize, is_collective: bool) -> Error {
        match &self.fate {
            Fate::Failed(cause) if is_collective && cause.kind() == ErrorKind::Mismatch => cause.clone(),
            _ if self.rank == rank && self.witness != rank => {
                error!(Remote, "{call} on rank {rank} needs rank {}, which has lost its connection to it", self.witness)
            }
            fate @ (Fate::Reset | Fate::Silent) if self.witness != rank => {
                error!(Remote, "{call} on rank {rank} needs rank {}, {fate} (seen by rank {})", self.rank, self.witness)
            }
            fate => error!(Remote, "{call} on rank {rank} needs rank {}, {fate}", self.rank),
        }
    }

    fn outweighs(&self, other: &Self) -> bool {
        self.from_turn <= other.from_turn
            && self.is_certain >= other.is_certain
            && self.fate.blame() >= other.fate.blame()
    }
}

/// The losses that no other outweighs. However many ranks end, these are few.
#[derive(Debug, Default)]
pub struct Losses(Vec<Loss>);

impl Losses {
    /// Returns whether it is news.
    pub fn add(&mut self, loss: &Loss) -> bool {
        let is_news = !self.0.iter().any(|known| known.outweighs(loss));
        if is_news {
            self.0.retain(|known| !loss.outweighs(known));
            self.0.push(loss.clone());
        }
        is_news
    }

    pub fn all(&self) -> &[Loss] {
        &self.0
    }

    /// The likeliest reason why the collective of this turn cannot finish, if there is one.
    pub fn dooming(&self, turn: u64, needs_all: bool) -> Option<&Loss> {
        likeliest(self.0.iter().filter(|loss| loss.from_turn <= turn && (loss.is_certain || needs_all)))
    }

    /// A rank that went before it could say why has most likely heard the same news.
    pub fn explain(&self, loss: Loss) -> Loss {
        let cause = likeliest(self.0.iter()).filter(|it| it.rank != loss.rank && it.fate.blame() > Fate::Left.blame());
        match cause.filter(|_| loss.fate == Fate::Vanished) {
            Some(Loss { rank, fate, .. }) => {
                Loss { fate: Fate::Unreachable(format!("it has gone, perhaps because of rank {rank}, {fate}")), ..loss }
            }
            None => loss,
        }
    }

    /// What is known of `rank`.
    pub fn of(&self, rank: usize) -> Option<&Loss> {
        likeliest(self.0.iter().filter(|loss| loss.rank == rank))
    }
}

/// Of equally likely causes, the first.
pub fn likeliest<'a>(losses: impl Iterator<Item = &'a Loss>) -> Option<&'a Loss> {
    losses.min_by_key(|loss| u8::MAX - loss.fate.blame())
}
