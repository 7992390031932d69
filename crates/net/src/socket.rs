//! One end of a connection, and whole messages over it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use oxccl_core::{Breach, Error, Result, ensure, error, refused};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, sockopt,
};

use crate::unshared::Unshared;

/// How often a wait looks at the clock, and asks whether to go on.
pub const TICK: Duration = Duration::from_millis(50);

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A stream socket that does not block, delays no writes, and is not kept by a forked child.
#[derive(Debug)]
pub struct Socket {
    fd: Unshared,
    is_local: bool,
}

impl Socket {
    /// Two Unix sockets that lead to each other, for tests. A forked child may keep them.
    pub fn pair() -> Result<[Self; 2]> {
        let pair = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
        let adopt = |fd| Unshared::open(|| Ok(fd)).map(|fd| Self { fd, is_local: true });
        pair.and_then(|(one, other)| Ok([adopt(one)?, adopt(other)?])).map_err(refused("open a pair of sockets"))
    }

    /// Whether it is a Unix socket, over which files can pass, and not TCP.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// Has the kernel end a TCP connection once the other host has answered nothing for `limit`.
    ///
    /// A stopped process's kernel still answers. But the connection also ends if the peer's buffer stays full for that
    /// long, so this is for sockets that carry little.
    pub fn watch_for_silence(&self, limit: Duration) -> Result<()> {
        if self.is_local {
            return Ok(());
        }
        self.keep_probing(limit)?;
        sockopt::set_tcp_user_timeout(self, limit.as_millis().clamp(1, i32::MAX as u128) as u32)
            .map_err(refused("have a connection watched"))
    }

    /// Has the kernel ask after the other host whenever a TCP connection is idle, for [`Self::is_silent`].
    pub fn keep_probing(&self, limit: Duration) -> Result<()> {
        if self.is_local {
            return Ok(());
        }
        let share = |parts: u64| Duration::from_secs((limit.as_secs() / parts).clamp(1, 3600));
        sockopt::set_tcp_keepidle(self, share(3))
            .and_then(|()| sockopt::set_tcp_keepintvl(self, share(50)))
            .and_then(|()| sockopt::set_tcp_keepcnt(self, 127))
            .and_then(|()| sockopt::set_socket_keepalive(self, true))
            .map_err(refused("have a connection watched"))
    }

