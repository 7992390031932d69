//! One address's part in dialling: from the connection to the proofs.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use oxccl_core::{Breach, Result, refused};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, sockopt};

use crate::proof::{self, Credentials, Hello};
use crate::socket::{Incoming, SILENT, Socket};

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Unix(SocketAddrUnix),
    Tcp(SocketAddr),
}

/// Why an address is given up.
pub enum Failure {
    Refused,
    /// Whatever listens there does not hold the key.
    Unproven,
    Silent,
    NoWay(String),
}

/// The outer error is this process's own, and the inner one the address's.
type Progress<T> = Result<Result<T, Failure>>;

pub struct Attempt {
    pub target: Target,
    pub was_accepted: bool,
    /// Those that it has started since its owner took the count.
    pub new_connections: u64,
    silence_timeout: Duration,
    state: State,
    /// How often the listener has hung up before the proofs were through.
    hang_ups: u32,
    /// The same since it last proved the key, and when it first did so. Only these can be a stranger's.
    doubts: Option<(u32, Instant)>,
    was_proven: bool,
}

enum State {
    PausedUntil(Instant),
    Connecting(Socket),
    Greeted(Socket, Incoming, Hello),
    Answered(Socket, Incoming),
}

impl Attempt {
    pub fn new(target: Target, silence_timeout: Duration) -> Self {
        Self {
            target,
            was_accepted: false,
            new_connections: 0,
            silence_timeout,
            state: State::PausedUntil(Instant::now()),
            hang_ups: 0,
            doubts: None,
            was_proven: false,
        }
    }

    /// Whether something there has accepted a connection. If its host then goes silent, the kernel says so.
    pub fn is_connected(&self) -> bool {
        self.was_proven || !matches!((&self.state, &self.target), (State::Connecting(_), Target::Tcp(_)))
    }

    pub fn has_answered(&self) -> bool {
        matches!(self.state, State::Answered(..))
    }

    pub fn into_answered(self) -> Option<Socket> {
        if let State::Answered(socket, _) = self.state { Some(socket) } else { None }
    }

    pub fn awaits(&self) -> Option<(&Socket, PollFlags)> {
        match &self.state {
            State::PausedUntil(_) => None,
            State::Connecting(socket) => Some((socket, PollFlags::OUT)),
            State::Greeted(socket, ..) | State::Answered(socket, _) => Some((socket, PollFlags::IN)),
        }
    }

    pub fn paused_until(&self) -> Option<Instant> {
        if let State::PausedUntil(end) = self.state { Some(end) } else { None }
    }

