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

    /// The ranks above `rank`, and then the others. If all ranks took their peers in one order, each peer's cache
    /// would serve all of them at once.
    #[inline]
    pub fn after(self, rank: usize) -> impl Iterator<Item = usize> {
        let turn = rank as u32 + 1;
        Self(self.0.rotate_right(turn)).map(move |place| (place + turn as usize) % u64::BITS as usize)
    }

    /// The ranks for which `keep` holds.
    #[inline(always)]
    pub fn such_that(self, keep: impl Fn(usize) -> bool) -> Self {
        // An iterator's adapters are not always inlined, and this is the body of every spin.
        let mut kept = Self::default();
        for rank in self {
            kept.0 |= u64::from(keep(rank)) << rank;
        }
        kept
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_starts_with_the_next() {
        let after = |rank| Vec::from_iter(RankSet::from_iter([0, 2, 5, 63]).after(rank));
        assert_eq!([1, 2, 62, 63].map(after), [[2, 5, 63, 0], [5, 63, 0, 2], [63, 0, 2, 5], [0, 2, 5, 63]]);
    }
}
