//! The proxy's end of the queues. Nothing here calls the driver.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use oxccl_node::SharedMemory;

use super::Needs;
use super::layout::{DESCRIPTORS, Descriptor, Handle, Queues, SIGNALS_OFFSET, TASKS};
use crate::layout::VECTOR_BYTES;

/// For each direction.
const SLOTS: usize = 256;
/// A piece lies in its slot as it does in device memory, relative to a vector's bounds.
const SLOT_BYTES: usize = Depot::PIECE_BYTES + 128;
const SLOTS_OFFSET: usize = size_of::<Queues>().next_multiple_of(4096);

/// Stands for the tasks that had been issued at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// An amount, and the 64-bit word of device memory to add it to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Addition {
    /// The word.
    pub address: u64,
    /// The amount.
    pub amount: u64,
}

/// Bytes on their way out of device memory. They hold a slot until they are collected.
#[derive(Debug)]
pub struct Fetch {
    /// After which they are there.
    pub mark: Mark,
    offset: usize,
    bytes: usize,
}

/// Where the proxy takes descriptors and gives tasks. Those may be done in any order, and at the same time.
///
/// The counts here never wrap. Kernels see their low halves.
#[derive(Debug)]
pub struct Depot {
    memory: Arc<SharedMemory>,
    handle: Handle,
    needs: Needs,
    /// The descriptors that have been taken and finished, and whether each of those between them is.
    finished: u64,
    unfinished: VecDeque<bool>,
    issued: u64,
    done: u64,
    fetches: u64,
    collected: u64,
    deliveries: u64,
    /// The last task of each slot for deliveries.
    delivering: [Mark; SLOTS],
}

impl Depot {
    /// The most bytes in one task. A lone thread may have to copy them.
    pub const PIECE_BYTES: usize = 16 << 10;
    /// The most descriptors that are not finished.
    pub const DESCRIPTORS: usize = DESCRIPTORS;
    pub(super) const BYTES: usize = SLOTS_OFFSET + 2 * SLOTS * SLOT_BYTES;

    pub(super) fn new(memory: Arc<SharedMemory>, handle: Handle, needs: Needs, first: u32) -> Self {
        let (first, unfinished, delivering) = (first.into(), VecDeque::new(), [Mark(0); SLOTS]);
        let (finished, issued, done, fetches, collected, deliveries) = (first, first, first, 0, 0, 0);
        let depot = Self {
            memory,
            handle,
            needs,
            finished,
            unfinished,
            issued,
            done,
            fetches,
            collected,
            deliveries,
            delivering,
        };
        depot.publish();
        depot
    }

    /// What kernels need, for the device communicator.
    pub fn words(&self) -> [u64; 4] {
        bytemuck::cast(self.handle)
    }

    /// The next descriptor and its number, if it has been posted. It keeps its place until it is finished.
    pub fn take(&mut self) -> Option<(u64, Descriptor)> {
        let number = self.taken();
        let [first, rest @ ..] = &self.queues().descriptors[number as usize % DESCRIPTORS];
        // Acquire: pairs with the release in the kernel's `post`.
        let mut words = [first.load(Acquire); 8];
        if words[0] as u16 != (number / DESCRIPTORS as u64 * 2 + 1) as u16 {
            return None;
        }
        words[1..].iter_mut().zip(rest).for_each(|(word, place)| *word = place.load(Relaxed));
        self.unfinished.push_back(false);
        Some((number, bytemuck::cast(words)))
    }

    /// The number of the next descriptor.
    pub fn taken(&self) -> u64 {
        self.finished + self.unfinished.len() as u64
    }

    /// The number of the first that is not finished.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// A flush need not wait for this descriptor any more.
    pub fn finish(&mut self, number: u64) {
        self.unfinished[(number - self.finished) as usize] = true;
        while self.unfinished.front() == Some(&true) {
            self.unfinished.pop_front();
            self.finished += 1;
        }
    }

    /// How many signals and counters there are.
    pub fn needs(&self) -> Needs {
        self.needs
    }

    /// The address of the first signal. The others follow.
    pub fn signals(&self) -> u64 {
        self.word(0)
    }

    /// The address of a counter, by its number among those of all contexts.
    pub fn counter(&self, number: u32) -> Option<u64> {
        let before = 2 * self.needs.all_signals() as u64;
        ((number as usize) < self.needs.all_counters()).then(|| self.word(before + u64::from(number)))
    }

    /// Whether there is room for an addition.
    pub fn can_add(&self) -> bool {
        self.backlog() < TASKS
    }

    /// Whether there is room for a fetch.
    pub fn can_fetch(&self) -> bool {
        self.can_add() && self.fetches - self.collected < SLOTS as u64
    }

    /// Whether there is room for a delivery.
    pub fn can_deliver(&self) -> bool {
        self.can_add() && self.is_done(self.delivering[self.deliveries as usize % SLOTS])
    }

