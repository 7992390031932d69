//! What one rank tells of its calls, to its counts and its recorder.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use oxccl_core::{Call, Collective, Direction, Health, Put, Result, Settings, Transfer, Wait};
use oxccl_recorder::{Counter, Deed, Place, Recorder};

use crate::case::Case;
use crate::census::{ThreadId, this_thread};
use crate::counts::Counts;
use crate::letter::Post;
use crate::process;
use crate::report::Dumps;

/// Follows one rank. Its calls are noted by the thread whose turn it is on the rank, before that first waits.
pub struct Lookout {
    /// The rank's.
    pub health: Arc<Health>,
    /// The rank's.
    pub recorder: Recorder,
    pub(crate) rank: usize,
    is_on_gpu: bool,
    pub(crate) timeout: Option<Duration>,
    pub(crate) fingerprint: AtomicU64,
    pub(crate) counts: Counts,
    /// Links count their own bytes.
    is_cluster: AtomicBool,
    is_paused: AtomicBool,
    /// It runs calls that have not been counted, so nothing follows from the counts.
    pub(crate) is_blind: AtomicBool,
    pub(crate) bookings: AtomicU32,
    state: Mutex<State>,
    pub(crate) post: OnceLock<Box<dyn Post>>,
    pub(crate) dumps: Dumps,
}

#[derive(Default)]
pub struct State {
    pub cases: Vec<Case>,
    pub serial: u64,
    /// The threads that wait for all the calls that the GPU has queued.
    pub followers: Vec<ThreadId>,
}

impl Lookout {
    /// For `rank` of `size`, on the GPU with this number or else the CPU.
    pub fn new(
        fingerprint: u64,
        (rank, size): (usize, usize),
        gpu: Option<usize>,
        health: Arc<Health>,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let device = gpu.map_or("cpu".into(), |gpu| format!("gpu {gpu}"));
        let lookout = Arc::new(Self {
            health,
            recorder: Recorder::new(fingerprint, (rank, size), device)?,
            rank,
            is_on_gpu: gpu.is_some(),
            timeout: settings.timeout,
            fingerprint: fingerprint.into(),
            counts: Counts::new(size),
            is_cluster: false.into(),
            is_paused: false.into(),
            is_blind: false.into(),
            bookings: 0.into(),
            state: Mutex::default(),
            post: OnceLock::new(),
            dumps: Dumps::new(settings),
        });
        process::enrol(&lookout);
        Ok(lookout)
    }

    /// What the ranks have settled on once they have met. Collectives are numbered after `first_count`.
    pub fn identify(&self, fingerprint: u64, is_cluster: bool, first_count: u64) {
        self.fingerprint.store(fingerprint, Relaxed);
        self.is_cluster.store(is_cluster, Relaxed);
        self.counts.start_after(first_count);
        self.recorder.identify(fingerprint, is_cluster);
    }

    /// Whether the rank's calls run on streams.
    pub fn is_on_gpu(&self) -> bool {
        self.is_on_gpu
    }

    /// Stops or resumes all noting, to measure what it costs. No deadlock is proved afterwards.
    pub fn pause(&self, is_paused: bool) {
        self.is_blind.store(true, Relaxed);
        self.is_paused.store(is_paused, Relaxed);
    }

    /// Notes a collective, which `joins` the one before if they share a launch.
    #[inline(always)]
    pub fn collective(&self, call: &Call, joins: bool) {
        if self.is_paused.load(Relaxed) {
            return;
        }
        self.recorder.begin(&Deed::collective(call, self.counts.add_collective()), joins);
        if self.is_cluster.load(Relaxed) {
            return;
        }
        if !call.collective.has_root() || call.root == self.rank {
            return self.recorder.count_for_all(call.collective, call.bytes());
        }
        let sends = matches!(call.collective, Collective::Reduce | Collective::Gather);
        self.count_bytes(call.root, if sends { Direction::Send } else { Direction::Recv }, call.bytes());
    }

