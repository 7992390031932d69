//! Runs every rank's steps of one round, each rank until it must wait.

use oxccl_core::Collective;

use super::memory::{Memory, Run, append};
use super::terms::{Node, Terms};
use super::{Fault, FaultKind, Proof};
use crate::{Arithmetic, Event, MAX_CREDITS, Phase, Plan, Span, Step};

pub struct Machine<'a> {
    plan: &'a Plan<'a>,
    pub terms: Terms,
    pub memories: Vec<Memory>,
    ranks: Vec<Rank>,
    runnable: Vec<usize>,
}

#[derive(Default)]
struct Rank {
    /// The credits that it has given, oldest first, until it has waited for their puts.
    credits: Vec<Credit>,
    waits_for: Option<(usize, Event)>,
    steps: u64,
    remote_peers: Vec<u32>,
    /// Put, and received.
    remote_bytes: [usize; 2],
}

struct Credit {
    peer: usize,
    span: Span,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Signalled,
    /// The peer has waited for it.
    Seen,
    Used(Vec<Run>),
}

impl<'a> Machine<'a> {
    pub fn new(plan: &'a Plan<'a>) -> Self {
        let (mut terms, count) = (Terms::default(), plan.job.topology.ranks());
        let gathers = matches!(plan.job.request.collective, Collective::AllGather | Collective::Gather);
        let mut input_of = |rank| terms.make(if gathers { Node::Part } else { Node::Input(rank as u32) });
        let memories = (0..count).map(|rank| Memory::new(plan, rank, input_of(rank))).collect();
        let ranks = (0..count).map(|_| Rank::default()).collect();
        Self { plan, terms, memories, ranks, runnable: (0..count).rev().collect() }
    }

