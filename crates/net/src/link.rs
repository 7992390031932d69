//! A connection during set-up. It never blocks: what does not fit waits in an outbox.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use oxccl_core::{Breach, Error, ErrorKind, Result, ensure, error};
use rustix::event::PollFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::greeting::Greeting;
use crate::socket::{Incoming, SILENT, Socket};

/// Room for 2 KiB from each of 2^20 ranks.
const MAX_MESSAGE_BYTES: usize = 1 << 31;

/// A message as it travels, which several links can send without a copy.
#[derive(Clone, Debug)]
pub struct Parcel {
    bytes: Arc<Vec<u8>>,
    pub file: Option<Arc<OwnedFd>>,
}

impl Parcel {
    pub fn new(message: &impl Serialize, file: Option<Arc<OwnedFd>>) -> Self {
        Self { bytes: Arc::new(postcard::to_stdvec(message).expect("a message is plain data")), file }
    }

    pub fn open<T: DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.bytes).map_err(|_| error!(Remote, "it sent a garbled message"))
    }
}

#[derive(Debug)]
pub struct Link {
    /// Who is at the other end.
    pub rank: usize,
    socket: Socket,
    silence_timeout: Duration,
    /// The most bytes in a message that comes in.
    limit: usize,
    /// Our own greeting, until the other end's has come.
    unanswered: Option<Greeting>,
    incoming: Incoming,
    outbox: VecDeque<Parcel>,
    /// How much of the outbox's first has gone.
    sent: usize,
}

impl Link {
    pub fn new(socket: Socket, rank: usize, silence_timeout: Duration) -> Result<Self> {
        socket.keep_probing(silence_timeout)?;
        let (incoming, outbox) = Default::default();
        Ok(Self {
            rank,
            socket,
            silence_timeout,
            limit: MAX_MESSAGE_BYTES,
            unanswered: None,
            incoming,
            outbox,
            sent: 0,
        })
    }

    /// For the end that dialled with `ours` as its label: the first message is the answer to that.
    pub fn expecting_answer_to(self, ours: Greeting) -> Self {
        Self { unanswered: Some(ours), ..self }
    }

    pub fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    pub fn is_local(&self) -> bool {
        self.socket.is_local()
    }

    pub fn greet(&mut self, ours: Greeting) -> Result<()> {
        self.forward(Parcel { bytes: Arc::new(ours.to_bytes()), file: None })
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.forward(Parcel::new(message, None))
    }

    pub fn forward(&mut self, parcel: Parcel) -> Result<()> {
        self.outbox.push_back(parcel);
        self.flush()
    }

    /// A peer that has hung up is no error here: the next receive says so, after any last words of its own.
    pub fn flush(&mut self) -> Result<()> {
        while let Some(Parcel { bytes, file }) = self.outbox.front() {
            match self.socket.send_more(bytes, file.as_deref().map(AsFd::as_fd), &mut self.sent) {
                Ok(false) => break,
                Err(error) if error.kind() != ErrorKind::Remote => return Err(error),
                _ => (_, self.sent) = (self.outbox.pop_front(), 0),
            }
        }
        Ok(())
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// The next message, if it has come. The error is `Remote` if the connection is lost.
    pub fn receive(&mut self) -> Result<Option<Parcel>> {
        self.flush()?;
        let message = self.incoming.receive_more(&self.socket, self.limit).map_err(|error| self.lost(error))?;
        let Some((bytes, file)) = message else { return Ok(None) };
        let Some(ours) = self.unanswered.take() else {
            return Ok(Some(Parcel { bytes: Arc::new(bytes), file: file.map(Arc::new) }));
        };
        let (theirs, _) = Greeting::from_bytes(&bytes).ok_or_else(|| self.garbled())?;
        self.rank = theirs.rank;
        Greeting::check(&theirs, &ours).and_then(|()| self.receive())
    }

    pub fn receive_as<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.receive()?.map(|parcel| parcel.open().map_err(|error| self.lost(error))).transpose()
    }

    pub fn check_silence(&self) -> Result<()> {
        let is_silent = self.socket.is_silent(self.silence_timeout);
        ensure!(!is_silent, Remote, "rank {} was lost during set-up: {SILENT}", self.rank);
        Ok(())
    }

    pub fn garbled(&self) -> Error {
        error!(Remote, "rank {} sent a message that has no place in set-up", self.rank)
    }

    /// What to poll for.
    pub fn event(&self) -> (BorrowedFd<'_>, PollFlags) {
        (self.socket.as_fd(), if self.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT })
    }

    fn lost(&self, cause: Error) -> Error {
        match (cause.kind(), cause.breach(), self.unanswered) {
            (ErrorKind::Remote, Some(Breach::Closed), Some(ours)) if self.is_local() => unwelcomed(ours.rank),
            (ErrorKind::Remote, Some(Breach::Closed), _) => error!(Remote, "rank {} ended during set-up", self.rank),
            (ErrorKind::Remote, ..) => error!(Remote, "rank {} was lost during set-up: {cause}", self.rank),
            _ => cause,
        }
    }
}

pub fn unwelcomed(rank: usize) -> Error {
    error!(Remote, "a rank that came earlier ended before rank {rank} could join it")
}
