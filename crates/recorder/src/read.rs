//! From a recorder's words, which may be changing and may be anything, to a record.

use std::collections::BTreeMap;
use std::sync::atomic::{Ordering, fence};
use std::{io, thread};

use oxccl_core::{Collective, MAX_LOCAL_RANKS, Result, ensure, error, refused};

use crate::clock::Calendar;
use crate::deed::{self, Act, Deed};
use crate::layout::{self, BEGUN, ENTRIES, ENTRY_WORDS, KEPT_CALLS, LINK_TABLE, LINK_WORDS, LINKS, NOTES};
use crate::record::Notes;
use crate::{CallState, Identity, LinkRecord, Record, RecordedCall};

const TRIES: usize = 100;

/// `copy` reads the words from an index on. There is no record if the recorder is not in use.
pub fn record(copy: impl Fn(usize, &mut [u64]) -> io::Result<()>) -> Result<Option<Record>> {
    let read = |first, count| {
        let mut words = vec![0; count];
        copy(first, &mut words).map_err(refused("read a flight recorder"))?;
        // Pairs with the writer's releases, so that each copy is no older than the one before.
        fence(Ordering::Acquire);
        Ok(words)
    };
    for _ in 0..TRIES {
        let before = read(0, NOTES)?;
        let state = before[layout::STATE];
        if state == 0 {
            return Ok(None);
        }
        ensure!(state == layout::MAGIC | layout::VERSION, Unsupported, "its recorder is another version of oxccl's");
        let (words, after) = (read(0, LINK_TABLE + LINKS * LINK_WORDS)?, read(0, NOTES)?);
        let is_steady = before[..=layout::NOTES_EDITION] == after[..=layout::NOTES_EDITION];
        if is_steady && before[layout::NOTES_EDITION].is_multiple_of(2) {
            return interpret(&words, &before, after[BEGUN]).map(Some);
        }
        thread::yield_now();
    }
    Err(error!(System, "its recorder changed at each of {TRIES} reads, or it was stopped in the middle of a change"))
}

/// `header` was read before `words`, and `begun_after` after them.
fn interpret(words: &[u64], header: &[u64], begun_after: u64) -> Result<Record> {
    let notes = bytemuck::cast_slice(&words[NOTES..ENTRIES]).get(..words[layout::NOTES_BYTES] as usize);
    let notes = notes.and_then(|bytes| postcard::from_bytes(bytes).ok());
    let Notes { identity, failure, waits } = notes.ok_or_else(|| error!(System, "its recorder is garbled"))?;
    let calendar = Calendar::since([header[layout::ORIGIN], header[layout::ORIGIN + 1]]);

    // The entry after the last may be half written, in the oldest one's place.
    let kept = begun_after.max(header[BEGUN]).saturating_sub(KEPT_CALLS as u64 - 1)..header[BEGUN];
    let (mut calls, mut end_of_group) = (Vec::new(), 0);
    for index in kept.rev() {
        let entry: &[u64; ENTRY_WORDS] = words[layout::entry(index)..].first_chunk().expect("it is within the ring");
        let Some((deed, place)) = Deed::of(entry) else { continue };
        let state = match (index < header[layout::RETURNED], place) {
            (false, _) if failure.is_some() => CallState::Failed,
            (false, _) => CallState::Running,
            (true, Some(_)) => CallState::Queued,
            (true, None) if entry[deed::TICKET] == deed::CAPTURED => CallState::Captured,
            (true, None) => CallState::Done,
        };
        let end = entry[deed::END].max(end_of_group);
        end_of_group = if entry[deed::SHAPE] & deed::JOINS != 0 { end } else { 0 };
        let (begin_ns, end_ns) = (calendar.time_at(entry[deed::BEGIN]), (end != 0).then(|| calendar.time_at(end)));
        calls.push(RecordedCall { end_ns, stream: place.map(|it| it.stream), ..describe(&deed, begin_ns, state) });
    }
    calls.reverse();

    let (links, calls_made) = (links(words, &identity), header[BEGUN]);
    let record = Record { identity, taken_at_ns: calendar.now(), failure, waits, calls_made, calls, links };
    record.validate().map(|()| record)
}

fn describe(deed: &Deed, begin_ns: u64, state: CallState) -> RecordedCall {
    let collective = if let Act::Collective(collective) = deed.act { Some(collective) } else { None };
    let has_data = collective != Some(Collective::Barrier) && !matches!(deed.act, Act::Wait(_) | Act::Meeting(_));
    RecordedCall {
        name: deed.name(),
        number: deed.number,
        peer: Some(deed.peer).filter(|_| !matches!(deed.act, Act::Collective(_) | Act::Meeting(_))),
        root: Some(deed.peer).filter(|_| collective.is_some_and(Collective::has_root)),
        signal: if let Act::Put(signal) | Act::Wait(signal) = deed.act { Some(signal) } else { None },
        count: deed.count as u64,
        dtype: has_data.then(|| deed.dtype.name().into()),
        bytes: deed.count.saturating_mul(deed.dtype.size()) as u64,
        op: collective.is_some_and(Collective::reduces).then(|| deed.op.name().into()),
        begin_ns,
        end_ns: None,
        state,
        stream: None,
    }
}

fn links(words: &[u64], &Identity { rank, size, .. }: &Identity) -> Vec<LinkRecord> {
    let mut links = BTreeMap::new();
    for &[tag, sent_bytes, received_bytes, retries, errors, waited_ns, ..] in
        words[LINK_TABLE..].as_chunks::<LINK_WORDS>().0
    {
        if let Some(peer) = (tag as usize).checked_sub(1) {
            links.insert(peer, LinkRecord { peer, sent_bytes, received_bytes, retries, errors, waited_ns });
        }
    }
    for (collective, &bytes) in Collective::ALL.iter().zip(&words[layout::SHARED_BYTES..]).filter(|it| *it.1 > 0) {
        // Only a root counts a collective that has one for all its peers.
        let [sent, received] = match collective {
            Collective::AllReduce => [bytes.saturating_mul(2) / size.max(1) as u64; 2],
            Collective::Broadcast | Collective::Scatter => [bytes, 0],
            Collective::Reduce | Collective::Gather => [0, bytes],
            _ => [bytes; 2],
        };
        for peer in (0..size.min(MAX_LOCAL_RANKS)).filter(|&peer| peer != rank) {
            let link = links.entry(peer).or_insert(LinkRecord { peer, ..LinkRecord::default() });
            link.sent_bytes = link.sent_bytes.saturating_add(sent);
            link.received_bytes = link.received_bytes.saturating_add(received);
        }
    }
    links.into_values().collect()
}
