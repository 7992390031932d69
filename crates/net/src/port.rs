//! The listening end: it lets in only those who prove a key.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use oxccl_core::settings::{Family, SocketSettings};
use oxccl_core::{Result, Settings, log, refused};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

use crate::contact::{Contact, Place};
use crate::interfaces::{self, Interface};
use crate::proof::{self, Challenge, Credentials, random};
use crate::socket::{Incoming, Socket};
use crate::unshared::Unshared;

/// Connections that have yet to prove the key. Beyond this many one is dropped for each that comes.
pub const MAX_STRANGERS: usize = 128;
/// How long each may take. A rank that was stopped for longer dials again.
const TIME_TO_PROVE: Duration = Duration::from_secs(10);
/// The kernel lowers it to its own limit.
const BACKLOG: i32 = 65535;
/// In the poller, listeners go by their index and strangers by numbers from here on.
const FIRST_STRANGER: u64 = 1 << 32;
const ALARM: u64 = FIRST_STRANGER - 1;

/// Listens on an abstract Unix socket and on a TCP port.
pub struct Port {
    contact: Contact,
    credentials: Credentials,
    listeners: Vec<Socket>,
    poller: Unshared,
    /// In the order in which they came.
    strangers: BTreeMap<u64, Stranger>,
    next_stranger: u64,
    /// While there are strangers: it rings when the oldest one's time is up.
    alarm: Option<Unshared>,
}

struct Stranger {
    socket: Socket,
    deadline: Instant,
    incoming: Incoming,
    challenge: Option<Challenge>,
}

impl Port {
    /// Listens on a port of the kernel's choice: on the interfaces of `NCCL_SOCKET_IFNAME`, or else on all.
    pub fn open(key: [u8; 32], settings: &Settings) -> Result<Self> {
        Self::open_tcp(key, &settings.socket)
    }

    /// What others need to dial it.
    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    /// What to poll for reading: one descriptor, which never changes.
    pub fn fds(&self) -> [RawFd; 1] {
        [self.poller.as_fd().as_raw_fd()]
    }

    /// Does what it can without waiting, and gives the connections that have now proven the key, with their labels.
    pub fn accept(&mut self) -> Result<Vec<(Socket, Vec<u8>)>> {
        let (mut events, mut proven) = (Vec::with_capacity(2 * MAX_STRANGERS), Vec::new());
        match epoll::wait(&self.poller, spare_capacity(&mut events), Some(&Timespec::default())) {
            Ok(0) | Err(Errno::INTR) => return Ok(proven),
            outcome => outcome.map_err(refused("wait for connections"))?,
        };
        // Strangers are heard before any is dropped to make room.
        events.sort_by_key(|event| u64::MAX - { event.data }.u64());
        for event in events {
            match { event.data }.u64() {
                ALARM => {}
                number @ FIRST_STRANGER.. => proven.extend(self.hear(number)),
                listener => self.let_in(listener as usize, &mut proven)?,
            }
        }
        while let Some((&number, _)) = self.strangers.first_key_value().filter(|it| it.1.deadline <= Instant::now()) {
            self.dismiss(number, "it took too long");
        }
        self.set_alarm().map_err(refused("set a timer"))?;
        Ok(proven)
    }

    pub(crate) fn open_tcp(key: [u8; 32], settings: &SocketSettings) -> Result<Self> {
        let chosen = interfaces::choose(&Interface::all()?, settings)?;
        let is_everywhere = settings.interfaces.is_none();
        let listeners = if is_everywhere {
            listen_everywhere(0, settings.family).map(|listener| vec![listener])
        } else {
            listen_on(&chosen)
        };
        let listeners = listeners.map_err(refused("listen on a TCP port"))?;
        let port = port_of(&listeners[0]).map_err(refused("find a listener's port"))?;
        log!(Net, "listening on port {port} of {}", interfaces::describe(&chosen));
        let addresses = chosen.iter().map(|interface| interface.address).collect();
        let contact = Contact { place: Place::here(), name: random()?, port, is_everywhere, addresses };
        let unix = listen_near(&contact).map_err(refused("listen on a Unix socket"))?;
        Self::with(key, contact, listeners.into_iter().chain([unix]).collect())
    }

    pub(crate) fn with(key: [u8; 32], contact: Contact, listeners: Vec<Socket>) -> Result<Self> {
        let poller = Unshared::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map_err(refused("open a poller"))?;
        for (index, listener) in listeners.iter().enumerate() {
            watch(&poller, listener, index as u64).map_err(refused("wait for connections"))?;
        }
        let credentials = Credentials { key, name: contact.name };
        let strangers = BTreeMap::new();
        Ok(Self { contact, credentials, listeners, poller, strangers, next_stranger: FIRST_STRANGER, alarm: None })
    }

