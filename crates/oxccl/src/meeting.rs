//! The calls that change a communicator. For each, the ranks find each other again as they did in set-up.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_core::{Exchange, MemoryStats, Result, ensure, error};
use oxccl_net::{Session, UniqueId, Watch};
use oxccl_node::RankSet;

use crate::{Communicator, Config};

impl Communicator {
    /// Divides the ranks into new communicators, one for each `color`, and waits until this rank's is ready.
    ///
    /// Every rank calls it; one with no colour gets no communicator. New ranks are ordered by `key`, and then by their
    /// rank here. They keep their device, and without a `config` they keep this communicator's.
    pub fn split(&self, color: Option<u32>, key: i64, config: Option<&Config>) -> Result<Option<Self>> {
        self.check()?;
        let config = config.unwrap_or(&self.config).clone().device(self.device());
        if self.size() == 1 {
            return color.map(|_| Self::join(&UniqueId::new()?, 0, 1, &config)).transpose();
        }
        let gather = |session: &mut Session, id: &UniqueId| Ok((*id, session.all_gather(&(color, key))?));
        let (id, choices) = self.meet("split", &config, gather)?;
        let Some(color) = color else { return Ok(None) };
        let mut members: Vec<_> = (0..self.size()).filter(|&rank| choices[rank].0 == Some(color)).collect();
        members.sort_by_key(|&rank| choices[rank].1);
        let rank = members.iter().position(|&member| member == self.rank()).expect("this rank has its own colour");
        let (size, parent) = (members.len(), self.watch("split", &config)?);
        let watch = move |missing: &[usize]| parent(&missing.iter().map(|&new| members[new]).collect::<Vec<_>>());
        Self::join_watched(&id.derive("colour", color.into()), rank, size, &config, Arc::new(watch)).map(Some)
    }

    /// Gives most of the communicator's memory back, once every rank has called this and its queued calls are done.
    ///
    /// Until [`Self::resume`], calls are refused and no graph may be replayed. Graphs, windows and small sends that
    /// wait for their receives all outlast it.
    pub fn suspend(&self) -> Result<()> {
        self.flush()?;
        ensure!(!self.is_suspended.load(Ordering::Relaxed), InvalidUsage, "the communicator is already suspended");
        if self.peers.get().is_some() {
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
            self.meet("resume", &self.config, |session, _| self.engine()?.resume(session))?;
        }
        self.is_suspended.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// The memory that this rank holds on its device.
    pub fn memory(&self) -> Result<MemoryStats> {
        self.check()?;
        let mut stats =
            self.peers.get().map_or(Ok(MemoryStats::default()), |peers| peers.lock().map(|it| it.memory()))?;
        stats.is_suspended = self.is_suspended.load(Ordering::Relaxed);
        Ok(stats)
    }

    /// Runs `business` once every rank has come for the same `purpose`, and returns once all have succeeded. It gets
    /// an id that is this meeting's alone. An error fails the communicator.
    pub(crate) fn meet<T>(
        &self,
        purpose: &'static str,
        config: &Config,
        business: impl FnOnce(&mut Session, &UniqueId) -> Result<T>,
    ) -> Result<T> {
        let (roster, watch) = (&self.peers()?.roster, self.watch(purpose, config)?);
        let id = self.id.derive("meeting", self.meetings.fetch_add(1, Ordering::Relaxed));
        // A lone rank's id was never checked, and may be another host's or in use by other lone ranks.
        let id = if self.size() == 1 { UniqueId::new()? } else { id };
        let attend = |session: &mut Session| {
            let purposes = session.all_gather(&purpose.to_owned())?;
            if let Some(rank) = purposes.iter().position(|other| *other != purposes[0]) {
                let (ours, theirs) = (&purposes[0], &purposes[rank]);
                return Err(error!(Mismatch, "ranks disagree: rank 0 called {ours}, but rank {rank} called {theirs}"));
            }
            business(session, &id)
        };
        let session = Session::open(&id, self.rank(), self.size(), roster.settings(), watch);
        session.and_then(|session| session.conduct(attend)).map(|(value, _)| value).map_err(|error| roster.fail(error))
    }

    /// Ends a wait for ranks that will never come.
    fn watch(&self, purpose: &'static str, config: &Config) -> Result<Watch> {
        let (roster, abort_flag) = (self.peers()?.roster.clone(), config.watch(self.rank()));
        Ok(Arc::new(move |missing| {
            roster.check().and_then(|()| abort_flag(missing))?;
            let gone: RankSet = missing.iter().copied().filter(|&rank| roster.is_gone(rank)).collect();
            if gone.is_empty() { Ok(()) } else { Err(roster.loss(gone, purpose)) }
        }))
    }
}
