//! A collective among the ranks of one host, and the plain steps that do the same.
//!
//! The steps are one hop: each rank puts straight to each other, which takes a slot of scratch for each.

use oxccl_core::Collective;

use super::builder::{Scratch, staggered};
use super::stage::Steps;
use crate::{Arithmetic, Span};

/// One rank's part in a collective of its host.
pub struct Local {
    /// Reduce-scatter, all-gather, gather, scatter or all-to-all. If hosts differ in size, a gather or a scatter can
    /// have a root on each rail, and ranks on no rail have no shard.
    pub collective: Collective,
    /// What goes to each rank, this one included.
    pub sends: Vec<(usize, Span)>,
    /// Where what comes from each rank goes. In a reduce-scatter all go to one span, and are combined in this order.
    pub receives: Vec<(usize, Span)>,
    /// That of a reduce-scatter. If it pre-multiplies, each input takes the scalar of the rank that it comes from.
    pub arithmetic: Arithmetic,
    pub(super) rank: usize,
    pub(super) operand_width: u8,
    pub(super) scratch: Scratch,
}

impl Local {
    pub(super) fn expand(&self, steps: &mut Steps) {
        if self.collective == Collective::ReduceScatter {
            self.reduce_scatter(steps);
        } else {
            steps.swap(self.rank, &self.sends, &self.receives, self.scratch);
        }
    }

    fn reduce_scatter(&self, steps: &mut Steps) {
        let mut scratch = self.scratch;
        let others = || self.receives.iter().filter(|(peer, _)| *peer != self.rank);
        let mut operands = Vec::new();
        for &(peer, to) in others() {
            operands.push(scratch.take(to.cells, self.operand_width));
            steps.credit(peer, operands[operands.len() - 1]);
        }
        // This rank's own shard comes last, so one slot serves for all the products.
        let (own, sends): (Vec<_>, Vec<_>) = staggered(self.rank, &self.sends).partition(|send| send.0 == self.rank);
        for (peer, mut operand) in sends.into_iter().chain(own) {
            if self.arithmetic.premultiply {
                let product = { scratch }.take(operand.cells, self.operand_width);
                steps.reduce([operand], product, Arithmetic { premultiply: true, ..Arithmetic::default() });
                operand = product;
            }
            if peer == self.rank {
                operands.insert(others().filter(|(other, _)| *other < peer).count(), operand);
            } else {
                steps.send(peer, operand);
            }
        }
        others().for_each(|&(peer, _)| steps.receive(peer));
        if let Some(&(_, to)) = self.receives.first() {
            steps.reduce(operands, to, Arithmetic { premultiply: false, ..self.arithmetic });
        }
    }
}
