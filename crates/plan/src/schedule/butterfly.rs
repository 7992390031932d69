//! Recursive halving and doubling, and radix-k exchange, for any number of hosts.
//!
//! The fixed order splits n hosts after the largest power of two below n. Read from the leaves, that combines aligned
//! groups of 2, 4, 8, ... hosts, of which the last may be short. So each level here joins `radix` aligned groups: a
//! host trades with those whose numbers differ from its own in one digit, lowest digit first. As the radix is a power
//! of two, one ordered reduce of its inputs is the same tree.
//!
//! *Ascending*, a host sends each peer either its whole shard (exchange: few hops, for small calls) or just the blocks
//! that the peer is to keep (halving: it sends less than one shard in all). *Descending* is halving run backward, and
//! gathers the blocks. With one source, ascending broadcasts or scatters; with one sink, it reduces and descending
//! gathers. A host has (radix - 1) peers a level.
//!
//! The usual way to reach a power of two is to add the extra hosts into others first, which would change the order.
//! Instead the hosts are padded with *seats* that have no input and no block, and only pass data on. Host h plays the
//! seat half the padded count above it. That can double its traffic and its peers, but no more, whereas leaving the
//! seats out would have the last of 2^k + 1 hosts send to all the others.
//!
//! One host's result is already rounded, and travels in the element type. A sum of several hosts travels wide.

use super::builder::{Builder, staggered};
use super::stage::{Stage, Steps};
use crate::request::Ending;
use crate::{Phase, Span};

/// The hosts that have an input, or that need the result.
#[derive(Clone, Copy)]
pub enum Hosts {
    All,
    Only(usize),
}

/// A level joins groups of `below` seats into groups of `above`.
#[derive(Clone, Copy)]
pub struct Level {
    pub below: usize,
    pub above: usize,
}

impl Level {
    /// The seats that trade with `seat`, itself among them, ascending.
    fn peers(self, seat: usize) -> impl Iterator<Item = usize> {
        let first = seat / self.above * self.above + seat % self.below;
        (0..self.above).step_by(self.below).map(move |offset| first + offset)
    }
}

pub fn levels(hosts: usize, radix: usize) -> impl DoubleEndedIterator<Item = Level> {
    let padded = hosts.next_power_of_two();
    let below = (0..padded.ilog2()).step_by(radix.ilog2() as usize).map(|bits| 1 << bits);
    below.map(move |below| Level { below, above: padded.min(below * radix) })
}

#[derive(Clone, Copy)]
struct Seats {
    hosts: usize,
    half: usize,
}

impl Seats {
    fn new(hosts: usize) -> Self {
        Self { hosts, half: hosts.next_power_of_two() / 2 }
    }

    /// Its own first.
    fn played_by(self, host: usize) -> impl Iterator<Item = (usize, usize)> {
        let has_second = host < self.half && host + self.half >= self.hosts;
        [host, host + self.half].into_iter().take(1 + usize::from(has_second)).enumerate()
    }

    /// The host that plays `seat`, and which of its two seats that is.
    fn player(self, seat: usize) -> (usize, usize) {
        if seat < self.hosts { (seat, 0) } else { (seat - self.half, 1) }
    }

    /// How many of `some` are in the aligned group of `size` seats around `seat`.
    fn in_group(self, some: Hosts, seat: usize, size: usize) -> usize {
        match some {
            Hosts::All => self.hosts.saturating_sub(seat / size * size).min(size),
            Hosts::Only(host) => usize::from(host / size == seat / size),
        }
    }

    /// Whether the levels above groups of `size` lead from `seat` to one of `some`.
    fn leads_to(self, some: Hosts, seat: usize, size: usize) -> bool {
        match some {
            Hosts::All => seat % size < self.hosts,
            Hosts::Only(host) => seat % size == host % size,
        }
    }
}

