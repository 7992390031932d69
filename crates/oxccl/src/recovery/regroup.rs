//! From a communicator in any state to a new one: a roll call of the ranks that stay, and then an ordinary set-up.
//!
//! The lowest rank *leads*. Once it has seen all others come, it summons them to a new id, so the set-up needs nothing
//! of whoever made or served the old one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oxccl_core::{Error, ErrorKind, Patience, Result, Settings, ensure, error};
use oxccl_net::{Session, UniqueId, Watch};

use super::notice::{Request, Stage};
use super::roll::Roll;
use crate::meeting::among;
use crate::{Communicator, Config};

/// The set-up's watch needs it too.
struct SharedRoll(Mutex<Roll>);

impl SharedRoll {
    fn get(&self) -> MutexGuard<'_, Roll> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Communicator {
    /// The communicator of the roll's ranks, and of newcomers if it grows.
    pub(super) fn regroup(&self, roll: Roll, config: &Config, have_met: &Arc<AtomicBool>) -> Result<Self> {
        let roll = Arc::new(SharedRoll(Mutex::new(roll)));
        let outcome = config.settings().and_then(|settings| self.call_and_join(&roll, config, &settings, have_met));
        let mut roll = roll.get();
        match &outcome {
            Ok(_) => roll.post(|notice| notice.stage = Stage::Past),
            Err(error) => {
                roll.give_up(error);
                roll.linger();
            }
        }
        outcome
    }

    fn call_and_join(
        &self,
        shared: &Arc<SharedRoll>,
        config: &Config,
        settings: &Settings,
        have_met: &Arc<AtomicBool>,
    ) -> Result<Self> {
        let mut roll = shared.get();
        let mut members = roll.peers.clone();
        let rank = members.partition_point(|&peer| peer < self.rank());
        members.insert(rank, self.rank());
        let (size, request) = (members.len(), roll.request.clone());
        let join = |id: &UniqueId, size| {
            let watch = watch_members(shared.clone(), members.clone(), have_met.clone());
            Self::join_in_stages(id, (rank, size), config, watch, have_met)
        };
        if let Request::Grow(size) = request {
            let id = self.call_roll(&mut roll, settings);
            let id = id.inspect_err(|error| self.tell_newcomers(&mut roll, error, size, settings))?;
            drop(roll);
            return join(&id, size).inspect_err(|error| {
                let mut roll = shared.get();
                // The watch may have ended it before this rank had reached any newcomer.
                if roll.standing.notice().stage == Stage::Failed && !have_met.load(Ordering::Relaxed) {
                    self.tell_newcomers(&mut roll, error, size, settings);
                }
            });
        }
        // Those who come after a failure hear of it from the notices, so the matchmaker need not outlast this.
        let mut _matchmaker = None;
        if rank == 0 {
            let is_near = |cluster: &Arc<oxccl_cluster::Cluster>| {
                let place = |rank| cluster.directory().neighbourhood(rank);
                members.iter().all(|&member| place(member) == place(self.rank()))
            };
            let id = if self.cluster().is_none_or(is_near) { UniqueId::local()? } else { UniqueId::random()? };
            _matchmaker = Some(id.lease());
            let wrapped = self.id.wrap(&id)?;
            roll.post(|notice| notice.id = Some(wrapped));
        }
        let id = self.call_roll(&mut roll, settings)?;
        drop(roll);
        join(&id, size).map_err(|error| explain(&mut shared.get(), error, &members))
    }

    /// Waits until all have come, and gives the new id.
    fn call_roll(&self, roll: &mut Roll, settings: &Settings) -> Result<UniqueId> {
        let (mut patience, leader) = (Patience::new(settings), roll.leader());
        loop {
            roll.check()?;
            let awaited = if leader == self.rank() { roll.absent() } else { vec![leader] };
            if awaited.is_empty() {
                let id = self.posted_id(roll)?;
                let id = id.ok_or_else(|| error!(Mismatch, "no rank passed grow the id that the newcomers hold"))?;
                roll.post(|notice| notice.stage = Stage::Summoning);
                return Ok(id);
            }
            let mut summons = None;
            for sighting in roll.scout.look(&roll.peers, &awaited)? {
                let live = sighting.notice.as_ref().filter(|_| sighting.fate.is_none());
                let Some(theirs) = live else {
                    roll.check_progress(&sighting)?;
                    continue;
                };
                if roll.judge(sighting.peer, theirs)? {
                    self.share_id(roll, sighting.peer, theirs.id.as_ref())?;
                    summons = summons.or((theirs.stage == Stage::Summoning).then_some(theirs.call));
                }
            }
            if let (Some(call), Some(id)) = (summons, self.posted_id(roll)?) {
                roll.standing.followed().insert(leader, call);
                roll.post(|notice| notice.stage = Stage::Past);
                return Ok(id);
            }
            if leader != self.rank() || !roll.absent().is_empty() {
                roll.report_wait(&mut patience).and_then(|()| roll.scout.pause())?;
            }
        }
    }

    /// Takes over the id that `peer` has, if any. In a grow any rank may bring it, and else only the leader's counts.
    fn share_id(&self, roll: &Roll, peer: usize, theirs: Option<&Vec<u8>>) -> Result<()> {
        let grows = matches!(roll.request, Request::Grow(_));
        let Some(theirs) = theirs.filter(|_| grows || peer == roll.leader()) else { return Ok(()) };
        match self.posted_id(roll)?.filter(|_| grows) {
            Some(ours) => ensure!(
                ours == self.id.unwrap(theirs)?,
                Mismatch,
                "ranks disagree: in grow, rank {} and rank {peer} have different unique ids",
                self.rank()
            ),
            None => roll.post(|notice| notice.id = Some(theirs.clone())),
        }
        Ok(())
    }

    fn posted_id(&self, roll: &Roll) -> Result<Option<UniqueId>> {
        roll.standing.notice().id.as_ref().map(|wrapped| self.id.unwrap(wrapped)).transpose()
    }

    /// They are in set-up already, and can read no notice.
    fn tell_newcomers(&self, roll: &mut Roll, error: &Error, size: usize, settings: &Settings) {
        roll.give_up(error);
        if let Ok(Some(id)) = self.posted_id(roll) {
            Session::refuse(&id, (self.rank(), size), settings, error);
        }
    }
}

/// Ends a set-up's wait for one of `members` that will never come.
fn watch_members(roll: Arc<SharedRoll>, members: Vec<usize>, have_met: Arc<AtomicBool>) -> Watch {
    roll.get().stall = None;
    Arc::new(move |missing| {
        let roll = &mut *roll.get();
        // Only the top of the set-up's tree knows who is missing, and it may be a newcomer, which has no roll.
        let missing = if missing.is_empty() && !have_met.load(Ordering::Relaxed) {
            roll.peers.clone()
        } else {
            Vec::from_iter(missing.iter().filter_map(|&new| members.get(new).copied()))
        };
        let outcome = roll.check().and_then(|()| roll.scout.look(&missing, &[]));
        let outcome = outcome.and_then(|sightings| sightings.iter().try_for_each(|it| roll.check_progress(it)));
        outcome.inspect_err(|error| roll.give_up(error))
    })
}

/// A set-up knows ranks by their new numbers, and the caller by their old ones.
fn explain(roll: &mut Roll, error: Error, members: &[usize]) -> Error {
    if roll.standing.notice().stage == Stage::Failed {
        return error;
    }
    let cause = (error.kind() == ErrorKind::Remote).then(|| roll.inquest().ok().flatten()).flatten();
    cause.unwrap_or_else(|| among(error, members))
}
