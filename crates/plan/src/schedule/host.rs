//! The stages within a host, which bring data to the rails and take it from them.

use oxccl_core::Collective;

use super::Local;
use super::builder::Builder;
use super::stage::{Stage, Steps};
use crate::{Arithmetic, Cells, Phase, Span};

type Spans = Vec<(usize, Span)>;

impl Builder<'_> {
    /// Gives each rail the host's result for its shard.
    pub fn reduce_to_rails(&mut self) -> Option<Span> {
        let partial = self.job.numerics.partial;
        let held = self.take_shard(partial.width);
        let sends = self.shards(self.job.input(self.job.grid.all()));
        let mut local = self.local_of(Collective::ReduceScatter, sends, self.with_each_member(held));
        local.arithmetic = Arithmetic { premultiply: self.job.request.premultiplied, ..partial.arithmetic };
        self.push_local(local, self.members.len() > 1);
        held
    }

    /// Gives each rail on the root's host its shard of the root's input.
    pub fn scatter_from_root(&mut self) -> Option<Span> {
        let root = self.root_here()?;
        let held = self.take_shard(self.job.numerics.narrow);
        let sends = if self.rank == root { self.shards(self.job.input(self.job.grid.all())) } else { Vec::new() };
        self.move_in_host(Collective::Scatter, sends, Vec::from_iter(held.map(|held| (root, held))));
        held
    }

    /// Gives each rail the parts in its block.
    pub fn gather_to_rails(&mut self) -> Option<Span> {
        let (grid, narrow) = (self.job.grid, self.job.numerics.narrow);
        let held = self.is_on_rail().then(|| self.scratch.take(grid.block(self.local, self.host), narrow));
        let sends = vec![(self.rail_rank(), self.job.input(grid.part(self.rank)))];
        let local = self.local_of(Collective::Gather, sends, self.parts_of_block(held));
        self.push_local(local, self.has_ranks_on_no_rail());
        held
    }

    /// Gives each rank its part, from the blocks.
    pub fn scatter_from_rails(&mut self, held: Option<Span>) {
        let receives = vec![(self.rail_rank(), self.job.output(self.job.grid.part(self.rank)))];
        let local = self.local_of(Collective::Scatter, self.parts_of_block(held), receives);
        self.push_local(local, self.has_ranks_on_no_rail());
    }

    /// Gives the root every shard.
    pub fn gather_to_root(&mut self, held: Option<Span>) {
        let Some(root) = self.root_here() else { return };
        let receives = if self.rank == root { self.shards(self.job.output(self.job.grid.all())) } else { Vec::new() };
        self.move_in_host(Collective::Gather, Vec::from_iter(held.map(|held| (root, held))), receives);
    }

    /// Gives each rank every shard.
    pub fn gather_from_rails(&mut self, held: Option<Span>) {
        let (job, all) = (self.job, self.job.grid.all());
        let is_biased = job.numerics.with_bias.is_some();
        let whole = if is_biased { self.scratch.take(all, job.numerics.total.width) } else { job.output(all) };
        let rings = Vec::from_iter(job.policy.rings(job.topology, self.members.len()));
        if rings.is_empty() {
            self.move_in_host(Collective::AllGather, self.with_each_member(held), self.shards(whole));
        } else {
            self.gather_round_host_ring(rings[self.lane % rings.len()], held, whole);
        }
        if is_biased {
            self.deliver(whole);
        }
    }

    /// Writes the output from the total.
    pub fn deliver(&mut self, total: Span) {
        let (mut steps, output) = (Steps::default(), self.job.output(total.cells));
        match self.job.numerics.with_bias {
            Some(arithmetic) => steps.reduce([total], output, arithmetic),
            None => steps.copy(total, output),
        }
        self.stages.push(Stage::listed(Phase::WithinHost, steps));
    }

    pub fn move_in_host(&mut self, collective: Collective, sends: Spans, receives: Spans) {
        self.push_local(self.local_of(collective, sends, receives), self.members.len() > 1);
    }

    /// Each rail's rank, with its shard of `whole`.
    pub fn shards(&self, whole: Span) -> Spans {
        (0..self.job.topology.rails()).map(|rail| (self.members[rail], whole.part(self.job.grid.shard(rail)))).collect()
    }

    /// The ranks whose parts are in this rank's block, itself first.
    pub fn block_ranks(&self) -> impl Iterator<Item = usize> {
        self.members[self.local..].iter().copied().step_by(self.job.topology.rails())
    }

    /// The rank whose block has this rank's part.
    pub fn rail_rank(&self) -> usize {
        self.members[self.local % self.job.topology.rails()]
    }

    pub fn has_ranks_on_no_rail(&self) -> bool {
        self.members.len() > self.job.topology.rails()
    }

    fn root_here(&self) -> Option<usize> {
        (self.root_host() == Some(self.host)).then_some(self.job.request.root)
    }

    fn take_shard(&mut self, width: u8) -> Option<Span> {
        let cells: Option<Cells> = self.is_on_rail().then(|| self.job.grid.shard(self.local));
        cells.map(|cells| self.scratch.take(cells, width))
    }

    fn with_each_member(&self, span: Option<Span>) -> Spans {
        span.into_iter().flat_map(|span| self.members.iter().map(move |&member| (member, span))).collect()
    }

    fn parts_of_block(&self, block: Option<Span>) -> Spans {
        let parts = |block: Span| self.block_ranks().map(move |rank| (rank, block.part(self.job.grid.part(rank))));
        block.into_iter().flat_map(parts).collect()
    }

    fn local_of(&self, collective: Collective, sends: Spans, receives: Spans) -> Local {
        let (arithmetic, operand_width) = (Arithmetic::default(), self.job.numerics.operand);
        Local { collective, sends, receives, arithmetic, rank: self.rank, operand_width, scratch: self.scratch }
    }

    /// If no rank of the host has a peer in it, there is nothing to hand to an engine.
    fn push_local(&mut self, local: Local, has_peers: bool) {
        self.stages.push(if has_peers {
            Stage::of_host(local)
        } else {
            let mut steps = Steps::default();
            local.expand(&mut steps);
            Stage::listed(Phase::WithinHost, steps)
        });
    }
}
