//! One question to a [`Port`](crate::Port), for a rank that asks many at once and can trust none to answer.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use oxccl_core::{Result, Settings};
use rustix::event::PollFlags;

use crate::Contact;
use crate::dial::Dialling;
use crate::socket::{Incoming, Socket, ready};

/// Room for several lists of all ranks.
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// A connection whose label is the question, and whose first message is the answer. It never blocks.
pub struct Enquiry {
    dialling: Dialling,
    socket: Option<Socket>,
    incoming: Incoming,
    silence_timeout: Duration,
    start: Instant,
}

impl Enquiry {
    /// The arguments and the errors are those of [`dial`](crate::dial).
    pub fn new(contact: &Contact, key: [u8; 32], label: &[u8], local: bool, settings: &Settings) -> Result<Self> {
        let dialling = Dialling::new(contact, key, label, local, &settings.socket)?;
        let silence_timeout = settings.socket.silence_timeout;
        Ok(Self { dialling, socket: None, incoming: Incoming::default(), silence_timeout, start: Instant::now() })
    }

    /// Gives the answer once it has come.
    pub fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        if self.socket.is_none() {
            self.socket = self.dialling.advance(Duration::ZERO)?;
            self.socket.iter().try_for_each(|socket| socket.watch_for_silence(self.silence_timeout))?;
        }
        let Some(socket) = &self.socket else { return Ok(None) };
        Ok(self.incoming.receive_more(socket, MAX_ANSWER_BYTES)?.map(|(answer, _)| answer))
    }

    /// How long it has run, if it has yet to connect. A host that is up connects, however late its process is.
    pub fn unconnected_for(&self) -> Option<Duration> {
        (self.socket.is_none() && !self.dialling.is_connected()).then(|| self.start.elapsed())
    }

    /// Waits up to `limit` for one of them to get further.
    pub fn await_any<'a>(enquiries: impl IntoIterator<Item = &'a Self>, limit: Duration) -> Result<()> {
        ready(enquiries.into_iter().flat_map(Self::events), limit).map(drop)
    }

    fn events(&self) -> Vec<(BorrowedFd<'_>, PollFlags)> {
        match &self.socket {
            Some(socket) => vec![(socket.as_fd(), PollFlags::IN)],
            None => self.dialling.events().collect(),
        }
    }
}
