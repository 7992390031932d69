//! The calls that change a communicator. For each, the ranks meet: on one host as they did in set-up, and else over
//! their links.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_cluster::{Cluster, Route};
use oxccl_core::settings::Terms;
use oxccl_core::{Error, ErrorKind, Exchange, MemoryStats, Result, ensure, error};
use oxccl_net::{Session, UniqueId, Watch};
use oxccl_node::RankSet;

use crate::communicator::Company;
use crate::join::fit_one_engine;
use crate::{Communicator, Config};

/// Where ranks meet.
pub enum Forum<'a> {
    Session(&'a mut Session),
    Links(&'a Cluster),
}

impl Communicator {
    /// Divides the ranks into new communicators, one for each `color`, and waits until this rank's is ready.
    ///
    /// Every rank calls it; one with no colour gets no communicator. New ranks are ordered by `key`, and then by their
    /// rank here. They keep their device, and without a `config` they keep this communicator's.
    pub fn split(&self, color: Option<u32>, key: i64, config: Option<&Config>) -> Result<Option<Self>> {
        self.check()?;
        let config = config.unwrap_or(&self.config).clone().device(self.device());
        if self.size() == 1 {
            return color.map(|_| Self::join(&UniqueId::local()?, 0, 1, &config)).transpose();
        }
        let terms = config.settings().map(|settings| settings.terms);
        let divide = |forum: &mut Forum, id: &UniqueId| {
            let choices = forum.all_gather(&(color, key, terms.clone()))?;
            let mut members =
                Vec::from_iter((0..self.size()).filter(|&rank| color.is_some() && choices[rank].0 == color));
            // All of the colour come to the same verdict, and the other ranks go on without them.
            let verdict = check_terms(members.iter().map(|&member| (member, &choices[member].2)));
            members.retain(|_| verdict.is_ok());
            members.sort_by_key(|&rank| choices[rank].1);
            let id = id.derive("colour", color.unwrap_or(0).into());
            let child =
                if let Forum::Links(links) = forum { self.split_links(links, &id, &members, &config)? } else { None };
            Ok(verdict.map(|()| (id, members, child)))
        };
        let (id, members, child) =
            self.meet("split", &config, divide)?.map_err(|error| terms.err().unwrap_or(error))?;
        let Some(rank) = members.iter().position(|&member| member == self.rank()).filter(|_| child.is_none()) else {
            return Ok(child);
        };
        let (size, parent) = (members.len(), self.watch("split", &config)?);
        let old = members.clone();
        let watch = move |missing: &[usize]| parent(&missing.iter().map(|&new| old[new]).collect::<Vec<_>>());
        let child = Self::join_watched(&id.localized(), rank, size, &config, Arc::new(watch));
        child.map(Some).map_err(|error| self.check().err().unwrap_or_else(|| among(error, &members)))
    }

    /// Makes the child of `members`, unless they are none or can meet on their own. Every rank calls it.
    fn split_links(
        &self,
        mut links: &Cluster,
        id: &UniqueId,
        members: &[usize],
        config: &Config,
    ) -> Result<Option<Self>> {
        let directory = links.directory();
        let seats = Vec::from_iter(members.iter().map(|&member| directory.seat(member)));
        let are_near = members.iter().all(|&member| directory.route(self.rank(), member) == Route::Shared);
        let place = members.iter().position(|&member| member == self.rank());
        let place = place.filter(|_| members.len() > 1 && !(are_near && fit_one_engine(&seats)));
        let make = |rank| Ok(Self::new(*id, (rank, members.len()), self.device(), config, config.settings()?));
        let child = place.map(make).transpose()?;
        let candidate = child.as_ref().map(|child| child.candidate(&seats)).transpose()?;
        let cards = links.all_gather(&candidate.as_ref().map(|candidate| candidate.card().clone()))?;
        let connect = |(mut child, candidate): (Self, _)| {
            let cards = members.iter().map(|&member| cards[member].clone()).collect::<Option<_>>();
            let cards = cards.ok_or_else(|| error!(Internal, "ranks disagree on whether they need links"))?;
            child.peers = child.connect_cluster(candidate, cards, self.watch("split", config)?)?.into();
            Ok(child)
        };
        let child: Result<_> = child.zip(candidate).map(connect).transpose();
        // A new link says only that its other end has gone. The old ones say why, once all have tried theirs.
        if child.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Remote) {
            links.barrier()?;
        }
        let child = child.and_then(|child| child.iter().try_for_each(Self::check).map(|()| child));
        if child.as_ref().is_err_and(|error| error.kind() == ErrorKind::Remote) {
            links.barrier()?;
        }
        child.map_err(|error| self.check().err().unwrap_or_else(|| among(error, members)))
    }

    /// Gives most of the communicator's memory back, once every rank has called this and its queued calls are done.
    ///
    /// Until [`Self::resume`], calls are refused and no graph may be replayed. Graphs, windows and small sends that
    /// wait for their receives all outlast it.
    pub fn suspend(&self) -> Result<()> {
        self.flush()?;
        ensure!(!self.is_suspended.load(Ordering::Relaxed), InvalidUsage, "the communicator is already suspended");
        if self.peers.get().is_some() {
            self.engine()?.await_relayed_replays()?;
            self.meet("suspend", &self.config, |_, _| self.engine()?.suspend())?;
        }
        self.is_suspended.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Undoes [`Self::suspend`]. Every rank calls it.
    pub fn resume(&self) -> Result<()> {
        self.check()?;
        ensure!(self.is_suspended.load(Ordering::Relaxed), InvalidUsage, "the communicator is not suspended");
        if self.peers.get().is_some() {
            self.meet("resume", &self.config, |forum, _| self.engine()?.resume(forum))?;
        }
        self.is_suspended.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// The memory that this rank holds on its device.
    pub fn memory(&self) -> Result<MemoryStats> {
        self.check()?;
        let mut stats = if self.peers.get().is_some() { self.engine()?.memory() } else { MemoryStats::default() };
        stats.is_suspended = self.is_suspended.load(Ordering::Relaxed);
        Ok(stats)
    }

    /// Runs `business` once every rank has come for the same `purpose`, and returns once all have succeeded. It gets
    /// an id that is this meeting's alone. An error fails the communicator.
    pub(crate) fn meet<T>(
        &self,
        purpose: &'static str,
        config: &Config,
        business: impl FnOnce(&mut Forum, &UniqueId) -> Result<T>,
    ) -> Result<T> {
        let (company, watch) = (&self.peers()?.company, self.watch(purpose, config)?);
        let id = self.id.derive("meeting", self.meetings.fetch_add(1, Ordering::Relaxed));
        // A lone rank's id was never checked, and may be another host's or in use by other lone ranks.
        let id = if self.size() == 1 { UniqueId::local()? } else { id.localized() };
        let attend = |forum: &mut Forum| {
            let purposes = forum.all_gather(&purpose.to_owned())?;
            if let Some(rank) = purposes.iter().position(|other| *other != purposes[0]) {
                let (ours, theirs) = (&purposes[0], &purposes[rank]);
                return Err(error!(Mismatch, "ranks disagree: rank 0 called {ours}, but rank {rank} called {theirs}"));
            }
            business(forum, &id)
        };
        // A cluster's exchanges take their turns after the queued calls.
        if self.cluster().is_some() {
            self.flush().map_err(|error| self.health.fail(error))?;
        }
        let outcome = self.noting_meeting(purpose, || match company {
            Company::Host(roster) => {
                let (watch, _stall) = self.observed(purpose, watch)?;
                let session = Session::open(&id, self.rank(), self.size(), roster.settings(), watch)?;
                session.named(purpose).conduct(|session| attend(&mut Forum::Session(session))).map(|(value, _)| value)
            }
            Company::Cluster(cluster) => cluster.meet(purpose, watch, |mut links| {
                attend(&mut Forum::Links(links)).and_then(|it| links.barrier().map(|()| it))
            }),
        });
        outcome.map_err(|error| self.health.fail(error))
    }

    /// Ends a wait for ranks that will never come.
    pub(crate) fn watch(&self, purpose: &'static str, config: &Config) -> Result<Watch> {
        let (company, abort_flag) = (self.peers()?.company.clone(), config.watch(self.rank()));
        let (health, origin) = (self.health.clone(), self.standing.origin.get().cloned());
        Ok(Arc::new(move |missing| {
            health.check().and_then(|()| abort_flag(missing))?;
            origin.iter().try_for_each(|origin| origin(missing))?;
            match &company {
                Company::Host(roster) => {
                    let gone: RankSet = missing.iter().copied().filter(|&rank| roster.is_gone(rank)).collect();
                    if gone.is_empty() { Ok(()) } else { Err(roster.loss(gone, purpose)) }
                }
                Company::Cluster(cluster) => cluster.check_presence(missing, purpose),
            }
        }))
    }
}

/// For an error from the set-up of a child, which knows the `members` by their new numbers.
pub(crate) fn among(error: Error, members: &[usize]) -> Error {
    const MOST_LISTED: usize = 64;
    let is_the_parents = error.message().contains("split on rank") || !error.message().contains("rank ");
    if is_the_parents || error.kind() == ErrorKind::Aborted {
        return error;
    }
    let listed = format!(", whose ranks are {members:?} of the old one");
    let listed = if members.len() <= MOST_LISTED { &listed } else { "" };
    Error::new(error.kind(), format!("{error} (in the new communicator{listed})"))
}

/// Whether these ranks' settings are good, and alike where they must be.
fn check_terms<'a>(ranks: impl Iterator<Item = (usize, &'a Result<Terms>)>) -> Result<()> {
    let good = ranks.map(|(rank, terms)| match terms {
        Ok(terms) => Ok((rank, terms)),
        Err(cause) => Err(error!(Remote, "rank {rank} failed during split: {cause}")),
    });
    Terms::compare(good.collect::<Result<Vec<_>>>()?)
}

impl Exchange for Forum<'_> {
    fn rank(&self) -> usize {
        match self {
            Self::Session(session) => session.rank(),
            Self::Links(links) => links.rank(),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Session(session) => session.size(),
            Self::Links(links) => links.size(),
        }
    }

    fn exchange(&mut self, bytes: Vec<u8>, file: Option<OwnedFd>) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
        match self {
            Self::Session(session) => session.exchange(bytes, file),
            Self::Links(links) => links.exchange(bytes, file),
        }
    }
}
