//! The table of a communicator's links.

use std::cmp::Reverse;

use oxccl_recorder::LinkRecord;

use super::ranks::Communicator;
use super::report::seconds;
use super::table::Table;
use crate::units::{bytes, time};

/// Those of four ranks.
const MOST_ROWS: usize = 12;
const WORST: usize = 8;

/// Unless `all` are wanted, of many only the worst, and one row for the rest.
pub fn table(communicator: &Communicator, all: bool) -> Option<Table<7>> {
    let ranks = communicator.ranks.iter();
    let mut links = Vec::from_iter(ranks.flat_map(|(&rank, it)| it.record.links.iter().map(move |link| (rank, link))));
    let mut rest = Vec::new();
    if links.len() > MOST_ROWS && !all {
        links.sort_by_key(|(_, link)| Reverse((link.errors, link.retries, link.waited_ns, link.sent_bytes)));
        rest = links.split_off(WORST);
    }
    let mut rows =
        Vec::from_iter(links.iter().map(|(rank, link)| row(rank.to_string(), link.peer.to_string(), &[link])));
    if !rest.is_empty() {
        rows.push(row(
            format!("{} more", rest.len()),
            String::new(),
            &Vec::from_iter(rest.iter().map(|(_, link)| *link)),
        ));
    }
    let titles = ["Rank", "Peer", ">Sent", ">Received", ">Retries", ">Errors", ">Waited"];
    (!rows.is_empty()).then_some(Table { titles, rows })
}

fn row(rank: String, peer: String, links: &[&LinkRecord]) -> [String; 7] {
    let sum = |counter: fn(&LinkRecord) -> u64| links.iter().map(|link| counter(link)).fold(0, u64::saturating_add);
    let waited = Some(sum(|link| link.waited_ns)).filter(|&ns| ns > 0).map_or("0".into(), |ns| time(seconds(ns) * 1e6));
    let (sent, received) = (bytes(sum(|link| link.sent_bytes)), bytes(sum(|link| link.received_bytes)));
    [rank, peer, sent, received, sum(|link| link.retries).to_string(), sum(|link| link.errors).to_string(), waited]
}
