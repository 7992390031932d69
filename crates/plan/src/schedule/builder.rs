//! What every algorithm uses to write its steps.

use super::stage::{Stage, Steps};
use crate::plan::Job;
use crate::{Arithmetic, Buffer, Cells, Event, Span, Step};

/// One rank's stages so far, on one lane.
pub struct Builder<'a> {
    pub job: Job<'a>,
    pub rank: usize,
    pub lane: usize,
    pub host: usize,
    /// The rank's place in its host, which is its rail if it has one.
    pub local: usize,
    pub members: &'a [usize],
    pub scratch: Scratch,
    pub stages: Vec<Stage<'a>>,
}

impl<'a> Builder<'a> {
    pub fn new(job: Job<'a>, rank: usize, lane: usize) -> Self {
        let (host, local) = (job.topology.host_of(rank), job.topology.local_of(rank));
        let (members, lane) = (job.topology.members(host), lane % job.period());
        Self { job, rank, lane, host, local, members, scratch: Scratch(0), stages: Vec::new() }
    }

    pub fn is_on_rail(&self) -> bool {
        self.local < self.job.topology.rails()
    }

    /// The rank of `host` on this rank's rail.
    pub fn rail_peer(&self, host: usize) -> usize {
        self.job.topology.members(host)[self.local]
    }

    pub fn root_host(&self) -> Option<usize> {
        let request = self.job.request;
        request.collective.has_root().then(|| self.job.topology.host_of(request.root))
    }
}

/// The start of the free scratch. What is taken from a copy is free again for the next stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scratch(u32);

impl Scratch {
    pub fn take(&mut self, cells: Cells, width: u8) -> Span {
        let buffer = Buffer::Scratch(self.0);
        self.0 += slot_size(cells.count(), width) as u32;
        Span { buffer, cells, width }
    }
}

/// Rounded up, so that an `f32` is aligned after any number of narrower elements.
pub fn slot_size(cells: usize, width: u8) -> usize {
    (cells * usize::from(width)).next_multiple_of(4)
}

impl Steps {
    pub fn credit(&mut self, to: usize, credit: Span) {
        self.0.push(Step::Signal { to, credit });
    }

    pub fn send(&mut self, to: usize, from: Span) {
        self.0.extend([Step::Wait { from: to, event: Event::Credit }, Step::Put { to, from }]);
    }

    pub fn receive(&mut self, from: usize) {
        self.0.push(Step::Wait { from, event: Event::Put });
    }

    pub fn copy(&mut self, from: Span, to: Span) {
        self.0.push(Step::Copy { from, to });
    }

    pub fn reduce(&mut self, inputs: impl Into<Box<[Span]>>, to: Span, arithmetic: Arithmetic) {
        self.0.push(Step::Reduce { inputs: inputs.into(), to, arithmetic });
    }

    /// Sends and receives among any ranks, which may include `rank` itself. All sources are read before any of the
    /// user's memory is written.
    pub fn swap(&mut self, rank: usize, sends: &[(usize, Span)], receives: &[(usize, Span)], mut scratch: Scratch) {
        let mut arrivals = Vec::new();
        for &(peer, to) in receives.iter().filter(|(peer, _)| *peer != rank) {
            let slot = if to.buffer == Buffer::Output { scratch.take(to.cells, to.width) } else { to };
            self.credit(peer, slot);
            arrivals.push((peer, slot, to));
        }
        for (peer, from) in staggered(rank, sends).filter(|(peer, _)| *peer != rank) {
            self.send(peer, from);
        }
        if let Some((from, to)) = span_of(rank, sends).zip(span_of(rank, receives)) {
            self.copy(from, to);
        }
        for (peer, slot, to) in arrivals {
            self.receive(peer);
            if slot != to {
                self.copy(slot, to);
            }
        }
    }
}

pub fn span_of(rank: usize, spans: &[(usize, Span)]) -> Option<Span> {
    spans.iter().find(|(peer, _)| *peer == rank).map(|&(_, span)| span)
}

/// Starts with the peers after `rank`, so that not all send to the same one first. One peer's sends keep their order.
pub fn staggered(rank: usize, sends: &[(usize, Span)]) -> impl Iterator<Item = (usize, Span)> {
    let after = sends.iter().filter(move |(peer, _)| *peer > rank);
    after.chain(sends.iter().filter(move |(peer, _)| *peer <= rank)).copied()
}