impl Builder<'_> {
    /// From each source's shard to each sink's block of their reduction, or to the whole shard if it has no blocks.
    pub fn ascend(&mut self, radix: usize, shard: Option<Span>, sources: Hosts, sinks: Hosts) -> Option<Span> {
        let (grid, numerics, seats) = (self.job.grid, self.job.numerics, Seats::new(self.job.topology.hosts()));
        // Every message has a slot of its own, so all the credits can go first, and cost one hop between them.
        let (mut credits, mut steps) = (Steps::default(), Steps::default());
        let mut held = [shard, None];
        for level in levels(seats.hosts, radix) {
            let mut sends = Vec::new();
            for (seat, span) in seats.played_by(self.host).filter_map(|(role, seat)| Some((seat, held[role]?))) {
                for peer in level.peers(seat).filter(|&peer| seats.leads_to(sinks, peer, level.above)) {
                    let cells = grid.blocks(self.local, peer, level.above);
                    sends.push((self.rail_peer(seats.player(peer).0), span.part(cells)));
                }
            }
            staggered(self.rank, &sends).filter(|send| send.0 != self.rank).for_each(|(to, span)| steps.send(to, span));

            let before = std::mem::take(&mut held);
            for (role, seat) in seats.played_by(self.host).filter(|it| seats.leads_to(sinks, it.1, level.above)) {
                let cells = grid.blocks(self.local, seat, level.above);
                let mut operands = Vec::new();
                for peer in level.peers(seat) {
                    let (summed, (host, its_role)) = (seats.in_group(sources, peer, level.below), seats.player(peer));
                    if host == self.host {
                        operands.extend(before[its_role].map(|span| span.part(cells)));
                    } else if summed > 0 {
                        let slot = self.scratch.take(cells, if summed > 1 { numerics.wide } else { numerics.narrow });
                        credits.credit(self.rail_peer(host), slot);
                        steps.receive(self.rail_peer(host));
                        operands.push(slot);
                    }
                }
                held[role] = operands.first().copied();
                if operands.len() > 1 {
                    let ending = if level.above > seats.half { numerics.total } else { Ending::plain(numerics.wide) };
                    let sum = self.scratch.take(cells, ending.width);
                    steps.reduce(operands, sum, ending.arithmetic);
                    held[role] = Some(sum);
                }
            }
        }
        credits.0.append(&mut steps.0);
        self.stages.push(Stage::listed(Phase::BetweenHosts, credits));
        held[0]
    }

    /// From each host's block to the whole shard on each sink.
    pub fn descend(&mut self, radix: usize, block: Span, sinks: Hosts) -> Option<Span> {
        let (grid, rail, seats) = (self.job.grid, self.local, Seats::new(self.job.topology.hosts()));
        let (mut credits, mut steps) = (Steps::default(), Steps::default());
        let images =
            Vec::from_iter(seats.played_by(self.host).map(|_| self.scratch.take(grid.shard(rail), block.width)));
        steps.copy(block, images[0].part(block.cells));
        for level in levels(seats.hosts, radix).rev() {
            let has_blocks = |seat| seats.leads_to(Hosts::All, seat, level.above);
            let needs_more = |seat| seats.in_group(sinks, seat, level.below) > 0;
            let mut sends = Vec::new();
            for (role, seat) in seats.played_by(self.host).filter(|it| has_blocks(it.1)) {
                let blocks = images[role].part(grid.blocks(rail, seat, level.above));
                for peer in level.peers(seat).filter(|&peer| peer != seat && needs_more(peer)) {
                    match seats.player(peer) {
                        (host, other) if host == self.host => steps.copy(blocks, images[other].part(blocks.cells)),
                        (host, _) => sends.push((self.rail_peer(host), blocks)),
                    }
                }
            }
            staggered(self.rank, &sends).for_each(|(to, span)| steps.send(to, span));
            for (role, seat) in seats.played_by(self.host).filter(|it| needs_more(it.1)) {
                for peer in level.peers(seat).filter(|&peer| has_blocks(peer) && seats.player(peer).0 != self.host) {
                    let from = self.rail_peer(seats.player(peer).0);
                    credits.credit(from, images[role].part(grid.blocks(rail, peer, level.above)));
                    steps.receive(from);
                }
            }
        }
        credits.0.append(&mut steps.0);
        self.stages.push(Stage::listed(Phase::BetweenHosts, credits));
        (seats.in_group(sinks, self.host, 1) > 0).then_some(images[0])
    }
}
