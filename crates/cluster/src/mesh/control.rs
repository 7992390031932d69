//! A link's control socket. It carries so little that a stopped peer never fills it.

use std::os::fd::{AsFd, BorrowedFd};

use oxccl_core::Signature;
use oxccl_net::Socket;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::{Deserialize, Serialize};

use super::loss::{Fate, Loss};

const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// A peer asks again only once it has read the answer, so far less than this waits for one that is merely stopped.
const MAX_UNSENT_BYTES: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The sender's mesh has taken the link over, and so will say farewell unless its process ends.
    Hello,
    /// The sender waits for the receiver, which should attend to their channel. In a collective it says which: its turn
    /// and its signature. It sends no other until this one is heard.
    Knock(Option<(u64, Signature)>),
    Heard,
    /// A letter from the sender's lookout. It sends no other until this one is answered.
    Question(Vec<u8>),
    Answer(Vec<u8>),
    /// The sender has received so many of the other's sends in all.
    Received(u64),
    News(Loss),
    /// The sender's last message.
    Leaving(Fate),
}

pub struct Control {
    socket: Socket,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    pub has_spoken: bool,
    /// An error is reported once, to whichever call comes first.
    fault: Option<Errno>,
}

impl Control {
    pub fn new(socket: Socket) -> Self {
        let mut control = Self { socket, unread: Vec::new(), unsent: Vec::new(), has_spoken: false, fault: None };
        control.send(&Message::Hello);
        control
    }

    pub fn send(&mut self, message: &Message) {
        let bytes = postcard::to_stdvec(message).expect("a message is plain data");
        self.unsent.extend((bytes.len() as u32).to_le_bytes());
        self.unsent.extend(bytes);
        self.flush();
    }

    /// Returns whether all has gone, or never will.
    pub fn flush(&mut self) -> bool {
        if !self.unsent.is_empty() {
            match send(&self.socket, &self.unsent, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(cause) => (self.fault, self.unsent) = (self.fault.or(Some(cause)), Vec::new()),
            }
        }
        self.unsent.is_empty()
    }

    /// The next message that has come. The error is the peer's fate, as far as the socket's end tells it.
    pub fn receive(&mut self) -> Result<Option<Message>, Fate> {
        let garbled = || Fate::Unreachable("it sent a garbled message".into());
        if self.unsent.len() > MAX_UNSENT_BYTES {
            return Err(Fate::Unreachable("it keeps asking, and reads no answers".into()));
        }
        loop {
            if let Some((len, rest)) = self.unread.split_first_chunk() {
                let len = u32::from_le_bytes(*len) as usize;
                if len > MAX_MESSAGE_BYTES {
                    return Err(garbled());
                }
                if let Some(bytes) = rest.get(..len) {
                    let message = postcard::from_bytes(bytes).map_err(|_| garbled());
                    self.unread.drain(..size_of::<u32>() + len);
                    self.has_spoken = true;
                    return message.map(Some);
                }
            }
            let mut bytes = [0; 1024];
            match recv(&self.socket, &mut bytes, RecvFlags::empty()) {
                Ok((len @ 1.., _)) => self.unread.extend(&bytes[..len]),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                outcome => {
                    return Err(match self.fault.or(outcome.err()) {
                        None | Some(Errno::PIPE | Errno::CONNRESET) if !self.has_spoken => Fate::Vanished,
                        Some(Errno::CONNRESET | Errno::CONNABORTED) if !self.socket.is_local() => Fate::Reset,
                        None | Some(Errno::PIPE | Errno::CONNRESET) => Fate::Ended,
                        Some(_) => Fate::Silent,
                    });
                }
            }
        }
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_that_are_not_read_do_not_pile_up() {
        let [mut ours, mut theirs] = Socket::pair().unwrap().map(Control::new);
        let answer_once = |_| {
            theirs.send(&Message::Question(Vec::new()));
            ours.receive().map(|_| ours.send(&Message::Answer(vec![0; 15 << 10])))
        };
        assert!(matches!((0..1000).try_for_each(answer_once), Err(Fate::Unreachable(_))));
    }
}
