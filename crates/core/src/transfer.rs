//! Sends and receives.

use std::ptr;

use crate::call::{MAX_BYTES, overlap, validate_range};
use crate::{DataType, Error, Result, StreamHandle, ensure, error};

/// A send of up to this many bytes finishes without its receive, while few others wait for theirs.
pub const SMALL_SEND_BYTES: usize = 4096;
/// How many small sends to one peer can wait for their receives.
pub const SMALL_SENDS: usize = 8;

/// Which end of a message a rank is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// It sends.
    Send,
    /// It receives.
    Recv,
}

impl Direction {
    /// The name used in messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Recv => "recv",
        }
    }
}

/// One send or receive. Between two ranks, the n-th send goes to the n-th receive, and their bytes must be equal.
/// An empty one is a message too.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Whether this rank sends or receives.
    pub direction: Direction,
    /// The rank at the other end. If it is this one, both ends must be made together.
    pub peer: usize,
    /// What is sent, or where it is received.
    pub buffer: *mut u8,
    /// Elements.
    pub count: usize,
    /// The type of the elements.
    pub dtype: DataType,
    /// The stream that orders it, for memory that the GPU driver knows.
    pub stream: StreamHandle,
    /// On a GPU communicator: no stream orders it, and it must have finished when its call returns.
    #[doc(hidden)]
    pub blocks: bool,
}

impl Transfer {
    /// A send on the null stream.
    pub fn send(buffer: *const u8, count: usize, dtype: DataType, peer: usize) -> Self {
        Self { direction: Direction::Send, ..Self::recv(buffer.cast_mut(), count, dtype, peer) }
    }

    /// A receive on the null stream.
    pub fn recv(buffer: *mut u8, count: usize, dtype: DataType, peer: usize) -> Self {
        Self { direction: Direction::Recv, peer, buffer, count, dtype, stream: ptr::null_mut(), blocks: false }
    }

    /// The same on another stream.
    #[must_use]
    pub fn with_stream(self, stream: StreamHandle) -> Self {
        Self { stream, ..self }
    }

    /// Only meaningful once `validate` has passed.
    #[doc(hidden)]
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// NCCL's name for the buffer.
    #[doc(hidden)]
    pub fn buffer_name(&self) -> &'static str {
        match self.direction {
            Direction::Send => "sendbuff",
            Direction::Recv => "recvbuff",
        }
    }

    /// Checks all that can be checked without touching the buffer or another rank.
    #[doc(hidden)]
    #[inline(always)]
    pub fn validate(&self, size: usize) -> Result<()> {
        let name = self.direction.name();
        validate_peer(name, self.peer, size)?;
        validate_range(name, self.buffer_name(), self.buffer.addr(), checked_bytes(name, self.count, self.dtype)?)
    }

    /// Each of `rank`'s sends to itself, with its receive.
    #[doc(hidden)]
    pub fn to_self(transfers: &[Self], rank: usize) -> impl Iterator<Item = (&Self, &Self)> {
        Self::own(transfers, rank, Direction::Send).zip(Self::own(transfers, rank, Direction::Recv))
    }

    /// Makes `rank`'s sends to itself.
    ///
    /// # Safety
    /// They have passed [`Self::validate_together`], and their buffers are host memory that nothing else uses.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn copy_to_self(transfers: &[Self], rank: usize) {
        for (send, recv) in Self::to_self(transfers, rank).filter(|(send, recv)| send.buffer != recv.buffer) {
            // SAFETY: the caller's promise: they are equally long, and the same or apart.
            unsafe { ptr::copy_nonoverlapping(send.buffer, recv.buffer, send.bytes()) };
        }
    }

    /// Refuses transfers that are made together unless `rank`'s sends to itself match its receives.
    #[doc(hidden)]
    #[inline]
    pub fn validate_together(transfers: &[Self], rank: usize) -> Result<()> {
        if transfers.iter().all(|transfer| transfer.peer != rank) {
            return Ok(());
        }
        let [sends, recvs] = [Direction::Send, Direction::Recv].map(|end| Self::own(transfers, rank, end).count());
        ensure!(
            sends == recvs,
            InvalidUsage,
            "rank {rank} has {sends} sends to itself and {recvs} receives from itself: make both ends in one group"
        );
        for (send, recv) in Self::to_self(transfers, rank) {
            let (sent, room) = (send.bytes(), recv.bytes());
            ensure!(sent == room, InvalidUsage, "rank {rank} sends {sent} bytes to itself, but receives {room}");
            ensure!(
                send.buffer == recv.buffer || !overlap((send.buffer.addr(), sent), (recv.buffer.addr(), room)),
                InvalidArgument,
                "rank {rank} sends to itself, but sendbuff and recvbuff overlap in part"
            );
        }
        Ok(())
    }

    /// The error for a message whose ends disagree, after `earlier` ones that did not. Each end is a rank and its
    /// bytes.
    #[doc(hidden)]
    #[cold]
    pub fn mismatch(earlier: u64, (sender, sent): (usize, u64), (receiver, expected): (usize, u64)) -> Error {
        error!(
            Mismatch,
            "ranks disagree on message #{} from rank {sender} to rank {receiver}: rank {sender} called send with \
             count {sent} bytes, but rank {receiver} called recv with count {expected} bytes",
            earlier + 1
        )
    }

    fn own(transfers: &[Self], rank: usize, direction: Direction) -> impl Iterator<Item = &Self> {
        transfers.iter().filter(move |transfer| transfer.peer == rank && transfer.direction == direction)
    }
}

#[inline]
pub(crate) fn validate_peer(operation: &str, peer: usize, size: usize) -> Result<()> {
    ensure!(peer < size, InvalidArgument, "{operation}: peer {peer} is out of range for {size} ranks");
    Ok(())
}

#[inline]
pub(crate) fn checked_bytes(operation: &str, count: usize, dtype: DataType) -> Result<usize> {
    let bytes = count.checked_mul(dtype.size()).filter(|&bytes| bytes <= MAX_BYTES);
    bytes.ok_or_else(|| error!(InvalidArgument, "{operation}: count {count} of {dtype} is more than any memory holds"))
}