    pub fn trouble(&self) -> &'static str {
        if self.is_connected() { "it connects, but says nothing" } else { "no answer" }
    }

    /// Does what it can without waiting, and gives the socket once both ends are proven.
    pub fn advance(&mut self, credentials: &Credentials, label: &[u8], may_answer: bool) -> Progress<Option<Socket>> {
        loop {
            let before = mem::discriminant(&self.state);
            let next = match mem::replace(&mut self.state, State::PausedUntil(Instant::now())) {
                State::PausedUntil(end) if Instant::now() < end => Ok(State::PausedUntil(end)),
                State::PausedUntil(_) => self.connect()?,
                State::Connecting(socket) => self.greet(socket)?,
                State::Greeted(socket, mut incoming, hello) => match incoming.receive_more(&socket, proof::MAX_BYTES) {
                    Ok(None) => Ok(State::Greeted(socket, incoming, hello)),
                    Ok(Some((challenge, _))) => {
                        match hello.answer(credentials, &challenge, label).inspect(|_| self.trust()) {
                            None => Err(Failure::Unproven),
                            Some(answer) if may_answer && socket.send_more(&answer, None, &mut 0) == Ok(true) => {
                                Ok(State::Answered(socket, incoming))
                            }
                            Some(_) => self.broke(Some(Breach::Closed)),
                        }
                    }
                    Err(error) => self.broke(error.breach()),
                },
                State::Answered(socket, mut incoming) => match incoming.receive_more(&socket, 0) {
                    Ok(None) => Ok(State::Answered(socket, incoming)),
                    Ok(Some(_)) => return Ok(Ok(Some(socket))),
                    Err(error) => self.broke(error.breach()),
                },
            };
            match next {
                Ok(state) => self.state = state,
                Err(failure) => return Ok(Err(failure)),
            }
            if mem::discriminant(&self.state) == before {
                return Ok(Ok(None));
            }
        }
    }

    fn connect(&mut self) -> Progress<State> {
        self.new_connections += 1;
        let socket = Socket::new(match self.target {
            Target::Unix(_) => AddressFamily::UNIX,
            Target::Tcp(SocketAddr::V4(_)) => AddressFamily::INET,
            Target::Tcp(SocketAddr::V6(_)) => AddressFamily::INET6,
        });
        let socket = match socket {
            Err(cause @ Errno::AFNOSUPPORT) => return Ok(Err(cause.into())),
            socket => socket.map_err(refused("open a socket"))?,
        };
        socket.watch_for_silence(self.silence_timeout)?;
        let outcome = match &self.target {
            Target::Unix(address) => net::connect(&socket, address),
            Target::Tcp(address) => net::connect(&socket, address),
        };
        Ok(match outcome {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(State::Connecting(socket)),
            // A Unix listener's queue is full.
            Err(Errno::AGAIN) => Ok(State::PausedUntil(Instant::now() + Duration::from_millis(10))),
            Err(cause) => Err(cause.into()),
        })
    }

    fn greet(&mut self, socket: Socket) -> Progress<State> {
        let peer = net::getpeername(&socket);
        match sockopt::socket_error(&socket).map_err(refused("ask after a connection"))? {
            Err(Errno::CONNRESET | Errno::PIPE) => return Ok(self.broke(Some(Breach::Closed))),
            Err(cause) => return Ok(Err(cause.into())),
            Ok(()) if peer.is_err() => return Ok(Ok(State::Connecting(socket))),
            Ok(()) => {}
        }
        self.was_accepted = true;
        let hello = Hello::new()?;
        Ok(match socket.send_more(&hello.to_bytes(), None, &mut 0) {
            Ok(true) => Ok(State::Greeted(socket, Incoming::default(), hello)),
            _ => self.broke(Some(Breach::Closed)),
        })
    }

    /// The listener has shown that it is ours and alive, so it is only late.
    fn trust(&mut self) {
        (self.was_proven, self.doubts) = (true, None);
    }

    /// A listener hangs up when it is crowded, when we were slow, or when it ends. Another try tells which.
    fn broke(&mut self, how: Option<Breach>) -> Result<State, Failure> {
        match how {
            Some(Breach::Closed) => {
                self.was_accepted = true;
                let (count, first) = self.doubts.get_or_insert((0, Instant::now()));
                *count += 1;
                self.hang_ups = self.hang_ups.saturating_add(1);
                if *count > 3 && first.elapsed() >= self.silence_timeout {
                    return Err(Failure::NoWay("it hangs up every time".into()));
                }
                Ok(State::PausedUntil(Instant::now() + Duration::from_millis(1 << self.hang_ups.min(8))))
            }
            Some(Breach::Silent) => Err(Failure::Silent),
            _ => Err(Failure::Unproven),
        }
    }
}

impl Failure {
    /// Whether a host was reached, and the listener is not on it.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused | Self::Unproven)
    }
}

impl From<Errno> for Failure {
    fn from(cause: Errno) -> Self {
        match cause {
            Errno::CONNREFUSED | Errno::NOENT => Self::Refused,
            Errno::TIMEDOUT => Self::NoWay("no answer".into()),
            Errno::NETUNREACH | Errno::ADDRNOTAVAIL => Self::NoWay("this host has no route to it".into()),
            Errno::HOSTUNREACH => Self::NoWay("no host was found there".into()),
            _ => Self::NoWay(io::Error::from(cause).to_string()),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refused => "connection refused",
            Self::Unproven => "another program or job answers",
            Self::Silent => SILENT,
            Self::NoWay(reason) => reason,
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(_) => f.write_str("its Unix socket"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}
