//! What each output must hold. This follows the guarantees, and takes no width or scale from the schedules.

use std::collections::HashSet;

use oxccl_core::Collective::*;
use oxccl_core::{DataType, ReduceOp};

use super::memory::{Memory, Run};
use super::terms::{Node, Term, Terms};
use super::{Fault, FaultKind};
use crate::Plan;
use crate::plan::Job;

pub fn check(plan: &Plan, terms: &mut Terms, memories: &[Memory]) -> Result<(), Fault> {
    let job = &plan.job;
    let total = job.order_is_fixed().then(|| fixed_total(job, terms));
    let (mut accepted, mut first_totals) = (HashSet::new(), None);
    for (rank, memory) in memories.iter().enumerate().filter(|(_, memory)| memory.output.count() > 0) {
        let fault = |kind, what| Err(Fault::new(kind, format!("the output of rank {rank} {what}")));
        let Ok(runs) = memory.read(plan, job.output(memory.output)) else {
            return fault(FaultKind::Coverage, "is not written in full");
        };
        if !job.request.combines() {
            if runs != moved(job, terms, rank, memory) {
                return fault(FaultKind::WrongResult, "has data from the wrong place");
            }
            continue;
        }
        let (mut totals, mut cell) = (Vec::new(), memory.output.start);
        for run in runs {
            let is_right = |term: &Term| match total {
                Some(total) => *term == total,
                None => !accepted.insert(*term) || has_each_input_once(job, terms, *term),
            };
            match before_finish(job, terms, run.term, rank).filter(is_right).filter(|_| run.origin == cell) {
                Some(term) => totals.push(Run { term, ..run }),
                None => return fault(FaultKind::WrongResult, "is not the promised reduction"),
            }
            cell += run.cells;
        }
        if job.request.collective == AllReduce && *first_totals.get_or_insert_with(|| totals.clone()) != totals {
            return fault(FaultKind::WrongResult, "can differ from that of rank 0");
        }
    }
    Ok(())
}

fn moved(job: &Job, terms: &mut Terms, rank: usize, memory: &Memory) -> Vec<Run> {
    let whole = |term| vec![Run { cells: memory.output.count() as u32, origin: memory.output.start, term }];
    match job.request.collective {
        AllGather | Gather => whole(terms.make(Node::Part)),
        AllToAll => {
            let origin = job.grid.part(rank).start;
            let sources = (0..memory.output.end).map(|cell| Node::Input(job.grid.rank_of_part(cell) as u32));
            sources.map(|node| Run { cells: 1, origin, term: terms.make(node) }).collect()
        }
        _ => whole(terms.make(Node::Input(job.request.root as u32))),
    }
}

fn averages(job: &Job) -> bool {
    job.request.collective.reduces() && job.request.op == ReduceOp::Avg
}

fn is_rounded(job: &Job) -> bool {
    job.request.is_inexact() && job.request.dtype.size() < 4
}

/// The total, before it is divided, biased and rounded.
fn fixed_total(job: &Job, terms: &mut Terms) -> Term {
    let (topology, several) = (job.topology, job.topology.hosts() > 1);
    let most_ranks = (0..topology.hosts()).map(|host| topology.members(host).len()).max().unwrap_or(1);
    let scales = several && averages(job) && is_rounded(job) && job.request.dtype != DataType::Bf16;
    let k = if scales { (0..).find(|k| 1 << k >= most_ranks).expect("there is one") } else { 0 };
    let mut partials = Vec::new();
    for host in 0..topology.hosts() {
        let inputs = Vec::from_iter(topology.members(host).iter().map(|&rank| {
            let input = terms.make(Node::Input(rank as u32));
            terms.make_if(job.request.premultiplied, input, |input| Node::Scaled(input, rank as u32))
        }));
        let partial = terms.tree(&inputs);
        let partial = terms.make(Node::Shifted(partial, -k));
        partials.push(terms.make_if(several && is_rounded(job), partial, Node::Rounded));
    }
    let total = terms.tree(&partials);
    terms.make(Node::Shifted(total, k))
}

/// Takes off the last rounding, the bias and the division, if just those that belong are there.
fn before_finish(job: &Job, terms: &Terms, mut term: Term, rank: usize) -> Option<Term> {
    if let Node::Rounded(inner) = terms.node(term) {
        term = inner;
    }
    if job.request.biased {
        let Node::Biased(inner, owner) = terms.node(term) else { return None };
        term = (owner as usize == rank).then_some(inner)?;
    }
    match terms.node(term) {
        Node::Divided(inner) if averages(job) => Some(inner),
        _ => (!averages(job)).then_some(term),
    }
}

/// Where the order is free, `total` must still be the same number in exact arithmetic.
fn has_each_input_once(job: &Job, terms: &Terms, total: Term) -> bool {
    let mut is_seen = vec![false; job.topology.ranks()];
    let mut pending = vec![(total, 0i32, None)];
    while let Some((term, exponent, scalar)) = pending.pop() {
        match terms.node(term) {
            Node::Combined(left, right) => pending.extend([(left, exponent, scalar), (right, exponent, scalar)]),
            Node::Rounded(inner) => pending.push((inner, exponent, scalar)),
            Node::Shifted(inner, by) => pending.push((inner, exponent + i32::from(by), scalar)),
            Node::Scaled(inner, owner) if scalar.is_none() => pending.push((inner, exponent, Some(owner))),
            Node::Input(rank) if exponent == 0 && scalar == job.request.premultiplied.then_some(rank) => {
                if std::mem::replace(&mut is_seen[rank as usize], true) {
                    return false;
                }
            }
            _ => return false,
        }
    }
    !is_seen.contains(&false)
}
