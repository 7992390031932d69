//! The proxy's end of the relay. Nothing here calls the driver.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use oxccl_core::{Result, ensure};
use oxccl_node::{Pace, Roster, SharedMemory, block_on};

use super::Request;
use super::request::Header;
use crate::layout::{Queues, RELAY_BLOCKS, REQUEST_WORDS, REQUESTS, STEPS_AHEAD, TASK_WORDS, TASKS, Task};
use crate::monitor::Boards;
use crate::order::Queue;

/// A kernel cannot wake a thread. While one may start, the proxy yields for this long, and then sleeps for a small
/// share of the time that it has been idle, so that it adds little to the time of the work before.
const YIELD_FOR: Duration = Duration::from_micros(500);
const IDLE_SHARE: u32 = 256;
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Tells the proxy whether a request can come.
#[derive(Debug, Default)]
pub struct Summons {
    /// The requests of the eager calls so far.
    expected: AtomicU64,
    /// A replay can come at any time.
    has_graphs: AtomicBool,
    is_dismissed: AtomicBool,
    proxy: OnceLock<Thread>,
}

impl Summons {
    /// A kernel that posts a request is about to be put on `queue`.
    pub fn expect(&self, queue: Queue) {
        match queue {
            Queue::Eager(_) => _ = self.expected.fetch_add(1, Relaxed),
            Queue::Capture(_) => self.has_graphs.store(true, Relaxed),
        }
        self.wake();
    }

    pub fn dismiss(&self) {
        self.is_dismissed.store(true, Relaxed);
        self.wake();
    }

    fn wake(&self) {
        // Pairs with the fence in `next_request`: either the proxy sees the change, or we see the proxy.
        fence(SeqCst);
        self.proxy.get().map(Thread::unpark);
    }
}

/// Equal stretches of a buffer on the GPU.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Where the first starts.
    pub address: usize,
    /// The bytes in each.
    pub bytes: usize,
    /// How many there are.
    pub count: usize,
    /// The bytes from one's start to the next one's.
    pub stride: usize,
}

impl Rows {
    /// A single stretch.
    pub fn one(address: usize, bytes: usize) -> Self {
        Self { address, bytes, count: 1, stride: bytes }
    }
}

/// Stands for the tasks that had been issued at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// Where the proxy takes requests, and gives their kernels tasks.
///
/// A kernel does its tasks in order, but its blocks go at their own speeds: a task must not touch what an unfinished
/// one writes. A step may begin once the step [`Self::STEPS_AHEAD`] before it is done.
#[derive(Debug)]
pub struct Desk {
    memory: Arc<SharedMemory>,
    boards: Boards,
    roster: Arc<Roster>,
    summons: Arc<Summons>,
    requests: u64,
    issued: u64,
    unissued: Vec<Task>,
    /// Of the present request: its kernel's blocks, its step, and whether its stream has yet to be let through to that.
    blocks: usize,
    step: usize,
    has_doorbells: bool,
    must_ring: bool,
}

impl Desk {
    /// How many steps may be unfinished together.
    pub const STEPS_AHEAD: usize = STEPS_AHEAD;
    /// How many tasks may.
    pub const MAX_TASKS: usize = TASKS;
    pub(super) const SLOTS_OFFSET: usize = size_of::<Queues>().next_multiple_of(64 << 10);

    pub(super) fn new(memory: Arc<SharedMemory>, boards: Boards, roster: Arc<Roster>, summons: Arc<Summons>) -> Self {
        let (requests, issued, unissued, blocks, step, has_doorbells, must_ring) = Default::default();
        Self { memory, boards, roster, summons, requests, issued, unissued, blocks, step, has_doorbells, must_ring }
    }

    /// The addresses of the slots, which are pinned.
    pub fn slots(&self) -> Range<usize> {
        let start = self.memory.as_ptr().expose_provenance();
        start + Self::SLOTS_OFFSET..start + self.memory.bytes()
    }

