//! Keeps ranks that share a context from deadlocking in the driver.
//!
//! A waiting kernel is only safe if the kernels it waits for can still be launched and can start. Among threads, much
//! can prevent that: a free or a first launch that waits for the whole context, a full launch queue, two streams on
//! one hardware queue. So these ranks meet on the host before each launch and after it. None launches while another is
//! still in foreign code, and none queues more behind its kernel until all the kernels are in their queues.
//!
//! A thread of another communicator can still call the driver between two launches. Where there is one, calls are
//! launched a step at a time, so that no kernel waits for one that has yet to be launched. On AMD's GPUs they
//! always are: HIP deals all streams to a few hardware queues, in which a kernel starts only when the last has ended.

use std::hint;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use oxccl_core::tuning::Key;
use oxccl_core::{Exchange, Result};
use oxccl_node::{Bell, Pace, RankSet, Roster, SharedMemory};

use crate::Vendor;
use crate::sharers::{Sharer, Sharers};
use crate::topology::Topology;

/// In a stream id's place: the legacy default stream, which also waits for most others.
pub const LEGACY_STREAM: u64 = u64::MAX;

#[repr(C, align(128))]
struct Entry {
    meetings: AtomicU64,
    /// Written before a call's first meeting and read after it.
    stream: AtomicU64,
    calls: AtomicUsize,
    thread: AtomicUsize,
    threads_in_context: AtomicUsize,
    /// Only the lowest rank's is used.
    bell: Bell,
}

#[derive(Debug)]
pub struct Gate {
    memory: SharedMemory,
    rank: usize,
    siblings: RankSet,
    meetings: u64,
    streams_run_apart: bool,
    /// How long after the first meeting this rank launches, in the next call and the one after. Threads that launch at
    /// once put each other to sleep on a lock in the driver. The last of a call goes first in the next, since its
    /// cache holds the driver's data.
    delays: [Duration; 2],
    pub sharer: Sharer,
}

impl Gate {
    /// Collective. `None` for a rank that has its context to itself.
    pub fn open(
        exchange: &mut impl Exchange,
        &Topology { siblings, tuning, .. }: &Topology,
        sharers: &'static Sharers,
        vendor: Vendor,
    ) -> Result<Option<Self>> {
        let memory = SharedMemory::open(exchange, exchange.size() * size_of::<Entry>())?;
        let turn = siblings.filter(|&sibling| sibling < exchange.rank()).count();
        let stagger = Duration::from_nanos(tuning[Key::StaggerNanoseconds] as u64);
        Ok((!siblings.is_empty()).then(|| Self {
            memory,
            rank: exchange.rank(),
            siblings,
            meetings: 0,
            streams_run_apart: vendor == Vendor::Nvidia,
            delays: [turn, siblings.count() - turn].map(|turn| stagger * turn as u32),
            sharer: Sharer::new(sharers),
        }))
    }

    /// The first meeting for up to `calls` calls on `stream`. Returns how many every sibling can put in one launch.
    /// That is none if their kernels must not wait for each other: on streams that do, or beside other threads.
    pub async fn enter(
        &mut self,
        (stream, calls): (u64, usize),
        roster: &Roster,
        pace: Pace<'_>,
        call: &str,
    ) -> Result<usize> {
        let (thread, own) = (self.sharer.claim(), self.entry(self.rank));
        own.stream.store(stream, Ordering::Relaxed);
        own.calls.store(calls, Ordering::Relaxed);
        own.thread.store(thread, Ordering::Relaxed);
        own.threads_in_context.store(self.sharer.threads_in_context(), Ordering::Relaxed);
        self.meet(roster, pace, call).await?;
        let met = Instant::now();
        let stream_of = |rank| self.entry(rank).stream.load(Ordering::Relaxed);
        let all = || self.siblings.chain([self.rank]);
        let is_own = |a| {
            self.streams_run_apart
                && stream_of(a) != LEGACY_STREAM
                && all().all(|b| b <= a || stream_of(b) != stream_of(a))
        };
        let thread_of = |rank| self.entry(rank).thread.load(Ordering::Relaxed);
        let threads = all().filter(|&a| all().all(|b| b <= a || thread_of(b) != thread_of(a))).count();
        let is_safe = |rank| is_own(rank) && self.entry(rank).threads_in_context.load(Ordering::Relaxed) <= threads;
        let calls_of = |rank| if is_safe(rank) { self.entry(rank).calls.load(Ordering::Relaxed) } else { 0 };
        let calls = all().map(calls_of).fold(calls, usize::min);
        if matches!(pace, Pace::Block) && !roster.is_crowded() {
            while met.elapsed() < self.delays[0] {
                hint::spin_loop();
            }
        }
        self.delays.reverse();
        Ok(calls)
    }

    pub async fn meet(&mut self, roster: &Roster, pace: Pace<'_>, call: &str) -> Result<()> {
        self.meetings += 1;
        // Release: pairs with the acquire load below, for the rest of the entry.
        self.entry(self.rank).meetings.store(self.meetings, Ordering::Release);
        let arrived = |sibling| self.entry(sibling).meetings.load(Ordering::Acquire) >= self.meetings;
        let bell = &self.entry(self.siblings.fold(self.rank, usize::min)).bell;
        roster.meet(self.siblings, bell, pace, arrived, || format!("the launch of {call}")).await
    }

    fn entry(&self, rank: usize) -> &Entry {
        // SAFETY: the mapping has an entry for each rank, and an entry is all atomics.
        unsafe { &*self.memory.as_ptr().cast::<Entry>().add(rank) }
    }
}
