//! What AMD's compute driver, KFD, adds in sysfs: partitions and xGMI links.

use std::collections::BTreeMap;
use std::path::Path;

use crate::machine::{Machine, Partition, Peer};
use crate::pci::BusId;
use crate::sysfs::{entries, text};

const LINK_TYPE_XGMI: u32 = 11;

impl Machine {
    /// Each of the `nodes` is a processor, a GPU or a partition. A container can read only those that it may use.
    pub(crate) fn read_kfd(&mut self, nodes: &Path) {
        let mut found = BTreeMap::new();
        for (name, folder) in entries(nodes) {
            if let (Ok(number), Some(stated)) = (name.parse::<u32>(), location(&properties(&folder))) {
                let id = if self.gpus.contains_key(&stated) { stated } else { stated.first_function() };
                found.insert(number, (id, stated.function, folder));
            }
        }
        for (id, function, folder) in found.values() {
            let gpu = self.gpus.entry(*id).or_default();
            if *function != id.function {
                // The lower ones exist even if they are hidden.
                let count = gpu.partitions.len().max(usize::from(*function) + 1);
                gpu.partitions = (0..count as u8).map(Partition::Function).collect();
            }
            for (_, link) in entries(&folder.join("io_links")) {
                let link = properties(&link);
                let peer = link.get("node_to").and_then(|number| found.get(number)).map(|&(peer, ..)| peer);
                // A path through a third GPU has no bandwidth of its own.
                if link.get("type") == Some(&LINK_TYPE_XGMI)
                    && let Some(peer) = peer.filter(|peer| peer != id)
                    && let Some(&speed) = link.get("max_bandwidth").filter(|&&speed| speed > 0)
                {
                    gpu.links.insert(Peer::Gpu(peer), speed);
                }
            }
        }
    }
}

/// A GPU node's bus id, in whose function the driver puts the number of a partition.
fn location(node: &BTreeMap<String, u32>) -> Option<BusId> {
    node.get("simd_count").filter(|&&count| count > 0)?;
    let [slot, bus, ..] = node.get("location_id")?.to_le_bytes();
    Some(BusId { domain: node.get("domain").copied().unwrap_or(0), bus, device: slot >> 3, function: slot & 7 })
}

/// The lines of a name and a number, as far as that is small.
fn properties(folder: &Path) -> BTreeMap<String, u32> {
    let property = |line: &str| {
        let (name, value) = line.split_once(' ')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    text(folder, "properties").unwrap_or_default().lines().filter_map(property).collect()
}
