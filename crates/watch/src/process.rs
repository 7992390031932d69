//! All the ranks of this process, and their waits.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use oxccl_core::{Birthplace, Error, ForkSafe};
use oxccl_recorder::Place;

use crate::Lookout;
use crate::census::{Census, ThreadId};
use crate::fact::{CallId, Cycle, Fact, Reason};
use crate::letter::Trail;
use crate::needs::{Of, Waiter};

/// Letters in shared memory are exchanged no more often.
const ROUND: Duration = Duration::from_millis(30);

#[derive(Default)]
struct Process {
    lookouts: Mutex<Vec<Weak<Lookout>>>,
    next_round: Mutex<Option<Instant>>,
    scene: Mutex<Option<(Instant, Arc<Scene>)>>,
    census: Mutex<Census<Blocked>>,
}

/// The calls in which each thread is.
type Blocked = BTreeMap<ThreadId, Vec<CallId>>;

fn process() -> Arc<Process> {
    static PROCESS: ForkSafe<(Birthplace, Arc<Process>)> = ForkSafe::new(|| (Birthplace::here(), Arc::default()));
    let mut process = PROCESS.lock();
    if !process.0.is_here() {
        *process = (Birthplace::here(), Arc::default());
    }
    process.1.clone()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn enrol(lookout: &Arc<Lookout>) {
    let process = process();
    let mut lookouts = lock(&process.lookouts);
    lookouts.retain(|lookout| lookout.strong_count() > 0);
    lookouts.push(Arc::downgrade(lookout));
}

/// Those that have not failed.
fn lookouts() -> Vec<Arc<Lookout>> {
    let all = Vec::from_iter(lock(&process().lookouts).iter().filter_map(Weak::upgrade));
    all.into_iter().filter(|lookout| lookout.health.check().is_ok()).collect()
}

/// Attends to every rank's post, unless another thread does or just has.
pub fn make_round() {
    let process = process();
    let (Ok(mut next), start) = (process.next_round.try_lock(), Instant::now()) else { return };
    if next.is_none_or(|next| start >= next) {
        lookouts().iter().for_each(|lookout| lookout.post.get().iter().for_each(|post| post.exchange(lookout)));
        // The thread that makes a round keeps its own peers waiting meanwhile.
        *next = Some(Instant::now() + (start.elapsed() * 4).clamp(ROUND, ROUND * 10));
    }
}

/// Fails this process's ranks in `cycle`, so that their peers learn the cause even if the process then exits.
pub fn fail_all_in(cycle: &Cycle, error: &Error) {
    for lookout in lookouts() {
        let (communicator, rank) = (lookout.fingerprint.load(Relaxed), lookout.rank);
        if cycle.0.iter().any(|it| it.call.communicator == communicator && [it.call.rank, it.peer].contains(&rank)) {
            lookout.health.fail(error.clone());
        }
    }
}

/// A call that waits.
pub struct Sitter {
    pub call: CallId,
    pub waiter: Waiter,
    pub thread: ThreadId,
    pub indexes: Range<u64>,
    pub place: Option<Place>,
    /// What all ranks call it, if it is a collective or a meeting.
    pub common_call: Option<Of>,
    pub missing: Vec<usize>,
    pub late: Trail,
    pub roots: Trail,
    pub facts: Arc<[Fact]>,
}

/// The process's waiting calls, each as it was at some moment.
pub struct Scene {
    pub sitters: Vec<Sitter>,
    blocked: Blocked,
    /// No other thread could go on.
    is_closed: bool,
}

impl Scene {
    /// One serves a round's letters, of which there may be one for each pair of ranks. Its age does no harm.
    pub fn recent() -> Arc<Self> {
        let process = process();
        let mut last = lock(&process.scene);
        last.take_if(|(taken, _)| taken.elapsed() >= ROUND);
        let take = || {
            let scene = Arc::new(Self::now());
            (Instant::now(), scene)
        };
        last.get_or_insert_with(take).1.clone()
    }

    fn now() -> Self {
        let (mut sitters, mut blocked) = (Vec::new(), Blocked::new());
        for lookout in lookouts() {
            let state = lookout.state();
            for sitter in state.cases.iter().filter_map(|case| case.sitter()) {
                let threads =
                    if let Waiter::Stream(_) = sitter.waiter { &state.followers[..] } else { &[sitter.thread] };
                threads.iter().for_each(|&thread| blocked.entry(thread).or_default().push(sitter.call));
                sitters.push(sitter);
            }
        }
        let is_closed = lock(&process().census).has_found_no_other(&blocked);
        Self { sitters, blocked, is_closed }
    }

    pub fn sitters_of(&self, lookout: &Lookout) -> impl Iterator<Item = &Sitter> {
        let rank = (lookout.fingerprint.load(Relaxed), lookout.rank);
        self.sitters.iter().filter(move |sitter| (sitter.call.communicator, sitter.call.rank) == rank)
    }

    /// What keeps the process from making a new call for `lookout`, if any thread is in one that waits.
    pub fn threads(&self, lookout: &Lookout) -> Option<(Reason, Vec<Vec<CallId>>)> {
        if self.blocked.is_empty() {
            return None;
        }
        lock(&process().census).take(&self.blocked, |thread| self.blocked.contains_key(&thread));
        // What that has found is for later scenes, since this one's counts may have been read before it.
        if self.is_closed {
            return Some((Reason::Threads, self.blocked.values().cloned().collect()));
        }
        // Where ranks are threads, a late one has its own, so those of the others give no ground for suspicion.
        let communicator = lookout.fingerprint.load(Relaxed);
        let is_anothers = |call: &CallId| call.communicator == communicator && call.rank != lookout.rank;
        let suspects = Vec::from_iter(self.blocked.values().filter(|calls| !calls.iter().any(is_anothers)).cloned());
        (!suspects.is_empty()).then_some((Reason::SomeThreads, suspects))
    }
}
