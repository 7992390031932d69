//! The connecting end: it finds an address that leads to a listener.
//!
//! A host has several addresses, of which some lead nowhere and some to another machine. They are tried in order, each
//! a moment after the last and without giving that up, and the first at which the key is proven wins.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use oxccl_core::settings::SocketSettings;
use oxccl_core::{Breach, Error, ErrorKind, Result, Settings, ensure};
use rustix::event::PollFlags;

use crate::attempt::{Attempt, Failure, Target};
use crate::contact::{Contact, Place};
use crate::interfaces::{Interface, is_link_local};
use crate::proof::{Credentials, MAX_LABEL_BYTES};
use crate::socket::{Socket, TICK, ready};

/// An address's head start on the next. It has five times as long if something has accepted the connection.
const HEAD_START: Duration = Duration::from_millis(200);
/// A refusal may come from another machine with the same address, so the others get this long: enough to lose a packet.
const DOUBT: Duration = Duration::from_millis(2500);

/// The address at which each place was last reached. It is only a hint, so nobody waits for the lock.
static PROVEN: Mutex<BTreeMap<(Place, Place), SocketAddr>> = Mutex::new(BTreeMap::new());

/// Connects to a [`Port`](crate::Port), over its Unix socket if `local` and else over TCP, and returns once both ends
/// have proven the `key`. The listener gets the `label`, which is at most 256 bytes and no secret.
///
/// The error is `Remote` if nobody listens there any more, and `System` if no address connects within the silence
/// timeout. Both have a [`Breach`]. A listener that is slow to answer is waited for until `cancel` fails.
pub fn dial(
    contact: &Contact,
    key: [u8; 32],
    label: &[u8],
    local: bool,
    settings: &Settings,
    cancel: &dyn Fn() -> Result<()>,
) -> Result<Socket> {
    dial_counting(contact, key, label, local, settings, cancel, &|_| ())
}

/// As [`dial`]. It tells `retried` of the connections that it has started after the first, as it goes.
pub fn dial_counting(
    contact: &Contact,
    key: [u8; 32],
    label: &[u8],
    local: bool,
    settings: &Settings,
    cancel: &dyn Fn() -> Result<()>,
    retried: &dyn Fn(u64),
) -> Result<Socket> {
    let (mut dialling, mut told) = (Dialling::new(contact, key, label, local, &settings.socket)?, 1);
    loop {
        let outcome = dialling.advance(TICK);
        if dialling.connections > told {
            retried(dialling.connections - mem::replace(&mut told, dialling.connections));
        }
        if let Some(socket) = outcome? {
            return Ok(socket);
        }
        cancel()?;
    }
}

/// A connection in the making.
pub struct Dialling {
    credentials: Credentials,
    label: Vec<u8>,
    silence_timeout: Duration,
    /// From where to where.
    route: (Place, Place),
    /// The last is next.
    untried: Vec<Target>,
    attempts: Vec<Attempt>,
    failures: Vec<(Target, Failure)>,
    /// Where a refusal certainly comes from the listener's host.
    trusted: Option<SocketAddr>,
    /// The addresses are this host's own, though the listener is not near: a refusal says nothing of it.
    is_last_resort: bool,
    was_accepted: bool,
    start: Instant,
    latest_start: Instant,
    first_refusal: Option<Instant>,
    /// How many it has started, to any address.
    connections: u64,
}

impl Dialling {
    pub fn new(contact: &Contact, key: [u8; 32], label: &[u8], local: bool, settings: &SocketSettings) -> Result<Self> {
        let mut dialling = Self::to(Vec::new(), Credentials { key, name: contact.name }, label, settings)?;
        dialling.route.1 = contact.place;
        let is_near = dialling.route.0 == contact.place;
        if local {
            ensure!(is_near, Internal, "a Unix socket cannot reach another host or network namespace");
            dialling.untried.push(Target::Unix(contact.unix_address()));
        } else {
            dialling.plan(contact, is_near, settings)?;
        }
        Ok(dialling)
    }

