//! Streams over TCP.

use std::cell::Cell;
use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};

use oxccl_net::Socket;
use oxccl_transport::{Channel, Sleep};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{
    RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, recvmsg, sendmsg, shutdown,
};

use super::{Pipe, StreamChannel};

/// Up to here, copying a message twice more costs less than waiting for an offer.
const NOTE_BYTES: usize = (32 << 10) + 64;

/// So few bytes leave at once, whatever the peer does.
const SURE_WINDOW: usize = 8 << 10;
const SIOCOUTQNSD: Opcode = 0x894b;

/// The peer has the other ends, in the same order.
pub fn channel(sockets: Vec<Socket>) -> Box<dyn Channel> {
    let pipes = sockets.into_iter().map(|socket| Connection {
        socket,
        has_ended: false,
        is_broken: false,
        unchecked: Cell::new(0),
    });
    Box::new(StreamChannel::new(pipes.collect(), NOTE_BYTES, None))
}

struct Connection {
    socket: Socket,
    has_ended: bool,
    /// It takes no more, but what the peer sent before can still be read.
    is_broken: bool,
    /// Bytes written since the kernel last had none unsent.
    unchecked: Cell<usize>,
}

impl Pipe for Connection {
    fn write(&mut self, parts: &[IoSlice]) -> usize {
        if self.is_broken {
            return 0;
        }
        match sendmsg(&self.socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
            Ok(bytes) => {
                *self.unchecked.get_mut() += bytes;
                return bytes;
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => {
                // So that both ends' reads find an end, whatever the fault was.
                let _ = shutdown(&self.socket, Shutdown::Both);
                self.is_broken = true;
            }
        }
        0
    }

    fn read(&mut self, parts: &mut [IoSliceMut]) -> usize {
        match recvmsg(&self.socket, parts, &mut RecvAncillaryBuffer::default(), RecvFlags::empty()) {
            Ok(received) if received.bytes > 0 => return received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.has_ended = true,
        }
        0
    }

    fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn is_broken(&self) -> bool {
        self.has_ended || self.is_broken
    }

    /// A socket that is closed with bytes unread is reset, and drops those that it has not sent.
    fn has_sent_all(&self) -> bool {
        if self.unchecked.get() > SURE_WINDOW && !self.is_broken() {
            // SAFETY: this request writes one int.
            let unsent = unsafe { ioctl(&self.socket, Getter::<SIOCOUTQNSD, c_int>::new()) };
            if unsent.is_ok_and(|bytes| bytes > 0) {
                return false;
            }
            self.unchecked.set(0);
        }
        true
    }

    fn retries(&self) -> u64 {
        self.socket.retransmissions()
    }

    fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.is_broken, true) {
            let _ = shutdown(&self.socket, Shutdown::Write);
        }
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep, reads: bool, writes: bool) {
        let socket = self.socket.as_fd().as_raw_fd();
        sleep.readable.extend(reads.then_some(socket));
        sleep.writable.extend((writes && !self.is_broken).then_some(socket));
    }
}
