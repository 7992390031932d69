//! Orders NICs for a rank.
//!
//! NICs fall into *tiers*: those that are up first, then by nearness, kind and speed. The ranks that have a tier in
//! common divide it among them. Each works that out alone, and on machines of one kind all arrive at the same rails.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter;

use crate::machine::{Anchor, Machine, Nic, NicKind};
use crate::pci::{Nearness, Place};

/// Where a rank is.
#[derive(Clone, Debug)]
pub enum Origin {
    /// On the GPU of this number.
    Gpu(usize),
    /// On the processors.
    Cores {
        /// Those that it may run on.
        cores: Vec<usize>,
        /// Its place among its host's ranks.
        local_rank: usize,
        /// How many ranks its host has.
        local_ranks: usize,
    },
}

/// A GPU's way to other hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The NICs that it takes, by name or else by bus id.
    pub nics: Vec<String>,
    /// How near they are.
    pub nearness: Nearness,
    /// Its share of their speed, as far as PCIe carries that.
    pub megabytes_per_s: Option<u32>,
}

/// Indices into a list of NICs, by all that ranks them.
type Tiers = BTreeMap<(Reverse<bool>, Nearness, NicKind, Reverse<Option<u32>>), Vec<usize>>;

impl Machine {
    /// The route of each of a host's `ranks`, which take the GPUs in turn, and RDMA devices if there are any.
    /// It is empty if there is no GPU or no NIC.
    pub fn routes(&self, ranks: usize) -> Vec<Route> {
        let mut nics = Vec::from_iter(self.nics.iter().filter(|nic| nic.is_up));
        if nics.iter().any(|nic| nic.kind == NicKind::Rdma) {
            nics.retain(|nic| nic.kind == NicKind::Rdma);
        }
        let gpus = (0..self.gpu_count()).cycle().take(if nics.is_empty() { 0 } else { ranks });
        let taken = Vec::from_iter(gpus.map(|gpu| (gpu, self.groups(&Origin::Gpu(gpu), &nics).swap_remove(0))));
        let users = |nic: &Nic| taken.iter().filter(|(_, own)| own.contains(&nic)).count() as u32;
        let route = |(gpu, own): &(usize, Vec<&Nic>)| {
            let (id, place) = (self.gpu(*gpu).0, self.place_of(&Origin::Gpu(*gpu)));
            let share = |nic: &&Nic| {
                let limits = [nic.megabits_per_s.map(|it| it / 8), place.megabytes_per_s(&self.place(nic.anchor))];
                limits.into_iter().flatten().min().map(|speed| speed / users(nic))
            };
            let on_gpu = taken.iter().filter(|(other, _)| self.gpu(*other).0 == id).count() as u32;
            let own_link = place.steps.last().and_then(|&(_, speed)| speed).map_or(u32::MAX, |speed| speed / on_gpu);
            Route {
                nics: own.iter().map(|nic| nic.name.clone()).collect(),
                nearness: place.nearness(&self.place(own[0].anchor)),
                megabytes_per_s: own.iter().filter_map(share).reduce(u32::saturating_add).map(|it| it.min(own_link)),
            }
        };
        taken.iter().map(route).collect()
    }

    /// All of `nics`. Each tier gives two groups: the rank's share, and then the rest, if there is any.
    pub(crate) fn groups<'a>(&self, origin: &Origin, nics: &[&'a Nic]) -> Vec<Vec<&'a Nic>> {
        let places = Vec::from_iter(nics.iter().map(|nic| self.place(nic.anchor)));
        let tiers = |from: &Place| {
            let mut tiers = Tiers::new();
            for (index, (nic, place)) in iter::zip(nics, &places).enumerate() {
                let key = (Reverse(nic.is_up), from.nearness(place), nic.kind, Reverse(nic.megabits_per_s));
                tiers.entry(key).or_default().push(index);
            }
            tiers
        };
        let of_gpus = Vec::from_iter(self.gpus.iter().map(|(&id, gpu)| (tiers(&self.place(Anchor::Device(id))), gpu)));
        let mut groups = Vec::new();
        for (key, mut tier) in tiers(&self.place_of(origin)) {
            let count = tier.len();
            let (turn, sharers) = match *origin {
                Origin::Gpu(number) => {
                    let shares = |(tiers, _): &(Tiers, _)| tiers.get(&key) == Some(&tier);
                    let parts = of_gpus.iter().flat_map(|it| iter::repeat_n(shares(it), it.1.parts()));
                    let sharing = Vec::from_iter(parts.enumerate().filter_map(|(gpu, shares)| shares.then_some(gpu)));
                    (sharing.partition_point(|&gpu| gpu < number), sharing.len())
                }
                Origin::Cores { local_rank, local_ranks, .. } if local_rank < local_ranks && local_ranks <= count => {
                    (local_rank, local_ranks)
                }
                // The skew spreads one node's ranks whether the launcher filled the nodes one by one or in turn.
                Origin::Cores { local_rank, .. } => ((local_rank + local_rank / count) % count, count),
            };
            let start = turn * count / sharers;
            tier.rotate_left(start);
            let (own, rest) = tier.split_at(((turn + 1) * count / sharers - start).max(1));
            let parts = [own, rest].into_iter().filter(|part| !part.is_empty());
            groups.extend(parts.map(|part| part.iter().map(|&index| nics[index]).collect()));
        }
        groups
    }

    /// Cores are on a NUMA node only if all of them are.
    fn place_of(&self, origin: &Origin) -> Place {
        match origin {
            Origin::Gpu(number) => self.place(Anchor::Device(self.gpu(*number).0)),
            Origin::Cores { cores, .. } => {
                let mut nodes = self.cores.iter().filter(|(_, own)| cores.iter().any(|core| own.contains(core)));
                Place::on_node(nodes.next().filter(|_| nodes.next().is_none()).map(|(&node, _)| node))
            }
        }
    }
}
