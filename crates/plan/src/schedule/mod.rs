//! One rank's stages: within the host, along its rail, and within the host again.
//!
//! | Collective | First, within the host | Along each rail | Last, within the host |
//! |---|---|---|---|
//! | all-reduce, barrier | reduce-scatter | all-reduce | all-gather |
//! | reduce-scatter | reduce-scatter | reduce-scatter | scatter to ranks on no rail |
//! | reduce | reduce-scatter | reduce | gather to the root |
//! | all-gather | gather from ranks on no rail | all-gather | all-gather |
//! | gather | gather from ranks on no rail | gather | gather to the root |
//! | broadcast | scatter from the root | broadcast | all-gather |
//! | scatter | scatter from the root | scatter | scatter to ranks on no rail |
//!
//! Only the first stage reads the input, and only the last writes the output, so calls can be in place.

mod builder;
mod butterfly;
mod host;
mod local;
mod pairwise;
mod ring;
mod stage;
mod tree;

use oxccl_core::Collective::{self, *};

use self::builder::Builder;
pub(crate) use self::builder::slot_size;
use self::butterfly::Hosts;
pub(crate) use self::butterfly::levels;
use self::local::Local;
pub(crate) use self::pairwise::BATCH;
pub use self::stage::Stage;
use crate::grid::Cut;
use crate::plan::Job;
use crate::{Algorithm, Span};

pub(crate) fn build(job: Job<'_>, rank: usize, lane: usize) -> Vec<Stage<'_>> {
    let mut builder = Builder::new(job, rank, lane);
    match job.algorithm {
        Algorithm::Direct => builder.direct(),
        Algorithm::Relay => builder.relay(),
        Algorithm::DoubleTree { compact } if job.grid.cut == Cut::Whole => builder.through_host_trees(compact),
        _ => builder.along_rails(),
    }
    builder.stages
}

impl Builder<'_> {
    fn along_rails(&mut self) {
        let collective = self.job.request.collective;
        let mut held = match collective {
            Broadcast | Scatter => self.scatter_from_root(),
            AllGather | Gather => self.gather_to_rails(),
            _ => self.reduce_to_rails(),
        };
        if self.is_on_rail() && self.job.topology.hosts() > 1 {
            held = self.between_hosts(collective, held);
        }
        match collective {
            Reduce | Gather => self.gather_to_root(held),
            ReduceScatter | Scatter => self.scatter_from_rails(held),
            _ => self.gather_from_rails(held),
        }
    }

    /// Takes what this rank has for its rail, if anything, and gives what it has afterward.
    fn between_hosts(&mut self, collective: Collective, held: Option<Span>) -> Option<Span> {
        let root = self.root_host().map_or(Hosts::All, Hosts::Only);
        let (sources, sinks) =
            if matches!(collective, Broadcast | Scatter) { (root, Hosts::All) } else { (Hosts::All, root) };
        let scatters = !matches!(collective, AllGather | Gather);
        let gathers = !matches!(collective, ReduceScatter | Scatter);
        match self.job.algorithm {
            Algorithm::Exchange { radix } => self.ascend(radix, held, sources, sinks),
            Algorithm::Halving { radix } => {
                let block = if scatters { self.ascend(radix, held, sources, Hosts::All) } else { held };
                if gathers { self.descend(radix, block?, sinks) } else { block }
            }
            Algorithm::HalvingRing { radix } => {
                let block = self.ascend(radix, held, sources, Hosts::All)?;
                Some(self.ring_all_gather(block))
            }
            Algorithm::Ring | Algorithm::DoubleTree { .. } if collective.has_root() => self.rooted_tree(held),
            Algorithm::Ring => {
                let block = if scatters { self.ring_reduce_scatter(held?) } else { held? };
                Some(if gathers { self.ring_all_gather(block) } else { block })
            }
            Algorithm::DoubleTree { compact } => Some(self.double_tree(compact, held?)),
            Algorithm::Relay | Algorithm::Direct => unreachable!("these have stages of their own"),
        }
    }
}
