//! One rank's part in set-up.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{Error, ErrorKind, Exchange, Patience, Result, Settings, ensure, error, name_ranks, refused};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::greeting::Greeting;
use crate::hub::Hub;
use crate::link::{Link, Message, readable};
use crate::{Door, UniqueId};

/// How often a wait in set-up looks at the clock.
pub const TICK: Duration = Duration::from_millis(50);

/// Asked every tick whether to go on waiting. The hub says which ranks it still lacks; the others hear from the hub.
pub type Watch = Arc<dyn Fn(&[usize]) -> Result<()> + Send + Sync>;

/// A rank's connection to the others while a communicator is set up or changed.
pub struct Session {
    role: Role,
    rank: usize,
    size: usize,
    patience: Patience,
    watch: Watch,
}

#[derive(Debug)]
enum Role {
    Hub(Box<Hub>),
    Member { link: Link, hub: usize },
}

impl Session {
    /// Finds the hub or becomes it. The first exchange is what waits for the other ranks.
    pub fn open(id: &UniqueId, rank: usize, size: usize, settings: &Settings, watch: Watch) -> Result<Self> {
        ensure!(
            id.was_made_here(),
            Unsupported,
            "the unique id was made on another host or in another network namespace, \
             and this version of oxccl only joins ranks on one host"
        );
        let patience = Patience::new(settings);
        let mut wait = SetUpWait::new(rank, patience, &watch);
        let address = socket_address(id);
        let role = loop {
            let socket = new_socket()?;
            match net::connect(&socket, &address) {
                Ok(()) => break greet(Link(socket), id, (rank, size), &mut wait)?,
                Err(Errno::CONNREFUSED | Errno::NOENT | Errno::INTR) => {}
                Err(cause) => return Err(refused("connect to the other ranks")(cause)),
            }
            match listen(socket, &address) {
                Ok(listener) => break Role::Hub(Box::new(Hub::new(listener, id, rank, size))),
                // Another rank was a moment quicker.
                Err(Errno::ADDRINUSE) => thread::sleep(Duration::from_micros(100)),
                Err(cause) => return Err(refused("listen for the other ranks")(cause)),
            }
            wait.check(&[])?;
        };
        Ok(Self { role, rank, size, patience, watch })
    }

    /// Runs `business`, and succeeds only if it has on every rank; else the others are told why. The hub gets its
    /// socket back, to keep for as long as the id must not be used again.
    pub fn conduct<T>(mut self, business: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Option<Door>)> {
        let value = business(&mut self).and_then(|value| self.barrier().map(|()| value));
        let value = value.inspect_err(|error| self.fail(error))?;
        Ok((value, if let Role::Hub(hub) = self.role { Some(hub.into_door()) } else { None }))
    }

    /// Whether all ranks are in one network namespace, so that files can be passed. It is known after the first
    /// exchange, and the same on every rank.
    pub fn is_local(&self) -> bool {
        true
    }

    fn fail(&self, error: &Error) {
        let message = Message::Failed(match error.kind() {
            // These already say who is at fault, and read the same on every rank.
            ErrorKind::Remote | ErrorKind::Timeout | ErrorKind::InvalidArgument | ErrorKind::Mismatch => error.clone(),
            _ => error!(Remote, "rank {} failed during set-up: {error}", self.rank),
        });
        let _ = match &self.role {
            Role::Hub(hub) => hub.send_to_all(&message, None),
            Role::Member { link, .. } => link.send(&message, None),
        };
    }
}

impl Exchange for Session {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, bytes: Vec<u8>, file: Option<OwnedFd>) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
        let mut wait = SetUpWait::new(self.rank, self.patience, &self.watch);
        let (link, hub) = match &mut self.role {
            Role::Hub(hub) => return hub.exchange(bytes, file, wait),
            Role::Member { link, hub } => (link, *hub),
        };
        link.send(&Message::Part(bytes), file.as_ref().map(AsFd::as_fd))?;
        let mut missing = vec![hub];
        loop {
            match wait.receive(link, &missing)? {
                Some((Message::Whole(whole), file)) => return Ok((whole, file)),
                Some((Message::Missing(ranks), _)) => missing = ranks,
                Some((Message::Failed(error), _)) => return Err(error),
                _ => return Err(error!(Remote, "rank {hub} ended during set-up")),
            }
        }
    }
}

/// Reports or ends a wait in set-up that goes on too long.
pub struct SetUpWait {
    rank: usize,
    start: Instant,
    patience: Patience,
    watch: Watch,
}

impl SetUpWait {
    fn new(rank: usize, patience: Patience, watch: &Watch) -> Self {
        Self { rank, start: Instant::now(), patience, watch: watch.clone() }
    }

    /// `missing` are certain not to have sent their part.
    pub fn check(&mut self, missing: &[usize]) -> Result<()> {
        (self.watch)(missing).and_then(|()| self.check_patience(missing))
    }

    fn check_patience(&mut self, missing: &[usize]) -> Result<()> {
        self.patience.check(self.rank, self.start.elapsed(), || match missing {
            [] => "the first rank that came to answer in set-up".to_owned(),
            _ => format!("{} in set-up", name_ranks(missing.iter().copied())),
        })
    }

    fn receive(&mut self, link: &Link, missing: &[usize]) -> Result<Option<(Message, Option<OwnedFd>)>> {
        self.until_readable(link, missing).and_then(|()| link.receive())
    }

    fn until_readable(&mut self, link: &Link, missing: &[usize]) -> Result<()> {
        while !readable([link.as_fd()], TICK)?[0] {
            // What the hub last said may be out of date: a rank that it lacked may since have come, and gone.
            (self.watch)(&[]).and_then(|()| self.check_patience(missing))?;
        }
        Ok(())
    }
}