    /// To a listener that has no contact, but only `addresses`.
    pub fn to(
        addresses: Vec<SocketAddr>,
        credentials: Credentials,
        label: &[u8],
        settings: &SocketSettings,
    ) -> Result<Self> {
        ensure!(label.len() <= MAX_LABEL_BYTES, Internal, "a connection's label has {} bytes", label.len());
        Ok(Self {
            credentials,
            label: label.to_vec(),
            silence_timeout: settings.silence_timeout,
            route: (Place::here(), Place([0; 8])),
            untried: addresses.into_iter().rev().map(Target::Tcp).collect(),
            attempts: Vec::new(),
            failures: Vec::new(),
            trusted: None,
            is_last_resort: false,
            was_accepted: false,
            start: Instant::now(),
            latest_start: Instant::now(),
            first_refusal: None,
            connections: 0,
        })
    }

    /// Waits up to `limit` for news, and gives the socket once the key is proven.
    pub fn advance(&mut self, limit: Duration) -> Result<Option<Socket>> {
        while self.latest_start.elapsed() >= self.head_start()
            && let Some(target) = self.untried.pop()
        {
            self.latest_start = Instant::now();
            self.attempts.push(Attempt::new(target, self.silence_timeout));
            if let Some(socket) = self.step()? {
                return Ok(Some(socket));
            }
        }
        self.check_hope()?;
        ready(self.events(), self.alarm().map_or(limit, |alarm| limit.min(alarm - Instant::now())))?;
        self.step()
    }

    /// What to poll for.
    pub fn events(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.attempts.iter().filter_map(Attempt::awaits).map(|(socket, event)| (socket.as_fd(), event))
    }

    /// When it has something to do, whatever happens.
    pub fn alarm(&self) -> Option<Instant> {
        let next =
            (!self.untried.is_empty() || self.attempts.is_empty()).then(|| self.latest_start + self.head_start());
        self.attempts.iter().filter_map(Attempt::paused_until).chain(next).min()
    }

    /// Whether a listener was there, and then was not or did not hold the key.
    pub fn was_accepted(&self) -> bool {
        self.was_accepted
    }

    /// Whether some address has accepted a connection, and has not been given up.
    pub fn is_connected(&self) -> bool {
        self.attempts.iter().any(Attempt::is_connected)
    }

    /// Gives up. If this end has sent its proof, the listener may count it as connected, and this is the connection.
    pub fn into_answered(self) -> Option<Socket> {
        self.attempts.into_iter().find_map(Attempt::into_answered)
    }

    pub fn met_a_stranger(&self) -> bool {
        self.failures.iter().any(|(_, failure)| matches!(failure, Failure::Unproven))
    }

    fn plan(&mut self, contact: &Contact, is_near: bool, settings: &SocketSettings) -> Result<()> {
        let prefers_loopback = settings.interfaces.is_none() || contact.addresses.is_empty();
        let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let loopback = loopback.iter().filter(|_| is_near && contact.is_everywhere && prefers_loopback);
        let addresses = loopback.chain(&contact.addresses).copied().filter(|_| contact.port != 0);
        let (addresses, ruled_out): (Vec<_>, Vec<_>) = addresses.partition(|&address| settings.allows(address));

        let is_plain = is_near && !addresses.iter().copied().any(is_link_local);
        let ours = if is_plain { Vec::new() } else { Interface::all()? };
        let is_shared = |address: &IpAddr| !is_near && ours.iter().any(|it| it.address == *address);
        // Some containers on the host's network have a boot id of their own, and so only seem far.
        self.is_last_resort = addresses.iter().all(is_shared);
        let (shared, addresses): (Vec<_>, Vec<_>) =
            addresses.into_iter().partition(|address| is_shared(address) && !self.is_last_resort);

        let reasons = [(ruled_out, "NCCL_SOCKET_FAMILY rules it out"), (shared, "this host has that address too")];
        for (addresses, reason) in reasons {
            let skip = |address| (Target::Tcp(SocketAddr::new(address, contact.port)), Failure::NoWay(reason.into()));
            self.failures.extend(addresses.into_iter().map(skip));
        }
        let mut targets: Vec<_> = addresses.into_iter().flat_map(|it| on_each_link(it, contact.port, &ours)).collect();
        self.trusted = PROVEN.try_lock().ok().and_then(|proven| proven.get(&self.route).copied()).filter(|_| !is_near);
        self.trusted.iter_mut().for_each(|trusted| trusted.set_port(contact.port));
        targets.sort_by_key(|&target| Some(target) != self.trusted);
        self.untried = targets.into_iter().rev().map(Target::Tcp).collect();
        Ok(())
    }

