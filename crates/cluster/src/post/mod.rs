//! Tagged messages, on a mesh of their own, so that they move beside a rank's collectives and beside each other.
//!
//! Any thread may hand a message in, and any may then *drive* the mesh, one at a time, for all messages. There is no
//! thread here: while messages are open, the owner must see to it that some thread drives.

mod desk;

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Instant;
use std::{fmt, mem};

use oxccl_core::{Direction, Error, Result, error};
use oxccl_transport::Memory;
use oxccl_watch::{Medium, Needs, Sight, Stall, Waiter};

use self::desk::{Desk, Lack};
use crate::Cluster;
use crate::mesh::{Clocks, Errand, Mesh};

/// Enough for a small send to end in the call that hands it in.
const FIRST_ROUNDS: u32 = 2;

/// Who a message is for or from. A receive takes the first message with its tag that its peer sent.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    /// Whether this rank sends or receives.
    pub direction: Direction,
    /// Another rank. A receive with none takes any rank's message.
    pub peer: Option<usize>,
    /// Any number.
    pub tag: i64,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with tag {}", self.direction.name(), self.tag)
    }
}

/// Is told the peer, or the error, once a message's memory is no longer used. It must not block, or use the post.
pub type Receipt = Box<dyn FnOnce(Result<usize>) + Send>;

struct Message {
    serial: u64,
    address: Address,
    memory: Memory,
    receipt: Receipt,
}

/// One thread's wait for one message, which tells the lookout what it lacks.
pub struct PostWait {
    serial: u64,
    address: Address,
    start: Instant,
    /// If not, it is no part of any deadlock.
    is_endless: bool,
    stall: Option<(Lack, Stall)>,
}

impl PostWait {
    /// A wait that begins now, for the message that got `serial`.
    pub fn new(serial: u64, address: Address, is_endless: bool) -> Self {
        Self { serial, address, start: Instant::now(), is_endless, stall: None }
    }

    /// "rank 2 in recv with tag 7".
    pub fn story(&self) -> String {
        match (self.address.peer, &self.stall) {
            (Some(_), Some((_, stall))) => stall.story(),
            (Some(peer), None) => format!("rank {peer} in {}", self.address),
            (None, _) => format!("any rank in {}", self.address),
        }
    }

    fn report(&mut self, mesh: &mut Mesh, desk: &Desk) -> Result<()> {
        let lack = desk.lack(self.serial, self.address, mesh).filter(|_| self.is_endless);
        self.stall.take_if(|(earlier, _)| Some(*earlier) != lack);
        let (Some(lack), Some(peer)) = (lack, self.address.peer) else { return Ok(()) };
        let waiter = Waiter::Message(lack.direction, lack.number);
        let (_, stall) = self.stall.get_or_insert_with(|| (lack, mesh.home.lookout.stall(waiter, Medium::Links)));
        let (call, waited) = (self.address.to_string(), self.start.elapsed());
        stall.look(Sight { call, missing: &[peer], waited, needs: Needs::Missing, receives: None })?;
        mesh.ask_questions();
        Ok(())
    }
}

/// One rank's tagged messages.
pub struct Post {
    /// The first to be dropped, so that no channel outlives the memory of a message.
    cluster: Cluster,
    /// Whoever holds it drives.
    desk: Mutex<(Desk, Clocks)>,
    inbox: Mutex<Vec<Message>>,
    has_mail: AtomicBool,
    is_closed: AtomicBool,
    serials: AtomicU64,
}

impl Post {
    /// On a `cluster` that is used for nothing else.
    pub fn new(cluster: Cluster) -> Result<Self> {
        let desk = Mutex::new((Desk::default(), cluster.mesh()?.clocks()));
        let (inbox, has_mail, is_closed, serials) = Default::default();
        Ok(Self { cluster, desk, inbox, has_mail, is_closed, serials })
    }

    /// Takes a message, and does what can be done for it at once. Returns its serial number.
    ///
    /// # Safety
    /// The peer is another rank, and a send has one. `memory` is the host's, and nothing else uses it until the
    /// receipt.
    pub unsafe fn hand_in(&self, address: Address, memory: Memory, receipt: Receipt) -> u64 {
        let (home, serial) = (&self.cluster.home, self.serials.fetch_add(1, Relaxed));
        home.lookout.tagged(address.direction, address.peer);
        lock(&self.inbox).push(Message { serial, address, memory, receipt });
        self.has_mail.store(true, Relaxed);
        let rounds = Cell::new(0);
        if !self.drive(None, Instant::now(), &|| rounds.replace(rounds.get() + 1) == FIRST_ROUNDS) {
            self.wake_driver();
        }
        serial
    }

    /// Moves all messages until none is open, `is_over`, or the time is `until` and nothing moves. Returns false at
    /// once if another thread is at it. An error fails the communicator and all the messages.
    pub fn drive(&self, wait: Option<&mut PostWait>, until: Instant, is_over: &dyn Fn() -> bool) -> bool {
        let mut held = match self.desk.try_lock() {
            Ok(held) => held,
            Err(TryLockError::Poisoned(held)) => held.into_inner(),
            Err(TryLockError::WouldBlock) => return false,
        };
        let (desk, clocks) = &mut *held;
        if self.has_mail.load(Relaxed) {
            clocks.restart();
        }
        let outcome = self.cluster.mesh().and_then(|mut mesh| {
            mesh.carry(&mut Round { post: self, desk, wait, is_over }, clocks, until)?;
            if self.is_closed.load(Relaxed) {
                mesh.close();
                return Err(self.cancellation());
            }
            if desk.is_empty() {
                mesh.hand_over();
            }
            Ok(())
        });
        if let Err(error) = outcome {
            desk.fail_all(mem::take(&mut *lock(&self.inbox)), &error);
        }
        true
    }

    /// Has the thread that drives look at its `is_over`.
    pub fn wake_driver(&self) {
        self.cluster.home.ring();
    }

    /// Leaves the mesh, and fails the messages that are open. The communicator does not fail.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        while !self.drive(None, Instant::now(), &|| true) {
            self.wake_driver();
            drop(lock(&self.desk));
        }
    }

    fn cancellation(&self) -> Error {
        error!(Aborted, "rank {} destroyed the communicator before the message had ended", self.cluster.rank())
    }
}

/// One thread's turn at driving.
struct Round<'a> {
    post: &'a Post,
    desk: &'a mut Desk,
    wait: Option<&'a mut PostWait>,
    is_over: &'a dyn Fn() -> bool,
}

impl Errand for Round<'_> {
    fn advance(&mut self, mesh: &mut Mesh) -> Result<bool> {
        if self.post.is_closed.load(Relaxed) {
            return Ok(true);
        }
        if self.post.has_mail.load(Relaxed) && self.post.has_mail.swap(false, Relaxed) {
            lock(&self.post.inbox).drain(..).for_each(|message| self.desk.admit(message));
        }
        self.desk.advance(mesh)?;
        Ok(self.desk.is_empty() || (self.is_over)())
    }

    fn look(&mut self, mesh: &mut Mesh) -> Result<()> {
        self.desk.mourn(mesh)?;
        self.wait.as_mut().map_or(Ok(()), |wait| wait.report(mesh, self.desk))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
