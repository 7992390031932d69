//! Set-up messages, and the socket that carries them.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use oxccl_core::{Error, Result, ensure, refused};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::greeting::Greeting;

/// Room for a full host's answers to the largest question of set-up.
const MAX_MESSAGE_BYTES: usize = 160 << 10;

/// What follows the greetings.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The hub accepts a rank that has greeted it.
    Welcome,
    /// One rank's part of an exchange.
    Part(Vec<u8>),
    /// The hub's answer, once it has every part.
    Whole(Vec<Vec<u8>>),
    /// From the hub, while an exchange drags on: whom it still waits for.
    Missing(Vec<usize>),
    /// The sender gives up, or turns the receiver away.
    Failed(Error),
}

/// One end of a connection that keeps message boundaries.
#[derive(Debug)]
pub struct Link(pub OwnedFd);

impl Link {
    pub fn greet(&self, greeting: Greeting) -> Result<()> {
        self.send_bytes(&greeting.to_bytes(), None)
    }

    /// The first message, or `None` unless that is a greeting with `proof`. Call it once the link is readable.
    pub fn receive_greeting(&self, proof: [u8; 32]) -> Option<Greeting> {
        let mut bytes = [0; 256];
        // With no room for a file, the kernel closes any that a stranger sends.
        let received = self.receive_bytes(&mut bytes, &mut RecvAncillaryBuffer::default()).ok()?;
        Greeting::from_bytes(&bytes[..received.bytes], proof)
    }

    pub fn send(&self, message: &Message, file: Option<BorrowedFd<'_>>) -> Result<()> {
        self.send_bytes(&postcard::to_stdvec(message).expect("a message is plain data"), file)
    }

    /// A peer that has hung up is no error here: the next receive says so, after any last words of its own.
    fn send_bytes(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        match retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Ok(()),
            Err(cause) => Err(refused("send a set-up message")(cause)),
        }
    }

    /// The next message, or `None` if the peer has hung up or talks nonsense. Call it once the link is readable.
    pub fn receive(&self) -> Result<Option<(Message, Option<OwnedFd>)>> {
        let mut bytes = vec![0; MAX_MESSAGE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = self.receive_bytes(&mut bytes, &mut control)?;
        let Ok(message) = postcard::from_bytes(&bytes[..received.bytes]) else { return Ok(None) };
        ensure!(
            !received.flags.contains(ReturnFlags::CTRUNC),
            System,
            "cannot receive a file from another rank: too many open files; raise `ulimit -n`"
        );
        let file = control.drain().find_map(|part| match part {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok(Some((message, file)))
    }

    fn receive_bytes(&self, bytes: &mut [u8], control: &mut RecvAncillaryBuffer<'_>) -> Result<RecvMsg> {
        loop {
            match recvmsg(&self.0, &mut [IoSliceMut::new(bytes)], control, RecvFlags::CMSG_CLOEXEC) {
                // A reset is reported once, ahead of the messages that the peer sent before it closed.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                outcome => return outcome.map_err(refused("receive a set-up message")),
            }
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Waits up to `limit` for any of `sockets` to have something to read, and says which do.
pub fn readable<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>, limit: Duration) -> Result<Vec<bool>> {
    let mut entries: Vec<_> = sockets.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    match poll(&mut entries, Timespec::try_from(limit).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(entries.iter().map(|entry| !entry.revents().is_empty()).collect()),
        Err(cause) => Err(refused("wait on a socket")(cause)),
    }
}