    /// Whether the other host has been asked, and has answered nothing for `limit`. Unlike
    /// [`Self::watch_for_silence`], this is right however much a stopped peer has left unread.
    pub fn is_silent(&self, limit: Duration) -> bool {
        let Some(info) = self.tcp_info() else { return false };
        // The latest probe's answer may still be on its way.
        let was_asked = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        was_asked && Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()) >= limit
    }

    /// How many segments the kernel has sent again.
    pub fn retransmissions(&self) -> u64 {
        self.tcp_info().map_or(0, |info| info.tcpi_total_retrans.into())
    }

    fn tcp_info(&self) -> Option<libc::tcp_info> {
        // SAFETY: all zeros are a `tcp_info`, and the kernel writes no more than its length.
        (!self.is_local).then(|| unsafe {
            let (mut info, mut length) = (mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
            libc::getsockopt(self.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length);
            info
        })
    }

    /// Sends one message, and with it a `file` if the socket is local.
    ///
    /// The error is `Remote` if the connection has ended, `Timeout` after the `deadline`, or else that of `cancel`.
    pub fn send(
        &self,
        bytes: &[u8],
        file: Option<BorrowedFd<'_>>,
        deadline: Option<Instant>,
        cancel: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let mut sent = 0;
        while !self.send_more(bytes, file, &mut sent)? {
            self.wait(PollFlags::OUT, deadline, cancel)?;
        }
        Ok(())
    }

    /// Receives one message of up to `limit` bytes, and reads nothing beyond it. The errors are those of
    /// [`Self::send`].
    pub fn receive(
        &self,
        limit: usize,
        deadline: Option<Instant>,
        cancel: &dyn Fn() -> Result<()>,
    ) -> Result<(Vec<u8>, Option<OwnedFd>)> {
        let mut incoming = Incoming::default();
        loop {
            match incoming.receive_more(self, limit)? {
                Some(message) => return Ok(message),
                None => self.wait(PollFlags::IN, deadline, cancel)?,
            }
        }
    }

    pub(crate) fn new(family: AddressFamily) -> rustix::io::Result<Self> {
        let fd = Unshared::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        let is_local = family == AddressFamily::UNIX;
        // What a listener accepts inherits this.
        if !is_local {
            sockopt::set_tcp_nodelay(&fd, true)?;
        }
        Ok(Self { fd, is_local })
    }

    pub(crate) fn accept(&self) -> rustix::io::Result<Self> {
        Ok(Self { fd: Unshared::open(|| net::accept_with(self, FLAGS))?, is_local: self.is_local })
    }

    pub(crate) fn stop_watching(&self) -> Result<()> {
        if self.is_local {
            return Ok(());
        }
        sockopt::set_socket_keepalive(self, false)
            .and_then(|()| sockopt::set_tcp_user_timeout(self, 0))
            .map_err(refused("set a socket's options"))
    }

    /// Sends what fits of a message, of which `sent` bytes have gone, its length included. Returns whether all have.
    pub(crate) fn send_more(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>, sent: &mut usize) -> Result<bool> {
        ensure!(file.is_none() || self.is_local, Internal, "a file cannot be sent over TCP");
        let length = u32::try_from(bytes.len()).map_err(|_| error!(Internal, "a message is too long"))?.to_le_bytes();
        while *sent < length.len() + bytes.len() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if *sent == 0 && file.is_some() {
                control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
            }
            let parts = [&length[length.len().min(*sent)..], &bytes[sent.saturating_sub(length.len())..]];
            match retry_on_intr(|| net::sendmsg(self, &parts.map(IoSlice::new), &mut control, SendFlags::NOSIGNAL)) {
                Ok(count) => *sent += count,
                Err(Errno::AGAIN) => return Ok(false),
                Err(cause) => return Err(broken(cause)),
            }
        }
        Ok(true)
    }

    fn wait(&self, event: PollFlags, deadline: Option<Instant>, cancel: &dyn Fn() -> Result<()>) -> Result<()> {
        cancel()?;
        let left = deadline.map_or(TICK, |deadline| deadline.saturating_duration_since(Instant::now()));
        ensure!(!left.is_zero(), Timeout, "the other end of a connection did not answer in time");
        ready([(self.as_fd(), event)], left.min(TICK)).map(drop)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// A message on its way in: its length in 32 bits, lowest byte first, and then its bytes.
#[derive(Debug, Default)]
pub struct Incoming {
    length: [u8; 4],
    bytes: Vec<u8>,
    received: usize,
    file: Option<OwnedFd>,
}

impl Incoming {
    /// Reads what has come, and gives the message once it is whole.
    pub fn receive_more(&mut self, socket: &Socket, limit: usize) -> Result<Option<(Vec<u8>, Option<OwnedFd>)>> {
        loop {
            let room = match self.received.checked_sub(self.length.len()) {
                None => &mut self.length[self.received..],
                Some(filled) => {
                    let length = u32::from_le_bytes(self.length) as usize;
                    ensure!(length <= limit, Remote, "it sent a message of {length} bytes, where {limit} is the most");
                    if filled == length {
                        let Self { bytes, file, .. } = mem::take(self);
                        return Ok(Some((bytes, file)));
                    }
                    // Memory is taken as bytes come, and not on the length's word.
                    if filled == self.bytes.len() {
                        self.bytes.resize(length.min(2 * filled + (64 << 10)), 0);
                    }
                    &mut self.bytes[filled..]
                }
            };
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let received =
                match net::recvmsg(socket, &mut [IoSliceMut::new(room)], &mut control, RecvFlags::CMSG_CLOEXEC) {
                    Ok(received) => received,
                    Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                    Err(cause) => return Err(broken(cause)),
                };
            if received.bytes == 0 {
                return Err(broken(Errno::PIPE));
            }
            ensure!(
                !received.flags.contains(ReturnFlags::CTRUNC),
                System,
                "cannot receive a file from another rank: too many open files; raise `ulimit -n`"
            );
            self.received += received.bytes;
            self.file = self.file.take().or(control.drain().find_map(|part| match part {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            }));
        }
    }
}

/// The message of a connection that ended for want of an answer.
pub const SILENT: &str = "its host has gone silent";

fn broken(cause: Errno) -> Error {
    match cause {
        Errno::PIPE | Errno::CONNRESET | Errno::CONNABORTED | Errno::NOTCONN => {
            error!(Remote, "the connection was closed").with_breach(Breach::Closed)
        }
        // When it gives up, the kernel reports the last trouble that it heard of, if there was any.
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN | Errno::NETDOWN => {
            error!(Remote, "{SILENT}").with_breach(Breach::Silent)
        }
        _ => refused("use a connection")(cause),
    }
}

/// Waits up to `limit` for any of the `events`, or for a connection to end, and says where one has happened.
pub fn ready<'a>(events: impl IntoIterator<Item = (BorrowedFd<'a>, PollFlags)>, limit: Duration) -> Result<Vec<bool>> {
    let mut entries: Vec<_> = events.into_iter().map(|(fd, event)| PollFd::from_borrowed_fd(fd, event)).collect();
    match poll(&mut entries, Timespec::try_from(limit).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(entries.iter().map(|entry| !entry.revents().is_empty()).collect()),
        Err(cause) => Err(refused("wait on a socket")(cause)),
    }
}
