//! The records that were read, by communicator, and what one rank is doing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use oxccl_core::Collective;
use oxccl_recorder::{CallState, Record, RecordedCall, Waiting};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Rank {
    #[serde(flatten)]
    pub record: Record,
    /// A signal or a debugger had stopped its process.
    pub stopped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Failed,
    Stopped,
    Waiting,
    Running,
    /// Its last call is on a stream, which is not known to be kept waiting.
    Queued,
    Idle,
}

impl Rank {
    /// The host and the process id.
    pub fn process(&self) -> (&str, u32) {
        (&self.record.identity.host, self.record.identity.pid)
    }

    /// Those of a stopped process may since have been met.
    pub fn waits(&self) -> &[Waiting] {
        if self.stopped { &[] } else { &self.record.waits }
    }

    pub fn state(&self) -> State {
        match self.record.calls.last().map(|call| call.state) {
            _ if self.record.failure.is_some() => State::Failed,
            _ if self.stopped => State::Stopped,
            _ if !self.record.waits.is_empty() => State::Waiting,
            Some(CallState::Running) => State::Running,
            Some(CallState::Queued) => State::Queued,
            _ => State::Idle,
        }
    }

    /// The call that it is in, or else its last one, and since when that has been so.
    pub fn call(&self) -> (Option<String>, u64) {
        match (self.oldest_wait(), self.record.calls.last()) {
            (Some(wait), _) => (Some(wait.call.clone()), wait.since_ns),
            (None, Some(call)) => (Some(label(call)), call.end_ns.unwrap_or(call.begin_ns)),
            (None, None) => (None, self.record.identity.started_at_ns),
        }
    }

    pub fn is_in_a_call(&self) -> bool {
        let is_open = |call: &RecordedCall| matches!(call.state, CallState::Running | CallState::Failed);
        self.oldest_wait().is_some() || self.record.calls.last().is_some_and(is_open)
    }

    /// Set-up is known only by its wait.
    fn oldest_wait(&self) -> Option<&Waiting> {
        let waits = if self.record.calls.is_empty() { &self.record.waits } else { self.waits() };
        waits.iter().min_by_key(|wait| wait.since_ns)
    }
}

/// As in messages: "all_reduce #41", "recv #3 from rank 2".
pub fn label(call: &RecordedCall) -> String {
    let RecordedCall { name, number, .. } = call;
    let way = if name == "recv" || name == "wait_signal" { "from" } else { "to" };
    match (call.peer, call.signal) {
        (Some(peer), Some(signal)) => format!("{name} {signal} {way} rank {peer}"),
        (Some(peer), None) => format!("{name} #{number} {way} rank {peer}"),
        _ if collective(call).is_some() => format!("{name} #{number}"),
        _ => name.clone(),
    }
}

pub fn collective(call: &RecordedCall) -> Option<Collective> {
    let fused = (call.name == oxccl_core::ALL_REDUCE_RMSNORM).then_some(Collective::AllReduce);
    fused.or(Collective::ALL.iter().copied().find(|collective| collective.name() == call.name))
}

pub struct Communicator {
    pub fingerprint: String,
    pub size: usize,
    /// Those that were read. There is one at least.
    pub ranks: BTreeMap<usize, Rank>,
}

impl Communicator {
    /// The oldest first. Of a rank's several records, the latest stands.
    pub fn gather(ranks: impl IntoIterator<Item = Rank>) -> Vec<Self> {
        let mut all = BTreeMap::<_, BTreeMap<_, Rank>>::new();
        for rank in ranks {
            let who = &rank.record.identity;
            let known = all.entry((who.communicator.clone(), who.size)).or_default();
            if known.get(&who.rank).is_none_or(|other| other.record.taken_at_ns <= rank.record.taken_at_ns) {
                known.insert(who.rank, rank);
            }
        }
        let mut all =
            Vec::from_iter(all.into_iter().map(|((fingerprint, size), ranks)| Self { fingerprint, size, ranks }));
        all.sort_by_key(|it| it.ranks.values().map(|rank| rank.record.identity.started_at_ns).min());
        all
    }

    /// Enough of its fingerprint to tell it by.
    pub fn name(&self) -> String {
        short(&self.fingerprint)
    }

    pub fn missing(&self) -> Runs {
        let starts = [0].into_iter().chain(self.ranks.keys().map(|rank| rank + 1));
        let gaps = starts.zip(self.ranks.keys().copied().chain([self.size])).filter(|(start, end)| start < end);
        Runs(gaps.map(|(start, end)| [start, end - 1]).collect())
    }
}

pub fn short(fingerprint: &str) -> String {
    fingerprint.chars().take(8).collect()
}

/// A set of ranks, as the first and the last of each run.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Runs(Vec<[usize; 2]>);

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// "0-3,7". Of many runs, it gives the first few and the count of all.
    pub fn numbers(&self) -> String {
        const MOST: usize = 6;
        let run =
            |&[first, last]: &[usize; 2]| if first == last { format!("{first}") } else { format!("{first}-{last}") };
        let shown = Vec::from_iter(self.0.iter().take(MOST).map(run)).join(",");
        if self.0.len() > MOST { format!("{shown},... ({} in all)", self.len()) } else { shown }
    }

    fn len(&self) -> usize {
        self.0.iter().map(|[first, last]| last - first + 1).sum()
    }
}

impl FromIterator<usize> for Runs {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let ranks = Vec::from_iter(BTreeSet::from_iter(ranks));
        Self(ranks.chunk_by(|rank, next| rank + 1 == *next).map(|run| [run[0], run[run.len() - 1]]).collect())
    }
}

/// "rank 2", "ranks 0-3,7".
impl Display for Runs {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "rank{} {}", if self.len() == 1 { "" } else { "s" }, self.numbers())
    }
}
