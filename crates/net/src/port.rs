//! The listening end: it lets in only those who prove a key.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use oxccl_core::settings::SocketSettings;
use oxccl_core::{Result, Settings, log, refused};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFlags, Timespec, epoll};
use rustix::io::Errno;
use rustix::net;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

use crate::contact::{Contact, Place};
use crate::interfaces::{self, Interface};
use crate::listeners;
use crate::proof::{self, Challenge, Credentials, random};
use crate::socket::{Incoming, Socket, ready};
use crate::unshared::Unshared;

/// Connections that have yet to prove the key. More must push one out, or wait in the kernel's queue.
pub const MAX_STRANGERS: usize = 32;
/// How long one that has said hello cannot be pushed out, so that a crowd of ranks does not trample itself.
const RESPITE: Duration = Duration::from_millis(500);
/// How long each may take. A rank that was stopped for longer dials again.
const TIME_TO_PROVE: Duration = Duration::from_secs(10);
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
    /// While there are strangers: it rings when the oldest one's time or respite is up.
    alarm: Option<Unshared>,
    /// The listeners are not polled, for want of room.
    is_paused: bool,
}

struct Stranger {
    socket: Socket,
    arrival: Instant,
    incoming: Incoming,
    challenge: Option<Challenge>,
}

impl Port {
    /// Listens on a port of the kernel's choice: on the interfaces of `NCCL_SOCKET_IFNAME`, or else on all.
    pub fn open(key: [u8; 32], settings: &Settings) -> Result<Self> {
        Self::open_tcp(key, &settings.socket)
    }

    /// Listens on the Unix socket alone, for ranks that are all near.
    pub fn open_near(key: [u8; 32]) -> Result<Self> {
        let contact = Contact::near(random()?);
        let unix = listeners::near(&contact).map_err(refused("listen on a Unix socket"))?;
        Self::with(key, contact, vec![unix])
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
        while let Some((&number, oldest)) = self.strangers.first_key_value()
            && oldest.arrival.elapsed() >= TIME_TO_PROVE
        {
            self.dismiss(number, "it took too long");
        }
        self.pause_if_full().and_then(|()| self.set_alarm()).map_err(refused("wait for connections"))?;
        Ok(proven)
    }

    /// Stops listening, for good.
    pub fn shut(&mut self) {
        self.listeners.drain(..).for_each(|listener| _ = epoll::delete(&self.poller, listener));
        self.strangers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|number| drop(self.remove(number)));
    }

    pub(crate) fn open_tcp(key: [u8; 32], settings: &SocketSettings) -> Result<Self> {
        let chosen = interfaces::choose(&Interface::all()?, settings)?;
        let is_everywhere = settings.interfaces.is_none();
        let listeners = if is_everywhere {
            listeners::everywhere(0, settings.family).map(|listener| vec![listener])
        } else {
            listeners::on(&chosen)
        };
        let listeners = listeners.map_err(refused("listen on a TCP port"))?;
        let port = listeners::port_of(&listeners[0]).map_err(refused("find a listener's port"))?;
        log!(Net, "listening on port {port} of {}", interfaces::describe(&chosen));
        let addresses = chosen.iter().map(|interface| interface.address).collect();
        let contact = Contact { place: Place::here(), name: random()?, port, is_everywhere, addresses };
        let unix = listeners::near(&contact).map_err(refused("listen on a Unix socket"))?;
        Self::with(key, contact, listeners.into_iter().chain([unix]).collect())
    }

    pub(crate) fn with(key: [u8; 32], contact: Contact, listeners: Vec<Socket>) -> Result<Self> {
        let poller = Unshared::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map_err(refused("open a poller"))?;
        for (index, listener) in listeners.iter().enumerate() {
            watch(&poller, listener, index as u64).map_err(refused("wait for connections"))?;
        }
        let credentials = Credentials { key, name: contact.name };
        let strangers = BTreeMap::new();
        Ok(Self {
            contact,
            credentials,
            listeners,
            poller,
            strangers,
            next_stranger: FIRST_STRANGER,
            alarm: None,
            is_paused: false,
        })
    }

    fn let_in(&mut self, listener: usize, proven: &mut Vec<(Socket, Vec<u8>)>) -> Result<()> {
        for _ in 0..MAX_STRANGERS {
            if self.is_full() {
                break;
            }
            let socket = match self.listeners[listener].accept() {
                Ok(socket) => socket,
                // The kernel looks for a descriptor before it looks for a connection.
                Err(Errno::MFILE | Errno::NFILE) if !self.has_caller(listener)? => break,
                // Ranks would push each other out for ever. One that has proven itself leaves no stranger to blame.
                Err(Errno::MFILE | Errno::NFILE) if !self.strangers.is_empty() && self.all_have_respite() => break,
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
            let arrival = Instant::now();
            self.strangers.insert(number, Stranger { socket, arrival, incoming: Incoming::default(), challenge: None });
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

    fn has_caller(&self, listener: usize) -> Result<bool> {
        Ok(ready([(self.listeners[listener].as_fd(), PollFlags::IN)], Duration::ZERO)?[0])
    }

    fn is_full(&self) -> bool {
        self.strangers.len() == MAX_STRANGERS && self.all_have_respite()
    }

    fn all_have_respite(&self) -> bool {
        self.strangers.values().all(|stranger| stranger.challenge.is_some() && stranger.arrival.elapsed() < RESPITE)
    }

    fn pause_if_full(&mut self) -> rustix::io::Result<()> {
        let is_full = self.is_full();
        if mem::replace(&mut self.is_paused, is_full) != is_full {
            let events = if is_full { epoll::EventFlags::empty() } else { epoll::EventFlags::IN };
            for (index, listener) in self.listeners.iter().enumerate() {
                epoll::modify(&self.poller, listener, epoll::EventData::new_u64(index as u64), events)?;
            }
        }
        Ok(())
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
        let left = if self.is_paused { RESPITE } else { TIME_TO_PROVE }.saturating_sub(oldest.arrival.elapsed());
        let left = left + Duration::from_millis(1);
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
