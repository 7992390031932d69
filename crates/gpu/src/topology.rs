//! Who shares a GPU with whom, and what follows from that. Every rank works it out from the same facts.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use oxccl_core::tuning::{Key, Kind, Scope, Sharing, Tuning, Values};
use oxccl_core::{Exchange, Result, Settings, log, name_ranks};
use oxccl_node::RankSet;
use serde::{Deserialize, Serialize};

use crate::kernels::Kernels;
use crate::layout::MAX_CHANNELS;
use crate::{Gpu, Vendor};

/// Where a rank's kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    gpu: [u8; 16],
    /// The process, by its id and that id's namespace, and the context within it.
    context: (u32, u64, usize),
}

impl Site {
    /// That of this process's ranks on `gpu`.
    pub fn of(gpu: Gpu) -> Result<Self> {
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
        Ok(Self { gpu: gpu.uuid()?, context: (std::process::id(), namespace, gpu.context) })
    }

    pub(crate) fn has_gpu_of(self, other: Self) -> bool {
        self.gpu == other.gpu
    }

    pub(crate) fn has_process_of(self, other: Self) -> bool {
        (self.context.0, self.context.1) == (other.context.0, other.context.1)
    }

    /// Whether the two share a GPU, which then runs their kernels in turn.
    pub(crate) fn takes_turns_with(self, other: Self) -> bool {
        self.gpu == other.gpu && self.context != other.context
    }

    /// Has the first of a communicator's ranks that share a GPU say so, once a process.
    pub(crate) fn warn_of_sharing(sites: &[Option<Self>], rank: usize) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let mut ranks_on = HashMap::new();
        sites.iter().flatten().for_each(|site| *ranks_on.entry(site.gpu).or_insert(0) += 1);
        let sharers = (0..sites.len()).filter(|&rank| sites[rank].is_some_and(|site| ranks_on[&site.gpu] > 1));
        if sharers.clone().next() == Some(rank) && !HAS_WARNED.swap(true, Ordering::Relaxed) {
            log::warn(format_args!(
                "ranks share a GPU ({}): results are right, but they share its memory and its time",
                name_ranks(sharers)
            ));
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Place {
    site: Site,
    vendor: Vendor,
    target: String,
    multiprocessors: usize,
    max_blocks: Option<usize>,
    packet_bytes: usize,
    p2p_disable: bool,
    zero_ctas: bool,
    can_multicast: bool,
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
    pub one_vendor: bool,
    pub p2p_disable: bool,
    /// The copy engines run every collective.
    pub zero_ctas: bool,
    /// Every rank has a GPU of its own, which can.
    pub can_multicast: bool,
    /// The most channels that a call may use.
    pub channels: usize,
    /// The most that a rank sets aside for the packets of one call.
    pub packet_bytes: usize,
    /// Those for the first rank's GPU, and for the closest way in which any is shared.
    pub tuning: Values,
}

impl Topology {
    /// Also returns each rank's site.
    pub fn discover(
        exchange: &mut impl Exchange,
        gpu: Gpu,
        kernels: &Kernels,
        settings: &Settings,
    ) -> Result<(Self, Vec<Option<Site>>)> {
        let places = exchange.all_gather(&Place {
            site: Site::of(gpu)?,
            vendor: gpu.vendor(),
            target: gpu.target()?,
            packet_bytes: settings.packet_bytes,
            multiprocessors: kernels.multiprocessors,
            max_blocks: settings.max_blocks,
            p2p_disable: settings.p2p_disable,
            zero_ctas: settings.zero_ctas,
            can_multicast: gpu.can_multicast(settings),
        })?;
        Ok((
            Self::of(&places, exchange.rank(), &settings.tuning),
            places.iter().map(|place| Some(place.site)).collect(),
        ))
    }

    fn of(places: &[Place], rank: usize, tuning: &Tuning) -> Self {
        let in_context = |place: &Place| places.iter().filter(|other| other.site.context == place.site.context).count();
        let on_gpu = |place: &Place| places.iter().filter(|other| other.site.gpu == place.site.gpu).count();
        let time_sliced = places.iter().any(|a| places.iter().any(|b| a.site.takes_turns_with(b.site)));
        let sharing = match places.iter().any(|place| on_gpu(place) > 1) {
            true if time_sliced => Sharing::Sliced,
            true => Sharing::Shared,
            false => Sharing::Distinct,
        };
        let scope = Scope::new(Kind::Gpu, sharing, &places[0].target, places.len());
        let values = tuning.values(&scope);
        log!(Tuning, "rank {rank} of {} is tuned for [{scope}]: {values:?}", places.len());
        let on_own_gpu = tuning.values(&Scope { sharing: Some(Sharing::Distinct), ..scope });
        let channels = |place: &Place| {
            let budget = if on_gpu(place) == 1 { on_own_gpu } else { values }[Key::Blocks];
            budget.min(place.multiprocessors / in_context(place)).min(place.max_blocks.unwrap_or(usize::MAX))
        };
        Self {
            siblings: (0..places.len()).filter(|&r| r != rank && places[r].site == places[rank].site).collect(),
            most_in_context: places.iter().map(in_context).max().unwrap_or(1),
            time_sliced,
            tuning: values,
            one_gpu: places.iter().all(|place| place.site.gpu == places[0].site.gpu),
            one_vendor: places.iter().all(|place| place.vendor == places[0].vendor),
            packet_bytes: places.iter().map(|place| place.packet_bytes).min().unwrap_or(0),
            p2p_disable: places.iter().any(|place| place.p2p_disable),
            zero_ctas: places.iter().any(|place| place.zero_ctas),
            can_multicast: places.iter().all(|place| place.can_multicast && on_gpu(place) == 1),
            channels: places.iter().map(channels).min().unwrap_or(1).clamp(1, MAX_CHANNELS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topology(gpus_and_processes: &[(u8, u32)]) -> Topology {
        let place = |&(gpu, process): &(u8, u32)| Place {
            site: Site { gpu: [gpu; 16], context: (process, 0, gpu.into()) },
            vendor: Vendor::Nvidia,
            target: "sm_90".into(),
            packet_bytes: 4 << 20,
            multiprocessors: 132,
            max_blocks: None,
            p2p_disable: false,
            zero_ctas: false,
            can_multicast: false,
        };
        Topology::of(&gpus_and_processes.iter().map(place).collect::<Vec<_>>(), 0, &Tuning::built_in())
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
