//! How far the hosts' clocks differ, as far as the records prove it.
//!
//! A collective with no root cannot end on one rank before it has begun on another. Where it seems to have, the clocks
//! differ by about as much as its ends do. Calls on a stream prove nothing, since their ends are not recorded.

use std::collections::BTreeMap;

use oxccl_recorder::CallState;

use super::ranks::{Communicator, Rank, collective};

/// Below this, the proof may be an error of the recorder's own times.
const LEAST_PROOF_NS: i128 = 100_000;

/// The nanoseconds by which each host is ahead of the first that was compared with it.
pub struct Clocks(BTreeMap<String, i128>);

impl Clocks {
    pub fn of(communicators: &[Communicator]) -> Self {
        let mut clocks = BTreeMap::new();
        for communicator in communicators {
            let host = |rank: &Rank| rank.process().0.to_owned();
            let ranks = || communicator.ranks.values();
            let Some(base) = ranks().find(|rank| clocks.contains_key(&host(rank))).or(ranks().next()) else { continue };
            let (base_ahead, base_spans) = (*clocks.entry(host(base)).or_insert(0), spans(base));
            for rank in ranks() {
                clocks.entry(host(rank)).or_insert_with(|| base_ahead + ahead(&spans(rank), &base_spans));
            }
        }
        Self(clocks)
    }

    /// One of `rank`'s times, by the common clock.
    pub fn common(&self, rank: &Rank, time_ns: u64) -> i128 {
        i128::from(time_ns) - self.0.get(rank.process().0).unwrap_or(&0)
    }

    pub fn corrections(&self) -> impl Iterator<Item = (&str, i128)> {
        self.0.iter().filter(|(_, ahead)| **ahead != 0).map(|(host, ahead)| (&**host, *ahead))
    }
}

/// The beginning and the end of each finished collective that has no root, by its number.
fn spans(rank: &Rank) -> BTreeMap<u64, [i128; 2]> {
    let finished = rank.record.calls.iter().filter(|call| call.state == CallState::Done);
    let rootless = finished.filter(|call| collective(call).is_some_and(|collective| !collective.has_root()));
    rootless.map(|call| (call.number, [call.begin_ns, call.end_ns.unwrap_or(call.begin_ns)].map(i128::from))).collect()
}

fn ahead(ours: &BTreeMap<u64, [i128; 2]>, base: &BTreeMap<u64, [i128; 2]>) -> i128 {
    let pairs = Vec::from_iter(ours.iter().filter_map(|(number, ours)| Some((*ours, *base.get(number)?))));
    let is_impossible = |([begin, end], [base_begin, base_end]): &&([i128; 2], [i128; 2])| {
        (begin - base_end).max(base_begin - end) > LEAST_PROOF_NS
    };
    // A call whose end is not recorded can have lasted a while, so a few prove nothing.
    if 2 * pairs.iter().filter(is_impossible).count() <= pairs.len() {
        return 0;
    }
    let mut differences = Vec::from_iter(pairs.iter().map(|([_, end], [_, base_end])| end - base_end));
    *differences.select_nth_unstable(pairs.len() / 2).1
}
