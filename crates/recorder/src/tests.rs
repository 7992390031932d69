use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{ptr, thread};

use oxccl_core::{Call, Collective, DataType, Transfer};

use crate::*;

fn all_reduce(count: usize, number: u64) -> Deed {
    Deed::collective(&Call::new(Collective::AllReduce, ptr::null(), ptr::null_mut(), count, DataType::F32), number)
}

fn surveyed(fingerprint: u64) -> Option<Record> {
    let is_ours = |(pid, record): &(u32, Record)| {
        *pid == std::process::id() && record.identity.communicator == format!("{fingerprint:016x}")
    };
    survey().unwrap().records.into_iter().find(is_ours).map(|(_, record)| record)
}

#[test]
fn the_last_calls_are_kept_with_their_states() {
    let recorder = Recorder::new(1, (1, 4), "cpu".into()).unwrap();
    for number in 1..=5000 {
        recorder.begin(&all_reduce(if number == 5000 { 1 << 20 } else { 2 }, number), false);
        recorder.end();
    }
    recorder.begin(&Deed::transfer(&Transfer::recv(ptr::null_mut(), 3, DataType::U8, 2), 1), false);
    let record = surveyed(1).unwrap();
    let [.., small, large, open] = &record.calls[..] else { panic!() };
    assert_eq!((record.calls_made, record.calls.len()), (5001, KEPT_CALLS - 1));
    assert_eq!((small.number, small.bytes, small.state, small.end_ns), (4999, 8, CallState::Done, None));
    assert!(large.end_ns.is_some_and(|end| large.begin_ns <= end && end <= open.begin_ns));
    assert!(record.identity.started_at_ns.abs_diff(small.begin_ns) < 60_000_000_000);
    assert_eq!((&*open.name, open.peer, open.state), ("recv", Some(2), CallState::Running));
    assert_eq!((recorder.deed(10), recorder.deed(5001)), (None, None));
    assert_eq!(recorder.deed(4998), Some((all_reduce(2, 4999), None)));

    recorder.note_failure("it broke");
    let record = recorder.record().unwrap();
    assert_eq!((record.failure.unwrap(), record.calls.last().unwrap().state), ("it broke".into(), CallState::Failed));
    drop(recorder);
    assert_eq!(surveyed(1), None);
}

#[test]
fn a_place_that_is_used_again_starts_empty() {
    let (_keeps_the_file, first) = [2, 3].map(|name| Recorder::new(name, (0, 2), "cpu".into()).unwrap()).into();
    first.begin(&all_reduce(1, 1), false);
    first.count(1, Counter::Retries, 1);
    drop(first);
    let record = Recorder::new(4, (0, 2), "cpu".into()).unwrap().record().unwrap();
    assert_eq!((record.calls, record.links), (vec![], vec![]));
}

#[test]
fn a_busy_recorder_is_read_whole() {
    let (recorder, is_over) = (Recorder::new(5, (0, 2), "cpu".into()).unwrap(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in (1..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                recorder.begin(&all_reduce(number as usize, number), false);
                recorder.end();
            }
        });
        let records = Vec::from_iter((0..10).filter_map(|_| surveyed(5)));
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(records.len(), 10);
        for Record { calls, calls_made, .. } in records {
            assert!(
                calls
                    .iter()
                    .rev()
                    .zip((1..=calls_made).rev())
                    .all(|(call, nth)| call.number == nth && call.count == nth)
            );
        }
    });
}

#[test]
fn links_are_counted_apart_and_the_longest_notes_fit() {
    let recorder = Recorder::new(6, (0, 100_000), "gpu 0".into()).unwrap();
    [(7, 1), (7 + 1024, 2), (7, 4)].into_iter().for_each(|(peer, count)| recorder.count(peer, Counter::Errors, count));
    let long = "é".repeat(5000);
    let wait =
        Waiting { call: long.clone(), peers: (90_000..99_000).collect(), since_ns: 0, suspicion: Some(long.clone()) };
    recorder.note_waits(std::iter::repeat_n((Duration::ZERO, wait), 10));
    recorder.note_failure(&long);
    let record = recorder.record().unwrap();
    assert_eq!(Vec::from_iter(record.links.iter().map(|link| (link.peer, link.errors))), [(7, 5), (1031, 2)]);

    let dump = Dump::new(vec![record]);
    let json = dump.to_json();
    assert_eq!(Dump::from_json(json.as_bytes()).unwrap(), dump);
    for (bad, complaint) in [
        (json[..json.len() / 2].to_owned(), "not a whole file"),
        (json.replace("\"version\":1", "\"version\":2"), "its version is 2"),
        (json.replace("\"size\":100000", "\"size\":8"), "names rank"),
    ] {
        assert!(Dump::from_json(bad.as_bytes()).unwrap_err().message().contains(complaint));
    }
}
