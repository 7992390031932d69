//! One rank's part in set-up.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use oxccl_core::{Error, ErrorKind, Exchange, Patience, Result, Settings, ensure, error};

use crate::contact::Place;
use crate::door::Seeker;
use crate::greeting::Greeting;
use crate::id::Venue;
use crate::matchmaker::Lease;
use crate::socket::TICK;
use crate::tree::Tree;
use crate::wait::{SET_UP, SetUpWait};
use crate::{Door, UniqueId, Watch};

/// A rank's connection to the others while a communicator is set up or changed.
pub struct Session {
    tree: Tree,
    lease: Option<Lease>,
    patience: Patience,
    watch: Watch,
    purpose: &'static str,
    /// An exchange has failed.
    is_broken: bool,
}

impl Session {
    /// Finds this network namespace's hub or becomes it. The first exchange is what waits for the other ranks.
    pub fn open(id: &UniqueId, rank: usize, size: usize, settings: &Settings, watch: Watch) -> Result<Self> {
        let venue = id.venue();
        ensure!(
            !matches!(venue, Venue::Here { place, .. } if place != Place::here()),
            InvalidUsage,
            "the unique id was made on another host or in another network namespace, by a process that could not \
             listen on the network; with NCCL_DEBUG=INFO that one says why"
        );
        let patience = Patience::new(settings);
        let seeker = Seeker { id: *id, greeting: Greeting::new(rank, size), settings: settings.socket.clone() };
        let lease = Lease::for_made(id);
        let tree = Tree::join(seeker, &mut SetUpWait::new(rank, patience, &watch))?;
        let mut session = Self { tree, lease, patience, watch, purpose: SET_UP, is_broken: false };
        if let (Venue::Address { endpoint, rank_0_listens: true }, 0) = (venue, rank) {
            let lease = Lease::at(&endpoint, id, &settings.socket);
            session.lease = Some(lease.inspect_err(|error| session.fail(error))?);
        }
        Ok(session)
    }

    /// Tells the ranks that wait under `id` why `rank` of `size` will not come, if that takes only a moment.
    pub fn refuse(id: &UniqueId, (rank, size): (usize, usize), settings: &Settings, error: &Error) {
        let deadline = Instant::now() + 4 * TICK;
        let watch = move |_: &[usize]| if Instant::now() < deadline { Ok(()) } else { Err(error!(Timeout, "")) };
        if let Ok(mut session) = Self::open(id, rank, size, settings, Arc::new(watch)) {
            session.fail(error);
        }
    }

    /// The same, with `purpose` as what its warnings and timeouts say that it waits in.
    #[must_use]
    pub fn named(self, purpose: &'static str) -> Self {
        Self { purpose, ..self }
    }

    /// Runs `business`, and succeeds only if it has on every rank; else the others are told why. Some ranks get a
    /// door, to keep for as long as the communicator lasts.
    pub fn conduct<T>(mut self, business: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Option<Door>)> {
        let value = business(&mut self).and_then(|value| self.barrier().map(|()| value));
        // A rank that was missed elsewhere may have said here why it went.
        let value = value.map_err(|error| {
            let is_loss = error.kind() == ErrorKind::Remote && !self.is_broken;
            is_loss.then(|| self.tree.bad_news()).flatten().unwrap_or(error)
        });
        let value = value.inspect_err(|error| self.fail(error))?;
        let (entrance, lease) = (self.tree.into_entrance(), self.lease);
        Ok((value, (entrance.is_some() || lease.is_some()).then_some(Door { entrance, _lease: lease })))
    }

    /// Whether all ranks are in one network namespace, so that files can be passed. It is known after the first
    /// exchange, and the same on every rank.
    pub fn is_local(&self) -> bool {
        self.tree.facts.is_none_or(|facts| facts.is_local)
    }

    /// The id for all that follows the first exchange, the same on every rank. An id that was worked out from an
    /// address or a job's name may be guessed, and may serve several communicators; this one is neither.
    pub fn id(&self) -> UniqueId {
        let id = self.tree.seeker.id;
        self.tree.facts.map_or(id, |facts| id.renewed(&facts.nonce))
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        self.tree.fail(error);
        // Ranks that have yet to come can hear of it only from the matchmaker.
        let has_maker = matches!(self.tree.seeker.id.venue(), Venue::Maker(_));
        if has_maker && self.tree.facts.is_none() && error.kind() != ErrorKind::Aborted {
            std::mem::forget(self.lease.take());
        }
    }
}

impl Exchange for Session {
    fn rank(&self) -> usize {
        self.tree.seeker.greeting.rank
    }

    fn size(&self) -> usize {
        self.tree.seeker.greeting.size
    }

    fn exchange(&mut self, bytes: Vec<u8>, file: Option<OwnedFd>) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
        let wait = SetUpWait::new(self.rank(), self.patience, &self.watch).named(self.purpose);
        self.tree.exchange(bytes, file, wait).inspect_err(|_| self.is_broken = true)
    }
}
