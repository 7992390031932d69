//! Where the chunks of a GPU's messages are while the network has them.
//!
//! A chunk can wait for its peer for any time, so queues never share a slot: each peer and direction has its own ring
//! of them. The queues for which there is no room keep a chunk in ordinary memory, and pass it through one spare slot,
//! which waits only for the kernel. A message in memory that the network has registered needs neither.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr;

use oxccl_cluster::{CHUNK_BYTES, Chunks, Cluster, Memory, Registration, Route};
use oxccl_core::{Direction, Result, SMALL_SEND_BYTES, Transfer};
use oxccl_gpu::{Desk, Rows, Ticket};

use super::server::pointer;

/// A cache line of the GPU's.
pub const SLOT_ALIGNMENT: usize = 128;
/// The most slots of one queue, which is as many chunks as a message has under way.
const DEPTH: usize = 8;

pub struct Staging<'a> {
    desk: &'a mut Desk,
    transfers: &'a [Transfer],
    /// For each message.
    ways: Vec<Way>,
    queues: Vec<Queue>,
    /// The communicator's failure, if a wait for the kernel has met it.
    outcome: Result<()>,
}

enum Way {
    Empty,
    Direct { _held: Registration },
    Queue(usize),
}

/// The staged messages to or from one peer. Their chunks are counted from the first message's first.
#[derive(Default)]
struct Queue {
    messages: Vec<usize>,
    slot_bytes: usize,
    /// Each slot's address and its last task. Chunk n has slot n, round the ring.
    slots: Vec<(usize, Ticket)>,
    /// The open chunk of a queue that has no slots.
    spilled: Vec<u8>,
    opened: usize,
    finished: usize,
    /// Of sends: the chunks that the kernel has been asked for, and the place in `messages` and offset of the next.
    fetched: usize,
    next: (usize, usize),
}

impl<'a> Staging<'a> {
    /// The first chunks of the sends are fetched at once.
    pub fn new(desk: &'a mut Desk, cluster: &Cluster, transfers: &'a [Transfer]) -> Self {
        let (mut queues, mut numbers) = (Vec::<Queue>::new(), HashMap::new());
        let way = |(message, transfer): (usize, &Transfer)| {
            let (start, bytes) = (transfer.buffer.addr(), transfer.bytes());
            let may_be_direct =
                bytes > SMALL_SEND_BYTES && cluster.directory().route(cluster.rank(), transfer.peer) == Route::Network;
            match may_be_direct.then(|| cluster.registration_on_device(start..start + bytes)).flatten() {
                Some(_held) => Way::Direct { _held },
                None if bytes == 0 => Way::Empty,
                None => {
                    let number = *numbers.entry((transfer.peer, transfer.direction as u8)).or_insert(queues.len());
                    queues.resize_with(queues.len().max(number + 1), Queue::default);
                    let (queue, chunk) = (&mut queues[number], bytes.min(CHUNK_BYTES).next_multiple_of(SLOT_ALIGNMENT));
                    queue.slot_bytes = queue.slot_bytes.max(chunk);
                    queue.messages.push(message);
                    Way::Queue(number)
                }
            }
        };
        let ways = transfers.iter().enumerate().map(way).collect();
        let slots = desk.slots();
        deal_slots(&mut queues, slots.start + CHUNK_BYTES..slots.end);
        let mut staging = Self { desk, transfers, ways, queues, outcome: Ok(()) };
        (0..staging.queues.len()).for_each(|queue| staging.fetch_ahead(queue));
        staging
    }

    /// Ends the call, once all its messages have.
    pub fn finish(self) -> Result<()> {
        self.outcome.map(|()| _ = self.desk.end_step())
    }

    /// Has the kernel fill the free slots of a queue of sends.
    fn fetch_ahead(&mut self, queue: usize) {
        let Queue { messages, slots, finished, fetched, next: (place, offset), .. } = &mut self.queues[queue];
        while !slots.is_empty()
            && *fetched < *finished + slots.len()
            && let Some(transfer) = messages.get(*place).map(|&message| &self.transfers[message])
            && transfer.direction == Direction::Send
        {
            let (bytes, index) = ((transfer.bytes() - *offset).min(CHUNK_BYTES), *fetched % slots.len());
            self.desk.fetch(Rows::one(transfer.buffer.addr() + *offset, bytes), slots[index].0);
            slots[index].1 = self.desk.issue();
            (*fetched, *offset) = (*fetched + 1, *offset + bytes);
            if *offset == transfer.bytes() {
                (*place, *offset) = (*place + 1, 0);
            }
        }
    }

