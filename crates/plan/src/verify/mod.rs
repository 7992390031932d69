//! Checks all ranks' steps together, on symbols in place of data.
//!
//! It runs one round of each different lane, in one interleaving. That proves these for every interleaving:
//!
//! - **No deadlock.** A wait names its peer and its kind, and nothing else blocks. So each rank's steps depend only on
//!   what it is sent, and if one order of the ranks finishes, all do. The only buffers are the credited ranges, and the
//!   queues of at most [`MAX_CREDITS`](crate::MAX_CREDITS).
//! - **No race.** The only access to another rank's memory is a put, which happens after the credit that it waited for
//!   and before the receiver's wait for it. So there is no race if the receiver, in its own order of steps, leaves the
//!   range alone between those two. That is checked at every access.
//! - **Any rounds and calls may follow.** A round reads no scratch that it has not written, stays within its lane's,
//!   and ends with every credit used and every put awaited. So it leaves nothing for the next to meet, whatever that
//!   is, and a rank that has gone ahead can only queue credits, which are behind this round's.
//! - **The result.** Every cell of each output is written once, with the promised expression: the tree, the roundings,
//!   the scaling and the bias. No input is read after an in-place call could have overwritten it.

mod machine;
mod memory;
mod promise;
mod terms;
#[cfg(test)]
mod tests;

use std::fmt;

use self::machine::Machine;
use crate::{Plan, Stage, Step};

/// What [`verify`] went through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Proof {
    /// Steps, of all ranks.
    pub steps: u64,
    /// The most ranks on other hosts that any rank trades with on a lane.
    pub most_remote_peers: usize,
    /// The most bytes that any rank puts to other hosts, or gets from them, in a round of one element a cell.
    pub most_remote_bytes: usize,
}

/// What is wrong with a schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// Which property fails.
    pub kind: FaultKind,
    /// Where and how.
    pub message: String,
}

/// The ways in which a schedule can be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// A rank waits for ever.
    Deadlock,
    /// Two accesses to the same memory are not ordered.
    Race,
    /// A round depends on scratch from before it, or leaves a credit or a put for the next.
    Leftover,
    /// A step is outside its buffer or its phase, its operands do not fit each other, or a queue overflows.
    Malformed,
    /// An input is read that an in-place call has overwritten.
    InPlace,
    /// Part of an output is not written, or is written twice.
    Coverage,
    /// An output is not what was promised.
    WrongResult,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}

impl Fault {
    fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

/// Proves that `plan` has no deadlock and no race, is safe before and after any other, and gives the promised result.
///
/// Time and memory grow with the steps of all ranks: for a ring or an all-to-all, as the square of the hosts.
pub fn verify(plan: &Plan) -> Result<Proof, Fault> {
    let mut proof = Proof::default();
    for lane in 0..plan.distinct_lanes() {
        let steps_of = |rank| plan.stages(rank, lane).into_iter().flat_map(in_phase);
        check(plan, steps_of, &mut proof).map_err(|fault| fault.within(format_args!("lane {lane}")))?;
    }
    Ok(proof)
}

fn in_phase(stage: Stage<'_>) -> impl Iterator<Item = (crate::Phase, Step)> {
    let phase = stage.phase();
    stage.into_steps().map(move |step| (phase, step))
}

fn check<I>(plan: &Plan, steps_of: impl Fn(usize) -> I, proof: &mut Proof) -> Result<(), Fault>
where
    I: Iterator<Item = (crate::Phase, Step)>,
{
    let mut machine = Machine::new(plan);
    machine.run((0..plan.job.topology.ranks()).map(steps_of).collect(), proof)?;
    promise::check(plan, &mut machine.terms, &machine.memories)
}