    pub fn run(
        &mut self,
        mut programs: Vec<impl Iterator<Item = (Phase, Step)>>,
        proof: &mut Proof,
    ) -> Result<(), Fault> {
        while let Some(rank) = self.runnable.pop() {
            while self.ranks[rank].waits_for.is_none() {
                let Some((phase, step)) = programs[rank].next() else { break };
                let index = self.ranks[rank].steps;
                let place = |fault: Fault| fault.within(format_args!("rank {rank}, step {index}, {step:?}"));
                self.step(rank, phase, &step).map_err(place)?;
                self.ranks[rank].steps += 1;
            }
        }
        let mut waiting = self.ranks.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.waits_for?)));
        if let Some((rank, (peer, event))) = waiting.next() {
            let message = format!("rank {rank} waits for ever for a {event:?} from rank {peer}");
            return Err(Fault::new(FaultKind::Deadlock, message));
        }
        for (rank, it) in self.ranks.iter().enumerate() {
            if let Some(Credit { peer, .. }) = it.credits.first() {
                let message = format!("rank {rank} ends the round with scratch still open to rank {peer}");
                return Err(Fault::new(FaultKind::Leftover, message));
            }
            proof.steps += it.steps;
            proof.most_remote_peers = proof.most_remote_peers.max(it.remote_peers.len());
            proof.most_remote_bytes = proof.most_remote_bytes.max(it.remote_bytes[0]).max(it.remote_bytes[1]);
        }
        Ok(())
    }

    fn step(&mut self, rank: usize, phase: Phase, step: &Step) -> Result<(), Fault> {
        let plan = self.plan;
        match *step {
            Step::Signal { to, credit } => {
                self.meet(rank, to, phase, 1, credit)?;
                self.memories[rank].open(plan, credit)?;
                let credits = &mut self.ranks[rank].credits;
                if credits.iter().filter(|it| it.peer == to).count() == MAX_CREDITS {
                    return Err(Fault::new(FaultKind::Malformed, "the queue of credits overflows"));
                }
                credits.push(Credit { peer: to, span: credit, state: State::Signalled });
                self.wake(to, rank, Event::Credit)
            }
            Step::Wait { from, event } => {
                if from >= self.ranks.len() || !self.take(rank, from, event)? {
                    self.ranks[rank].waits_for = Some((from, event));
                }
                Ok(())
            }
            Step::Put { to, from } => {
                self.meet(rank, to, phase, 0, from)?;
                let runs = self.memories[rank].read(plan, from)?;
                let credit = self.ranks[to].credits.iter_mut().find(|it| it.peer == rank && it.state == State::Seen);
                let credit = credit.ok_or_else(|| Fault::new(FaultKind::Race, "it has not waited for a credit"))?;
                ensure_alike(from, credit.span)?;
                credit.state = State::Used(runs);
                self.wake(to, rank, Event::Put)
            }
            Step::Copy { from, to } => {
                ensure_alike(from, to)?;
                ensure_apart(from, to)?;
                let runs = self.memories[rank].read(plan, from)?;
                self.memories[rank].write(plan, to, &runs)
            }
            Step::Reduce { ref inputs, to, arithmetic } => {
                inputs.iter().try_for_each(|&input| ensure_apart(input, to))?;
                let runs = self.reduce(rank, inputs, to, arithmetic)?;
                self.memories[rank].write(plan, to, &runs)
            }
        }
    }

    /// Checks and counts a message of `span` in one `direction`.
    fn meet(&mut self, rank: usize, peer: usize, phase: Phase, direction: usize, span: Span) -> Result<(), Fault> {
        let topology = self.plan.job.topology;
        if peer == rank || peer >= topology.ranks() {
            return Err(Fault::new(FaultKind::Malformed, "there is no such peer"));
        }
        if topology.host_of(peer) != topology.host_of(rank) {
            if phase == Phase::WithinHost {
                return Err(Fault::new(FaultKind::Malformed, "it leaves the host in a stage that is marked not to"));
            }
            let it = &mut self.ranks[rank];
            it.remote_bytes[direction] += span.cells.count() * usize::from(span.width);
            if let Err(place) = it.remote_peers.binary_search(&(peer as u32)) {
                it.remote_peers.insert(place, peer as u32);
            }
        }
        Ok(())
    }

    fn wake(&mut self, rank: usize, from: usize, event: Event) -> Result<(), Fault> {
        if self.ranks[rank].waits_for == Some((from, event)) && self.take(rank, from, event)? {
            self.ranks[rank].waits_for = None;
            self.runnable.push(rank);
        }
        Ok(())
    }

    /// Consumes the event if it has happened.
    fn take(&mut self, rank: usize, from: usize, event: Event) -> Result<bool, Fault> {
        if event == Event::Credit {
            let credit = self.ranks[from].credits.iter_mut().find(|it| it.peer == rank && it.state == State::Signalled);
            return Ok(credit.map(|credit| credit.state = State::Seen).is_some());
        }
        let credits = &mut self.ranks[rank].credits;
        let Some(oldest) = credits.iter().position(|it| it.peer == from) else { return Ok(false) };
        let State::Used(runs) = &credits[oldest].state else { return Ok(false) };
        self.memories[rank].fill(self.plan, credits[oldest].span, runs)?;
        credits.remove(oldest);
        Ok(true)
    }

    fn reduce(&mut self, rank: usize, inputs: &[Span], to: Span, arithmetic: Arithmetic) -> Result<Vec<Run>, Fault> {
        if inputs.is_empty() || inputs.iter().any(|input| input.cells != to.cells) {
            return Err(Fault::new(FaultKind::Malformed, "its operands are not the same cells"));
        }
        let read = |&input: &Span| self.memories[rank].read(self.plan, input);
        let mut operands = inputs.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        operands.iter_mut().for_each(|runs| runs.reverse());
        let (terms, rank, rounds) = (&mut self.terms, rank as u32, to.width < self.plan.job.numerics.wide);
        let mut result = Vec::new();
        while let Some(&Run { origin, .. }) = operands[0].last() {
            let cells =
                operands.iter().filter_map(|runs| runs.last()).fold(u32::MAX, |least, run| least.min(run.cells));
            let mut values = Vec::with_capacity(operands.len());
            for runs in &mut operands {
                let run = runs.pop().filter(|run| run.origin == origin);
                let run = run.ok_or_else(|| Fault::new(FaultKind::WrongResult, "it combines different elements"))?;
                runs.extend((run.cells > cells).then(|| Run {
                    cells: run.cells - cells,
                    origin: origin + cells,
                    ..run
                }));
                values.push(terms.make_if(arithmetic.premultiply, run.term, |term| Node::Scaled(term, rank)));
            }
            let term = terms.tree(&values);
            let term = terms.make(Node::Shifted(term, arithmetic.exponent));
            let term = terms.make_if(arithmetic.divide, term, Node::Divided);
            let term = terms.make_if(arithmetic.bias, term, |term| Node::Biased(term, rank));
            append(&mut result, Run { cells, origin, term: terms.make_if(rounds, term, Node::Rounded) });
        }
        Ok(result)
    }
}

fn ensure_alike(from: Span, to: Span) -> Result<(), Fault> {
    if from.width == to.width && from.cells.count() == to.cells.count() {
        Ok(())
    } else {
        Err(Fault::new(FaultKind::Malformed, "the source and the target differ in length or width"))
    }
}

/// An executor may work through a step in any order, so its target is none of its sources.
fn ensure_apart(from: Span, to: Span) -> Result<(), Fault> {
    let bytes = |span: Span| match span.buffer {
        crate::Buffer::Scratch(at) => Some(at..at + span.cells.count() as u32 * u32::from(span.width)),
        _ => None,
    };
    if bytes(from).zip(bytes(to)).is_some_and(|(from, to)| from.start < to.end && to.start < from.end) {
        return Err(Fault::new(FaultKind::Race, "it overwrites its own source"));
    }
    Ok(())
}
