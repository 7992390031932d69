//! The one interface between a communicator and a network.
//!
//! A [`Transport`] makes [`Channel`]s, each to one peer, when they are first needed. A channel carries two things:
//!
//! - A *note* is a few bytes that the peer has not asked for. They are copied at both ends.
//! - A *put* goes straight into memory that the peer has *offered*, and waits for that offer.
//!
//! Both ends know each message's [`Key`], so nothing here depends on order. A channel never blocks and has no thread:
//! its owner polls it while it expects something of it, and otherwise leaves it alone.
//!
//! Whatever a peer wrote is checked once, on a private copy. After any error the owner drops the channel.

mod matcher;

use std::any::Any;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use oxccl_core::{Region, Result};

pub use crate::matcher::{Matched, Matcher};

/// Every channel's notes can hold this much.
pub const MIN_NOTE_BYTES: usize = 4096 + 64;

/// Names one message from one rank to another. No two that are under way together have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u64, pub u64);

/// The source or the target of a put. It may be empty, and its address then means nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// The first byte.
    pub address: usize,
    /// How many there are.
    pub len: usize,
    /// Whether it is a GPU's memory. If so it lies within a registration.
    pub is_on_device: bool,
}

impl Memory {
    /// Host memory.
    pub fn host(start: *const u8, len: usize) -> Self {
        Self { address: start.expose_provenance(), len, is_on_device: false }
    }

    /// The byte at `offset`.
    pub fn at(self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }

    /// `len` of its bytes, from `offset` on.
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { address: self.address + offset, len, ..self }
    }
}

/// Keeps a region registered. Once the last one for a region is dropped, and the messages that use it have ended, its
/// addresses may be freed or come to mean other memory.
pub type Registration = Arc<dyn Any + Send + Sync>;

/// One rank's access to a network.
pub trait Transport: Send + Sync {
    /// For the log, such as `IB (mlx5_0:1)`.
    fn describe(&self) -> String;

    /// The speed of the NICs that it uses together, if they say.
    fn megabytes_per_s(&self) -> Option<u32>;

    /// Makes a channel, while the peer does the same at the other end of `wire`. It may block, since it has a thread of
    /// its own, but not for ever. After an error nothing of the connection is left.
    fn connect(&self, wire: &mut dyn Wire) -> Result<Box<dyn Channel>>;

    /// Lets this transport's channels, present and future, move data in `region` with no copy. They stage other host
    /// memory. A refusal is `InvalidUsage`, and harms nothing. Any thread may call it while another polls a channel.
    ///
    /// # Safety
    /// The region stays allocated while it is registered.
    unsafe fn register(&self, region: &Region) -> Result<Registration>;
}

/// A proven connection to the peer, over which a channel is set up.
pub trait Wire {
    /// Sends `bytes`, up to 64 KiB, and returns what the peer sent with its own call. It fails if the peer has.
    fn swap(&mut self, bytes: &[u8]) -> Result<Vec<u8>>;
}

/// Both directions between two ranks.
///
/// Dropping it abandons what is under way. From then on it touches none of the memory that it was given.
pub trait Channel: Send {
    /// The most bytes in a note. It is the same at both ends, and at least [`MIN_NOTE_BYTES`].
    fn note_limit(&self) -> usize;

    /// Sends `parts` as one note, or queues a copy of them. Notes arrive in order.
    fn note(&mut self, key: Key, parts: &[&[u8]]) -> Result<()>;

    /// Lets the peer put once into `target`. [`Sink::landed`] ends it.
    ///
    /// # Safety
    /// Until then the memory stays valid, and nothing else writes it.
    unsafe fn offer(&mut self, key: Key, target: Memory) -> Result<()>;

    /// Writes `source` to the peer's offer with this key, which may come later and must be as long.
    /// [`Sink::reusable`] ends it.
    ///
    /// # Safety
    /// Until then the memory stays valid, and nothing writes it before it has been read.
    unsafe fn put(&mut self, key: Key, source: Memory) -> Result<()>;

    /// Does what can be done without waiting. Returns whether anything was.
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool>;

    /// Whether the notes and offers so far, and the puts that have ended, reach the peer even if this end is now
    /// dropped. It becomes true through this end's polls alone, while the peer has at most 64 KiB in 16 notes to read.
    fn is_delivered(&self) -> bool;

    /// Asked once the peer has gone: whether polls may yet find more that it sent.
    fn has_more(&self) -> bool {
        false
    }

    /// What has gone wrong so far. It may cost system calls, so the owner asks seldom.
    fn troubles(&self) -> Troubles;

    /// The peer seems to have gone, so nothing more is sent. If it lives after all, this should end its side too.
    fn hang_up(&mut self) {}

    /// Called after a poll that found nothing to do: tells `sleep` when the next one is due. Whatever has arrived since
    /// that poll must end the sleep too.
    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()>;
}

/// Counts for `oxccl status`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Troubles {
    /// What was sent again.
    pub retries: u64,
    /// The parts of a channel that have failed, whether or not it goes on without them.
    pub errors: u64,
}

/// Where a poll reports.
pub trait Sink {
    /// The peer's note has come.
    fn note(&mut self, key: Key, bytes: &[u8]) -> Result<()>;

    /// The source of this end's put may be used again.
    fn reusable(&mut self, key: Key);

    /// The peer's put has filled this end's offer, and is visible to the CPU or GPU that the memory belongs to.
    fn landed(&mut self, key: Key);
}

/// What ends a sleep.
#[derive(Debug, Default)]
pub struct Sleep {
    /// Any of these having something to read.
    pub readable: Vec<RawFd>,
    /// Any of these having room.
    pub writable: Vec<RawFd>,
    /// So much time having passed.
    pub limit: Option<Duration>,
}

impl Sleep {
    /// Keeps it to `limit`. Zero cancels it.
    pub fn at_most(&mut self, limit: Duration) {
        self.limit = Some(self.limit.map_or(limit, |earlier| earlier.min(limit)));
    }
}
