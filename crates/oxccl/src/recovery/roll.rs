//! One rank's part in one call: who has come to it, and why it cannot succeed.
//!
//! Calls cannot be matched by counting them: a rank that one shrink excludes may be in the next, and after ranks have
//! disagreed nobody knows who took part. So a call is matched with the one that each peer is in now.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{Error, ErrorKind, Patience, Result, ensure, error};
use oxccl_net::Watch;
use oxccl_watch::{Needs, Sight, Stall};

use super::notice::{Notice, Request, Stage, name_some};
use super::scout::{Scout, Sighting};
use super::standing::Standing;
use crate::communicator::Company;

/// How long a rank looks for the first cause of a failure, and how long it then stays for those who ask it.
const INQUEST: Duration = Duration::from_millis(200);
/// A notice in shared memory has little room.
const MAX_FAILURE_BYTES: usize = 600;
const MAX_BEHIND: usize = 64;

pub struct Roll {
    pub rank: usize,
    /// The other ranks of the call, in ascending order.
    pub peers: Vec<usize>,
    /// Those of them that have been seen in it.
    pub present: BTreeSet<usize>,
    pub request: Request,
    pub scout: Scout,
    pub standing: Arc<Standing>,
    /// A peer whose latest shrink is without this rank.
    shunned_by: Option<usize>,
    /// The count of a peer from which this call's failure comes.
    failures: Option<u64>,
    company: Company,
    watch: Watch,
    start: Instant,
    /// Shows the wait to `oxccl status`, until all have come.
    pub stall: Option<Stall>,
}

impl Roll {
    /// Posts that `rank` of `size` has come.
    pub fn open(
        (standing, company): (Arc<Standing>, Company),
        (rank, size): (usize, usize),
        (request, id): (Request, Option<Vec<u8>>),
        (watch, stall): (Watch, Stall),
    ) -> Self {
        let is_final = standing.is_revoked.load(Ordering::Relaxed);
        standing.post(Some(&company), |notice| {
            (notice.call, notice.request, notice.stage) = (notice.call + 1, request.clone(), Stage::Waiting);
            (notice.id, notice.is_final) = (id, is_final);
            (notice.behind, notice.suspects) = (BTreeSet::new(), notice.lost.clone());
        });
        Self {
            rank,
            peers: (0..size).filter(|&peer| peer != rank && !request.excludes(peer)).collect(),
            present: BTreeSet::new(),
            request,
            scout: Scout::new(company.clone(), (rank, size)),
            standing,
            start: Instant::now(),
            shunned_by: None,
            failures: None,
            company,
            watch,
            stall: Some(stall),
        }
    }

    pub fn post(&self, change: impl FnOnce(&mut Notice)) {
        self.standing.post(Some(&self.company), change);
    }

    /// Fails if this rank has given the call up.
    pub fn check(&self) -> Result<()> {
        (self.watch)(&[])
    }

    /// The lowest rank of the call.
    pub fn leader(&self) -> usize {
        self.peers.first().map_or(self.rank, |&first| first.min(self.rank))
    }

    pub fn absent(&self) -> Vec<usize> {
        self.peers.iter().copied().filter(|peer| !self.present.contains(peer)).collect()
    }

    /// Says for whom the call waits, and fails past the timeout.
    pub fn report_wait(&self, patience: &mut Patience) -> Result<()> {
        let missing = Some(self.absent()).filter(|it| !it.is_empty()).unwrap_or_else(|| vec![self.leader()]);
        let (name, waited) = (self.request.name(), self.start.elapsed());
        // These calls are not counted, so no deadlock can be proved of them.
        let sight = Sight { call: name.into(), missing: &missing, waited, needs: Needs::Nobody, receives: None };
        self.stall.as_ref().map_or(Ok(()), |stall| stall.look(sight))?;
        patience.check(self.rank, waited, || {
            let hint = self.shunned_by.filter(|peer| missing.contains(peer));
            let hint = hint.map(|peer| format!(" (the latest shrink of rank {peer} excluded rank {})", self.rank));
            format!("{} in {name}{}", name_some(missing.iter().copied()), hint.unwrap_or_default())
        })
    }

    /// Returns whether `peer` is in this call. The error is why the call cannot succeed.
    pub fn judge(&mut self, peer: usize, theirs: &Notice) -> Result<bool> {
        self.check_membership(peer, theirs)?;
        let (failures, censuses) = {
            let ours = self.standing.notice();
            (ours.failures, ours.censuses)
        };
        let is_in_a_call = match theirs.stage {
            Stage::Waiting => theirs.censuses >= censuses,
            Stage::Summoning => self.standing.followed().get(&peer) != Some(&theirs.call),
            Stage::Unused | Stage::Past | Stage::Failed => false,
        };
        if theirs.request.excludes(self.rank) {
            return self.judge_exclusion(peer, theirs, failures).map(|()| false);
        }
        if theirs.failures > failures && is_in_a_call && theirs.request == self.request {
            // It has given up an attempt that this rank came too late for, and tries the same again.
            self.post(|ours| (ours.failures, ours.failure) = (theirs.failures, theirs.failure.clone()));
            self.present.clear();
        } else if theirs.failures > failures && (is_in_a_call || theirs.stage == Stage::Failed) {
            return Err(self.adopt_failure(peer, theirs));
        } else if !is_in_a_call || theirs.failures < failures {
            return Ok(false);
        } else if theirs.request != self.request {
            return Err(self.mismatch(peer, &theirs.request));
        }
        self.present.insert(peer);
        Ok(true)
    }

