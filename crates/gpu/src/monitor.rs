//! The host's side of the board: it turns what waiting kernels write there into warnings and errors.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use oxccl_core::{Error, ErrorKind, Exchange, Patience, Place, Result, Signature, Transfer, Windows, error, log};
use oxccl_node::{RankSet, Roster, SharedMemory};
use oxccl_watch::{Medium, Position, Stall, Waiter};

use crate::device_api::{GinLosses, Watcher};
use crate::held_stream::Holder;
use crate::kernels::Kernels;
use crate::layout::{self, Board, DOORBELL_OPEN, Watch};
use crate::rendezvous::{self, Standstill};

/// Every rank's [`Board`], and then every rank's [`Watch`].
#[derive(Clone, Debug)]
pub struct Boards {
    memory: Arc<SharedMemory>,
    pub rank: usize,
    pub size: usize,
    pub gin_losses: Arc<OnceLock<Arc<dyn GinLosses>>>,
}

impl Boards {
    /// Collective.
    pub fn open(exchange: &mut impl Exchange) -> Result<Self> {
        let (rank, size) = (exchange.rank(), exchange.size());
        let bytes = Self::watch_offset(size, size).next_multiple_of(rustix::param::page_size());
        Ok(Self { memory: Arc::new(SharedMemory::open(exchange, bytes)?), rank, size, gin_losses: Arc::default() })
    }

    pub fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }

    pub fn own(&self) -> &Board {
        self.of(self.rank)
    }

    pub fn of(&self, rank: usize) -> &Board {
        assert!(rank < self.size);
        // SAFETY: the mapping has a board for each rank, and a board is all atomics.
        unsafe { &*self.memory.as_ptr().cast::<Board>().add(rank) }
    }

    pub fn watch_offset(rank: usize, size: usize) -> usize {
        (size * size_of::<Board>()).next_multiple_of(align_of::<Watch>()) + rank * size_of::<Watch>()
    }

    pub fn watch(&self) -> &Watch {
        self.watch_of(self.rank)
    }

    pub fn watch_of(&self, rank: usize) -> &Watch {
        assert!(rank < self.size);
        // SAFETY: the mapping has a watch for each rank, and a watch is all atomics.
        unsafe { &*self.memory.as_ptr().add(Self::watch_offset(rank, self.size)).cast() }
    }

    /// Lets this rank's kernels and streams run to their end, whatever they wait for.
    pub fn release(&self, has_failed: bool) {
        // First, for the kernels that are queued behind those which now end.
        self.watch().release();
        rendezvous::release(self, has_failed);
        self.own().release.store(1, Release);
        self.open_doorbells();
    }

    /// Doorbells only save kernels from spinning. Without them a kernel runs, and can see what has gone wrong.
    fn open_doorbells(&self) {
        for doorbell in self.own().doorbells.iter().chain(&self.own().relay_doorbells) {
            doorbell.fetch_or(DOORBELL_OPEN, Relaxed);
        }
    }
}

/// A stream can move on between the reads of one look, so only a sight that stays the same this often is believed.
const SIGHTINGS: u32 = 5;

/// A kernel that has its GPU says every millisecond that it still waits.
const SILENCE: Duration = Duration::from_millis(250);

/// The last call that was seen waiting.
struct Waiting {
    call: (u64, Position),
    since: Instant,
    last_seen: Instant,
    patience: Patience,
    /// While it seems still to wait.
    stall: Option<Stall>,
}

/// A chore of the rank's lifeline.
pub struct Monitor {
    boards: Boards,
    roster: Arc<Roster>,
    waiting: Option<Waiting>,
    /// What seemed to be wrong at the last looks, with which call, and at how many in a row.
    suspicion: Option<(Error, u64, u32)>,
    /// When the failure was first seen.
    failed_at: Option<Instant>,
    has_reminded: bool,
    watcher: Watcher,
    _holder: Arc<Holder>,
}

impl Monitor {
    pub fn new(boards: Boards, roster: Arc<Roster>, kernels: &'static Kernels) -> Self {
        let (watcher, _holder) = (Watcher::new(&roster), Holder::enrol(&roster, kernels));
        Self { boards, roster, waiting: None, suspicion: None, failed_at: None, has_reminded: false, watcher, _holder }
    }

    pub fn tick(&mut self) {
        if self.roster.is_aborted() {
            self.boards.release(true);
        }
        let outcome = self.roster.check().and_then(|()| self.look().map_err(|error| self.roster.fail(error)));
        if let Err(error) = outcome {
            self.announce(&error);
            // An application's kernel cannot hold its stream, as ours do: its waits end as soon as there is a cause.
            self.boards.watch().stop();
        }
    }

