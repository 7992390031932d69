//! Who shares a GPU with whom, and what follows from that. Every rank works it out from the same facts.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use oxccl_core::{Exchange, Result, Settings, log, name_ranks};
use oxccl_node::RankSet;
use serde::{Deserialize, Serialize};

use crate::Gpu;
use crate::kernels::Kernels;
use crate::layout::MAX_CHANNELS;

/// Enough to fill a link, while most of the GPU goes on computing.
const CHANNELS_ON_OWN_GPU: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Place {
    gpu: [u8; 16],
    /// The process, by its id and that id's namespace, and the context within it.
    context: (u32, u64, usize),
    multiprocessors: usize,
    max_blocks: Option<usize>,
    p2p_disable: bool,
    zero_ctas: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Topology {
    /// The other ranks in this rank's context, whose kernels run beside its own.
    pub siblings: RankSet,
    /// The most ranks in any one context.
    pub most_in_context: usize,
    /// Some GPU takes turns between the contexts of several ranks, so a waiting kernel would waste its whole turn.
    pub time_sliced: bool,
    pub one_gpu: bool,
    pub p2p_disable: bool,
    /// The copy engines run every collective.
    pub zero_ctas: bool,
    /// The most channels that a call may use.
    pub channels: usize,
}

impl Topology {
    pub fn discover(exchange: &mut impl Exchange, gpu: Gpu, kernels: &Kernels, settings: &Settings) -> Result<Self> {
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
        let places = exchange.all_gather(&Place {
            gpu: gpu.uuid()?,
            context: (std::process::id(), namespace, gpu.context),
            multiprocessors: kernels.multiprocessors,
            max_blocks: settings.max_blocks,
            p2p_disable: settings.p2p_disable,
            zero_ctas: settings.zero_ctas,
        })?;
        let shares = |rank: &usize| places.iter().filter(|other| other.gpu == places[*rank].gpu).count() > 1;
        let sharers: Vec<_> = (0..places.len()).filter(shares).collect();
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if sharers.first() == Some(&exchange.rank()) && !HAS_WARNED.swap(true, Ordering::Relaxed) {
            log::warn(format_args!(
                "ranks share a GPU ({}): results are right, but they share its memory and its time",
                name_ranks(sharers)
            ));
        }
        Ok(Self::of(&places, exchange.rank()))
    }

    fn of(places: &[Place], rank: usize) -> Self {
        let in_context = |place: &Place| places.iter().filter(|other| other.context == place.context).count();
        let channels = |place: &Place| {
            let on_gpu = places.iter().filter(|other| other.gpu == place.gpu).count();
            let budget = if on_gpu == 1 { CHANNELS_ON_OWN_GPU } else { place.multiprocessors / in_context(place) };
            budget.min(place.multiprocessors).min(place.max_blocks.unwrap_or(usize::MAX))
        };
        Self {
            siblings: (0..places.len()).filter(|&r| r != rank && places[r].context == places[rank].context).collect(),
            most_in_context: places.iter().map(in_context).max().unwrap_or(1),
            time_sliced: places.iter().any(|a| places.iter().any(|b| a.gpu == b.gpu && a.context != b.context)),
            one_gpu: places.iter().all(|place| place.gpu == places[0].gpu),
            p2p_disable: places.iter().any(|place| place.p2p_disable),
            zero_ctas: places.iter().any(|place| place.zero_ctas),
            channels: places.iter().map(channels).min().unwrap_or(1).clamp(1, MAX_CHANNELS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topology(gpus_and_processes: &[(u8, u32)]) -> Topology {
        let place = |&(gpu, process): &(u8, u32)| Place {
            gpu: [gpu; 16],
            context: (process, 0, gpu.into()),
            multiprocessors: 132,
            max_blocks: None,
            p2p_disable: false,
            zero_ctas: false,
        };
        Topology::of(&gpus_and_processes.iter().map(place).collect::<Vec<_>>(), 0)
    }

    #[test]
    fn sharing_sets_the_budget_and_the_way_to_wait() {
        let apart = topology(&[(0, 1), (1, 1)]);
        assert_eq!((apart.channels, apart.time_sliced, apart.siblings.count(), apart.one_gpu), (32, false, 0, false));
        let threads = topology(&[(0, 1); 8]);
        assert_eq!((threads.channels, threads.time_sliced, threads.siblings.count()), (16, false, 7));
        let processes = topology(&[(0, 1), (0, 2)]);
        assert_eq!((processes.channels, processes.time_sliced, processes.siblings.count()), (132, true, 0));
        assert!(topology(&[(0, 1), (1, 2), (1, 3)]).time_sliced);
    }
}