    /// Notes sends and receives that are made together.
    #[inline(always)]
    pub fn transfers(&self, transfers: &[Transfer]) {
        if self.is_paused.load(Relaxed) {
            return;
        }
        for (nth, transfer) in transfers.iter().enumerate() {
            let number = self.counts.add_transfer(transfer);
            self.recorder.begin(&Deed::transfer(transfer, number), nth > 0);
            self.count_bytes(transfer.peer, transfer.direction, transfer.bytes());
        }
    }

    /// Counts a tagged message, on any thread. A receive from any rank counts for all.
    pub fn tagged(&self, direction: Direction, peer: Option<usize>) {
        self.counts.add_tagged(direction, peer);
    }

    /// Notes a put.
    pub fn put(&self, put: &Put) {
        self.recorder.begin(&Deed::put(put, self.counts.add_put(put)), false);
        self.count_bytes(put.peer, Direction::Send, put.bytes());
    }

    /// Notes a wait for signals.
    pub fn wait(&self, wait: &Wait) {
        let number = self.counts.add_wait(wait);
        self.recorder.begin(&Deed::wait(wait, number), false);
    }

    /// Notes a call that changes the communicator, on any thread. If that has the rank's turn it is also recorded,
    /// until [`Self::end`].
    pub fn meeting(&self, purpose: &str, has_turn: bool) {
        let number = self.counts.add_meeting();
        if has_turn {
            self.recorder.begin(&Deed::meeting(purpose, number), false);
        }
    }

    /// The calls noted last will leave `ticket` on `stream`, which is unique in the process.
    #[inline]
    pub fn queued(&self, ticket: u32, stream: u64) {
        if self.is_paused.load(Relaxed) {
            return;
        }
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static TURN: Cell<u64> = const { Cell::new(u32::MAX as u64) });
        // A thread whose count is used up goes on as a new one.
        let next = |last: u64| if last as u32 == u32::MAX { THREADS.fetch_add(1, Relaxed) << 32 } else { last + 1 };
        let turn = next(TURN.get());
        TURN.set(turn);
        self.recorder.queue(Some(Place { ticket, stream, turn }));
    }

    /// The calls noted last are in a graph.
    pub fn captured(&self) {
        self.is_blind.store(true, Relaxed);
        self.recorder.queue(None);
    }

    /// The calls noted last have returned with success.
    #[inline(always)]
    pub fn end(&self) {
        if !self.is_paused.load(Relaxed) {
            self.recorder.end();
        }
    }

    /// Until the result is dropped, a group has calls for this rank, which it may begin while its others wait.
    pub fn book(&self) -> Booking<'_> {
        self.bookings.fetch_add(1, Relaxed);
        Booking(self)
    }

    /// Until the result is dropped, this thread waits for all the calls that are queued on the GPU.
    pub fn follow(&self) -> Following<'_> {
        let thread = this_thread();
        self.state().followers.push(thread);
        Following(self, thread)
    }

    pub(crate) fn is_booked(&self) -> bool {
        // Acquire: pairs with the release in `Booking::drop`, for the counts.
        self.bookings.load(Acquire) > 0
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    fn count_bytes(&self, peer: usize, direction: Direction, bytes: usize) {
        if !self.is_cluster.load(Relaxed) && peer != self.rank {
            let counter = if direction == Direction::Send { Counter::SentBytes } else { Counter::ReceivedBytes };
            self.recorder.count(peer, counter, bytes as u64);
        }
    }
}

impl std::fmt::Debug for Lookout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Lookout(rank {})", self.rank)
    }
}

/// See [`Lookout::book`].
pub struct Booking<'a>(&'a Lookout);

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.0.bookings.fetch_sub(1, Release);
    }
}

/// See [`Lookout::follow`].
pub struct Following<'a>(&'a Lookout, ThreadId);

impl Drop for Following<'_> {
    fn drop(&mut self) {
        self.0.state().followers.retain(|thread| *thread != self.1);
    }
}
