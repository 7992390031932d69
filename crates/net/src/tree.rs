//! One rank's part in an exchange.
//!
//! The ranks form a tree, in the order in which they came. Parts are passed up as they arrive, so nobody has to know
//! how many ranks are below. The rank at the top sees who is missing, and once nobody is, the whole is passed down.

use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_core::{Error, ErrorKind, Result, refused};
use rustix::event::PollFlags;

use crate::children::Children;
use crate::door::{Entrance, Seeker};
use crate::excuse::{Excuses, retract};
use crate::link::{Link, Parcel};
use crate::message::{Facts, Message, Missing, claimed_twice};
use crate::proof::random;
use crate::socket::{TICK, ready};
use crate::uplink::Uplink;
use crate::wait::SetUpWait;

/// A refused claim usually means that some rank will never come. The others wait only this much longer for it.
pub const GRACE_AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// A rank that fails closes its other connections before it tells the tree.
const TIME_FOR_NEWS: Duration = Duration::from_millis(500);

pub struct Tree {
    pub seeker: Seeker,
    /// Known after the first exchange.
    pub facts: Option<Facts>,
    parent: Option<Link>,
    /// A hub's search for the hubs of other network namespaces.
    uplink: Option<Uplink>,
    children: Children,
    excuses: Excuses,
    is_hub: bool,
    round: u64,
}

/// What one exchange has come to.
#[derive(Default)]
struct Round {
    /// Those that have not been passed up.
    parts: BTreeMap<usize, Vec<u8>>,
    file: Option<Arc<OwnedFd>>,
    /// The children that have sent any.
    heard: HashSet<usize>,
    missing: Missing,
    first_refusal: Option<(Instant, Error)>,
}

impl Tree {
    pub fn join(seeker: Seeker, wait: &mut SetUpWait) -> Result<Self> {
        let mut excuses = Excuses::default();
        excuses.retract(retract(&seeker.id, seeker.greeting.rank));
        let (entrance, parent) = seeker.find_place(wait, &mut excuses)?;
        let (children, is_hub) = (Children::new(seeker.greeting.rank, entrance), parent.is_none());
        let uplink = is_hub.then(|| Uplink::new(&seeker)).flatten();
        Ok(Self { seeker, facts: None, parent, uplink, children, excuses, is_hub, round: 0 })
    }