    /// Fails if `peer` and others have agreed to go on without this rank.
    pub fn check_membership(&self, peer: usize, theirs: &Notice) -> Result<()> {
        let (rank, name) = (self.rank, self.request.name());
        let is_current = theirs.stage == Stage::Waiting && theirs.censuses >= self.standing.notice().censuses;
        let is_lost = theirs.lost.contains(&rank) || is_current && theirs.suspects.contains(&rank);
        ensure!(!is_lost, Remote, "{name} on rank {rank} comes too late: rank {peer} has counted it as lost");
        Ok(())
    }

    /// Fails if the peer is lost, or has given this call up.
    pub fn check_progress(&mut self, Sighting { peer, notice, fate }: &Sighting) -> Result<()> {
        match (notice.as_ref().filter(|notice| self.has_given_up(notice)), fate) {
            (Some(notice), _) => Err(self.adopt_failure(*peer, notice)),
            (None, Some(fate)) => Err(self.inquest()?.unwrap_or_else(|| self.loss([(*peer, &**fate)]))),
            (None, None) => Ok(()),
        }
    }

    /// The first cause of a failure, if a look at all peers shows one. A rank that has gone may have failed first.
    pub fn inquest(&mut self) -> Result<Option<Error>> {
        let sightings = self.scout.survey(&self.peers, INQUEST)?;
        let notices = sightings.iter().filter_map(|sighting| Some((sighting.peer, sighting.notice.as_ref()?)));
        if let Some((peer, notice)) = { notices }.find(|(_, notice)| self.has_given_up(notice)) {
            return Ok(Some(self.adopt_failure(peer, notice)));
        }
        let lost = Vec::from_iter(sightings.iter().filter_map(|it| Some((it.peer, it.fate.as_deref()?))));
        Ok((!lost.is_empty()).then(|| self.loss(lost)))
    }

    /// Posts why the call has failed, unless it has done so.
    pub fn give_up(&mut self, error: &Error) {
        let (rank, name) = (self.rank, self.request.name());
        let (kind, mut message) = match error.kind() {
            // These already say who is at fault.
            kind @ (ErrorKind::Remote | ErrorKind::Timeout | ErrorKind::Mismatch) => (kind, error.to_string()),
            _ => (ErrorKind::Remote, format!("{name} needs rank {rank}, which has failed: {error}")),
        };
        while message.len() > MAX_FAILURE_BYTES {
            message.pop();
        }
        self.post(|notice| {
            if notice.stage != Stage::Failed {
                notice.failures = self.failures.unwrap_or(notice.failures + 1);
                (notice.stage, notice.failure) = (Stage::Failed, Some(Error::new(kind, message)));
            }
        });
    }

    /// A program often exits after a failure, and peers that had yet to ask for the cause would then blame this rank.
    pub fn linger(&self) {
        if self.scout.needs_peers() && self.check().is_ok() {
            thread::sleep(INQUEST);
        }
    }

    fn has_given_up(&self, theirs: &Notice) -> bool {
        theirs.failures > self.standing.notice().failures && !theirs.request.excludes(self.rank)
    }

    fn adopt_failure(&mut self, peer: usize, theirs: &Notice) -> Error {
        self.failures = Some(theirs.failures);
        theirs.failure.clone().unwrap_or_else(|| error!(Remote, "rank {peer} has failed, and does not say why"))
    }

    /// A healthy communicator may be shrunk in several ways in turn, so there `peer` may yet come.
    fn judge_exclusion(&mut self, peer: usize, theirs: &Notice, failures: u64) -> Result<()> {
        let is_waiting = theirs.stage == Stage::Waiting;
        if theirs.stage == Stage::Failed {
            // Only one rank of a cycle may have seen all of it.
            let was_awaited = self.standing.notice().behind.contains(&(peer, theirs.call));
            let cause = theirs.failure.clone().filter(|cause| was_awaited && cause.kind() == ErrorKind::Mismatch);
            return cause.map_or(Ok(()), Err);
        }
        if is_waiting && theirs.failures < failures {
            return Ok(());
        }
        self.shunned_by = Some(peer);
        let is_in_a_cycle = is_waiting && theirs.behind.contains(&(self.rank, self.standing.notice().call));
        if theirs.is_final || is_in_a_cycle {
            return Err(self.mismatch(peer, &theirs.request));
        }
        if is_waiting {
            self.post(|ours| {
                // Only a rank's latest call can still be under way.
                for &(rank, call) in theirs.behind.iter().chain([&(peer, theirs.call)]) {
                    ours.behind.retain(|known| known.0 != rank || known.1 >= call);
                    if ours.behind.len() < MAX_BEHIND && ours.behind.iter().all(|known| known.0 != rank) {
                        ours.behind.insert((rank, call));
                    }
                }
            });
        }
        Ok(())
    }

    fn mismatch(&self, peer: usize, theirs: &Request) -> Error {
        let mut calls = [(self.rank, &self.request), (peer, theirs)];
        calls.sort_by_key(|call| call.0);
        let [(low, first), (high, second)] = calls;
        error!(Mismatch, "ranks disagree: rank {low} called {first}, but rank {high} called {second}")
    }

    fn loss<'a>(&self, lost: impl IntoIterator<Item = (usize, &'a str)>) -> Error {
        let lost = Vec::from_iter(lost.into_iter().take(4).map(|(peer, fate)| format!("rank {peer}, {fate}")));
        error!(Remote, "{} on rank {} needs {}", self.request.name(), self.rank, lost.join(", and "))
    }
}
