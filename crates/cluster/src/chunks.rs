//! Where the bytes of sends, receives and puts are.

use std::ops::Range;

use oxccl_transport::Memory;

/// A message moves in chunks of this size, and a last one that may be shorter. An empty message has one empty chunk.
pub const CHUNK_BYTES: usize = 512 << 10;
/// The most chunks of one message that are under way.
pub const DEPTH: usize = 8;

/// The memory of a batch of messages, which are numbered as in the batch.
///
/// Of the messages to or from one peer, one is under way at a time, with at most 8 chunks. Chunks are asked for and
/// finished in order.
pub trait Chunks {
    /// Where the bytes `range` of `message` are to be read or written, or `None` if that is not ready. It is asked
    /// again soon then, and never after an answer. It may be a GPU's memory only if that is registered, the peer's
    /// route is the network, and the message has more than [`SMALL_SEND_BYTES`](oxccl_core::SMALL_SEND_BYTES).
    fn chunk(&mut self, message: usize, range: Range<usize>) -> Option<Memory>;

    /// The oldest open chunk of `message` has been read or written.
    fn finished(&mut self, _message: usize, _range: Range<usize>) {}
}

/// Messages that lie whole in host memory, at the address that the function gives for each.
#[derive(Debug)]
pub struct InPlace<F>(pub F);

impl<F: Fn(usize) -> *const u8> Chunks for InPlace<F> {
    fn chunk(&mut self, message: usize, range: Range<usize>) -> Option<Memory> {
        Some(Memory::host(self.0(message).wrapping_add(range.start), range.len()))
    }
}

/// How far one message has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub bytes: usize,
    pub started: usize,
    pub finished: usize,
}

impl Progress {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, started: 0, finished: 0 }
    }

    pub fn range(&self, index: usize) -> Range<usize> {
        index * CHUNK_BYTES..self.bytes.min((index + 1) * CHUNK_BYTES)
    }

    /// The chunk that may start now.
    pub fn next(&self) -> Option<usize> {
        (self.started < self.count().min(self.finished + DEPTH)).then_some(self.started)
    }

    /// The oldest that is under way.
    pub fn oldest(&self) -> Option<usize> {
        (self.finished < self.started).then_some(self.finished)
    }

    pub fn is_done(&self) -> bool {
        self.finished == self.count()
    }

    fn count(&self) -> usize {
        self.bytes.div_ceil(CHUNK_BYTES).max(1)
    }
}
