//! The ranks below one rank in the tree of set-up, and how they are admitted.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};

use oxccl_core::{Error, Result};
use rustix::event::PollFlags;

use crate::door::{Claim, Entrance};
use crate::excuse::Excuses;
use crate::link::{Link, Parcel};
use crate::message::{Message, Neighbour, claimed_late, claimed_twice};

/// The most children that a rank gets by referral, in its own network namespace and again from others.
pub const FAN_OUT: usize = 16;

/// In a tree that is filled level by level, who is above the `index`-th to come. The first has nobody.
pub fn parent_of(index: usize) -> Option<usize> {
    Some(index.checked_sub(1)? / FAN_OUT)
}

#[derive(Debug)]
pub struct Children {
    pub links: Vec<Link>,
    /// For ranks of this network namespace.
    pub near: Option<Entrance>,
    /// For the hubs of others.
    pub far: Option<Entrance>,
    /// Ranks that were referred, until they have found their parent. If one ends meanwhile, nobody else would see it.
    referred: Vec<Link>,
    /// The neighbours that take children, in the order in which they came. This rank came before them all.
    neighbours: Vec<Neighbour>,
    claimed: HashSet<usize>,
    is_complete: bool,
}

impl Children {
    pub fn new(rank: usize, near: Option<Entrance>) -> Self {
        let (links, referred, neighbours) = Default::default();
        Self { links, near, far: None, referred, neighbours, claimed: [rank].into(), is_complete: false }
    }

    /// What to poll for, besides the links.
    pub fn events(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let entrances = self.near.iter().filter(|_| self.has_room()).chain(&self.far);
        entrances.map(|it| (it.port.as_fd(), PollFlags::IN)).chain(self.referred.iter().map(Link::event))
    }

    /// Deals with newcomers, and returns why any were refused.
    pub fn admit(&mut self, excuses: &mut Excuses) -> Result<Vec<Error>> {
        for mut link in std::mem::take(&mut self.referred) {
            match link.receive_as()? {
                None => self.referred.push(link),
                Some(Message::Settled) => {}
                Some(Message::Failed(error)) => return Err(error),
                Some(_) => return Err(link.garbled()),
            }
        }
        let (mut claims, has_room) = (Vec::new(), self.has_room());
        for entrance in self.near.iter_mut().filter(|_| has_room).chain(&mut self.far) {
            claims.extend(entrance.claims(excuses)?);
        }
        claims.into_iter().filter_map(|claim| self.answer(claim).transpose()).collect()
    }

    /// All ranks have come. A child that was not `heard` from by now has the rank of another.
    pub fn complete(&mut self, heard: &HashSet<usize>) -> Result<()> {
        (self.is_complete, self.far) = (true, None);
        self.near.iter_mut().for_each(|entrance| entrance.nameplate = None);
        (self.referred, self.neighbours, self.claimed) = Default::default();
        let mut surplus = self.links.extract_if(.., |link| !heard.contains(&link.rank));
        surplus.try_for_each(|mut link| link.send(&Message::Failed(claimed_late(link.rank))))
    }

    pub fn forward(&mut self, parcel: &Parcel) -> Result<()> {
        self.links.iter_mut().try_for_each(|link| link.forward(parcel.clone()))
    }

    /// Tells those too who have yet to become children.
    pub fn tell_of_failure(&mut self, parcel: &Parcel) {
        for link in self.links.iter_mut().chain(&mut self.referred) {
            let _ = link.forward(parcel.clone());
        }
    }

    fn has_room(&self) -> bool {
        self.referred.len() < FAN_OUT
    }

    fn answer(&mut self, Claim { mut link, objection, name }: Claim) -> Result<Option<Error>> {
        let rank = link.rank;
        if self.is_complete {
            return link.send(&Message::Failed(claimed_late(rank))).map(|()| None);
        }
        if let Some(refusal) = objection.or_else(|| (!self.claimed.insert(rank)).then(|| claimed_twice(rank))) {
            return link.send(&Message::Failed(refusal.clone())).map(|()| Some(refusal));
        }
        self.neighbours.extend(name.map(|name| Neighbour { rank, name }));
        match name.and_then(|_| parent_of(self.neighbours.len())?.checked_sub(1)) {
            None => link.send(&Message::Welcome).map(|()| self.links.push(link))?,
            Some(parent) => {
                link.send(&Message::Referred(self.neighbours[parent])).map(|()| self.referred.push(link))?
            }
        }
        Ok(None)
    }
}
