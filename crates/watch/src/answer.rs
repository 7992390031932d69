//! Why a rank has not done what a peer needs.
//!
//! The scene is always taken before the counts are read. A call that was waiting then may since have ended, but what
//! had not begun by the later moment comes after its end all the same.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_core::Direction;
use oxccl_recorder::{Act, Deed};

use crate::Lookout;
use crate::fact::{self, CallId, Fact, Reason};
use crate::letter::{Question, Reply};
use crate::needs::{Need, Of, Waiter};
use crate::process::{Scene, Sitter};

type Hold = (Reason, Vec<Vec<CallId>>);

/// Where a waiting call stops a GPU in this rank's calls.
struct Blockade {
    hold: Hold,
    /// The calls before these have finished, and those after them cannot start.
    open: Range<u64>,
}

impl Lookout {
    pub(crate) fn reply(&self, asker: usize, question: &Question, scene: &Scene) -> Reply {
        let Question { call, ref label, timeout, need, needs_all } = *question;
        let state = |(reason, until)| Fact { call, reason, peer: self.rank, label: label.clone(), timeout, until };
        let mut own = Vec::from_iter(self.holds(asker, need, scene).into_iter().map(state));
        // What holds a kernel up does not hold up a thread that only launches its own.
        let is_alike = |sitter: &&Sitter| !need.is_on_host || sitter.waiter == Waiter::Thread;
        let fellow = scene.sitters_of(self).filter(is_alike).find(|sitter| sitter.common_call == Some(need.of));
        if let Some(fellow) = fellow.filter(|_| needs_all) {
            let theirs = fellow.facts.iter().filter(|fact| fact.call == fellow.call && fact.peer != asker);
            own.extend(theirs.map(|fact| Fact { call, label: label.clone(), timeout, ..fact.clone() }));
        }
        let gathered = scene
            .sitters
            .iter()
            .filter(|_| !own.is_empty())
            .flat_map(|sitter| sitter.facts.iter())
            .filter(|fact| fact.call != call);
        let facts = fact::leading_from(call, own.iter().chain(gathered)).into_iter().cloned().collect();
        let roots = fellow.or_else(|| scene.sitters_of(self).next()).map(|sitter| sitter.roots.clone());
        Reply { call, need, late: fellow.map(|fellow| fellow.late.clone()), roots, facts }
    }

    fn holds(&self, asker: usize, Need { of, is_on_host }: Need, scene: &Scene) -> Vec<Hold> {
        // In this order: a group's booking ends after its calls have been counted.
        let (is_booked, has_made) = (self.is_booked(), self.counts.has_begun(asker, of));
        if matches!(of, Of::Meeting(_) | Of::Tagged { .. }) {
            return if has_made { Vec::new() } else { Vec::from_iter(scene.threads(self)) };
        }
        let meets = |deed: &Deed| match (of, deed.act) {
            (Of::Collective(number), Act::Collective(_)) => deed.number == number,
            _ if deed.peer != asker => false,
            (Of::Send(number), Act::Transfer(Direction::Send)) => deed.number == number,
            (Of::Recv(number), Act::Transfer(Direction::Recv)) => deed.number == number,
            (Of::Signal(signal, number), Act::Put(raised)) => (raised, deed.number) == (signal, number),
            (Of::Room { or_send }, Act::Transfer(direction)) => direction == Direction::Recv || or_send,
            _ => false,
        };
        let may_meet = |mut indexes: Range<u64>| indexes.any(|it| self.recorder.deed(it).is_none_or(|it| meets(&it.0)));
        let (is_room, needs_gpu) = (matches!(of, Of::Room { .. }), self.is_on_gpu() && !is_on_host);

        let mut holds = Vec::new();
        if !(has_made || is_room && needs_gpu) {
            let (caller, current) =
                (scene.sitters_of(self).find(|it| it.waiter == Waiter::Thread), self.recorder.current());
            holds.extend(match caller {
                // On the CPU, a wait lacks every peer with which it has a message left.
                Some(caller) if is_room && !self.is_on_gpu() && !caller.missing.contains(&asker) => {
                    Some((Reason::Call, vec![vec![caller.call]]))
                }
                _ if is_room && may_meet(current) => None,
                Some(caller) => Some((Reason::Call, vec![vec![caller.call]])),
                None if is_booked => None,
                None => scene.threads(self),
            });
        }
        if needs_gpu {
            let blockades = self.blockades(scene);
            let history = if has_made && !blockades.is_empty() { self.history() } else { Vec::new() };
            let index = if has_made { history.iter().find(|it| meets(&it.1)).map(|it| it.0) } else { Some(u64::MAX) };
            let stops = |it: &Blockade| {
                if is_room { !may_meet(it.open.clone()) } else { index.is_some_and(|index| index >= it.open.end) }
            };
            holds.extend(blockades.into_iter().filter(stops).map(|blockade| blockade.hold));
        }
        // Last, since a capture may have begun meanwhile.
        if self.is_blind.load(Relaxed) { Vec::new() } else { holds }
    }

    fn blockades(&self, scene: &Scene) -> Vec<Blockade> {
        let (fingerprint, mut history) = (self.fingerprint.load(Relaxed), None);
        let blockade = |sitter: &Sitter| {
            let (place, until) = (sitter.place?, vec![vec![sitter.call]]);
            if sitter.call.communicator == fingerprint {
                let open = Some(sitter.indexes.clone()).filter(|_| sitter.call.rank == self.rank)?;
                return Some(Blockade { hold: (Reason::Call, until), open });
            }
            // Only the calls of one thread are known to be on a stream in the order of their turns.
            let beside = history.get_or_insert_with(|| self.history()).iter().filter_map(|&(index, _, ours)| {
                let ours = ours.filter(|it| it.stream == place.stream && it.turn >> 32 == place.turn >> 32)?;
                Some((index, ours.turn > place.turn))
            });
            let end = beside.clone().find(|(_, is_behind)| *is_behind)?.0;
            let start = beside.take_while(|(_, is_behind)| !is_behind).last().map_or(0, |(index, _)| index + 1);
            Some(Blockade { hold: (Reason::Stream, until), open: start..end })
        };
        scene.sitters.iter().filter_map(blockade).collect()
    }
}
