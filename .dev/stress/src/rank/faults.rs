//! The faults that are in the program itself, and what the ranks do after a failure.

use std::time::Duration;

use fastrand::Rng;

use super::case::{Case, Message};
use super::work::{Done, Halt, Work, draw_bytes};
use crate::trial::{Cycle, Field, Trial};

/// The steps that a shrunk communicator must get right.
const STEPS_AFTER: u64 = 8;

impl Work<'_> {
    /// The step in which the victim differs from the rest.
    pub fn disagree(&mut self, field: Field) -> Done {
        let (is_victim, comm) = (self.rank == self.trial.victim, &self.team().comm);
        match Disagreement::draw(self.trial, field) {
            Disagreement::Calls(cases, _) => self.collective(0, cases[usize::from(is_victim)]),
            Disagreement::Lengths(messages) => self.relay(0, [messages[usize::from(is_victim)], messages[0]], 0),
            Disagreement::Meetings if is_victim => Ok(comm.split(Some(0), 0, None).map(drop)?),
            Disagreement::Meetings => Ok(comm.suspend()?),
        }
    }

    /// The step in which no rank can go on.
    pub fn deadlock(&mut self, cycle: Cycle) -> Done {
        if cycle == Cycle::Receives {
            return self.relay(0, [Message { seed: 0, bytes: 8 }; 2], usize::MAX);
        }
        let (parent, members) = (self.team().comm.clone(), self.team().members.clone());
        self.enter(parent.split(Some(0), 0, None)?.expect("it has a colour"), members);
        let mut order = [&*parent, &*self.team().comm];
        order.rotate_left(usize::from(self.rank == self.trial.victim));
        self.barriers(&order)
    }

    /// Shrinks until the survivors get through some steps, and returns who they are. `before_the_end` comes before
    /// their last call.
    pub fn recover(&mut self, before_the_end: impl Fn()) -> Result<Vec<usize>, String> {
        let mut troubles = Vec::new();
        // Each loss may cost a shrink, and the steps after another.
        while troubles.len() < 4 {
            let attempt = self.shrink().and_then(|()| {
                (0..STEPS_AFTER).try_for_each(|step| self.step(self.trial.steps + step))?;
                before_the_end();
                self.barrier()
            });
            match attempt {
                Ok(()) => return Ok(self.team().members.clone()),
                Err(Halt::Error(error, _)) => troubles.push(error.to_string()),
                Err(Halt::Wrong(what)) => return Err(format!("a wrong success: {what}")),
            }
        }
        Err(troubles.join("; then "))
    }

    fn shrink(&mut self) -> Done {
        self.teams.iter().for_each(|team| team.comm.revoke());
        self.stream.map_or(Ok(()), |stream| stream.synchronize())?;
        self.teams.truncate(1);
        let lost = self.team().comm.lost_ranks()?;
        // Only finding a stopped rank takes the short timeout.
        let config = self.config.clone().timeout(Duration::from_secs(10 * self.trial.hang));
        let comm = self.team().comm.shrink(&lost, self.trial.needs_timeout().then_some(&config))?;
        let members = self.team().members.iter().enumerate().filter(|(rank, _)| !lost.contains(rank));
        let members = members.map(|(_, &member)| member).collect();
        self.leave();
        self.enter(comm, members);
        Ok(())
    }
}

/// In each pair, the victim's is the second.
pub enum Disagreement {
    Calls([Case; 2], [String; 2]),
    Lengths([Message; 2]),
    Meetings,
}

impl Disagreement {
    pub fn draw(trial: &Trial, field: Field) -> Self {
        let random = &mut Rng::with_seed(!trial.seed);
        let bytes = draw_bytes(random, false).min(1 << 20);
        match field {
            Field::Meeting => Self::Meetings,
            Field::Length => {
                let other = if random.bool() { bytes + 1 } else { draw_bytes(random, false) };
                Self::Lengths([bytes, other + usize::from(other == bytes)].map(|bytes| Message { seed: 0, bytes }))
            }
            _ => {
                let (cases, words) = Case::draw_pair(random, trial.size(), bytes, field);
                Self::Calls(cases, words)
            }
        }
    }

    /// What an error must say of the two sides.
    pub fn words(self) -> [String; 2] {
        match self {
            Self::Calls(_, words) => words,
            Self::Lengths(messages) => messages.map(|message| format!("count {} bytes", message.bytes)),
            Self::Meetings => ["suspend".into(), "split".into()],
        }
    }
}