    /// Has a kernel make an addition.
    ///
    /// # Safety
    /// The word stays valid until the task is done.
    pub unsafe fn add(&mut self, addition: Addition) -> Mark {
        self.issue((0, 0, 0), addition)
    }

    /// Has a kernel copy a piece out of device memory.
    ///
    /// # Safety
    /// The memory stays valid until the task is done.
    pub unsafe fn fetch(&mut self, address: u64, bytes: usize) -> Fetch {
        assert!(self.can_fetch() && bytes <= Self::PIECE_BYTES);
        let offset = place(self.fetches as usize % SLOTS, address);
        self.fetches += 1;
        let mark = self.issue((address, self.handle.queues + offset as u64, bytes), Addition::default());
        Fetch { mark, offset, bytes }
    }

    /// The bytes of the oldest fetch, which is done.
    pub fn collect(&mut self, Fetch { mark, offset, bytes }: Fetch) -> &[u8] {
        assert!(self.is_done(mark));
        self.collected += 1;
        // SAFETY: they lie in a slot, for which no task can be issued while they are borrowed.
        unsafe { slice::from_raw_parts(self.memory.as_ptr().add(offset), bytes) }
    }

    /// Has a kernel copy a piece into device memory, and then make an addition.
    ///
    /// # Safety
    /// The memory and the word stay valid until the task is done.
    pub unsafe fn deliver(&mut self, address: u64, piece: &[u8], then: Option<Addition>) -> Mark {
        assert!(self.can_deliver() && piece.len() <= Self::PIECE_BYTES);
        let slot = self.deliveries as usize % SLOTS;
        let offset = place(SLOTS + slot, address);
        // SAFETY: it fits the slot, whose last task is done.
        unsafe { self.memory.as_ptr().add(offset).copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
        self.deliveries += 1;
        let mark = self.issue((self.handle.queues + offset as u64, address, piece.len()), then.unwrap_or_default());
        self.delivering[slot] = mark;
        mark
    }

    /// Shows kernels the tasks and the finished descriptors so far.
    pub fn publish(&self) {
        let (word, progress) = (&self.queues().progress, self.finished << 32 | u64::from(self.issued as u32));
        if word.load(Relaxed) != progress {
            // Release: pairs with the acquire in the kernel's `refresh`, for the tasks and the slots.
            word.store(progress, Release);
        }
    }

    /// Has any thread that passes take on a task, however slow it is at that, until none is left.
    pub fn call_for_help(&self) {
        self.queues().is_neglected.store(1, Relaxed);
    }

    /// Looks which tasks kernels have done. Returns whether there is news.
    pub fn refresh(&mut self) -> bool {
        let before = self.done;
        // Acquire: pairs with the release in the kernel's `conclude`.
        while self.done < self.issued && self.queues().tasks[self.done as usize % TASKS].is_done.load(Acquire) != 0 {
            self.done += 1;
        }
        if self.done != before && self.done == self.issued {
            self.queues().is_neglected.store(0, Relaxed);
        }
        self.done != before
    }

    /// Stands for all tasks so far.
    pub fn mark(&self) -> Mark {
        Mark(self.issued)
    }

    /// Whether those tasks were done at the last refresh.
    pub fn is_done(&self, mark: Mark) -> bool {
        mark.0 <= self.done
    }

    /// The tasks from the first that was not.
    pub fn backlog(&self) -> usize {
        (self.issued - self.done) as usize
    }

    fn issue(&mut self, (from, to, bytes): (u64, u64, usize), Addition { address, amount }: Addition) -> Mark {
        assert!(self.can_add());
        let task = &self.queues().tasks[self.issued as usize % TASKS];
        let places = [&task.from, &task.to, &task.add_at, &task.amount, &task.bytes, &task.is_done];
        let words = [from, to, address, amount, bytes as u64, 0];
        places.into_iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        self.issued += 1;
        self.mark()
    }

    fn word(&self, nth: u64) -> u64 {
        self.handle.state + SIGNALS_OFFSET as u64 + nth * size_of::<u64>() as u64
    }

    fn queues(&self) -> &Queues {
        // SAFETY: the mapping starts with them, and they are all atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }
}

impl Drop for Depot {
    /// Empties the tasks that are left, since their windows may now be freed.
    fn drop(&mut self) {
        for task in (self.done..self.issued).map(|number| &self.queues().tasks[number as usize % TASKS]) {
            [&task.add_at, &task.bytes].into_iter().for_each(|word| word.store(0, Relaxed));
        }
    }
}

/// The offset, in the pinned memory, of a piece that has this address on the device.
fn place(slot: usize, address: u64) -> usize {
    SLOTS_OFFSET + slot * SLOT_BYTES + address as usize % VECTOR_BYTES
}
