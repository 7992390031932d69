//! The algorithms in which a rank meets every rank, or every host.
//!
//! At turn t, number i meets number t - i, modulo their count. So both send and receive at once, and a rank has sent
//! the part for a peer before that peer's part overwrites it in place. Turns are taken a batch at a time, in the same
//! scratch.
//!
//! *Direct* sends each part once, and wins when parts are large. *Relay* first sorts parts by rail within the host. It
//! then needs one message and one connection for each host, not for each rank.

use std::ops::Range;

use oxccl_core::Collective;

use super::builder::Builder;
use super::stage::Stage;
use crate::{Cells, Phase};

/// The turns that are in flight at once on a lane.
pub const BATCH: usize = 128;

fn turns(batch: usize, count: usize) -> Range<usize> {
    batch * BATCH..count.min((batch + 1) * BATCH)
}

impl Builder<'_> {
    /// An all-to-all, a gather or a scatter.
    pub fn direct(&mut self) {
        let (job, rank, scratch, ranks) = (self.job, self.rank, self.scratch, self.job.topology.ranks());
        let (collective, root) = (job.request.collective, job.request.root);
        let meets_all = collective == Collective::AllToAll || rank == root;
        let count = if meets_all { ranks } else { 1 };
        let phase = if job.topology.hosts() > 1 { Phase::BetweenHosts } else { Phase::WithinHost };
        self.stages.push(Stage::lazy(phase, count.div_ceil(BATCH), move |batch, steps| {
            let (mut sends, mut receives) = (Vec::new(), Vec::new());
            for peer in turns(batch, count).map(|turn| if meets_all { (turn + ranks - rank) % ranks } else { root }) {
                // The cells of the sender's input and of the receiver's output, if anything goes that way.
                let message = |from, to| match collective {
                    Collective::Gather => (to == root).then_some([from, from]),
                    Collective::Scatter => (from == root).then_some([to, to]),
                    _ => Some([to, from]),
                };
                sends.extend(message(rank, peer).map(|[part, _]| (peer, job.input(job.grid.part(part)))));
                receives.extend(message(peer, rank).map(|[_, part]| (peer, job.output(job.grid.part(part)))));
            }
            steps.swap(rank, &sends, &receives, scratch);
        }));
    }

    /// An all-to-all through the rails.
    pub fn relay(&mut self) {
        let (job, all, narrow) = (self.job, self.job.grid.all(), self.job.numerics.narrow);
        let (rank, host, rail, hosts) = (self.rank, self.host, self.local, job.topology.hosts());
        if !self.is_on_rail() {
            self.move_in_host(Collective::AllToAll, self.shards(job.input(all)), Vec::new());
            return self.move_in_host(Collective::Scatter, Vec::new(), vec![(self.rail_rank(), job.output(all))]);
        }
        let shard = job.grid.shard(rail);
        let sorted = Vec::from_iter(self.members.iter().map(|&member| (member, self.scratch.take(shard, narrow))));
        self.move_in_host(Collective::AllToAll, self.shards(job.input(all)), sorted.clone());

        let others = Vec::from_iter(self.block_ranks().skip(1));
        let others = Vec::from_iter(others.into_iter().map(|other| (other, self.scratch.take(all, narrow))));
        let outputs = Vec::from_iter([job.output(all)].into_iter().chain(others.iter().map(|&(_, span)| span)));
        let scratch = self.scratch;
        self.stages.push(Stage::lazy(Phase::BetweenHosts, hosts.div_ceil(BATCH), move |batch, steps| {
            let (mut scratch, mut sends, mut receives) = (scratch, Vec::new(), Vec::new());
            for other in turns(batch, hosts).map(|turn| (turn + hosts - host) % hosts) {
                // A message has the receiver's block from each rank of the sender's host in turn.
                let (block, theirs) = (job.grid.block(rail, other), job.topology.members(other));
                let message = scratch.take(Cells::at(0, sorted.len() * block.count()), narrow);
                for (index, (_, shard)) in sorted.iter().enumerate() {
                    steps.copy(shard.part(block), message.part(Cells::at(index * block.count(), block.count())));
                }
                sends.push((theirs[rail], message));
                receives.push((theirs[rail], scratch.take(Cells::at(0, theirs.len() * outputs.len()), narrow)));
            }
            steps.swap(rank, &sends, &receives, scratch);
            for (peer, message) in receives {
                let senders = job.topology.members(job.topology.host_of(peer));
                let targets =
                    senders.iter().flat_map(|&from| outputs.iter().map(move |to| to.part(job.grid.part(from))));
                targets.enumerate().for_each(|(index, to)| steps.copy(message.part(Cells::at(index, 1)), to));
            }
        }));
        if self.has_ranks_on_no_rail() {
            self.move_in_host(Collective::Scatter, others, Vec::new());
        }
    }
}
