//! How the survivors agree on who is lost.
//!
//! Each posts the ranks that it knows to be lost, and follows the lowest that is not. Once all others follow it, that
//! *leader* posts the verdict. If it dies, the next takes over any verdict that a survivor already has. A follower
//! takes one only from its own leader, so no two survivors get different ones.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use oxccl_core::{Patience, Result, Settings};

use super::notice::Stage;
use super::roll::Roll;
use super::scout::Sighting;

/// Beyond twice the timeout, for a leader that has come: it waits for the timeout itself, and may have come late.
const LEADERS_GRACE: Duration = Duration::from_secs(1);

struct Census<'a> {
    roll: &'a mut Roll,
    /// How many verdicts came before this one.
    number: u64,
    suspects: BTreeSet<usize>,
    followers: BTreeSet<usize>,
    /// A live rank is lost if it is later than this.
    timeout: Option<Duration>,
}

pub fn take(roll: &mut Roll, settings: &Settings) -> Result<BTreeSet<usize>> {
    let ours = roll.standing.notice().clone();
    let (number, suspects, timeout) = (ours.censuses, ours.lost, settings.timeout);
    let mut census = Census { roll, number, suspects, followers: BTreeSet::new(), timeout };
    let patience = Patience::new(&Settings { timeout: None, ..settings.clone() });
    let lost = census.reach_verdict(patience)?;
    census.roll.post(|notice| (notice.censuses, notice.lost, notice.stage) = (number + 1, lost.clone(), Stage::Past));
    if census.roll.leader() == census.roll.rank && census.roll.scout.needs_peers() {
        census.roll.peers.retain(|peer| !lost.contains(peer));
        census.see_verdict_taken(patience)?;
    }
    Ok(lost)
}

impl Census<'_> {
    fn reach_verdict(&mut self, mut patience: Patience) -> Result<BTreeSet<usize>> {
        let mut reign = (self.roll.leader(), Instant::now());
        loop {
            self.roll.check()?;
            self.roll.peers.retain(|peer| !self.suspects.contains(peer));
            self.roll.post(|notice| notice.suspects.clone_from(&self.suspects));
            let (leader, rank) = (self.roll.leader(), self.roll.rank);
            if leader != reign.0 {
                reign = (leader, Instant::now());
            }
            let follows = |peer: &usize| self.followers.contains(peer) && self.roll.present.contains(peer);
            let awaited = Vec::from_iter(self.roll.peers.iter().copied().filter(|peer| !follows(peer)));
            let awaited = if leader == rank { awaited } else { vec![leader] };
            if awaited.is_empty() {
                return Ok(self.suspects.clone());
            }
            let has_leader = self.roll.present.contains(&leader);
            let limit = self.timeout.map(|it| if has_leader { it.saturating_add(it + LEADERS_GRACE) } else { it });
            let is_overdue = limit.is_some_and(|limit| reign.1.elapsed() >= limit);

            self.roll.scout.pause()?;
            let sightings = self.roll.scout.look(&self.roll.peers, &awaited)?;
            let has_answered = |peer: &usize| sightings.iter().any(|sighting| sighting.peer == *peer);
            for sighting in &sightings {
                if let Some(verdict) = self.weigh(sighting, leader)? {
                    return Ok(verdict);
                }
            }
            if is_overdue {
                // This rank may be the one that was stopped, so what it has just seen counts.
                let is_new = |peer: &usize| has_answered(peer) && self.followers.contains(peer);
                self.suspects.extend(awaited.iter().filter(|peer| !is_new(peer)));
            }
            self.roll.report_wait(&mut patience)?;
        }
    }

    /// Gives the verdict, if the peer has one that this rank may take.
    fn weigh(&mut self, Sighting { peer, notice, fate }: &Sighting, leader: usize) -> Result<Option<BTreeSet<usize>>> {
        let (peer, rank) = (*peer, self.roll.rank);
        if let Some(theirs) = notice {
            self.roll.check_membership(peer, theirs)?;
            if theirs.censuses > self.number {
                return Ok((peer == leader || rank == leader).then(|| theirs.lost.clone()));
            }
            if fate.is_none() && self.roll.judge(peer, theirs)? {
                self.suspects.extend(theirs.suspects.iter().filter(|it| self.roll.peers.binary_search(it).is_ok()));
                if (0..rank).all(|lower| theirs.suspects.contains(&lower)) {
                    self.followers.insert(peer);
                }
            }
        }
        self.suspects.extend(fate.as_ref().map(|_| peer));
        Ok(None)
    }

    /// The leader's program may end as soon as it returns, and the others would then find the leader lost too.
    fn see_verdict_taken(&mut self, mut patience: Patience) -> Result<()> {
        let start = Instant::now();
        self.roll.present.clear();
        while !self.roll.peers.is_empty() && self.timeout.is_none_or(|timeout| start.elapsed() < timeout) {
            self.roll.check().and_then(|()| self.roll.scout.pause())?;
            for Sighting { peer, notice, fate } in self.roll.scout.look(&self.roll.peers, &self.roll.peers)? {
                let is_waiting = notice.is_some_and(|it| it.censuses == self.number && it.stage == Stage::Waiting);
                self.roll.peers.retain(|&other| other != peer || is_waiting && fate.is_none());
            }
            self.roll.report_wait(&mut patience)?;
        }
        Ok(())
    }
}
