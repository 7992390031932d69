//! Rings: along a rail, through the hosts in the order of their domains, and within a host as `NCCL_RINGS` asks.
//!
//! Among n hosts there are n - 1 hops, in each of which every host passes one block to the next. That is the least
//! traffic for any n, with two peers, and each domain is left only once; but the latency grows with n. A block's sum
//! starts at the host after its owner, so a ring does not reduce in the fixed order. Each credit goes one hop early.

use super::builder::Builder;
use super::stage::{Stage, Steps};
use crate::request::Ending;
use crate::{Cells, Phase, Span};

impl<'a> Builder<'a> {
    /// From this host's shard to its block of the total, through two slots that take turns.
    pub fn ring_reduce_scatter(&mut self, shard: Span) -> Span {
        let (numerics, hops) = (self.job.numerics, self.job.topology.hosts() - 1);
        let ((previous, next), block) = (self.ring_neighbours(), self.block_behind());
        let room = Cells::at(0, self.job.grid.largest_block());
        let [even, odd, sum] = [(); 3].map(|()| self.scratch.take(room, numerics.hop));
        let total = self.scratch.take(block(0), numerics.total.width);
        let slot = move |hop: usize| match hop {
            0 => Span { width: shard.width, ..even.holding(block(2)) },
            _ => [even, odd][hop % 2].holding(block(hop + 2)),
        };
        self.stages.push(Stage::lazy(Phase::BetweenHosts, hops, move |hop, steps| {
            credited_hops(hop, hops).for_each(|hop| steps.credit(previous, slot(hop)));
            steps.send(next, if hop == 0 { shard.part(block(1)) } else { sum.holding(block(hop + 1)) });
            steps.receive(previous);
            let cells = block(hop + 2);
            let (to, ending) =
                if hop + 1 == hops { (total, numerics.total) } else { (sum.holding(cells), Ending::plain(sum.width)) };
            steps.reduce([slot(hop), shard.part(cells)], to, ending.arithmetic);
        }));
        total
    }

    /// From this host's block to the whole shard.
    pub fn ring_all_gather(&mut self, own: Span) -> Span {
        let hops = self.job.topology.hosts() - 1;
        let ((previous, next), block) = (self.ring_neighbours(), self.block_behind());
        let shard = self.scratch.take(self.job.grid.shard(self.local), own.width);
        self.stages.push(Stage::lazy(Phase::BetweenHosts, hops, move |hop, steps| {
            credited_hops(hop, hops).for_each(|hop| steps.credit(previous, shard.part(block(hop + 1))));
            if hop == 0 {
                steps.copy(own, shard.part(own.cells));
            }
            steps.send(next, shard.part(block(hop)));
            steps.receive(previous);
        }));
        shard
    }

    /// Gathers the rails' shards into `whole`, round `ring`, which odd hosts follow backward as in RCCL.
    pub fn gather_round_host_ring(&mut self, ring: &[usize], held: Option<Span>, whole: Span) {
        let (grid, rails, size) = (self.job.grid, self.job.topology.rails(), ring.len());
        let ring = Vec::from_iter(ring.iter().map(|&nth| self.job.topology.on_device(self.host, nth)));
        let place = ring.iter().position(|&local| local == self.local).expect("a usable ring has every rank");
        let behind = |by: usize| ring[if self.host % 2 == 1 { place + by } else { place + size - by } % size];
        let shard = |by, peer| (behind(by) < rails).then(|| (peer, whole.part(grid.shard(behind(by)))));
        let mut steps = Steps::default();
        if let Some(held) = held {
            steps.copy(held, whole.part(held.cells));
        }
        for hop in 0..size - 1 {
            let send = shard(hop, self.members[behind(size - 1)]);
            steps.swap(self.rank, send.as_slice(), shard(hop + 1, self.members[behind(1)]).as_slice(), self.scratch);
        }
        self.stages.push(Stage::listed(Phase::WithinHost, steps));
    }

    fn ring_neighbours(&self) -> (usize, usize) {
        let topology = self.job.topology;
        let ahead = |by| self.rail_peer(topology.host_at(topology.place_of(self.host) + by));
        (ahead(topology.hosts() - 1), ahead(1))
    }

    /// The block of the host that is so many places before this one.
    fn block_behind(&self) -> impl Fn(usize) -> Cells + Copy + use<'a> {
        let (topology, grid, rail) = (self.job.topology, self.job.grid, self.local);
        let place = topology.place_of(self.host) + topology.hosts();
        move |by| grid.block(rail, topology.host_at(place - by))
    }
}

/// The hops whose credits are given at the start of `hop`.
fn credited_hops(hop: usize, hops: usize) -> std::ops::Range<usize> {
    hop + usize::from(hop > 0)..hops.min(hop + 2)
}
