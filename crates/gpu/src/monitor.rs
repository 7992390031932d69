//! The host's side of the board: it turns what waiting kernels write there into warnings and errors.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use oxccl_core::{Error, ErrorKind, Exchange, Patience, Result, Signature, error, log};
use oxccl_node::{RankSet, Roster, SharedMemory};

use crate::layout::{Board, DOORBELL_OPEN, FAULT_LOST, FAULT_MISMATCH, FAULT_OVERLAP};

/// Every rank's [`Board`].
#[derive(Clone, Debug)]
pub struct Boards {
    memory: Arc<SharedMemory>,
    rank: usize,
}

impl Boards {
    /// Collective.
    pub fn open(exchange: &mut impl Exchange) -> Result<Self> {
        let bytes = (exchange.size() * size_of::<Board>()).next_multiple_of(rustix::param::page_size());
        Ok(Self { memory: Arc::new(SharedMemory::open(exchange, bytes)?), rank: exchange.rank() })
    }

    pub fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }

    pub fn own(&self) -> &Board {
        // SAFETY: the mapping has a board for each rank, and a board is all atomics.
        unsafe { &*self.memory.as_ptr().cast::<Board>().add(self.rank) }
    }

    /// Lets this rank's kernels and streams run to their end, whatever they wait for.
    pub fn release(&self) {
        self.own().release.store(1, Relaxed);
        self.open_doorbells();
    }

    /// Doorbells only save kernels from spinning. Without them a kernel runs, and can see what has gone wrong.
    fn open_doorbells(&self) {
        for doorbell in &self.own().doorbells {
            doorbell.fetch_or(DOORBELL_OPEN, Relaxed);
        }
    }
}

/// A chore of the rank's lifeline.
pub struct Monitor {
    boards: Boards,
    roster: Arc<Roster>,
    /// The last call that was seen waiting, and since when.
    waiting: Option<(u64, Instant, Patience)>,
    printed: bool,
}

impl Monitor {
    pub fn new(boards: Boards, roster: Arc<Roster>) -> Self {
        Self { boards, roster, waiting: None, printed: false }
    }

    pub fn tick(&mut self) {
        if self.roster.is_aborted() {
            self.boards.release();
        }
        let outcome = self.roster.check().and_then(|()| self.look().map_err(|error| self.roster.fail(error)));
        // Some clients never ask for asynchronous errors, and would seem to hang.
        if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::Aborted && !self.printed) {
            self.printed = true;
            log::warn(format_args!("{error}"));
        }
    }

    fn look(&mut self) -> Result<()> {
        let (board, roster) = (self.boards.own(), &self.roster);
        for peer in roster.peers().filter(|&peer| roster.is_gone(peer)) {
            // Release: pairs with the fence after the kernel's load of it.
            board.gone[peer].store(1, Release);
            self.boards.open_doorbells();
        }
        if let Some(error) = self.fault() {
            return Err(error);
        }

        let at_doorbells = board.at_doorbells.load(Relaxed) != 0;
        let missing = roster.peers().such_that(|peer| {
            board.awaited[peer].swap(0, Relaxed) != 0 || at_doorbells && board.doorbells[peer].load(Relaxed) == 0
        });
        if missing.is_empty() {
            return Ok(());
        }
        let (number, call) = self.call();
        self.waiting.take_if(|waiting| waiting.0 != number);
        let (_, since, patience) =
            self.waiting.get_or_insert((number, Instant::now(), Patience::new(roster.settings())));
        patience.check(roster.rank(), since.elapsed(), || format!("{missing} in {}", call.label(number)))
    }

    fn call(&self) -> (u64, Signature) {
        let board = self.boards.own();
        let signature = Signature { shape: board.call_shape.load(Relaxed), count: board.call_count.load(Relaxed) };
        (board.call_number.load(Relaxed), signature)
    }

    fn fault(&self) -> Option<Error> {
        let board = self.boards.own();
        // Acquire: pairs with the fence in the kernel's `report`.
        let fault = board.fault.load(Acquire);
        let ((number, ours), rank, peer) = (self.call(), self.roster.rank(), board.peer.load(Relaxed) as usize);
        Some(match fault {
            0 => return None,
            FAULT_MISMATCH => {
                let theirs = Signature { shape: board.peer_shape.load(Relaxed), count: board.peer_count.load(Relaxed) };
                Signature::mismatch(number, (rank, ours), (peer, theirs))
            }
            FAULT_LOST => self.roster.loss(RankSet::from_iter([peer]), &ours.label(number)),
            FAULT_OVERLAP => error!(
                InvalidUsage,
                "{} on rank {rank} started during another call of its communicator: order the stream that replays \
                 a graph with the other streams that use the communicator",
                ours.label(number)
            ),
            _ => error!(Internal, "a kernel of rank {rank} reported the unknown fault {fault}"),
        })
    }
}
