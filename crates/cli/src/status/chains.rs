//! Following the waits to where they end.
//!
//! A rank that is awaited may be waiting in turn, here or in another communicator of its process.

use std::collections::{BTreeMap, VecDeque};

use super::ranks::{Communicator, Rank, State};

/// A communicator's index, and a rank in it.
pub type Node = (usize, usize);

/// Records are not read at one moment, so younger waits may only seem to form a cycle.
const LEAST_AGE_OF_A_CYCLE_NS: u64 = 1_000_000_000;

pub struct Chains<'a> {
    communicators: &'a [Communicator],
    /// The ranks of each process and device that wait.
    waiters: BTreeMap<Seat<'a>, Vec<Node>>,
    /// How many ranks each process and device has in each communicator.
    company: BTreeMap<(usize, Seat<'a>), usize>,
}

type Seat<'a> = ((&'a str, u32), &'a str);

fn seat(rank: &Rank) -> Seat<'_> {
    (rank.process(), &rank.record.identity.device)
}

impl<'a> Chains<'a> {
    pub fn new(communicators: &'a [Communicator]) -> Self {
        let mut chains = Self { communicators, waiters: BTreeMap::new(), company: BTreeMap::new() };
        for (index, communicator) in communicators.iter().enumerate() {
            for (&number, rank) in &communicator.ranks {
                *chains.company.entry((index, seat(rank))).or_default() += 1;
                chains
                    .waiters
                    .entry(seat(rank))
                    .or_default()
                    .extend((!rank.waits().is_empty()).then_some((index, number)));
            }
        }
        chains
    }

    pub fn rank(&self, (index, rank): Node) -> Option<&'a Rank> {
        self.communicators[index].ranks.get(&rank)
    }

    /// For each rank that the waits of a communicator end at, a chain from one of its waiters to that rank.
    pub fn to_roots(&self, index: usize) -> Vec<Vec<Node>> {
        let mut came_from = BTreeMap::new();
        let mut roots = Vec::new();
        // One waiter after another, so that a chain starts at the lowest that it holds up.
        for start in self.waiters_of(index) {
            let mut queue = VecDeque::from([(start, None)]);
            while let Some((node, before)) = queue.pop_front() {
                if came_from.contains_key(&node) {
                    continue;
                }
                came_from.insert(node, before);
                let next = self.next(node);
                roots.extend((next.is_empty() && before.is_some()).then_some(node));
                queue.extend(next.into_iter().filter(|it| !came_from.contains_key(it)).map(|it| (it, Some(node))));
            }
        }
        roots.sort();
        let chain = |root| {
            let mut chain = Vec::from_iter(std::iter::successors(Some(root), |node| came_from[node]));
            chain.reverse();
            chain
        };
        roots.into_iter().map(chain).collect()
    }

    /// Ranks of which each has long waited for the next, and the last for the first. It may be empty.
    pub fn cycle(&self, index: usize) -> Vec<Node> {
        let Some(start) = self.waiters_of(index).next() else { return Vec::new() };
        let (mut path, mut places) = (Vec::new(), BTreeMap::new());
        for node in std::iter::successors(Some(start), |&node| self.next(node).first().copied()) {
            if let Some(first) = places.insert(node, path.len()) {
                let cycle = path.split_off(first);
                return if cycle.iter().filter_map(|&node| self.rank(node)).all(has_waited_long) {
                    cycle
                } else {
                    Vec::new()
                };
            }
            path.push(node);
        }
        Vec::new()
    }

    fn waiters_of(&self, index: usize) -> impl Iterator<Item = Node> {
        let ranks = self.communicators[index].ranks.iter();
        ranks
            .filter(|(_, rank)| rank.waits().iter().any(|wait| !wait.peers.is_empty()))
            .map(move |(&rank, _)| (index, rank))
    }

    fn next(&self, node @ (index, _): Node) -> Vec<Node> {
        let Some(rank) = self.rank(node) else { return Vec::new() };
        if !rank.waits().is_empty() || matches!(rank.state(), State::Failed | State::Running) {
            return rank.waits().iter().flat_map(|wait| &wait.peers).map(|&peer| (index, peer)).collect();
        }
        // Of several threads with ranks in a communicator, nothing says which has which.
        let is_alone = |index| self.company[&(index, seat(rank))] == 1;
        let elsewhere = self.waiters[&seat(rank)].iter().copied();
        elsewhere.filter(|&(other, _)| is_alone(index) && is_alone(other)).collect()
    }
}

fn has_waited_long(rank: &Rank) -> bool {
    let age = |since_ns| rank.record.taken_at_ns.saturating_sub(since_ns);
    rank.state() == State::Failed || rank.waits().iter().all(|wait| age(wait.since_ns) >= LEAST_AGE_OF_A_CYCLE_NS)
}
