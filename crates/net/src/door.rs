//! How a rank finds its place in its network namespace, and how others are let in.
//!
//! The id's secret names an abstract Unix socket. The first rank to come listens on it and is the *hub*. Up to a full
//! host's ranks become its children. Of more, it refers all but a few to neighbours that came earlier.

use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use oxccl_core::settings::SocketSettings;
use oxccl_core::{Error, ErrorKind, MAX_LOCAL_RANKS, Result, ensure, error, refused};
use rustix::io::Errno;
use rustix::net::{AddressFamily, connect, sockopt};

use crate::contact::{Contact, digest};
use crate::dial::Dialling;
use crate::excuse::{Excuse, Excuses};
use crate::greeting::Greeting;
use crate::link::{Link, unwelcomed};
use crate::matchmaker::Lease;
use crate::message::{Message, Missing, Neighbour, claimed_late};
use crate::proof::random;
use crate::socket::{Socket, TICK, ready};
use crate::wait::SetUpWait;
use crate::{Port, UniqueId, listeners};

/// What outlives set-up. A hub goes on listening, so that a late claim on a rank is refused and does not wait for ever.
#[derive(Debug)]
pub struct Door {
    pub(crate) entrance: Option<Entrance>,
    /// Derived ids need the matchmaker.
    pub(crate) _lease: Option<Lease>,
}

impl Door {
    /// Refuses whoever has come since set-up ended. It does not block.
    pub fn turn_away_latecomers(&mut self) {
        let claims = |entrance: &mut Entrance| entrance.claims(&mut Excuses::default()).unwrap_or_default();
        for mut claim in self.entrance.iter_mut().flat_map(claims) {
            let _ = claim.link.send(&Message::Failed(claimed_late(claim.link.rank)));
        }
    }
}

/// A port at which holders of the id ask for ranks.
#[derive(Debug)]
pub struct Entrance {
    pub port: Port,
    /// A hub's, until all have come: see [`Seeker::nameplate`].
    pub nameplate: Option<Socket>,
    greeting: Greeting,
    is_for_one_user: bool,
    silence_timeout: Duration,
}

/// A request for a rank, which has been greeted in return.
pub struct Claim {
    pub link: Link,
    /// Why it cannot be of this communicator, whatever its rank.
    pub objection: Option<Error>,
    /// Where it takes children of its own.
    pub name: Option<[u8; 8]>,
}

impl Entrance {
    pub fn new(port: Port, seeker: &Seeker) -> Self {
        let (is_for_one_user, silence_timeout) = (seeker.id.is_for_one_user(), seeker.settings.silence_timeout);
        Self { port, nameplate: None, greeting: seeker.greeting, is_for_one_user, silence_timeout }
    }

    pub fn claims(&mut self, excuses: &mut Excuses) -> Result<Vec<Claim>> {
        let mut claims = Vec::new();
        for (socket, label) in self.port.accept()? {
            if self.is_for_one_user && !is_our_user(&socket) {
                continue;
            }
            if let Some(excuse) = Excuse::from_label(&label) {
                excuses.hear(excuse);
            } else if let Some((theirs, rest)) = Greeting::from_bytes(&label) {
                let mut link = Link::new(socket, theirs.rank, self.silence_timeout)?;
                link.greet(self.greeting)?;
                let objection = Greeting::check(&self.greeting, &theirs).err();
                claims.push(Claim { link, objection, name: rest.try_into().ok() });
            }
        }
        Ok(claims)
    }
}

/// A wait for a rank, or else for the hub.
type Awaiting<'a> = (&'a mut SetUpWait, Option<usize>);

/// A rank that is looking for the others.
#[derive(Clone, Debug)]
pub struct Seeker {
    pub id: UniqueId,
    pub greeting: Greeting,
    pub settings: SocketSettings,
}

impl Seeker {
    pub fn key(&self) -> [u8; 32] {
        self.id.key("set-up")
    }

    /// Gives the rank's entrance if it may get children, and its parent unless it is the hub.
    pub fn find_place(&self, wait: &mut SetUpWait, excuses: &mut Excuses) -> Result<(Option<Entrance>, Option<Link>)> {
        let hub = self.id.hub();
        loop {
            let nameplate = listeners::near(&self.nameplate(self.greeting.rank)).ok();
            match self.listen(&hub)? {
                Some(entrance) => return Ok((Some(Entrance { nameplate, ..entrance }), None)),
                None => drop(nameplate),
            }
            let may_get_children = self.greeting.size > MAX_LOCAL_RANKS;
            let entrance = if may_get_children { self.listen(&Contact::near(random()?))? } else { None };
            let socket = self.dial(&hub, entrance.as_ref(), (wait, None));
            match socket.and_then(|socket| socket.map(|socket| self.await_welcome(socket, (wait, None))).transpose()) {
                Ok(Some(welcome)) => return self.settle(welcome, wait).map(|parent| (entrance, Some(parent))),
                // The hub has its name, but does not listen yet.
                Ok(None) => {}
                // The next hub will hear which rank that was, or else see that it is missing.
                Err(error) if error == unwelcomed(self.greeting.rank) => {
                    excuses.hear(Excuse::new(0, (None, None), error.message()))
                }
                Err(error) => return Err(error),
            }
            thread::sleep(Duration::from_micros(100));
            wait.check_with_no_news()?;
        }
    }

