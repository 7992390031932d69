//! Who drives a rank's tagged messages: a thread that waits for one, and else the *courier*, which also calls back.

use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxccl_cluster::{Address, Candidate, Memory, Post, PostWait};
use oxccl_core::{ErrorKind, Exchange, Health, Patience, Result, interrupt};

use super::event::Event;
use super::work::{Callback, Doer, Ending, Keep, Work, lock};
use crate::Communicator;

/// Most messages are waited for at once, so they do not wake the courier. It looks this often, and this many times
/// after the last, before it sleeps.
const TICK: Duration = Duration::from_millis(1);
const IDLE_TICKS: u32 = 100;

pub struct Messages {
    post: Post,
    shared: Arc<Shared>,
    rank: usize,
    health: Arc<Health>,
    patience: Patience,
}

/// What receipts need. They are called while the post is held, and so must not own it.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// The threads that wait for a message. It changes only under the lock.
    waiters: AtomicUsize,
    /// The callbacks that are due. It too.
    due: AtomicUsize,
    /// A message has ended, or the post is free.
    progress: Event,
    summons: Event,
}

#[derive(Default)]
struct State {
    open: usize,
    /// Those of open messages.
    callbacks: usize,
    due: Vec<(Arc<Ending>, Callback)>,
    /// Until the courier sleeps.
    ticks_left: u32,
    has_courier: bool,
    is_closed: bool,
}

impl Messages {
    /// Every rank calls it.
    pub fn open(comm: &Communicator) -> Result<Arc<Self>> {
        comm.check()?;
        let cluster = comm.meet("open_post", &comm.config, |forum, id| {
            let candidate = match comm.cluster().map(|cluster| cluster.directory()) {
                Some(directory) => {
                    let seats = Vec::from_iter((0..comm.size()).map(|rank| directory.seat(rank)));
                    Candidate::new(id, (comm.rank(), &seats), &comm.settings, None, None)?
                }
                None => Candidate::near(id, &comm.settings)?,
            };
            let (cards, watch) = (forum.all_gather(candidate.card())?, comm.watch("open_post", &comm.config)?);
            candidate.join(cards, comm.rank(), comm.lookout()?.clone(), watch, 0)
        })?;
        let (post, patience) = (Post::new(cluster)?, Patience::new(&comm.settings));
        Ok(Arc::new(Self { post, shared: Arc::default(), rank: comm.rank(), health: comm.health.clone(), patience }))
    }

    /// # Safety
    /// As for [`Post::hand_in`].
    pub unsafe fn post(self: &Arc<Self>, address: Address, memory: Memory, keep: Keep) -> Result<Work> {
        let mut state = lock(&self.shared.state);
        if !state.has_courier {
            let messages = self.clone();
            oxccl_core::spawn("oxccl-courier", move || messages.serve())?;
            state.has_courier = true;
        }
        state.open += 1;
        drop(state);
        let ending = Arc::new(Ending::default());
        let (shared, own) = (self.shared.clone(), ending.clone());
        let receipt = move |outcome: Result<usize>| {
            drop(keep);
            shared.settle(&own, outcome);
        };
        // SAFETY: the caller's promise.
        let serial = unsafe { self.post.hand_in(address, memory, Box::new(receipt)) };
        self.shared.rouse(&mut lock(&self.shared.state));
        Ok(Work::new(ending, Doer::Post(Arc::downgrade(self), serial, address)))
    }

    /// Gives the callback back if the message has ended.
    pub fn add_callback(&self, ending: &Ending, callback: Callback) -> Option<Callback> {
        let mut state = lock(&self.shared.state);
        let due = ending.add(callback);
        state.callbacks += usize::from(due.is_none());
        self.shared.rouse(&mut state);
        due
    }

    /// With no `deadline`, the communicator's timeout counts.
    pub fn await_end(&self, ending: &Ending, message: (u64, Address), deadline: Option<Instant>) -> Result<()> {
        let _waiting = Waiting::begin(&self.shared);
        let (start, mut patience) = (Instant::now(), self.patience);
        let mut wait = PostWait::new(message.0, message.1, deadline.is_none());
        loop {
            let until = deadline.into_iter().fold(Instant::now() + interrupt::ASK_AFTER, Instant::min);
            if !self.post.drive(Some(&mut wait), until, &|| ending.is_done() || Instant::now() > until + TICK) {
                let state = lock(&self.shared.state);
                if !ending.is_done() {
                    let sleep = self.shared.progress.listen(state);
                    if self.shared.waiters.load(Relaxed) == 1 {
                        self.post.wake_driver();
                    }
                    sleep(Some(TICK));
                }
            }
            if ending.is_done() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(());
            }
            if deadline.is_some() {
                interrupt::check(|| format!("rank {} has waited for {}", self.rank, wait.story()))?;
                continue;
            }
            match patience.check(self.rank, start.elapsed(), || wait.story()) {
                // The message ends with it, once the channels have let go of its memory.
                Err(error) if error.kind() == ErrorKind::Timeout => _ = self.health.fail(error),
                other => other?,
            }
        }
    }

    pub fn close(&self) {
        self.post.close();
        let mut state = lock(&self.shared.state);
        state.is_closed = true;
        self.shared.summons.raise();
    }

    fn serve(&self) {
        let shared = &*self.shared;
        let is_relieved = || shared.waiters.load(Relaxed) > 0 || shared.due.load(Relaxed) > 0;
        loop {
            let mut state = lock(&shared.state);
            let is_unattended = state.open > 0 && !is_relieved();
            if shared.due.swap(0, Relaxed) > 0 {
                let due = mem::take(&mut state.due);
                drop(state);
                due.into_iter().for_each(|(ending, callback)| ending.call(callback));
            } else if state.is_closed {
                return;
            } else if is_unattended {
                drop(state);
                let has_driven = self.post.drive(None, Instant::now() + interrupt::ASK_AFTER, &is_relieved);
                let state = lock(&shared.state);
                shared.progress.raise();
                if !has_driven {
                    shared.summons.listen(state)(Some(TICK));
                }
            } else {
                state.ticks_left = state.ticks_left.saturating_sub(1);
                // A callback could make any call, so the process must not seem stuck while one is to come.
                let limit = (state.ticks_left > 0 || state.callbacks > 0).then_some(TICK);
                shared.summons.listen(state)(limit);
            }
        }
    }
}

impl Shared {
    fn settle(&self, ending: &Arc<Ending>, outcome: Result<usize>) {
        let mut state = lock(&self.state);
        let callbacks = ending.settle(outcome.map(Some));
        state.open -= 1;
        self.progress.raise();
        if !callbacks.is_empty() {
            state.callbacks -= callbacks.len();
            state.due.extend(callbacks.into_iter().map(|callback| (ending.clone(), callback)));
            self.due.store(state.due.len(), Relaxed);
            self.summons.raise();
        }
    }

    /// Sees to it that the courier looks soon, if any message is open.
    fn rouse(&self, state: &mut State) {
        if state.open > 0 && mem::replace(&mut state.ticks_left, IDLE_TICKS) == 0 {
            self.summons.raise();
        }
    }
}

/// Relieves the courier for as long as it lives.
struct Waiting<'a>(&'a Shared);

impl<'a> Waiting<'a> {
    fn begin(shared: &'a Shared) -> Self {
        let _state = lock(&shared.state);
        shared.waiters.fetch_add(1, Relaxed);
        Self(shared)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        self.0.waiters.fetch_sub(1, Relaxed);
        self.0.progress.raise();
        self.0.rouse(&mut state);
    }
}
