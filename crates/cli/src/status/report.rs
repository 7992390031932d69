//! What is made of the records. It is the JSON document's analysis, and the text is made from it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use oxccl_recorder::Dump;
use serde::Serialize;
use serde_json::json;

use super::chains::{Chains, Node};
use super::clocks::Clocks;
use super::lateness::Lateness;
use super::ranks::{Communicator, Rank, Runs, State};

#[derive(Serialize)]
pub struct Report {
    /// In the order of the communicators.
    pub communicators: Vec<Summary>,
    /// For each host whose times were corrected, the seconds by which its clock is ahead.
    pub clocks: BTreeMap<String, f64>,
}

#[derive(Serialize)]
pub struct Summary {
    pub communicator: String,
    pub size: usize,
    pub missing: Runs,
    pub ranks: Vec<Row>,
    /// Each leads from a waiting rank to one that waits for nobody.
    pub chains: Vec<Vec<Member>>,
    /// Only where there is no such chain.
    pub cycle: Vec<Member>,
    pub late: Lateness,
    /// The longest first.
    pub awaited: Vec<Awaited>,
}

#[derive(Serialize)]
pub struct Row {
    pub rank: usize,
    pub state: State,
    /// The one that it is in, or else its last.
    pub call: Option<String>,
    pub in_call: bool,
    /// For how long that has been so.
    pub seconds: f64,
    pub waits_for: BTreeSet<usize>,
}

/// How long a rank's peers have waited for it in all. It may be missing.
#[derive(Serialize)]
pub struct Awaited {
    pub rank: usize,
    pub seconds: f64,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Member {
    pub communicator: String,
    pub rank: usize,
    /// Its communicator's place in the report.
    #[serde(skip)]
    pub index: usize,
}

pub fn seconds(nanoseconds: impl Into<i128>) -> f64 {
    nanoseconds.into() as f64 / 1e9
}

impl Report {
    pub fn new(communicators: &[Communicator], clocks: &Clocks) -> Self {
        let waits = Chains::new(communicators);
        let member =
            |(index, rank): Node| Member { communicator: communicators[index].fingerprint.clone(), rank, index };
        let members = |nodes: Vec<Node>| Vec::from_iter(nodes.into_iter().map(member));
        let summary = |(index, communicator): (usize, &Communicator)| {
            let chains = Vec::from_iter(waits.to_roots(index).into_iter().map(members));
            Summary {
                communicator: communicator.fingerprint.clone(),
                size: communicator.size,
                missing: communicator.missing(),
                ranks: rows(communicator),
                cycle: if chains.is_empty() { members(waits.cycle(index)) } else { Vec::new() },
                chains,
                late: Lateness::of(communicator, clocks),
                awaited: awaited(communicator),
            }
        };
        Self {
            communicators: communicators.iter().enumerate().map(summary).collect(),
            clocks: clocks.corrections().map(|(host, ahead)| (host.to_owned(), seconds(ahead))).collect(),
        }
    }

    /// A dump with more in it, on one line.
    pub fn to_json(&self, communicators: &[Communicator]) -> Result<String> {
        #[derive(Serialize)]
        struct Document<'a> {
            #[serde(flatten)]
            heading: serde_json::Map<String, serde_json::Value>,
            #[serde(flatten)]
            report: &'a Report,
            ranks: Vec<&'a Rank>,
        }
        let mut heading: serde_json::Map<_, _> = serde_json::from_value(json!(Dump::new(Vec::new())))?;
        heading.remove("ranks");
        let ranks = communicators.iter().flat_map(|communicator| communicator.ranks.values()).collect();
        Ok(serde_json::to_string(&Document { heading, report: self, ranks })? + "\n")
    }
}

impl Summary {
    pub fn row(&self, rank: usize) -> Option<&Row> {
        self.ranks.binary_search_by_key(&rank, |row| row.rank).ok().map(|at| &self.ranks[at])
    }
}

fn awaited(communicator: &Communicator) -> Vec<Awaited> {
    let mut sums = BTreeMap::<_, f64>::new();
    for link in communicator.ranks.values().flat_map(|rank| &rank.record.links).filter(|link| link.waited_ns > 0) {
        *sums.entry(link.peer).or_default() += seconds(link.waited_ns);
    }
    let mut awaited = Vec::from_iter(sums.into_iter().map(|(rank, seconds)| Awaited { rank, seconds }));
    awaited.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    awaited
}

fn rows(communicator: &Communicator) -> Vec<Row> {
    let row = |(&number, rank): (&usize, &Rank)| {
        let (call, since_ns) = rank.call();
        Row {
            rank: number,
            state: rank.state(),
            call,
            in_call: rank.is_in_a_call(),
            seconds: seconds(rank.record.taken_at_ns.saturating_sub(since_ns)),
            waits_for: rank.waits().iter().flat_map(|wait| wait.peers.iter().copied()).collect(),
        }
    };
    communicator.ranks.iter().map(row).collect()
}
