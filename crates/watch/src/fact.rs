//! Facts about the order in which calls can end, and the deadlocks that follow from them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Write;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A message spells out no more of a cycle's calls.
const MOST_NAMED: usize = 8;

/// One call of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallId {
    #[serde(with = "postcard::fixint::le")]
    pub communicator: u64,
    pub rank: usize,
    pub serial: u64,
}

/// Why a peer cannot do what a call needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    /// A rank's calls run one at a time, and it is in another.
    Call,
    /// The call is on a stream, behind another communicator's.
    Stream,
    /// It has yet to make the call, and no thread of its process can.
    Threads,
    /// The same, but its process has other threads, which might. It proves nothing.
    SomeThreads,
}

/// `call` needs `peer`, and so cannot end before all the calls in one of the sets of `until` have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fact {
    pub call: CallId,
    pub reason: Reason,
    pub peer: usize,
    pub label: String,
    /// That of the call's rank.
    pub timeout: Option<Duration>,
    pub until: Vec<Vec<CallId>>,
}

/// The facts about `first`, and about the calls that they lead to, the nearest first.
pub fn leading_from<'a>(first: CallId, facts: impl IntoIterator<Item = &'a Fact>) -> Vec<&'a Fact> {
    let (mut unvisited, mut queue, mut found) = (by_call(facts), VecDeque::from([first]), Vec::new());
    while let Some(call) = queue.pop_front() {
        for fact in unvisited.remove(&call).unwrap_or_default() {
            queue.extend(fact.until.iter().flatten());
            found.push(fact);
        }
    }
    found
}

fn by_call<'a>(facts: impl IntoIterator<Item = &'a Fact>) -> BTreeMap<CallId, BTreeSet<&'a Fact>> {
    let mut by_call = BTreeMap::<_, BTreeSet<_>>::new();
    facts.into_iter().for_each(|fact| _ = by_call.entry(fact.call).or_default().insert(fact));
    by_call
}

/// Calls of which each waits for the next, and the last for the first.
pub struct Cycle<'a>(pub Vec<&'a Fact>);

impl<'a> Cycle<'a> {
    /// The one that keeps `call` from ever ending, if the facts show that.
    pub fn holding(call: CallId, facts: impl IntoIterator<Item = &'a Fact>) -> Option<Self> {
        // Of the calls that are left, none can be the first to end.
        let mut stuck = by_call(facts.into_iter().filter(|fact| !fact.until.is_empty()));
        loop {
            let before = BTreeSet::from_iter(stuck.keys().copied());
            let holds = |fact: &&Fact| fact.until.iter().all(|calls| calls.iter().any(|call| before.contains(call)));
            stuck.values_mut().for_each(|facts| facts.retain(holds));
            stuck.retain(|_, facts| !facts.is_empty());
            if stuck.len() == before.len() {
                break;
            }
        }
        let (mut path, mut next) = (Vec::<&Fact>::new(), call);
        while path.iter().all(|fact| fact.call != next) {
            let fact = *stuck.get(&next)?.first()?;
            // Among a process's threads, the one with the peer's number is most likely the peer's.
            let holders = fact.until.iter().flatten().filter(|holder| stuck.contains_key(holder));
            next = *holders.min_by_key(|holder| (holder.rank != fact.peer, **holder == fact.call))?;
            path.push(fact);
        }
        path.drain(..path.iter().position(|fact| fact.call == next)?);
        // So that it reads the same on all ranks.
        let least = (0..path.len()).min_by_key(|&place| (path[place].call.rank, path[place].call))?;
        path.rotate_left(least);
        Some(Self(path))
    }

    /// "rank 0 waits in recv #1 for rank 1; rank 1 waits in recv #1 for rank 0".
    pub fn describe(&self) -> String {
        let Self(facts) = self;
        let is_mixed = facts.iter().any(|fact| fact.call.communicator != facts[0].call.communicator);
        let mut text = String::new();
        for (place, Fact { call, reason, peer, label, .. }) in facts.iter().enumerate().take(MOST_NAMED) {
            let (separator, next) = (if place == 0 { "" } else { "; " }, facts[(place + 1) % facts.len()].call);
            let on = if is_mixed { format!("on communicator {:016x}, ", call.communicator) } else { String::new() };
            let why = match reason {
                Reason::Call => "",
                Reason::Stream => ", whose call is on a stream behind one",
                _ if facts.len() == 1 => ", which no other thread can drive (one thread needs a group for several)",
                _ if is_mixed || next.rank != *peer => ", whose process is blocked",
                _ => "",
            };
            let _ = write!(text, "{separator}{on}rank {} waits in {label} for rank {peer}{why}", call.rank);
            if is_mixed && !why.is_empty() {
                let _ = write!(text, " on communicator {:016x}", next.communicator);
            }
        }
        if facts.len() > MOST_NAMED {
            let _ = write!(text, "; and so on, through {} calls in all", facts.len());
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(rank: usize) -> CallId {
        CallId { communicator: 1, rank, serial: 0 }
    }

    fn fact(rank: usize, until: &[&[usize]]) -> Fact {
        let until = Vec::from_iter(until.iter().map(|ranks| Vec::from_iter(ranks.iter().map(|&rank| call(rank)))));
        Fact {
            call: call(rank),
            reason: Reason::Call,
            peer: until[0][0].rank,
            label: "recv".into(),
            timeout: None,
            until,
        }
    }

    fn cycle(rank: usize, facts: &[Fact]) -> Option<Vec<usize>> {
        Cycle::holding(call(rank), facts).map(|cycle| cycle.0.iter().map(|fact| fact.call.rank).collect())
    }

    #[test]
    fn a_chain_is_no_cycle() {
        assert_eq!(cycle(0, &[fact(0, &[&[1]]), fact(1, &[&[2]]), fact(2, &[&[3]])]), None);
    }

    #[test]
    fn a_cycle_reads_the_same_from_anywhere() {
        let facts = [fact(0, &[&[2]]), fact(1, &[&[2]]), fact(2, &[&[3]]), fact(3, &[&[1]]), fact(3, &[&[4]])];
        (0..4).for_each(|rank| assert_eq!(cycle(rank, &facts), Some(vec![1, 2, 3])));
    }

    #[test]
    fn one_thread_that_can_go_on_breaks_a_cycle() {
        assert_eq!(cycle(0, &[fact(0, &[&[1], &[2]]), fact(1, &[&[0]]), fact(2, &[&[3]])]), None);
        assert_eq!(cycle(0, &[fact(0, &[&[1], &[2]]), fact(1, &[&[0]]), fact(2, &[&[1]])]), Some(vec![0, 1]));
    }

    #[test]
    fn a_thread_needs_all_the_calls_of_its_group() {
        assert_eq!(cycle(0, &[fact(0, &[&[2, 1]]), fact(1, &[&[0]])]), Some(vec![0, 1]));
    }

    #[test]
    fn a_long_cycle_is_cut_short() {
        let facts = Vec::from_iter((0..100).map(|rank| fact(rank, &[&[(rank + 1) % 100]])));
        let text = Cycle::holding(call(50), &facts).unwrap().describe();
        assert!(text.starts_with("rank 0 waits in recv for rank 1; rank 1 waits"), "{text}");
        assert!(text.ends_with("for rank 8; and so on, through 100 calls in all"), "{text}");
    }
}