    /// Waits for the next request, once the last has had all its steps. `None` when the engine has ended.
    /// It must always be called on the same thread.
    pub fn next_request(&mut self) -> Result<Option<Request>> {
        let (summons, mut idle_since) = (&*self.summons, Instant::now());
        summons.proxy.get_or_init(thread::current);
        // Pairs with the fence in `wake`.
        fence(SeqCst);
        // Acquire: pairs with the release in the kernel's `post`.
        while self.queues().posted.load(Acquire) == self.requests {
            self.roster.check()?;
            if summons.is_dismissed.load(Relaxed) {
                return Ok(None);
            }
            let (idle, expected) = (idle_since.elapsed(), summons.expected.load(Relaxed));
            if idle < YIELD_FOR {
                thread::yield_now();
            } else if expected > self.requests || summons.has_graphs.load(Relaxed) {
                thread::park_timeout((idle / IDLE_SHARE).min(LONGEST_NAP));
            } else {
                thread::park();
            }
            if summons.expected.load(Relaxed) != expected {
                idle_since = Instant::now();
            }
        }
        self.roster.check().and_then(|()| self.take_request()).map(Some)
    }

    /// Adds a task that packs `rows` into the slots at the address `slot`.
    pub fn fetch(&mut self, rows: Rows, slot: usize) {
        self.add(rows, slot, true);
    }

    /// Adds a task that does the reverse.
    pub fn deliver(&mut self, slot: usize, rows: Rows) {
        self.add(rows, slot, false);
    }

    /// Gives the kernel the tasks that have been added.
    pub fn issue(&mut self) -> Ticket {
        let mut unissued = std::mem::take(&mut self.unissued);
        for task in unissued.drain(..) {
            let place = self.queues().tasks[self.issued as usize % TASKS * TASK_WORDS..].iter();
            let words = bytemuck::cast::<Task, [u64; TASK_WORDS]>(task);
            place.zip(words).for_each(|(place, word)| place.store(word, Relaxed));
            self.issued += 1;
        }
        self.unissued = unissued;
        // Release: pairs with the acquire in the kernel's `take`, for the tasks and the slots.
        self.queues().issued.store(self.issued, Release);
        if std::mem::take(&mut self.must_ring) {
            self.boards.own().relay_doorbells[self.step % STEPS_AHEAD].fetch_or(1, Release);
        }
        Ticket(self.issued)
    }

    /// As [`Self::issue`], and those tasks end the step. The last step's end is the call's.
    pub fn end_step(&mut self) -> Ticket {
        let last = self.unissued.pop().unwrap_or_default();
        self.unissued.push(Task { ends_step: 1, ..last });
        let ticket = self.issue();
        (self.step, self.must_ring) = (self.step + 1, self.has_doorbells);
        ticket
    }

    /// The latest ticket of the present request whose tasks are all done, or an earlier one.
    pub fn done(&self) -> Ticket {
        // Acquire: pairs with the release in the kernel's `run`.
        Ticket(self.queues().done[..self.blocks].iter().map(|done| done.load(Acquire)).min().unwrap_or(0))
    }

    /// Waits until the tasks of a ticket of the present request are done, or the communicator fails.
    pub fn wait(&self, ticket: Ticket) -> Result<()> {
        block_on(Pace::Block.until(|| Ok(self.done() >= ticket || self.roster.check().map(|()| false)?)))
    }

    fn take_request(&mut self) -> Result<Request> {
        let queues = self.queues();
        let place = &queues.requests[self.requests as usize % REQUESTS * REQUEST_WORDS..][..REQUEST_WORDS];
        let Header { kind, blocks, has_doorbells, words } = Header::decode(place[0].load(Relaxed));
        let words = place[1..].get(..words).or(queues.overflow.get(..words)).unwrap_or_default();
        let request = Request::decode(kind, &words.iter().map(|word| word.load(Relaxed)).collect::<Vec<_>>())?;
        ensure!((1..=RELAY_BLOCKS).contains(&blocks), Internal, "a kernel of {blocks} blocks posted a request");
        self.requests += 1;
        (self.blocks, self.step, self.has_doorbells, self.must_ring) = (blocks, 0, has_doorbells, false);
        Ok(request)
    }

    fn add(&mut self, Rows { address, bytes, count, stride }: Rows, slot: usize, fetches: bool) {
        let slots = self.slots();
        assert!(slots.start <= slot && slot + count * bytes <= slots.end, "a task stays within the slots");
        // As one row, odd parts too are copied in whole vectors.
        let (bytes, rows) = if stride == bytes { (count * bytes, 1) } else { (bytes, count) };
        if rows * bytes > 0 {
            self.unissued.push(Task {
                buffer: address as u64,
                stride: stride as u64,
                slot_offset: (slot - slots.start) as u32,
                bytes: bytes as u32,
                rows: rows as u32,
                fetches: fetches.into(),
                ends_step: 0,
            });
        }
    }

    fn queues(&self) -> &Queues {
        // SAFETY: the mapping starts with them, and they are all atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }
}