    /// Copies between a queue's spilled chunk and its place on the GPU, in the message's direction. `None` if the
    /// communicator has failed.
    fn pass_through_spare_slot(&mut self, queue: usize, direction: Direction, rows: Rows) -> Option<()> {
        self.outcome.as_ref().ok()?;
        let (spare, spilled) = (self.desk.slots().start, self.queues[queue].spilled.as_mut_ptr());
        // SAFETY: both hold the chunk, and every task for the spare slot is waited for here.
        unsafe {
            match direction {
                Direction::Send => self.desk.fetch(rows, spare),
                Direction::Recv => {
                    ptr::copy_nonoverlapping(spilled, pointer(spare), rows.bytes);
                    self.desk.deliver(spare, rows);
                }
            }
            let ticket = self.desk.issue();
            self.outcome = self.desk.wait(ticket);
            self.outcome.as_ref().ok()?;
            if direction == Direction::Send {
                ptr::copy_nonoverlapping(pointer(spare), spilled, rows.bytes);
            }
        }
        Some(())
    }
}

impl Chunks for Staging<'_> {
    fn chunk(&mut self, message: usize, range: Range<usize>) -> Option<Memory> {
        let Transfer { buffer, direction, .. } = self.transfers[message];
        let (address, len) = (buffer.addr().wrapping_add(range.start), range.len());
        let number = match self.ways[message] {
            Way::Empty => return Some(Memory::host(ptr::null(), 0)),
            Way::Direct { .. } => return Some(Memory { address, len, is_on_device: true }),
            Way::Queue(number) => number,
        };
        let queue = &mut self.queues[number];
        if queue.opened - queue.finished == queue.slots.len().max(1) {
            return None;
        }
        let start = if queue.slots.is_empty() {
            queue.spilled.resize(len, 0);
            if direction == Direction::Send {
                self.pass_through_spare_slot(number, direction, Rows::one(address, len))?;
            }
            self.queues[number].spilled.as_mut_ptr()
        } else {
            let (slot, last_task) = queue.slots[queue.opened % queue.slots.len()];
            (self.desk.done() >= last_task).then(|| pointer(slot))?
        };
        self.queues[number].opened += 1;
        Some(Memory::host(start, len))
    }

    fn finished(&mut self, message: usize, range: Range<usize>) {
        let (Transfer { buffer, direction, .. }, &Way::Queue(number)) = (self.transfers[message], &self.ways[message])
        else {
            return;
        };
        let (queue, rows) = (&mut self.queues[number], Rows::one(buffer.addr() + range.start, range.len()));
        let index = queue.finished.checked_rem(queue.slots.len());
        queue.finished += 1;
        match (direction, index) {
            (Direction::Send, _) => self.fetch_ahead(number),
            (Direction::Recv, Some(index)) => {
                self.desk.deliver(queue.slots[index].0, rows);
                queue.slots[index].1 = self.desk.issue();
            }
            (Direction::Recv, None) => _ = self.pass_through_spare_slot(number, direction, rows),
        }
    }
}

/// Gives every queue equally many slots, or if there is not room for one each, one to as many as can have it. A slot
/// has one unfinished task at most, so they are no more than the desk has room for.
fn deal_slots(queues: &mut [Queue], mut room: Range<usize>) {
    let (one_each, mut tasks) = (queues.iter().map(|queue| queue.slot_bytes).sum::<usize>(), Desk::MAX_TASKS - 2);
    let depth = (room.len() / one_each.max(1)).min(tasks / queues.len().max(1)).clamp(1, DEPTH);
    for queue in queues {
        if depth * queue.slot_bytes <= room.len() && depth <= tasks {
            queue
                .slots
                .extend(room.clone().step_by(queue.slot_bytes).take(depth).map(|slot| (slot, Ticket::default())));
            (room.start, tasks) = (room.start + depth * queue.slot_bytes, tasks - depth);
        }
    }
}