    fn let_in(&mut self, listener: usize, proven: &mut Vec<(Socket, Vec<u8>)>) -> Result<()> {
        for _ in 0..MAX_STRANGERS / 4 {
            let socket = match self.listeners[listener].accept() {
                Ok(socket) => socket,
                Err(Errno::MFILE | Errno::NFILE) if self.make_room() => continue,
                Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                    return Err(refused("accept a rank's connection")(cause));
                }
                // Nobody else waits, or it is that connection's own trouble.
                Err(_) => break,
            };
            if self.strangers.len() == MAX_STRANGERS {
                self.make_room();
            }
            let number = self.next_stranger;
            self.next_stranger += 1;
            watch(&self.poller, &socket, number).map_err(refused("wait on a connection"))?;
            let deadline = Instant::now() + TIME_TO_PROVE;
            self.strangers
                .insert(number, Stranger { socket, deadline, incoming: Incoming::default(), challenge: None });
            proven.extend(self.hear(number));
        }
        Ok(())
    }

    fn hear(&mut self, number: u64) -> Option<(Socket, Vec<u8>)> {
        match self.strangers.get_mut(&number)?.hear(&self.credentials) {
            Ok(label) => label.and_then(|label| Some((self.remove(number)?, label))),
            Err(reason) => {
                self.dismiss(number, reason);
                None
            }
        }
    }

    /// Drops the oldest stranger that has said nothing, or else the oldest. Returns whether there was one.
    fn make_room(&mut self) -> bool {
        let oldest = self.strangers.iter().min_by_key(|(_, stranger)| stranger.challenge.is_some());
        oldest.map(|(&number, _)| number).map(|number| self.dismiss(number, "too many are waiting")).is_some()
    }

    fn dismiss(&mut self, number: u64, reason: &str) {
        if let Some(socket) = self.remove(number) {
            let peer = net::getpeername(&socket).ok().flatten().and_then(|peer| SocketAddr::try_from(peer).ok());
            log!(Net, "dropped a connection{}: {reason}", peer.map_or(String::new(), |peer| format!(" from {peer}")));
        }
    }

    fn remove(&mut self, number: u64) -> Option<Socket> {
        let socket = self.strangers.remove(&number)?.socket;
        let _ = epoll::delete(&self.poller, &socket);
        Some(socket)
    }

    fn set_alarm(&mut self) -> rustix::io::Result<()> {
        let Some((_, oldest)) = self.strangers.first_key_value() else {
            return mem::take(&mut self.alarm).map_or(Ok(()), |alarm| epoll::delete(&self.poller, alarm));
        };
        let alarm = match &self.alarm {
            Some(alarm) => alarm,
            None => {
                let alarm = Unshared::open(|| timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC))?;
                watch(&self.poller, &alarm, ALARM)?;
                self.alarm.insert(alarm)
            }
        };
        let left = oldest.deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        let time = Itimerspec { it_interval: Timespec::default(), it_value: left.try_into().unwrap_or_default() };
        timerfd_settime(alarm, TimerfdTimerFlags::empty(), &time).map(drop)
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// Leaves the key out.
impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Port").field(&self.contact).finish()
    }
}

impl Stranger {
    /// Gives the label once the key is proven, or else why it never will be.
    fn hear(&mut self, credentials: &Credentials) -> Result<Option<Vec<u8>>, &'static str> {
        const GARBLED: &str = "it hung up, or does not speak oxccl";
        let message = self.incoming.receive_more(&self.socket, proof::MAX_BYTES).map_err(|_| GARBLED)?;
        let Some((message, _)) = message else { return Ok(None) };
        let (reply, label) = match &self.challenge {
            None => (self.challenge.insert(Challenge::new(&message).ok_or(GARBLED)?).to_bytes(credentials), None),
            Some(challenge) => {
                (Vec::new(), Some(challenge.check(credentials, &message).ok_or("its proof is wrong")?.to_vec()))
            }
        };
        // So few bytes always fit in a new connection.
        if self.socket.send_more(&reply, None, &mut 0) == Ok(true) { Ok(label) } else { Err(GARBLED) }
    }
}

fn watch(poller: &Unshared, source: impl AsFd, number: u64) -> rustix::io::Result<()> {
    epoll::add(poller, source, epoll::EventData::new_u64(number), epoll::EventFlags::IN)
}

pub fn listen_near(contact: &Contact) -> rustix::io::Result<Socket> {
    let socket = Socket::new(AddressFamily::UNIX)?;
    net::bind(&socket, &contact.unix_address())?;
    net::listen(&socket, BACKLOG).map(|()| socket)
}

/// One socket serves both families, unless the kernel has no IPv6.
pub fn listen_everywhere(port: u16, family: Option<Family>) -> rustix::io::Result<Socket> {
    let four = || listen((Ipv4Addr::UNSPECIFIED, port).into(), false);
    let six = |is_alone| listen((Ipv6Addr::UNSPECIFIED, port).into(), is_alone);
    match family {
        Some(Family::V4) => four(),
        Some(Family::V6) => six(true),
        None => six(false).or_else(|cause| if cause == Errno::ADDRINUSE { Err(cause) } else { four() }),
    }
}

/// All on one port, since a contact has room for no more.
fn listen_on(interfaces: &[Interface]) -> rustix::io::Result<Vec<Socket>> {
    let attempt = || {
        let mut port = 0;
        let listen_on_one = |interface: &Interface| {
            let address = match interface.address {
                IpAddr::V4(address) => (address, port).into(),
                IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, interface.scope).into(),
            };
            let listener = listen(address, true)?;
            port = port_of(&listener)?;
            Ok(listener)
        };
        interfaces.iter().map(listen_on_one).collect::<rustix::io::Result<Vec<_>>>()
    };
    (0..64).map(|_| attempt()).find(|it| !matches!(it, Err(Errno::ADDRINUSE))).unwrap_or(Err(Errno::ADDRINUSE))
}

pub fn listen(address: SocketAddr, is_one_family: bool) -> rustix::io::Result<Socket> {
    let socket = Socket::new(if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET })?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, is_one_family)?;
        // A new address cannot otherwise be bound until the kernel has found that nobody else has it.
        let _ = sockopt::set_ip_freebind(&socket, !address.ip().is_unspecified());
    }
    // A port that was asked for by number must not wait for an earlier job's connections to fade.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG).map(|()| socket)
}

fn port_of(listener: &Socket) -> rustix::io::Result<u16> {
    Ok(SocketAddr::try_from(net::getsockname(listener)?)?.port())
}
