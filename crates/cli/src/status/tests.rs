//! The analysis, on made-up records.

use oxccl_recorder::{CallState, Identity, LinkRecord, Record, RecordedCall, Waiting};

use super::clocks::Clocks;
use super::ranks::{Communicator, Rank};
use super::report::Report;
use super::{sources, text, trace};

const MS: u64 = 1_000_000;
const NOW: u64 = 100_000 * MS;

/// Eight ranks a host, each in a process of its own.
fn rank(rank: usize, size: usize) -> Rank {
    let (communicator, host) = ("aaaaaaaa00000000".into(), format!("node{}", rank / 8));
    let identity = Identity {
        communicator,
        rank,
        size,
        device: "cpu".into(),
        host,
        pid: 100 + rank as u32,
        ..Identity::default()
    };
    let (waits, calls, links) = Default::default();
    Rank {
        record: Record { identity, taken_at_ns: NOW, failure: None, waits, calls_made: 0, calls, links },
        stopped: false,
    }
}

fn waiting(mut rank: Rank, call: &str, peer: usize, milliseconds: u64) -> Rank {
    rank.record.waits.push(Waiting {
        call: call.into(),
        peers: vec![peer],
        since_ns: NOW - milliseconds * MS,
        suspicion: None,
    });
    rank
}

fn all_reduce(number: u64, begin_ns: u64, end_ns: u64) -> RecordedCall {
    let call = serde_json::json!({
        "name": "all_reduce", "number": number, "count": 1, "bytes": 4,
        "begin_ns": begin_ns, "end_ns": end_ns, "state": "done"
    });
    serde_json::from_value(call).unwrap()
}

/// 200 all-reduces of 16 ranks, 10 ms apart. `lag` is a rank's in a call, and the second host's clock is `ahead`.
fn training(lag: impl Fn(usize, u64) -> u64, ahead: u64) -> Vec<Rank> {
    let (mut ranks, mut now) = (Vec::from_iter((0..16).map(|number| rank(number, 16))), 0);
    for call in 1..=200 {
        let end = now + (0..16).map(|rank| lag(rank, call)).max().unwrap() + MS;
        for (number, rank) in ranks.iter_mut().enumerate() {
            let clock = number as u64 / 8 * ahead;
            rank.record.calls.push(all_reduce(call, clock + now + lag(number, call), clock + end));
        }
        now = end + 10 * MS;
    }
    ranks
}

fn analyse(ranks: impl IntoIterator<Item = Rank>) -> (Report, String) {
    let communicators = Communicator::gather(ranks);
    let report = Report::new(&communicators, &Clocks::of(&communicators));
    let text = text::of(&report, &communicators, false);
    (report, text)
}

fn late(ranks: Vec<Rank>) -> Vec<usize> {
    analyse(ranks).0.communicators[0].late.ranks.iter().map(|it| it.rank).collect()
}

#[track_caller]
fn says(text: &str, words: &str) {
    assert!(Vec::from_iter(text.split_whitespace()).join(" ").contains(words), "no {words:?} in\n{text}");
}

#[test]
fn a_habit_is_told_from_a_checkpoint_and_from_noise() {
    assert_eq!(late(training(|rank, call| u64::from(rank == 11 && call % 20 == 0) * 40 * MS, 0)), [11]);
    assert_eq!(late(training(|rank, _| [0, 2, 5][rank.saturating_sub(13)] * MS, 0)), [15, 14]);
    assert_eq!(late(training(|rank, call| u64::from(rank == 0 && call == 77) * 30_000 * MS, 0)), [0; 0]);
    assert_eq!(late(training(|rank, call| (rank as u64 + call) % 16 * MS, 0)), [0; 0]);
}

#[test]
fn one_pause_is_no_habit_although_the_others_queue_many_calls_meanwhile() {
    let queueing = |number: usize| {
        let mut rank = rank(number, 3);
        let begin = |call: u64| call * 10_000 + u64::from(number == 1 && call > 100) * 500 * MS;
        let queued = |call| RecordedCall { state: CallState::Queued, ..all_reduce(call, begin(call), begin(call)) };
        rank.record.calls.extend((1..400).map(queued));
        rank
    };
    assert_eq!(late((0..3).map(queueing).collect()), [0; 0]);
}

