//! What a rank says of its part in recovery.

use std::collections::BTreeSet;
use std::fmt;

use oxccl_core::{Error, name_ranks};
use serde::{Deserialize, Serialize};

/// The most ranks that a message names.
const MAX_NAMED: usize = 16;

/// A rank's latest call, and what it has learnt in earlier ones.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// Counts this rank's calls. Ranks differ in it, since those that a shrink excludes make none.
    pub call: u64,
    pub request: Request,
    pub stage: Stage,
    /// The new communicator's id, wrapped in the old one's.
    pub id: Option<Vec<u8>>,
    /// Whether the communicator was revoked, so that no later shrink takes an excluded rank back.
    pub is_final: bool,
    /// Calls, each with its rank, that must end before this one can.
    pub behind: BTreeSet<(usize, u64)>,
    /// The calls that have failed, here or on a rank that this one has heard of, and why the last one did. It tells a
    /// rank that tries again from one that has yet to hear of the failure.
    pub failures: u64,
    pub failure: Option<Error>,
    /// How often the survivors have agreed on the lost ranks, and on which the last time.
    pub censuses: u64,
    pub lost: BTreeSet<usize>,
    /// In a census, those that this rank has found or heard to be lost.
    pub suspects: BTreeSet<usize>,
    pub has_aborted: bool,
}

/// A call, with the arguments on which its ranks must agree.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Request {
    #[default]
    Census,
    Shrink(BTreeSet<usize>),
    Grow(usize),
    /// Of a revoked communicator.
    Split,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Unused,
    Waiting,
    /// The leader has seen all come, and they are to join the id.
    Summoning,
    /// It joins, or has returned.
    Past,
    Failed,
}

impl Notice {
    /// What a peer has posted in a communicator of `size` ranks, unless it is garbled.
    pub fn read(bytes: &[u8], size: usize) -> Option<Self> {
        let notice = if bytes.is_empty() { Self::default() } else { postcard::from_bytes::<Self>(bytes).ok()? };
        let excluded = if let Request::Shrink(excluded) = &notice.request { excluded.last() } else { None };
        let highest = [notice.lost.last(), notice.suspects.last(), notice.behind.last().map(|it| &it.0), excluded];
        let fits = highest.into_iter().flatten().all(|&rank| rank < size) && notice.failures < u64::MAX;
        fits.then_some(notice)
    }
}

impl Request {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Census => "lost_ranks",
            Self::Shrink(_) => "shrink",
            Self::Grow(_) => "grow",
            Self::Split => "split",
        }
    }

    pub fn excludes(&self, rank: usize) -> bool {
        matches!(self, Self::Shrink(excluded) if excluded.contains(&rank))
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shrink(excluded) if excluded.is_empty() => f.write_str("shrink excluding no rank"),
            Self::Shrink(excluded) => write!(f, "shrink excluding {}", name_some(excluded.iter().copied())),
            Self::Grow(size) => write!(f, "grow to {size} ranks"),
            Self::Census | Self::Split => f.write_str(self.name()),
        }
    }
}

/// As [`name_ranks`], for a list of any length.
pub fn name_some(ranks: impl IntoIterator<Item = usize>) -> String {
    let mut ranks = ranks.into_iter();
    match (name_ranks(ranks.by_ref().take(MAX_NAMED)), ranks.count()) {
        (named, 0) => named,
        (named, more) => format!("{named} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_that_names_a_stranger_is_garbled() {
        let naming_4 = [
            Notice { lost: [4].into(), ..Notice::default() },
            Notice { suspects: [0, 4].into(), ..Notice::default() },
            Notice { behind: [(4, 1)].into(), ..Notice::default() },
            Notice { request: Request::Shrink([4].into()), ..Notice::default() },
        ];
        for notice in naming_4 {
            let bytes = postcard::to_stdvec(&notice).unwrap();
            assert!(Notice::read(&bytes, 5) == Some(notice));
            assert!(Notice::read(&bytes, 4).is_none() && Notice::read(&bytes[..bytes.len() - 1], 5).is_none());
        }
    }
}
