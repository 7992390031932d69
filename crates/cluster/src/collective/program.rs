//! One rank's steps for one kind of call, in the form in which lanes run them.

use oxccl_core::{Result, ensure};
use oxccl_plan::{Arithmetic, Event, Plan, Recipe, Span, Stage, Step};
use rustc_hash::FxHashMap;

use super::forward::{Overlap, forward};
use crate::Route;
use crate::keys::MESSAGES_PER_ROUND;
use crate::mesh::Home;

pub struct Program {
    pub recipe: Recipe,
    /// For each of the lanes that differ.
    pub lanes: Vec<Vec<Op>>,
    /// Whether small messages go as notes, without waiting for their credits. Every rank of a collective with no root
    /// waits for all others in each round, so those cannot pile up. With a root they could, and a sender could finish
    /// although its receiver disagrees.
    pub is_eager: bool,
}

/// A put waits for its credit in the channel, so no step does.
#[derive(Debug)]
pub enum Op {
    Offer(Message, Span),
    Await(Message),
    Put(Message, Span),
    Copy { from: Span, to: Span },
    Reduce { inputs: Box<[Span]>, to: Span, arithmetic: Arithmetic },
}

/// The `nth` of a round in one direction between this rank and `peer`.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub peer: usize,
    pub nth: u32,
}

impl Program {
    /// For the rank at `place` in the plan, whose other places `rank_of` turns into ranks.
    pub fn new(
        plan: &Plan,
        (place, rank_of): (usize, impl Fn(usize) -> usize),
        overlap: Overlap,
        home: &Home,
    ) -> Result<Self> {
        let lane = |lane| {
            let mut steps = Vec::from_iter(plan.stages(place, lane).into_iter().flat_map(Stage::into_steps));
            let writes_anywhere = |peer| home.directory.route(home.rank, rank_of(peer)) != Route::Shared;
            forward(&mut steps, plan, overlap, writes_anywhere);
            number(steps, &rank_of)
        };
        let lanes = (0..plan.distinct_lanes()).map(lane).collect::<Result<_>>()?;
        Ok(Self {
            recipe: plan.recipe(),
            lanes,
            is_eager: plan.allows_packets() && !plan.request().collective.has_root(),
        })
    }
}

fn number(steps: Vec<Step>, rank_of: impl Fn(usize) -> usize) -> Result<Vec<Op>> {
    // For each peer: its offers, their waits, and its puts so far.
    let mut counts = FxHashMap::<usize, [u32; 3]>::default();
    let mut next = |peer, kind: usize| {
        let count = &mut counts.entry(peer).or_default()[kind];
        *count += 1;
        Message { peer: rank_of(peer), nth: *count - 1 }
    };
    let ops = steps.into_iter().filter_map(|step| match step {
        Step::Signal { to, credit } => Some(Op::Offer(next(to, 0), credit)),
        Step::Wait { from, event: Event::Put } => Some(Op::Await(next(from, 1))),
        Step::Wait { event: Event::Credit, .. } => None,
        Step::Put { to, from } => Some(Op::Put(next(to, 2), from)),
        Step::Copy { from, to } => Some(Op::Copy { from, to }),
        Step::Reduce { inputs, to, arithmetic } => Some(Op::Reduce { inputs, to, arithmetic }),
    });
    let ops = ops.collect();
    let fits = counts.values().flatten().all(|&count| count <= MESSAGES_PER_ROUND);
    ensure!(fits, Internal, "a round has more than {MESSAGES_PER_ROUND} messages for one peer");
    Ok(ops)
}
