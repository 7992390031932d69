//! The side of set-up that listens: it admits ranks and relays their exchanges.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use oxccl_core::{Error, Result, error, name_ranks, refused};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::UniqueId;
use crate::greeting::Greeting;
use crate::link::{Link, Message, readable};
use crate::session::{SetUpWait, TICK};

/// A refused claim usually means that some rank will never come. The others wait only this much longer for it.
const GRACE_AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// Connections that have not said who they are. Beyond this many, the oldest is dropped.
const MAX_STRANGERS: usize = 128;

/// The listening socket. It outlives set-up, so that a late claim on a rank is refused and does not wait for ever.
#[derive(Debug)]
pub struct Door {
    listener: OwnedFd,
    strangers: VecDeque<Link>,
    member_proof: [u8; 32],
    greeting: Greeting,
}

/// A holder of the id asks for a rank, and has been greeted in return.
struct Claim {
    link: Link,
    greeting: Greeting,
}

impl Door {
    /// Refuses whoever has come since set-up ended. It does not block.
    pub fn turn_away_latecomers(&mut self) {
        for Claim { link, greeting: Greeting { rank, .. } } in self.claims().unwrap_or_default() {
            let error = error!(InvalidArgument, "rank {rank} is claimed twice: this unique id has already been used");
            let _ = link.send(&Message::Failed(error), None);
        }
    }

    /// The claims that have come in. Connections that cannot prove the id are dropped.
    fn claims(&mut self) -> Result<Vec<Claim>> {
        for _ in 0..MAX_STRANGERS / 2 {
            match accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(socket) => self.strangers.push_back(Link(socket)),
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(cause) => return Err(refused("accept a rank's connection")(cause)),
            }
        }
        let mut claims = Vec::new();
        let has_spoken = readable(self.strangers.iter().map(Link::as_fd), Duration::ZERO)?;
        for (link, has_spoken) in std::mem::take(&mut self.strangers).into_iter().zip(has_spoken) {
            if !has_spoken {
                self.strangers.push_back(link);
            } else if let Some(greeting) = link.receive_greeting(self.member_proof) {
                link.greet(self.greeting)?;
                claims.push(Claim { link, greeting });
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(MAX_STRANGERS));
        Ok(claims)
    }
}

#[derive(Debug)]
pub struct Hub {
    door: Door,
    rank: usize,
    /// By rank. Ours stays empty, and the others until their rank comes.
    links: Vec<Option<Link>>,
    first_refusal: Option<(Instant, Error)>,
}

impl Hub {
    pub fn new(listener: OwnedFd, id: &UniqueId, rank: usize, size: usize) -> Self {
        let greeting = Greeting::new(id.key("hub"), rank, size);
        let door = Door { listener, strangers: VecDeque::new(), member_proof: id.key("member"), greeting };
        Self { door, rank, links: (0..size).map(|_| None).collect(), first_refusal: None }
    }

    /// Collects every rank's part and sends the whole to all. Ranks are admitted during the first exchange.
    pub fn exchange(
        &mut self,
        bytes: Vec<u8>,
        mut file: Option<OwnedFd>,
        mut wait: SetUpWait,
    ) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
        let mut parts = vec![None; self.links.len()];
        parts[self.rank] = Some(bytes);
        let (start, mut announced) = (Instant::now(), Vec::new());
        loop {
            let missing: Vec<_> = (0..parts.len()).filter(|&rank| parts[rank].is_none()).collect();
            if missing.is_empty() {
                break;
            }
            if start.elapsed() >= TICK && missing != announced {
                announced.clone_from(&missing);
                self.send_to_all(&Message::Missing(missing.clone()), None)?;
            }
            self.check_grace()?;
            wait.check(&missing)?;
            for rank in self.listen()? {
                match self.links[rank].as_ref().expect("only admitted ranks speak").receive()? {
                    Some((Message::Part(bytes), offered)) => (parts[rank], file) = (Some(bytes), file.or(offered)),
                    Some((Message::Failed(error), _)) => return Err(error),
                    _ => return Err(error!(Remote, "rank {rank} ended during set-up")),
                }
            }
        }
        let whole: Vec<_> = parts.into_iter().flatten().collect();
        self.send_to_all(&Message::Whole(whole.clone()), file.as_ref())?;
        Ok((whole, file))
    }

    pub fn send_to_all(&self, message: &Message, file: Option<&OwnedFd>) -> Result<()> {
        self.links.iter().flatten().try_for_each(|link| link.send(message, file.map(AsFd::as_fd)))
    }

    pub fn into_door(self) -> Door {
        self.door
    }

    /// Waits a tick at most, deals with newcomers, and returns the ranks that have something to say.
    fn listen(&mut self) -> Result<Vec<usize>> {
        let members = || self.links.iter().enumerate().filter_map(|(rank, link)| Some((rank, link.as_ref()?)));
        let door = self.door.strangers.iter().map(Link::as_fd).chain([self.door.listener.as_fd()]);
        let ready = readable(members().map(|(_, link)| link.as_fd()).chain(door), TICK)?;
        let speakers = members().zip(&ready).filter_map(|((rank, _), ready)| ready.then_some(rank)).collect();
        if ready[members().count()..].contains(&true) {
            for claim in self.door.claims()? {
                self.admit(claim)?;
            }
        }
        Ok(speakers)
    }

    fn admit(&mut self, Claim { link, greeting }: Claim) -> Result<()> {
        let Greeting { rank, size, .. } = greeting;
        let refusal = if let Err(error) = Greeting::check_versions(&self.door.greeting, &greeting) {
            error
        } else if size != self.links.len() {
            let (hub, ours) = (self.rank, self.links.len());
            error!(InvalidArgument, "ranks disagree on nranks: rank {rank} passed {size}, but rank {hub} passed {ours}")
        } else if rank == self.rank || self.links[rank].is_some() {
            error!(InvalidArgument, "rank {rank} is claimed twice")
        } else {
            link.send(&Message::Welcome, None)?;
            self.links[rank] = Some(link);
            return Ok(());
        };
        link.send(&Message::Failed(refusal.clone()), None)?;
        self.first_refusal.get_or_insert((Instant::now(), refusal));
        Ok(())
    }

    fn check_grace(&self) -> Result<()> {
        let Some((when, refusal)) = &self.first_refusal else { return Ok(()) };
        let absent = name_ranks((0..self.links.len()).filter(|&rank| rank != self.rank && self.links[rank].is_none()));
        if when.elapsed() < GRACE_AFTER_REFUSAL || absent.is_empty() {
            return Ok(());
        }
        Err(Error::new(refusal.kind(), format!("{refusal}, and {absent} did not come")))
    }
}
