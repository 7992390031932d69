//! `ncclComm_t`, which is a key into a table and not an address, so that a bad one is an error and not a crash.

use std::{ptr, slice};

use oxccl::{Communicator, Error, Result};
use oxccl_core::error;

use crate::entry::Entry;
use crate::guard;
use crate::table::{Key, Reference, Table};

const CAPACITY: usize = 1 << 14;

static COMMUNICATORS: Table<Entry, CAPACITY> = Table::new();

/// The top 16 bits of every handle. No address, small number or fill pattern has them.
const TAG: usize = 0x0cc1;

/// A communicator that stays alive even if another thread ends its handle.
pub type Held = Reference<'static, Entry, CAPACITY>;

/// An `ncclComm_t`: 16 bits of tag, 32 of generation and 16 of index.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(*mut ());

// SAFETY: it is a number, and no address.
unsafe impl Send for Handle {}

impl Handle {
    pub const NULL: Self = Self(ptr::null_mut());

    /// A new handle for `entry`.
    pub fn open(entry: Entry) -> Result<(Self, Held)> {
        let full = || error!(InvalidUsage, "this process has {CAPACITY} communicators, and can have no more");
        let held = COMMUNICATORS.insert(entry).ok_or_else(full)?;
        let Key { index, generation } = held.key();
        Ok((Self(ptr::without_provenance_mut(TAG << 48 | (generation as usize) << 16 | usize::from(index))), held))
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    #[inline]
    pub fn hold(self) -> Result<Held> {
        self.key().and_then(|key| COMMUNICATORS.get(key)).ok_or_else(|| self.refusal())
    }

    /// Whether [`Self::hold`] would give `held`. It spares a group's later calls two atomic updates each.
    #[inline]
    pub fn names(self, held: &Held) -> bool {
        self.key() == Some(held.key()) && held.is_open()
    }

    /// Runs `body` on the communicator, which must be ready, and fails if that panics.
    #[inline]
    pub fn with<T>(self, body: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
        let entry = self.hold()?;
        guard::contain(slice::from_ref(&entry), || body(entry.ready()?))
    }

    /// Ends the handle. The communicator goes when the last call that is using it returns.
    pub fn close(self) {
        drop(self.key().and_then(|key| COMMUNICATORS.close(key)));
    }

    #[inline]
    fn key(self) -> Option<Key> {
        let bits = self.0.addr();
        (bits >> 48 == TAG).then_some(Key { index: bits as u16, generation: (bits >> 16) as u32 })
    }

    #[cold]
    fn refusal(self) -> Error {
        match self.key() {
            _ if self.is_null() => error!(InvalidArgument, "comm is null"),
            None => error!(InvalidArgument, "comm {:p} is not a communicator", self.0),
            Some(_) => error!(InvalidArgument, "comm {:p} has been destroyed or aborted", self.0),
        }
    }
}