fn socket_address(id: &UniqueId) -> SocketAddrUnix {
    let name = format!("oxccl-{}", &blake3::Hash::from(id.key("socket")).to_hex()[..32]);
    SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short enough")
}

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .map_err(refused("open a socket"))
}

fn listen(socket: OwnedFd, address: &SocketAddrUnix) -> rustix::io::Result<OwnedFd> {
    net::bind(&socket, address)?;
    net::listen(&socket, 1024)?;
    ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

fn greet(link: Link, id: &UniqueId, (rank, size): (usize, usize), wait: &mut SetUpWait) -> Result<Role> {
    let ended = || error!(Remote, "the first rank that came ended before rank {rank} could join it");
    let ours = Greeting::new(id.key("member"), rank, size);
    link.greet(ours)?;
    wait.until_readable(&link, &[])?;
    let hub = link.receive_greeting(id.key("hub")).ok_or_else(ended)?;
    Greeting::check_versions(&hub, &ours)?;
    match wait.receive(&link, &[])? {
        Some((Message::Welcome, _)) => Ok(Role::Member { link, hub: hub.rank }),
        Some((Message::Failed(error), _)) => Err(error),
        _ => Err(ended()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(id: &UniqueId, rank: usize, size: usize) -> Result<Session> {
        let settings = Settings::parse(|name| (name == "OXCCL_TIMEOUT").then(|| "30".into()))?;
        Session::open(id, rank, size, &settings, Arc::new(|_| Ok(())))
    }

    #[test]
    fn silent_garbled_and_unproven_connections_do_not_disturb_set_up() {
        let id = UniqueId::new().unwrap();
        let mut hub = open(&id, 1, 2).unwrap();
        let [_silent, garbled, unproven] = [(); 3].map(|()| {
            let socket = new_socket().unwrap();
            net::connect(&socket, &socket_address(&id)).unwrap();
            Link(socket)
        });
        rustix::io::write(&garbled, b"GET / HTTP/1.1").unwrap();
        unproven.greet(Greeting::new([0; 32], 0, 2)).unwrap();

        let member = thread::spawn(move || open(&id, 0, 2)?.all_gather(&'a'));
        assert_eq!(hub.all_gather(&'b'), Ok(vec!['a', 'b']));
        assert_eq!(member.join().unwrap(), Ok(vec!['a', 'b']));
        assert!(unproven.receive().unwrap().is_none());
    }

    /// Spelled out, since it is what versions that do not exist yet will send.
    fn greeting_of_version_999(proof: [u8; 32], rank: u8, size: u8) -> Vec<u8> {
        [b"oxccl-hi", &proof[..], &[0xe7, 3, 0, 0, rank, 0, 0, 0, size, 0, 0, 0], b"and more"].concat()
    }

    #[test]
    fn a_member_of_another_version_is_named_to_all() {
        let id = UniqueId::new().unwrap();
        let hub = open(&id, 0, 3).unwrap();
        let stranger = Link(new_socket().unwrap());
        net::connect(&stranger, &socket_address(&id)).unwrap();
        rustix::io::write(&stranger, &greeting_of_version_999(id.key("member"), 2, 3)).unwrap();

        let member = thread::spawn(move || open(&id, 1, 3)?.conduct(|_| Ok(())));
        for error in [hub.conduct(|_| Ok(())).unwrap_err(), member.join().unwrap().unwrap_err()] {
            assert!(error.message().contains("rank 2 speaks wire version 999, but rank 0 speaks"), "{error}");
            assert_eq!(error.kind(), ErrorKind::Mismatch);
        }
        assert_eq!(stranger.receive_greeting(id.key("hub")).map(|hub| hub.rank), Some(0));
    }

    #[test]
    fn a_hub_of_another_version_is_named() {
        let id = UniqueId::new().unwrap();
        let listener = listen(new_socket().unwrap(), &socket_address(&id)).unwrap();
        let member = thread::spawn(move || open(&id, 1, 2).map(drop));
        assert_eq!(readable([listener.as_fd()], Duration::from_secs(30)), Ok(vec![true]));
        let hub = net::accept(&listener).unwrap();
        rustix::io::write(&hub, &greeting_of_version_999(id.key("hub"), 0, 2)).unwrap();
        let error = member.join().unwrap().unwrap_err();
        assert!(error.message().starts_with("ranks have different versions of oxccl: rank 1 speaks"), "{error}");
        assert!(error.message().ends_with("but rank 0 speaks 999"), "{error}");
    }

    #[test]
    fn a_rank_that_ends_or_fails_is_named_to_all() {
        for failure in [None, Some(error!(System, "out of memory"))] {
            let id = UniqueId::new().unwrap();
            let hub = open(&id, 0, 3).unwrap();
            let two_barriers = |mut session: Session| {
                let error = session.barrier().and_then(|()| session.barrier()).unwrap_err();
                session.fail(&error);
                error
            };
            let others = [
                thread::spawn(move || two_barriers(hub)),
                thread::spawn(move || two_barriers(open(&id, 1, 3).unwrap())),
            ];
            let mut culprit = open(&id, 2, 3).unwrap();
            culprit.barrier().unwrap();
            let expected = match &failure {
                Some(error) => (culprit.fail(error), "rank 2 failed during set-up: out of memory").1,
                None => (drop(culprit), "rank 2 ended during set-up").1,
            };
            for other in others {
                assert_eq!(other.join().unwrap(), error!(Remote, "{expected}"));
            }
        }
    }
}
