//! A set of one host's ranks.

use std::fmt;

use oxccl_core::{MAX_LOCAL_RANKS, name_ranks};

/// Ranks of one host, as one bit each. Iterates in rank order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RankSet(u64);

const _: () = assert!(MAX_LOCAL_RANKS <= u64::BITS as usize);

impl RankSet {
    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Adds `rank`.
    #[inline]
    pub fn insert(&mut self, rank: usize) {
        self.0 |= 1 << rank;
    }

    /// Takes `rank` out.
    #[inline]
    pub fn remove(&mut self, rank: usize) {
        self.0 &= !(1 << rank);
    }

    /// Whether `rank` is one of them.
    #[inline]
    pub fn contains(self, rank: usize) -> bool {
        self.0 >> rank & 1 == 1
    }

    /// The ranks in either set.
    #[inline]
    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The ranks for which `keep` holds.
    #[inline]
    pub fn such_that(self, keep: impl Fn(usize) -> bool) -> Self {
        self.filter(|&rank| keep(rank)).collect()
    }
}

impl Iterator for RankSet {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let rank = self.0.trailing_zeros() as usize;
        (self.0 != 0).then(|| {
            self.0 &= self.0 - 1;
            rank
        })
    }
}

impl FromIterator<usize> for RankSet {
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        Self(ranks.into_iter().fold(0, |bits, rank| bits | 1 << rank))
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name_ranks(*self))
    }
}
