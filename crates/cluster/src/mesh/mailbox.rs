//! What is under way on one channel.

use std::collections::VecDeque;

use oxccl_core::{Result, ensure};
use oxccl_transport::{Key, Memory, Sink};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::keys::PUT_HEADER;

/// Far more than any call sends ahead, so that a faulty peer cannot take all memory. A note counts as at least 64
/// bytes.
const MAX_EARLY_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Mailbox {
    /// Puts whose sources are not yet reusable.
    pub sending: FxHashSet<Key>,
    /// Offers that have not been filled.
    pub offered: FxHashSet<Key>,
    /// Where notes go that have not come yet.
    expected: FxHashMap<Key, Memory>,
    /// Notes that came first.
    early: FxHashMap<Key, Vec<u8>>,
    put_headers: VecDeque<Vec<u8>>,
    early_bytes: usize,
}

impl Mailbox {
    /// Leads the note with this key to `target`, now or when it comes.
    ///
    /// # Safety
    /// That is host memory, and stays valid until the note has come or the channel is dropped.
    pub unsafe fn expect(&mut self, key: Key, target: Memory) -> Result<()> {
        match self.take(key) {
            // SAFETY: the caller's promise.
            Some(bytes) => unsafe { fill(target, &bytes) },
            None => Ok(_ = self.expected.insert(key, target)),
        }
    }

    /// The note with this key, if it has come.
    pub fn peek(&self, key: Key) -> Option<&[u8]> {
        self.early.get(&key).map(Vec::as_slice)
    }

    pub fn take(&mut self, key: Key) -> Option<Vec<u8>> {
        let note = if key == PUT_HEADER { self.put_headers.pop_front() } else { self.early.remove(&key) };
        note.inspect(|note| self.early_bytes -= weight(note))
    }

    /// Whether a message that was expected or offered has come.
    pub fn has_come(&self, key: Key) -> bool {
        !self.expected.contains_key(&key) && !self.offered.contains(&key)
    }

    pub fn is_idle(&self) -> bool {
        self.sending.is_empty() && self.offered.is_empty() && self.expected.is_empty() && self.put_headers.is_empty()
    }
}

impl Sink for Mailbox {
    fn note(&mut self, key: Key, bytes: &[u8]) -> Result<()> {
        if let Some(target) = self.expected.remove(&key) {
            // SAFETY: the promise of the caller of `expect`.
            return unsafe { fill(target, bytes) };
        }
        self.early_bytes += weight(bytes);
        ensure!(self.early_bytes <= MAX_EARLY_BYTES, Remote, "the peer sent more than {MAX_EARLY_BYTES} bytes ahead");
        if key == PUT_HEADER {
            self.put_headers.push_back(bytes.to_vec());
        } else {
            self.early.insert(key, bytes.to_vec());
        }
        Ok(())
    }

    fn reusable(&mut self, key: Key) {
        self.sending.remove(&key);
    }

    fn landed(&mut self, key: Key) {
        self.offered.remove(&key);
    }
}

/// # Safety
/// `target` is valid host memory, which nothing else uses.
pub unsafe fn fill(target: Memory, bytes: &[u8]) -> Result<()> {
    ensure!(bytes.len() == target.len, Remote, "the peer sent {} bytes in the place of {}", bytes.len(), target.len);
    if target.len > 0 {
        // SAFETY: the caller's promise.
        unsafe { bytes.as_ptr().copy_to_nonoverlapping(target.at(0), target.len) };
    }
    Ok(())
}

fn weight(note: &[u8]) -> usize {
    note.len().max(64)
}