    /// Ranks are admitted during the first exchange.
    pub fn exchange(
        &mut self,
        bytes: Vec<u8>,
        file: Option<OwnedFd>,
        mut wait: SetUpWait,
    ) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
        let mut round = Round {
            parts: [(self.seeker.greeting.rank, bytes)].into(),
            file: file.map(Arc::new),
            missing: Missing::new(self.parent.as_ref().map(|parent| parent.rank).as_slice()),
            ..Round::default()
        };
        let mut next_check = Instant::now() + TICK;
        wait.check(&[], &round.missing, None)?;
        let (parcel, parts, facts) = loop {
            if let Some(whole) = self.pass_on(&mut round)? {
                break whole;
            }
            if Instant::now() >= next_check {
                self.check(&mut round, &mut wait)?;
                next_check = Instant::now() + TICK;
            }
            if let Some(whole) = self.listen(&mut round, next_check)? {
                break whole;
            }
        };
        if self.facts.replace(facts).is_none() {
            self.close_admission(&round.heard, &mut wait)?;
        }
        self.round += 1;
        self.children.forward(&parcel)?;
        self.flush(&mut wait)?;
        drop(round);
        let owned = |file| Arc::try_unwrap(file).or_else(|file: Arc<OwnedFd>| file.try_clone());
        Ok((parts, parcel.file.map(owned).transpose().map_err(refused("copy a descriptor"))?))
    }

    /// Tells whoever can be told. It does not wait for long, and after an abort not at all.
    pub fn fail(&mut self, error: &Error) {
        let blame = self.seeker.blame(error);
        let parcel = Parcel::new(&Message::Failed(blame.clone()), None);
        self.children.tell_of_failure(&parcel);
        if let Some(parent) = &mut self.parent {
            let _ = parent.forward(parcel);
        }
        if let Some(uplink) = self.uplink.take() {
            uplink.report(blame, if error.kind() == ErrorKind::Aborted { Duration::ZERO } else { 10 * TICK });
        }
    }

    /// Takes a link that no dial has made.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn adopt(&mut self, link: Link, as_parent: bool) {
        if as_parent { self.parent = Some(link) } else { self.children.links.push(link) }
    }

    /// Waits a moment for another rank to tell of a failure. A link that ends untold is that of a dead rank.
    pub fn bad_news(&mut self) -> Option<Error> {
        let deadline = Instant::now() + TIME_FOR_NEWS;
        while Instant::now() < deadline {
            for link in self.parent.iter_mut().chain(&mut self.children.links) {
                while let Some(parcel) = link.receive().transpose() {
                    if let Err(error) | Ok(Ok(Message::Failed(error))) = parcel.map(|parcel| parcel.open()) {
                        return Some(error);
                    }
                }
            }
            ready(self.parent.iter().chain(&self.children.links).map(Link::event), TICK).ok()?;
        }
        None
    }

    pub fn into_entrance(self) -> Option<Entrance> {
        self.children.near
    }

    /// Passes the parts up. At the top, gives the whole once they are all there.
    fn pass_on(&mut self, round: &mut Round) -> Result<Option<Whole>> {
        if let Some(parent) = &mut self.parent {
            if let Some((_, refusal)) = round.first_refusal.take() {
                parent.send(&Message::Refused(refusal))?;
            }
            self.excuses.take().try_for_each(|message| parent.send(&message))?;
            if !round.parts.is_empty() {
                let parts = mem::take(&mut round.parts).into_iter().collect();
                parent.forward(Parcel::new(&Message::Parts { round: self.round, parts }, round.file.take()))?;
            }
        } else if round.parts.len() == self.seeker.greeting.size {
            let is_local = self.children.links.iter().all(|link| link.is_local() || !round.heard.contains(&link.rank));
            let facts = self.facts.map_or_else(|| random().map(|nonce| Facts { is_local, nonce }), Ok)?;
            let whole = Message::Whole { parts: mem::take(&mut round.parts).into_values().collect(), facts };
            let parcel = Parcel::new(&whole, round.file.take());
            let Message::Whole { parts, .. } = whole else { unreachable!("it was just made") };
            return Ok(Some((parcel, parts, facts)));
        }
        Ok(None)
    }

    fn check(&mut self, round: &mut Round, wait: &mut SetUpWait) -> Result<()> {
        self.parent.iter().chain(&self.children.links).try_for_each(Link::check_silence)?;
        if let Some(parent) = &self.parent {
            // This rank has done its part, so that is stuck above it.
            let is_unheard = round.missing.names(self.seeker.greeting.rank);
            return wait.check(
                &[],
                &if is_unheard { Missing::new(&[parent.rank]) } else { round.missing.clone() },
                None,
            );
        }
        let absent: Vec<_> = (0..self.seeker.greeting.size).filter(|rank| !round.parts.contains_key(rank)).collect();
        let missing = Missing::new(&absent);
        if missing != round.missing {
            self.children.forward(&Parcel::new(&Message::Missing(missing.clone()), None))?;
            round.missing = missing;
        }
        if let Some((_, refusal)) = round.first_refusal.as_ref().filter(|it| it.0.elapsed() >= GRACE_AFTER_REFUSAL) {
            return Err(Error::new(refusal.kind(), format!("{refusal}, and {} did not come", round.missing)));
        }
        if self.facts.is_none() {
            self.excuses.judge(&absent, self.seeker.greeting.size)?;
        }
        wait.check(&absent, &round.missing, self.uplink.as_ref().and_then(Uplink::trouble))
    }

    /// Waits for news, until `deadline` at most, and deals with it. Gives the whole if it has come down.
    fn listen(&mut self, round: &mut Round, deadline: Instant) -> Result<Option<Whole>> {
        let links = self.children.links.iter().chain(&self.parent).map(Link::event);
        let events = links.chain(self.children.events()).chain(self.uplink.iter().flat_map(Uplink::events));
        let deadline = self.uplink.as_ref().and_then(Uplink::alarm).map_or(deadline, |alarm| alarm.min(deadline));
        let has_news = ready(events, deadline.saturating_duration_since(Instant::now()))?;

        // The parent first: if set-up has failed elsewhere, it knows why.
        if let Some(whole) = self.hear_parent(round)? {
            return Ok(Some(whole));
        }
        let (from_children, from_others) = has_news.split_at(self.children.links.len());
        for child in (0..from_children.len()).filter(|&child| from_children[child]) {
            self.hear_child(child, round)?;
        }
        if from_others.contains(&true) {
            for refusal in self.children.admit(&mut self.excuses)? {
                round.first_refusal.get_or_insert((Instant::now(), refusal));
            }
        }
        if let Some(uplink) = &mut self.uplink
            && let Some(parent) = uplink.advance(&mut self.children.far, &mut self.excuses)?
        {
            (self.parent, self.uplink) = (Some(parent), None);
        }
        Ok(None)
    }

    fn hear_parent(&mut self, round: &mut Round) -> Result<Option<Whole>> {
        let Some(parent) = &mut self.parent else { return Ok(None) };
        while let Some(parcel) = parent.receive()? {
            match parcel.open() {
                Ok(Message::Welcome) => {}
                Ok(Message::Missing(missing)) => self.children.forward(&parcel).map(|()| round.missing = missing)?,
                Ok(Message::Whole { parts, facts }) if parts.len() == self.seeker.greeting.size => {
                    return Ok(Some((parcel, parts, facts)));
                }
                Ok(Message::Failed(error)) => return Err(error),
                _ => return Err(parent.garbled()),
            }
        }
        Ok(None)
    }

    fn hear_child(&mut self, child: usize, round: &mut Round) -> Result<()> {
        let link = &mut self.children.links[child];
        while let Some(parcel) = link.receive()? {
            match parcel.open() {
                Ok(Message::Parts { round: number, parts }) => {
                    round.heard.insert(link.rank);
                    round.file = round.file.take().or(parcel.file);
                    for (rank, bytes) in parts {
                        if rank >= self.seeker.greeting.size {
                            return Err(link.garbled());
                        }
                        // An exchange that has ended had a part from this rank already.
                        if number != self.round || round.parts.insert(rank, bytes).is_some() {
                            return Err(claimed_twice(rank));
                        }
                    }
                }
                Ok(Message::Excused(excuse)) => self.excuses.hear(excuse),
                Ok(Message::Retracted(tokens)) => self.excuses.retract(tokens),
                Ok(Message::Refused(_)) if self.facts.is_some() => {}
                Ok(Message::Refused(refusal)) => _ = round.first_refusal.get_or_insert((Instant::now(), refusal)),
                Ok(Message::Failed(error)) => return Err(error),
                _ => return Err(link.garbled()),
            }
        }
        Ok(())
    }

    /// It comes before the first whole is passed down, so that no rank is through with set-up before it is done.
    fn close_admission(&mut self, heard: &HashSet<usize>, wait: &mut SetUpWait) -> Result<()> {
        self.children.complete(heard)?;
        if !self.is_hub || self.seeker.id.is_reusable() {
            self.children.near = None;
        }
        self.uplink.take().map_or(Ok(()), |uplink| uplink.finish(wait))
    }

    fn flush(&mut self, wait: &mut SetUpWait) -> Result<()> {
        loop {
            self.children.links.iter_mut().try_for_each(Link::flush)?;
            let slow = || self.children.links.iter().filter(|link| !link.is_flushed());
            let ranks: Vec<_> = slow().map(|link| link.rank).collect();
            if ranks.is_empty() {
                return Ok(());
            }
            slow().try_for_each(Link::check_silence)?;
            wait.check(&[], &Missing::new(&ranks), None)?;
            ready(slow().map(|link| (link.event().0, PollFlags::OUT)), TICK)?;
        }
    }
}

/// Every rank's part, as it travels and as it is returned.
type Whole = (Parcel, Vec<Vec<u8>>, Facts);
