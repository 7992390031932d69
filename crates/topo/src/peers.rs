//! How fast a GPU reaches the machine's others.

use std::collections::BTreeSet;

use crate::machine::{Anchor, Machine, Partition, Peer};
use crate::pci::BusId;

/// A round figure, for files, which count xGMI links but give no speed.
pub const XGMI_MEGABYTES_PER_S: u32 = 50_000;

/// One link in one direction, by the GPU's compute capability.
pub fn nvlink_megabytes_per_s(capability: Option<u32>) -> u32 {
    match capability {
        Some(..70) => 20_000,
        Some(86) => 14_000,
        Some(100..) => 50_000,
        _ => 25_000,
    }
}

impl Machine {
    /// The speed of GPU `number`'s own links if those lead to all other GPUs, else of its slowest path over PCIe.
    /// Partitions share their GPU's, and MIG instances cannot use NVLink.
    pub fn peer_megabytes_per_s(&self, number: usize) -> Option<u32> {
        let (id, gpu) = self.gpu(number);
        let place = self.place(Anchor::Device(id));
        let others = self.gpus.keys().filter(|&&other| other != id);
        let is_instance = matches!(gpu.partitions.first(), Some(Partition::Instance(Some(_))));
        let speed = if self.gpus.len() > 1 && !is_instance && self.links_reach_all(id) {
            let is_here = |peer: &Peer| !matches!(peer, Peer::Gpu(other) if !self.gpus.contains_key(other));
            gpu.links.iter().filter(|(peer, _)| is_here(peer)).map(|(_, &speed)| speed).reduce(u32::saturating_add)
        } else {
            others.filter_map(|&other| place.megabytes_per_s(&self.place(Anchor::Device(other)))).min()
        };
        speed.map(|speed| speed / gpu.parts() as u32).filter(|&speed| speed > 0)
    }

    fn links_reach_all(&self, start: BusId) -> bool {
        let (mut reached, mut pending) = (BTreeSet::from([start]), vec![start]);
        while let Some(id) = pending.pop() {
            for peer in self.gpus[&id].links.keys() {
                match *peer {
                    Peer::Switches => return true,
                    Peer::Gpu(other) if self.gpus.contains_key(&other) && reached.insert(other) => pending.push(other),
                    Peer::Gpu(_) => {}
                }
            }
        }
        reached.len() == self.gpus.len()
    }
}
