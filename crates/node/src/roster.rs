//! Which ranks are still there, and why the others are not.

use std::collections::HashSet;
use std::sync::Arc;

use oxccl_core::{Error, Exchange, Health, Result, Settings, error, name_ranks, quote_failure, usable_cores};
use oxccl_watch::Lookout;

use crate::letterbox::Letterboxes;
use crate::seat::{ABORTED, DEAD, LEFT, PRESENT, REVOKED, Seat};
use crate::{Lifeline, RankSet, SharedMemory};

/// One rank's view of its communicator's health.
#[derive(Debug)]
pub struct Roster {
    seats: Arc<SharedMemory>,
    rank: usize,
    size: usize,
    peers: RankSet,
    /// Each rank's number in the communicator.
    members: Vec<usize>,
    crowded: bool,
    settings: Settings,
    health: Arc<Health>,
    lookout: Arc<Lookout>,
}

impl Roster {
    /// Takes this rank's seat. Peers count it as present for as long as the [`Lifeline`] lives.
    pub fn open(
        exchange: &mut impl Exchange,
        settings: &Settings,
        lookout: Arc<Lookout>,
    ) -> Result<(Arc<Self>, Lifeline)> {
        let members = (0..exchange.size()).collect();
        Self::open_among(exchange, members, settings, lookout)
    }

    /// As [`Self::open`], for a part of a communicator: the ranks of `exchange` are its `members`, in ascending order.
    pub fn open_among(
        exchange: &mut impl Exchange,
        members: Vec<usize>,
        settings: &Settings,
        lookout: Arc<Lookout>,
    ) -> Result<(Arc<Self>, Lifeline)> {
        let (rank, size) = (exchange.rank(), exchange.size());
        // Launchers often bind each rank to its own core, so only the union says whether there are enough.
        let cores: HashSet<usize> = exchange.all_gather(&usable_cores())?.into_iter().flatten().collect();
        let roster = Arc::new(Self {
            seats: SharedMemory::open(exchange, size * size_of::<Seat>() + Letterboxes::bytes(size))?.into(),
            rank,
            size,
            peers: (0..size).filter(|&peer| peer != rank).collect(),
            members,
            crowded: cores.len() < size,
            settings: settings.clone(),
            health: lookout.health.clone(),
            lookout,
        });
        roster.lookout.use_post(Letterboxes::new(roster.seats.clone(), rank, roster.members.clone()));
        let seats = roster.seats.clone();
        // SAFETY: the mapping has a seat for this rank.
        roster.health.on_failure(move |error| unsafe { Seat::of(&seats, rank) }.post_failure(error));
        let lifeline = Lifeline::start(roster.clone())?;
        exchange.barrier()?;
        Ok((roster, lifeline))
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Every other rank.
    #[inline]
    pub fn peers(&self) -> RankSet {
        self.peers
    }

    /// The number that `rank` has in the communicator, by which callers and messages know it.
    #[inline]
    pub fn number_of(&self, rank: usize) -> usize {
        self.members[rank]
    }

    /// This rank's number in the communicator.
    #[inline]
    pub fn number(&self) -> usize {
        self.number_of(self.rank)
    }

    /// The rank that has `number` in the communicator, if it is one of these.
    #[inline]
    pub fn find(&self, number: usize) -> Option<usize> {
        self.members.binary_search(&number).ok()
    }

    /// "rank 1, rank 4", for messages.
    pub fn name(&self, ranks: RankSet) -> String {
        name_ranks(ranks.map(|rank| self.number_of(rank)))
    }

    /// Whether there are more ranks than cores. All ranks give the same answer.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    /// What follows this rank's calls and waits.
    #[inline]
    pub fn lookout(&self) -> &Arc<Lookout> {
        &self.lookout
    }

    /// The settings that the communicator was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The communicator's first failure, if it has had one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Fails the communicator for good, and tells the peers. Returns the first cause, which may be an earlier one.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.health.fail(error)
    }

    /// Whether the calls that are under way have been given up.
    pub fn is_aborted(&self) -> bool {
        self.health.is_aborted()
    }

    /// Whether `peer` will send nothing more. All that it sent before is visible once this returns true.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.seat(peer).state() != PRESENT
    }

    /// Whether `peer` has gone by destroying its communicator.
    pub fn has_left(&self, peer: usize) -> bool {
        self.seat(peer).state() == LEFT
    }

    /// The peers that are known to be gone. Unlike [`Self::is_gone`] it writes nothing, and may miss a death.
    pub fn departed(&self) -> RankSet {
        self.peers.such_that(|peer| self.seat(peer).is_known_gone())
    }

    /// The error for a `call` that cannot finish without the ranks in `gone`.
    #[cold]
    pub fn loss(&self, gone: RankSet, call: &str) -> Error {
        // A rank that died or aborted is the likelier cause than one that then failed, so it is the one to name.
        let peer = gone.max_by_key(|&peer| self.seat(peer).state()).expect("some rank is gone");
        let seat = self.seat(peer);
        let fate = match seat.state() {
            DEAD => HAS_DIED.to_owned(),
            ABORTED => "which aborted its communicator".to_owned(),
            LEFT => HAS_LEFT.to_owned(),
            REVOKED => "which revoked its communicator".to_owned(),
            _ => quote_failure(&seat.cause()),
        };
        error!(Remote, "{call} on rank {} needs rank {}, {fate}", self.number(), self.number_of(peer))
    }

    /// Why `peer` no longer has its communicator, if so. Unlike [`Self::is_gone`], it looks past a failure.
    pub fn end_of(&self, peer: usize) -> Option<&'static str> {
        match self.seat(peer).end() {
            PRESENT => None,
            LEFT => Some(HAS_LEFT),
            _ => Some(HAS_DIED),
        }
    }

    /// Replaces the few bytes that this rank shows its peers. One thread at a time may call it.
    pub fn post_notice(&self, notice: &[u8]) {
        self.seat(self.rank).notice.post(notice);
    }

    /// What `peer` has posted last.
    pub fn notice_of(&self, peer: usize) -> Vec<u8> {
        self.seat(peer).notice.read()
    }

    pub(crate) fn seat(&self, rank: usize) -> &Seat {
        assert!(rank < self.size);
        // SAFETY: the mapping holds `size` seats.
        unsafe { Seat::of(&self.seats, rank) }
    }
}

const HAS_DIED: &str = "whose process has ended";
const HAS_LEFT: &str = "which has destroyed its communicator";