#[test]
fn a_clock_that_is_ahead_makes_nobody_late() {
    let (report, text) = analyse(training(|rank, _| u64::from(rank == 3) * 5 * MS, 2000 * MS));
    assert_eq!(Vec::from_iter(report.communicators[0].late.ranks.iter().map(|it| it.rank)), [3]);
    says(&text, "The clock of node1 is 2 s ahead");
    // A whole host that is late is no wrong clock.
    let (report, _) = analyse(training(|rank, _| rank as u64 / 8 * 5 * MS, 0));
    assert_eq!((report.clocks.len(), report.communicators[0].late.ranks.len()), (0, 8));
}

#[test]
fn hundreds_of_ranks_fold_and_their_chain_has_its_root() {
    let ring = (0..512).map(|number| {
        let (mut rank, before) = (rank(number, 512), (number + 511) % 512);
        rank.record.links.push(LinkRecord {
            peer: before,
            sent_bytes: 1 << 20,
            retries: u64::from(number == 77),
            ..LinkRecord::default()
        });
        rank.stopped = number == 300;
        waiting(rank, &format!("recv #9 from rank {before}"), before, 5000)
    });
    let (_, text) = analyse(ring);
    says(&text, "0-299,301-511 waiting recv #9 5 s");
    says(&text, "Held up by rank 300 (node37, pid 400): stopped, recv #9 from rank 299 through rank 0 > rank 511 >");
    says(&text, "Waited 77 76 1 MiB 0 B 1 0 0");
    says(&text, "504 more 504 MiB");
    assert!(text.lines().count() < 25, "{text}");
}

#[test]
fn a_chain_goes_on_in_the_other_communicators_of_a_process() {
    let in_other = |number, pid| {
        let mut rank = rank(number, 3);
        let identity = &mut rank.record.identity;
        (identity.communicator, identity.pid, identity.started_at_ns) = ("bbbbbbbb00000000".into(), pid, 1);
        rank
    };
    let first = [waiting(rank(0, 2), "barrier #1", 1, 9000), rank(1, 2)];
    let (_, text) = analyse(first.iter().cloned().chain([waiting(in_other(0, 101), "barrier #7", 2, 9000)]));
    says(
        &text,
        "rank 2 of bbbbbbbb: no record was read through rank 0 > rank 1 > rank 0 of bbbbbbbb > rank 2 of bbbbbbbb",
    );
    says(&text, "Missing no record of ranks 1-2");

    let crossed = |milliseconds| [waiting(in_other(0, 101), "barrier #7", 1, milliseconds), in_other(1, 100)];
    let (_, text) = analyse(first.iter().cloned().chain(crossed(9000)));
    says(&text, "Cycle rank 0 > rank 1 > rank 0 of bbbbbbbb > rank 1 of bbbbbbbb > rank 0:");
    assert!(analyse(first.into_iter().chain(crossed(30))).0.communicators[0].cycle.is_empty());
}

#[test]
fn the_latest_record_of_a_rank_stands_and_is_read_back_whole() {
    let (mut old, mut new) = (waiting(rank(0, 2), "barrier #1", 1, 10), rank(0, 2));
    (old.record.taken_at_ns, new.stopped) = (NOW - 1, true);
    let communicators = Communicator::gather([new.clone(), old]);
    let json = Report::new(&communicators, &Clocks::of(&communicators)).to_json(&communicators).unwrap();
    let read = sources::parse(&json.repeat(2)).unwrap();
    assert!(read.len() == 2 && read[1].stopped && read[1].record == new.record, "{read:?}");
}

#[test]
fn extreme_numbers_are_survived() {
    let ranks = (0..3).map(|number| {
        let (mut rank, time) = (waiting(rank(8 * number, 1 << 24), "", 8, 0), [0, u64::MAX, 1][number]);
        rank.record.calls = Vec::from_iter((0..9).map(|call| all_reduce(call / 2, time, !time)));
        rank.record.calls[8].state = CallState::Running;
        rank.record.links = vec![LinkRecord { sent_bytes: u64::MAX, waited_ns: u64::MAX, ..LinkRecord::default() }; 9];
        rank.record.taken_at_ns = time;
        rank
    });
    let communicators = Communicator::gather(ranks.clone());
    serde_json::from_str::<serde_json::Value>(&trace::of(&communicators, &Clocks::of(&communicators))).unwrap();
    says(&analyse(ranks).1, "no record of ranks 1-7,9-15,17-16777215");
}
