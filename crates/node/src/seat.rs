//! What peers can see of one rank without its help: whether it is there, and why not.

use oxccl_core::{Error, ErrorKind};

use crate::SharedMemory;
use crate::life_lock::LifeLock;
use crate::notice::NoticeBoard;
use crate::sync::atomic::{AtomicU8, AtomicU32, Ordering};

pub const PRESENT: u32 = 0;
pub const REVOKED: u32 = 1;
pub const FAILED: u32 = 2;
pub const LEFT: u32 = 3;
pub const ABORTED: u32 = 4;
pub const DEAD: u32 = 5;

/// One rank's entry in shared memory.
#[repr(C, align(128))]
pub(crate) struct Seat {
    /// The owner holds it for as long as it is there.
    pub life: LifeLock,
    /// The first thing to have become of the owner, and the last: it may fail, and then die or leave.
    state: AtomicU32,
    end: AtomicU32,
    /// The owner's failure, as UTF-8 up to the first zero.
    cause: [AtomicU8; 1984],
    pub notice: NoticeBoard,
}

impl Seat {
    /// # Safety
    /// `seats` has room for that of `rank`.
    pub unsafe fn of(seats: &SharedMemory, rank: usize) -> &Self {
        // SAFETY: the caller's promise. Zeros are a valid seat, and all its fields are cells or atomics.
        unsafe { &*seats.as_ptr().cast::<Self>().add(rank) }
    }

    /// Called once, by the thread that will call [`Self::leave`], before any peer looks at the seat.
    pub fn take(&self) -> std::io::Result<()> {
        self.life.take()
    }

    pub fn leave(&self) {
        self.depart(LEFT);
        // Release: pairs with the acquire loads in `end`.
        self.end.store(LEFT, Ordering::Release);
        self.life.release();
    }

    fn depart(&self, state: u32) {
        // Release: pairs with the acquire loads in `state`, for the cause and for all that the rank sent.
        let _ = self.state.compare_exchange(PRESENT, state, Ordering::Release, Ordering::Relaxed);
    }

    pub fn post_failure(&self, error: &Error) {
        for (slot, byte) in self.cause.iter().zip(error.message().bytes()) {
            slot.store(byte, Ordering::Relaxed);
        }
        self.depart(match error.kind() {
            ErrorKind::Aborted => ABORTED,
            ErrorKind::Revoked => REVOKED,
            _ => FAILED,
        });
    }

    pub fn cause(&self) -> String {
        let bytes = self.cause.iter().map(|byte| byte.load(Ordering::Relaxed)).take_while(|&byte| byte != 0);
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
    }

    /// Unlike [`Self::state`] it writes nothing, and may miss a death.
    pub fn is_known_gone(&self) -> bool {
        // Acquire: pairs with the release in `depart`.
        self.state.load(Ordering::Acquire) != PRESENT
    }

    pub fn state(&self) -> u32 {
        if !self.is_known_gone() {
            self.end();
        }
        self.state.load(Ordering::Acquire)
    }

    pub fn end(&self) -> u32 {
        if self.end.load(Ordering::Acquire) == PRESENT && self.life.try_take() {
            // An owner that left in good order has already said so, and then this changes nothing.
            self.depart(DEAD);
            let _ = self.end.compare_exchange(PRESENT, DEAD, Ordering::Release, Ordering::Relaxed);
            self.life.release();
        }
        self.end.load(Ordering::Acquire)
    }
}
