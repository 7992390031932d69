//! The records in Chrome's trace format, which Perfetto opens: a track for each rank, under its process.
//!
//! The slices of one track must nest, so the calls of a group are instants within one slice.

use std::collections::BTreeMap;

use oxccl_recorder::{CallState, RecordedCall};
use serde_json::{Value, json};

use super::clocks::Clocks;
use super::ranks::{Communicator, Rank, Runs, label};

pub fn of(communicators: &[Communicator], clocks: &Clocks) -> String {
    let ranks = || communicators.iter().flat_map(|it| it.ranks.values().map(move |rank| (it, rank)));
    let earliest = |rank: &Rank| {
        let begins =
            rank.record.calls.iter().map(|call| call.begin_ns).chain(rank.waits().iter().map(|it| it.since_ns));
        clocks.common(rank, begins.fold(rank.record.taken_at_ns, u64::min))
    };
    let origin = ranks().map(|(_, rank)| earliest(rank)).min().unwrap_or(0);
    // Process ids repeat between hosts, so the trace has numbers of its own, none of which is a track's.
    let (mut events, mut processes, tracks) = (Vec::new(), BTreeMap::new(), ranks().count());
    for ((communicator, rank), tid) in ranks().zip(1..) {
        let (fresh, (host, pid)) = (tracks + 1 + processes.len(), rank.process());
        let mut track = Track {
            rank,
            clocks,
            origin,
            pid: *processes.entry(rank.process()).or_insert(fresh),
            tid,
            events: &mut events,
        };
        if track.pid == fresh {
            track.add(json!({"ph": "M", "name": "process_name", "args": {"name": format!("{host}, pid {pid}")}}));
        }
        let name = format!("rank {} of {}", rank.record.identity.rank, communicator.name());
        track.add(json!({"ph": "M", "name": "thread_name", "args": {"name": name}}));
        track.fill();
    }
    let about = json!({"oxccl_version": env!("CARGO_PKG_VERSION"), "origin_ns": origin.to_string()});
    format!("{{\"displayTimeUnit\":\"ns\",\"otherData\":{about},\"traceEvents\":[\n{}\n]}}\n", events.join(",\n"))
}

struct Track<'a> {
    rank: &'a Rank,
    clocks: &'a Clocks,
    origin: i128,
    pid: usize,
    tid: usize,
    events: &'a mut Vec<String>,
}

impl Track<'_> {
    fn fill(&mut self) {
        let record = &self.rank.record;
        let end = |call: &RecordedCall| match call.state {
            CallState::Running | CallState::Failed => Some(record.taken_at_ns),
            _ => call.end_ns,
        };
        for group in record.calls.chunk_by(|call, next| end(call).is_some_and(|end| end > next.begin_ns)) {
            let (begin_ns, end_ns) = (group[0].begin_ns, group.iter().filter_map(end).max());
            if let [call] = group {
                self.mark(&label(call), &call.name, (begin_ns, end_ns), arguments(call));
                continue;
            }
            self.mark(&format!("group of {}", group.len()), "group", (begin_ns, end_ns), json!({}));
            group.iter().for_each(|call| self.mark(&label(call), &call.name, (call.begin_ns, None), arguments(call)));
        }
        for wait in &record.waits {
            let name = format!("{} waits for {}", wait.call, Runs::from_iter(wait.peers.iter().copied()));
            self.mark(&name, "wait", (wait.since_ns, None), json!({"suspicion": wait.suspicion}));
        }
        if let Some(cause) = &record.failure {
            self.mark("failure", "failure", (record.taken_at_ns, None), json!({"cause": cause}));
        }
    }

    /// A slice, or with no end an instant.
    fn mark(&mut self, name: &str, category: &str, (begin_ns, end_ns): (u64, Option<u64>), args: Value) {
        let ts = (self.clocks.common(self.rank, begin_ns) - self.origin) as f64 / 1e3;
        self.add(match end_ns.map(|end_ns| end_ns.saturating_sub(begin_ns) as f64 / 1e3) {
            Some(dur) => json!({"ph": "X", "name": name, "cat": category, "ts": ts, "dur": dur, "args": args}),
            None => json!({"ph": "i", "s": "t", "name": name, "cat": category, "ts": ts, "args": args}),
        });
    }

    fn add(&mut self, mut event: Value) {
        (event["pid"], event["tid"]) = (self.pid.into(), self.tid.into());
        self.events.push(event.to_string());
    }
}

/// What its name and its place do not say.
fn arguments(call: &RecordedCall) -> Value {
    let mut fields = json!(call);
    fields
        .as_object_mut()
        .into_iter()
        .for_each(|it| it.retain(|name, _| !["name", "begin_ns", "end_ns"].contains(&&**name)));
    fields
}