    fn head_start(&self) -> Duration {
        HEAD_START * if self.is_connected() { 5 } else { u32::from(!self.attempts.is_empty()) }
    }

    fn step(&mut self) -> Result<Option<Socket>> {
        let mut index = 0;
        while index < self.attempts.len() {
            // The listener must not be given two connections, so only one at a time may answer its challenge.
            let may_answer = !self.attempts.iter().any(Attempt::has_answered);
            let progress = self.attempts[index].advance(&self.credentials, &self.label, may_answer)?;
            self.connections += mem::take(&mut self.attempts[index].new_connections);
            match progress {
                Ok(None) => index += 1,
                Ok(Some(socket)) => {
                    if let (Target::Tcp(address), Ok(mut proven)) = (&self.attempts[index].target, PROVEN.try_lock()) {
                        proven.insert(self.route, *address);
                    }
                    return socket.stop_watching().map(|()| Some(socket));
                }
                Err(failure) => {
                    let Attempt { target, was_accepted, .. } = self.attempts.remove(index);
                    self.was_accepted |= was_accepted;
                    if failure.is_refusal() && !self.is_last_resort {
                        self.first_refusal.get_or_insert(Instant::now());
                        if self.trusted.is_some_and(|trusted| target == Target::Tcp(trusted)) {
                            self.untried.clear();
                            self.attempts.clear();
                        }
                    }
                    self.failures.push((target, failure));
                }
            }
        }
        Ok(None)
    }

    fn check_hope(&self) -> Result<()> {
        let is_overdue = self.start.elapsed() >= self.silence_timeout
            || self.first_refusal.is_some_and(|refusal| refusal.elapsed() >= DOUBT);
        if self.is_connected() || !self.untried.is_empty() || !self.attempts.is_empty() && !is_overdue {
            return Ok(());
        }
        let (kind, breach) = match self.first_refusal {
            Some(_) => (ErrorKind::Remote, Breach::Refused),
            None => (ErrorKind::System, Breach::Unreachable),
        };
        let is_silent = self.failures.iter().any(|(_, failure)| matches!(failure, Failure::Silent));
        Err(Error::new(kind, self.to_string()).with_breach(if is_silent { Breach::Silent } else { breach }))
    }
}

/// What was tried, and what came of it.
impl fmt::Display for Dialling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let failed = self.failures.iter().map(|(target, failure)| format!("{target} ({failure})"));
        let waiting = self.attempts.iter().map(|attempt| format!("{} ({})", attempt.target, attempt.trouble()));
        match (failed.chain(waiting).collect::<Vec<_>>().join(", "), self.first_refusal) {
            (tried, _) if tried.is_empty() => write!(f, "no address connects: its host has none that leads here"),
            (tried, Some(_)) => write!(f, "nobody listens at {tried}"),
            (tried, None) => write!(f, "no address connects: tried {tried}"),
        }
    }
}

/// The listener cannot know which of our links its link-local address is on.
fn on_each_link(address: IpAddr, port: u16, ours: &[Interface]) -> Vec<SocketAddr> {
    match address {
        IpAddr::V6(six) if is_link_local(address) => {
            let links = ours.iter().filter(|interface| is_link_local(interface.address));
            links.map(|interface| SocketAddrV6::new(six, port, 0, interface.scope).into()).collect()
        }
        _ => vec![SocketAddr::new(address, port)],
    }
}
