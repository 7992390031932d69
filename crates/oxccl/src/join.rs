//! The ways to get a communicator.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use oxccl_cluster::{Candidate, Card, MAX_RANKS, Seat};
use oxccl_core::settings::Terms;
use oxccl_core::{Error, ErrorKind, Exchange, MAX_LOCAL_RANKS, Result, ensure, error};
use oxccl_net::{Session, UniqueId, Watch};
use oxccl_node::{Lifeline, Roster};

use crate::communicator::{Company, Peers};
use crate::engine::Engine;
use crate::{Communicator, Config, Device};

impl Communicator {
    /// Becomes `rank` of the `size` ranks that hold `id`, and waits until all have come.
    /// Unless `config` has a device, it is [`Device::current`].
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        Self::join_watched(id, rank, size, config, config.watch(rank))
    }

    /// Tells the ranks of `id` that this one will not join them, because of `error`. It may still try again.
    #[doc(hidden)]
    pub fn excuse(id: &UniqueId, (rank, size): (usize, usize), error: &Error) {
        oxccl_net::excuse(id, (rank, size), error, &Config::new().watch(rank));
    }

    pub(crate) fn join_watched(id: &UniqueId, rank: usize, size: usize, config: &Config, watch: Watch) -> Result<Self> {
        Self::join_in_stages(id, (rank, size), config, watch, &AtomicBool::new(false))
    }

    /// Sets `have_met` after the first exchange. No rank can be through with set-up before every rank has set it.
    pub(crate) fn join_in_stages(
        id: &UniqueId,
        (rank, size): (usize, usize),
        config: &Config,
        watch: Watch,
        have_met: &AtomicBool,
    ) -> Result<Self> {
        let excuse = |error: &Error| oxccl_net::excuse(id, (rank, size), error, &watch);
        let prepare = || {
            check_size(size)?;
            ensure!(rank < size, InvalidArgument, "rank {rank} is out of range for {size} ranks");
            Ok((config.settings()?, config.device.map_or_else(Device::current, Ok)?))
        };
        let (settings, device) = prepare().inspect_err(excuse)?;
        let mut comm = Self::new(*id, (rank, size), device, config, settings.clone());
        if size > 1 {
            let (observed, _stall) = comm.observed("set-up", watch.clone()).inspect_err(excuse)?;
            let observed = comm.minding_refusals(observed);
            let business = |session: &mut Session| {
                let seats = comm.introduce(session).inspect(|_| have_met.store(true, Ordering::Relaxed))?;
                comm.connect(session, &seats, watch.clone())
            };
            let outcome = Session::open(id, rank, size, &settings, observed).and_then(|it| it.conduct(business));
            // What the system refused may have kept this rank from reaching any other.
            let is_untold = |error: &&Error| !have_met.load(Ordering::Relaxed) && error.kind() == ErrorKind::System;
            outcome.as_ref().err().filter(is_untold).into_iter().for_each(excuse);
            let (mut peers, door) = outcome?;
            if let Some(mut door) = door {
                let lifeline = peers.lifeline.take().map_or_else(Lifeline::without_seat, Ok);
                // The others are through with set-up, so they hear of it as of any failure.
                let lifeline = lifeline.map_err(|error| comm.health.fail(error))?;
                peers.lifeline.insert(lifeline).add_chore(move || door.turn_away_latecomers());
            }
            comm.peers = peers.into();
        } else {
            id.spend();
        }
        Ok(comm)
    }

    /// The engine of a lone rank.
    #[cold]
    pub(crate) fn connect_alone(&self) -> Result<Peers> {
        let session = Session::open(&UniqueId::local()?, 0, 1, &self.settings, self.config.watch(0))?;
        session.conduct(|session| self.connect_host(session)).map(|(peers, _)| peers)
    }

    /// Also ends a wait if the system has refused one of the rank's own threads something, such as a peer's link.
    fn minding_refusals(&self, watch: Watch) -> Watch {
        let health = self.health.clone();
        Arc::new(move |missing| match health.check() {
            Err(refusal) if refusal.kind() == ErrorKind::System => Err(refusal),
            _ => watch(missing),
        })
    }

    /// The first exchange. Gives every rank's seat.
    fn introduce(&mut self, session: &mut Session) -> Result<Vec<Seat>> {
        let own = (Seat::here(&self.settings, self.device() != Device::Cpu), self.settings.terms.clone());
        let (seats, terms): (_, Vec<_>) = session.all_gather(&own)?.into_iter().unzip();
        self.id = session.id();
        Terms::compare(terms.iter().enumerate()).map(|()| seats)
    }

    fn connect(&self, session: &mut Session, seats: &[Seat], watch: Watch) -> Result<Peers> {
        if session.is_local() && fit_one_engine(seats) {
            return self.connect_host(session);
        }
        let candidate = self.candidate(seats)?;
        let cards = session.all_gather(candidate.card())?;
        self.connect_cluster(candidate, cards, watch)
    }

    fn connect_host(&self, session: &mut Session) -> Result<Peers> {
        let (roster, lifeline) = self.under_lookout(false, |lookout| Roster::open(session, &self.settings, lookout))?;
        let engine = Engine::on_host(session, self, (&roster, &lifeline))?;
        Ok(Peers { engine: Mutex::new(engine), company: Company::Host(roster), lifeline: Some(lifeline) })
    }

    /// This rank, ready for links to the ranks in `seats`.
    pub(crate) fn candidate(&self, seats: &[Seat]) -> Result<Candidate> {
        self.candidate_under(&self.id, seats)
    }

    /// This rank, ready for one more set of links to all its ranks, which is known by `id`.
    pub(crate) fn candidate_for_another_mesh(&self, id: &UniqueId) -> Result<Candidate> {
        let Some(cluster) = self.cluster() else { return Candidate::near(id, &self.settings) };
        let seats = Vec::from_iter((0..self.size()).map(|rank| cluster.directory().seat(rank)));
        self.candidate_under(id, &seats)
    }

    fn candidate_under(&self, id: &UniqueId, seats: &[Seat]) -> Result<Candidate> {
        let gpu = if let Device::Gpu(gpu) = self.device() { Some(gpu) } else { None };
        let identity = gpu.map(|gpu| gpu.identity()).transpose()?;
        let identity = identity.as_ref().map(|(bus_id, uuid)| (&**bus_id, *uuid));
        let on_gpu = gpu.map(|gpu| Arc::new(move |job: &mut dyn FnMut()| gpu.run_in_context(job)) as _);
        Candidate::new(id, (self.rank(), seats), &self.settings, identity, on_gpu)
    }

    pub(crate) fn connect_cluster(&self, candidate: Candidate, cards: Vec<Card>, watch: Watch) -> Result<Peers> {
        let join = |lookout| candidate.join(cards, self.rank(), lookout, watch.clone(), self.config.first_count);
        let cluster = Arc::new(self.under_lookout(true, join)?);
        let engine = Engine::in_cluster(&cluster, self, watch).map_err(|error| self.health.fail(error))?;
        Ok(Peers { engine: Mutex::new(engine), company: Company::Cluster(cluster), lifeline: None })
    }

    /// All `size` ranks of a new communicator, in rank order, for threads of this process.
    /// Unless `config` has a device, each has [`Device::for_local_rank`].
    pub fn local(size: usize, config: &Config) -> Result<Vec<Self>> {
        check_size(size)?;
        ensure!(
            size <= MAX_LOCAL_RANKS,
            InvalidArgument,
            "nranks is {size}, but a host holds at most {MAX_LOCAL_RANKS}"
        );
        let id = config.settings().and_then(|_| UniqueId::local())?;
        let configs = (0..size).map(|rank| config.or_device(|| Device::for_local_rank(rank)));
        let configs = configs.collect::<Result<Vec<_>>>()?;
        // No rank may start to wait for the others before all their threads exist.
        let all_started = Mutex::new(false);
        thread::scope(|scope| {
            let mut verdict = all_started.lock().expect("nothing has panicked yet");
            let start = |(rank, config)| {
                let (id, all_started) = (&id, &all_started);
                let join = move || all_started.lock().is_ok_and(|all| *all).then(|| Self::join(id, rank, size, config));
                oxccl_core::spawn_scoped(scope, "oxccl-join", join)
            };
            let threads = configs.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
            *verdict = true;
            drop(verdict);
            let panicked = || Err(error!(Internal, "a rank panicked during set-up"));
            threads.into_iter().map(|thread| thread.join().ok().flatten().unwrap_or_else(panicked)).collect()
        })
    }
}

fn check_size(size: usize) -> Result<()> {
    ensure!(size > 0, InvalidArgument, "nranks is 0, but a communicator needs a rank");
    ensure!(size <= MAX_RANKS, InvalidArgument, "nranks is {size}, but a communicator holds at most {MAX_RANKS}");
    Ok(())
}

/// Whether ranks in these seats, if they can reach each other's memory, need no links.
pub(crate) fn fit_one_engine(seats: &[Seat]) -> bool {
    seats.len() <= MAX_LOCAL_RANKS && seats.iter().all(|seat| *seat == seats[0] && seat.shares_memory)
}