    /// Some clients never ask for asynchronous errors, and would seem to hang.
    fn announce(&mut self, error: &Error) {
        if self.failed_at.is_none() && !matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Revoked) {
            log::warn(format_args!("{error}"));
        }
        let age = self.failed_at.get_or_insert_with(Instant::now).elapsed();
        if age >= self.roster.settings().warn_after && !self.roster.is_aborted() && !self.has_reminded {
            self.has_reminded = true;
            log::warn(format_args!(
                "rank {} failed {:.1} s ago, and its unfinished calls hold their streams until its communicator is \
                 aborted, revoked or destroyed",
                self.roster.number(),
                age.as_secs_f64()
            ));
        }
    }

    fn look(&mut self) -> Result<()> {
        self.waiting.iter_mut().filter(|it| it.last_seen.elapsed() > SILENCE).for_each(|it| it.stall = None);
        let (board, roster) = (self.boards.own(), &self.roster);
        for peer in roster.peers().filter(|&peer| roster.is_gone(peer)) {
            // Release: pairs with the fence after the kernel's load of it.
            board.gone[peer].store(1, Release);
            self.boards.open_doorbells();
        }
        if let Some(error) = self.fault() {
            return Err(error);
        }
        self.watcher.look(self.boards.watch(), roster, self.boards.gin_losses.get().map(Arc::as_ref))?;

        let at_doorbells = board.at_doorbells.load(Relaxed) != 0;
        let missing = roster.peers().such_that(|peer| {
            board.awaited[peer].swap(0, Relaxed) != 0 || at_doorbells && board.doorbells[peer].load(Relaxed) == 0
        });
        let (number, signature) = self.call();
        let mut position = Position::AfterTicket(board.last_ticket.load(Relaxed));
        let standstill = match rendezvous::standstill(&self.boards, roster) {
            Some(standstill) => {
                position = Position::Collective(standstill.number);
                standstill
            }
            // A slow kernel does not say at every tick that it still waits.
            None if missing.is_empty() && self.suspicion.as_ref().is_some_and(|it| it.1 == number) => return Ok(()),
            None => {
                let mismatch = |peer| {
                    let theirs = rendezvous::call_awaiting_us(&self.boards, peer)?;
                    Some(self.disagreement(number, (peer, theirs)))
                };
                Standstill { number, call: label(signature, number), missing, trouble: { missing }.find_map(mismatch) }
            }
        };
        self.judge(standstill, position)
    }

    fn judge(&mut self, Standstill { number, call, missing, trouble }: Standstill, position: Position) -> Result<()> {
        let before = self.suspicion.take().filter(|it| Some(&it.0) == trouble.as_ref() && it.1 == number);
        self.suspicion = trouble.map(|error| (error, number, before.map_or(1, |it| it.2 + 1)));
        if let Some((error, _, SIGHTINGS)) = &self.suspicion {
            return Err(error.clone());
        }
        if missing.is_empty() {
            return Ok(());
        }
        self.waiting.take_if(|waiting| waiting.call != (number, position));
        let (now, patience) = (Instant::now(), Patience::new(self.roster.settings()));
        let waiting = self.waiting.get_or_insert(Waiting {
            call: (number, position),
            since: now,
            last_seen: now,
            patience,
            stall: None,
        });
        waiting.last_seen = now;
        let lookout = self.roster.lookout();
        let stall = waiting.stall.get_or_insert_with(|| lookout.stall(Waiter::Stream(position), Medium::SharedMemory));
        self.roster.report_wait(stall, call, missing, (now - waiting.since, &mut waiting.patience))
    }

    /// The error for this rank's waiting kernel and a peer's other call.
    fn disagreement(&self, number: u64, (peer, theirs): (usize, Signature)) -> Error {
        let (rank, (_, ours), board) = (self.roster.number(), self.call(), self.boards.of(peer));
        let peer = self.roster.number_of(peer);
        match other_call(ours) {
            Some(call) => {
                let theirs = theirs.label(board.copied_call[0].load(Relaxed));
                error!(Mismatch, "ranks disagree: rank {rank} waits in {call}, but rank {peer} called {theirs}")
            }
            None => Signature::mismatch(number, (rank, ours), (peer, theirs)),
        }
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
        let ((number, ours), rank, peer) = (self.call(), self.roster.number(), board.peer.load(Relaxed) as usize);
        let theirs = Signature { shape: board.peer_shape.load(Relaxed), count: board.peer_count.load(Relaxed) };
        let call = || label(ours, number);
        Some(match fault {
            0 => return None,
            layout::FAULT_MISMATCH => self.disagreement(number, (peer, theirs)),
            layout::FAULT_LENGTH => {
                let earlier = board.good_messages[peer].load(Relaxed);
                Transfer::mismatch(earlier, (self.roster.number_of(peer), theirs.count), (rank, theirs.shape))
            }
            layout::FAULT_WINDOW => Windows::unknown_place(&call(), rank, (peer, Place(theirs.shape))),
            layout::FAULT_LOST => self.roster.loss(RankSet::from_iter([peer]), &call()),
            layout::FAULT_OVERLAP => error!(
                InvalidUsage,
                "{} on rank {rank} started during another call of its communicator: order the stream that replays \
                 a graph with the other streams that use the communicator",
                call()
            ),
            layout::FAULT_SUSPENDED => {
                error!(InvalidUsage, "a graph replayed {} on rank {rank} while its communicator was suspended", call())
            }
            _ => error!(Internal, "a kernel of rank {rank} reported the unknown fault {fault}"),
        })
    }
}

fn other_call(signature: Signature) -> Option<&'static str> {
    match signature.shape {
        layout::TRANSFERS_SHAPE => Some("send/recv"),
        layout::SIGNAL_SHAPE => Some(if signature.count == 0 { "put_signal" } else { "wait_signal" }),
        _ => None,
    }
}

fn label(signature: Signature, number: u64) -> String {
    other_call(signature).map_or_else(|| signature.label(number), str::to_owned)
}