    /// Where `rank` also listens if it is the hub. A hub that is stopped cannot say who it is, but is found there.
    fn nameplate(&self, rank: usize) -> Contact {
        let hub = self.id.hub();
        Contact { name: digest(&[&hub.name[..], &(rank as u64).to_le_bytes()].concat()), ..hub }
    }

    /// The `rank` that is dialled, or else the hub's.
    fn awaited(&self, rank: Option<usize>) -> Missing {
        let is_hub = |&rank: &usize| {
            let address = self.nameplate(rank).unix_address();
            matches!(Socket::new(AddressFamily::UNIX).and_then(|it| connect(&it, &address)), Ok(()) | Err(Errno::AGAIN))
        };
        Missing::new(rank.or_else(|| (0..self.greeting.size).find(is_hub)).as_slice())
    }

    /// `None` if the name is taken.
    fn listen(&self, contact: &Contact) -> Result<Option<Entrance>> {
        let listener = match listeners::near(contact) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            listener => listener.map_err(refused("listen for the other ranks"))?,
        };
        Ok(Some(Entrance::new(Port::with(self.key(), contact.clone(), vec![listener])?, self)))
    }

    /// `None` if nobody listens.
    fn dial(&self, contact: &Contact, ours: Option<&Entrance>, (wait, rank): Awaiting) -> Result<Option<Socket>> {
        let mut label = self.greeting.to_bytes();
        label.extend(ours.iter().flat_map(|entrance| entrance.port.contact().name));
        let mut dialling = Dialling::new(contact, self.key(), &label, true, &self.settings)?;
        loop {
            match dialling.advance(TICK) {
                Ok(Some(socket)) => {
                    let is_trusted = !self.id.is_for_one_user() || is_our_user(&socket);
                    ensure!(is_trusted, System, "another user's process listens under this job's name");
                    return Ok(Some(socket));
                }
                Ok(None) => wait.check_outside(|| self.awaited(rank))?,
                Err(error) if error.kind() != ErrorKind::Remote => return Err(error),
                Err(_) if dialling.was_accepted() => return Err(unwelcomed(self.greeting.rank)),
                Err(_) => return Ok(None),
            }
        }
    }

    fn settle(&self, (mut hub, referral): (Link, Option<Neighbour>), wait: &mut SetUpWait) -> Result<Link> {
        let Some(Neighbour { rank, name }) = referral else { return Ok(hub) };
        let outcome = self.dial(&Contact::near(name), None, (wait, Some(rank))).and_then(|socket| {
            let socket = socket.ok_or_else(|| error!(Remote, "rank {rank} ended during set-up"))?;
            Ok(self.await_welcome(socket, (wait, Some(rank)))?.0)
        });
        // If set-up has failed elsewhere, the hub knows better why.
        let outcome = outcome.map_err(|error| match hub.receive_as() {
            Ok(Some(Message::Failed(cause))) => cause,
            _ => error,
        });
        hub.send(&outcome.as_ref().map_or_else(|error| Message::Failed(self.blame(error)), |_| Message::Settled))?;
        outcome
    }

    fn await_welcome(&self, socket: Socket, (wait, rank): Awaiting) -> Result<(Link, Option<Neighbour>)> {
        let mut link = Link::new(socket, 0, self.settings.silence_timeout)?.expecting_answer_to(self.greeting);
        loop {
            match link.receive_as()? {
                Some(Message::Welcome) => return Ok((link, None)),
                Some(Message::Referred(parent)) => return Ok((link, Some(parent))),
                Some(Message::Failed(error)) => return Err(error),
                Some(_) => return Err(link.garbled()),
                None if ready([link.event()], TICK)?[0] => {}
                None => wait.check_outside(|| self.awaited(rank))?,
            }
        }
    }

    /// What the other ranks are told of this one's `error`.
    pub fn blame(&self, error: &Error) -> Error {
        match error.kind() {
            // These already say who is at fault, and read the same on every rank.
            ErrorKind::Remote | ErrorKind::Timeout | ErrorKind::InvalidArgument | ErrorKind::Mismatch => error.clone(),
            _ => error!(Remote, "rank {} failed during set-up: {error}", self.greeting.rank),
        }
    }
}

fn is_our_user(socket: impl AsFd) -> bool {
    sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}
