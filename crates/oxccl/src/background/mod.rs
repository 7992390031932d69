//! Calls that go on while their caller does, for bindings to other languages.
//!
//! Collectives take *turns* in the order in which they were made, whether they block or not. Tagged messages have a
//! mesh of their own. Each has a thread, which starts when it is first needed, and which a thread that waits relieves.
//!
//! The deadlock prover takes a thread that sleeps with no time limit for one that cannot go on by itself. So these
//! threads, and those that wait for them, sleep so exactly when only another thread can give them something to do.

mod event;
mod messages;
mod turns;
mod work;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub use oxccl_cluster::Address;
use oxccl_cluster::Memory;
pub use oxccl_core::{Birthplace, ForkSafe, interrupt};
use oxccl_core::{Call, DataType, ErrorKind, Result, Transfer, ensure, error};

use self::messages::Messages;
use self::turns::Turns;
pub use self::work::{Callback, Keep, Work};
use crate::raw::{Direction, Group};
use crate::{Communicator, Device};

/// Collectives that are made in order, and then sends and receives that are made together.
#[derive(Debug, Default)]
pub struct Batch {
    /// The collectives.
    pub calls: Vec<Call>,
    /// The sends and receives.
    pub transfers: Vec<Transfer>,
}

// SAFETY: it holds only addresses, for which whoever submits it vouches.
unsafe impl Send for Batch {}

impl Batch {
    /// That of its first call, for messages.
    pub fn name(&self) -> &'static str {
        let transfer = || self.transfers.first().map_or("group", |transfer| transfer.direction.name());
        self.calls.first().map_or_else(transfer, Call::name)
    }

    fn checked<'a>(&self, comm: &'a Communicator) -> Result<Group<'a>> {
        let mut group = Group::new();
        self.calls.iter().try_for_each(|call| group.push(comm, call))?;
        if !self.transfers.is_empty() {
            group.push_transfers(comm, &self.transfers)?;
        }
        comm.check().and_then(|()| Transfer::validate_together(&self.transfers, comm.rank())).map(|()| group)
    }

    /// Makes all the calls, or none if one is refused.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], for each.
    pub unsafe fn submit(&self, comm: &Communicator) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.calls[..], &self.transfers[..]) {
                ([call], []) => comm.submit(call),
                ([], transfers) => comm.transfer(transfers),
                _ => self.checked(comm)?.submit(),
            }
        }
    }
}

/// A communicator whose calls need not block. Dropping it cancels its tagged messages, and lets started calls finish.
pub struct Background {
    comm: Arc<Communicator>,
    turns: Arc<Turns>,
    messages: OnceLock<Arc<Messages>>,
    is_interrupted: fn() -> bool,
}

impl Background {
    /// It has no thread yet. The long waits of started calls ask `is_interrupted`, as in [`interrupt::during`].
    pub fn new(comm: Communicator, is_interrupted: fn() -> bool) -> Self {
        Self { comm: Arc::new(comm), turns: Arc::default(), messages: OnceLock::new(), is_interrupted }
    }

    /// For what any thread may do at any time, such as an abort.
    #[inline]
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// Makes `calls` on this thread, once all earlier ones are done.
    #[inline]
    pub fn in_turn<T>(&self, calls: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
        self.comm.check_process()?;
        self.turns.take(|| aborting(&self.comm, calls)).unwrap_or_else(|refusal| {
            // The rank's next call would be paired with the one that it has skipped.
            if refusal.kind() == ErrorKind::Aborted {
                self.comm.abort();
            }
            Err(refusal)
        })
    }

    /// Checks `batch`, and has it made after all earlier calls. It holds `keep` until then.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], for each call, until the work is done.
    pub unsafe fn start(&self, batch: Batch, keep: Keep, callback: Option<Callback>) -> Result<Work> {
        batch.checked(&self.comm)?;
        let (comm, is_interrupted) = (self.comm.clone(), self.is_interrupted);
        let task = move || {
            let (_until_its_end, batch) = (keep, batch);
            // SAFETY: the caller's promise.
            interrupt::during(is_interrupted, || aborting(&comm, |comm| unsafe { batch.submit(comm) }))
        };
        self.turns.start(Box::new(task), callback)
    }

    /// Allows tagged messages. Every rank calls it.
    pub fn open_post(&self) -> Result<()> {
        self.in_turn(|comm| {
            if self.messages.get().is_none() && comm.size() > 1 {
                let messages = Messages::open(comm)?;
                self.messages.get_or_init(|| messages);
            }
            Ok(())
        })
    }

    /// Starts a tagged send or receive of the `bytes` at `start`. It holds `keep` until that is done.
    ///
    /// # Safety
    /// They are host memory, which stays valid and which nothing else writes, or in a receive uses, until then.
    pub unsafe fn post(&self, address: Address, (start, bytes): (*mut u8, usize), keep: Keep) -> Result<Work> {
        let (comm, Address { direction, peer, .. }) = (&self.comm, address);
        let mut transfer = Transfer::recv(start, bytes, DataType::U8, peer.unwrap_or(0));
        transfer.direction = direction;
        comm.check().and_then(|()| transfer.validate(comm.size()))?;
        let (name, rank) = (direction.name(), comm.rank());
        ensure!(peer.is_some() || direction == Direction::Recv, InvalidArgument, "send: there is no peer");
        let is_other = peer != Some(rank) && comm.size() > 1;
        ensure!(is_other, InvalidArgument, "{name}: the peer of a tagged message must not be rank {rank} itself");
        let closed = || error!(InvalidUsage, "{name}: the ranks have not opened their post for tagged messages");
        // SAFETY: the caller's promise, and the address has been checked.
        unsafe { self.messages.get().ok_or_else(closed)?.post(address, Memory::host(start, bytes), keep) }
    }

    /// Waits for the calls that were started, and their callbacks. Returns false if the `deadline` comes first.
    pub fn drain(&self, deadline: Option<Instant>) -> Result<bool> {
        self.comm.check_process()?;
        self.turns.drain(deadline)
    }

    /// Waits for the calls that were started or queued on a GPU, and aborts if that is interrupted.
    pub fn finish(&self) {
        let flush = |is_drained| {
            if is_drained && self.comm.device() != Device::Cpu && !self.is_busy() { self.comm.flush() } else { Ok(()) }
        };
        if self.drain(None).and_then(flush).is_err_and(|error| error.kind() == ErrorKind::Aborted) {
            self.comm.abort();
        }
    }

    /// Whether a call is under way, or waits for its turn.
    pub fn is_busy(&self) -> bool {
        self.comm.check_process().is_ok() && self.turns.is_busy()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.comm.check_process().is_err() {
            // A forked child has not the threads, which may hold the locks.
            return std::mem::forget((self.turns.clone(), self.messages.take()));
        }
        self.turns.close();
        self.messages.get().iter().for_each(|messages| messages.close());
    }
}

/// A call that an interrupt has cut short has failed the communicator, but may have left kernels waiting.
#[inline]
fn aborting<T>(comm: &Communicator, calls: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
    calls(comm).inspect_err(|error| {
        if error.kind() == ErrorKind::Aborted && comm.check().is_err() {
            comm.abort();
        }
    })
}
