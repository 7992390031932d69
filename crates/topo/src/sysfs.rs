//! Reading a machine from sysfs. Whatever is missing or odd there is left unknown.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::machine::{Anchor, Class, Machine, Nic, NicKind};
use crate::pci::{Above, BusId, Link, Node, Root};

/// NVIDIA and AMD. A server's management controller is a display too.
const GPU_VENDORS: [&str; 2] = ["0x10de", "0x1002"];
/// More than Linux supports.
pub const MAX_CORES: usize = 1 << 14;

impl Machine {
    /// What the sysfs that is mounted at `root` shows.
    pub fn from_sysfs(root: &Path) -> Self {
        let mut machine = Self::default();
        for (name, folder) in entries(&root.join("devices/system/node")) {
            if let Some(node) = name.strip_prefix("node").and_then(|number| number.parse().ok()) {
                machine.cores.insert(node, core_list(&text(&folder, "cpulist").unwrap_or_default()));
            }
        }
        for (name, folder) in entries(&root.join("class/infiniband")) {
            let ports = Vec::from_iter(entries(&folder.join("ports")).into_iter().map(|(_, port)| port));
            let is_active = |port: &&PathBuf| text(port, "state").is_some_and(|state| state.ends_with(": ACTIVE"));
            let rates = Vec::from_iter(ports.iter().filter(is_active).map(|port| port_rate(port)));
            let speed = rates.iter().flatten().copied().reduce(u32::saturating_add);
            machine.add_nic(name, NicKind::Rdma, &folder, speed, !rates.is_empty());
        }
        // A virtual interface has no device, and makes its speed up.
        for (name, folder) in entries(&root.join("class/net")).into_iter().filter(|(_, it)| device_of(it).is_some()) {
            let speed = text(&folder, "speed").and_then(|speed| speed.parse::<i32>().ok()?.try_into().ok());
            let is_up = text(&folder, "operstate").is_none_or(|state| state == "up" || state == "unknown");
            machine.add_nic(name, NicKind::Interface, &folder, speed.filter(|&speed| speed > 0), is_up);
        }
        for (name, folder) in entries(&root.join("bus/pci/devices")) {
            let Some(id) = BusId::parse(&name) else { continue };
            match Class::parse(&text(&folder, "class").unwrap_or_default()) {
                Class::Gpu if text(&folder, "vendor").is_some_and(|vendor| GPU_VENDORS.contains(&&*vendor)) => {
                    machine.gpus.entry(id).or_default();
                }
                Class::Nic if machine.nics.iter().all(|nic| nic.anchor != Anchor::Device(id)) => {
                    machine.nics.push(Nic::bare(id, Some(folder.clone())));
                }
                _ => continue,
            }
            machine.add_branch(&folder);
        }
        machine.sort_nics();
        machine.read_kfd(&root.join("class/kfd/kfd/topology/nodes"));
        machine
    }

    fn add_nic(&mut self, name: String, kind: NicKind, folder: &Path, megabits_per_s: Option<u32>, is_up: bool) {
        let device = device_of(folder);
        device.iter().for_each(|(_, path)| self.add_branch(path));
        let anchor = device.as_ref().map_or(Anchor::Node(None), |&(id, _)| Anchor::Device(id));
        self.nics.push(Nic { name, kind, anchor, path: device.map(|(_, path)| path), megabits_per_s, is_up });
    }

    /// A device's folder is below a port's, and that below a switch's or the root complex's, and so on in turn.
    fn add_branch(&mut self, device: &Path) {
        let chain = Vec::from_iter(device.ancestors().map_while(|folder| Some((bus_id_of(folder)?, folder))));
        let Some((_, top)) = chain.last() else { return };
        let numa_node = text(device, "numa_node").and_then(|node| node.parse().ok());
        let mut above = Above::Root(Root { numa_node, complex: top.parent().and_then(complex_of) });
        for pair in chain.chunks(2).rev() {
            // The current speed would not do: an idle GPU lowers it.
            let ends = |file| pair.iter().filter_map(move |(_, folder)| text(folder, file));
            let link = || Link {
                megatransfers_per_s: ends("max_link_speed").filter_map(|speed| Link::parse_speed(&speed)).min(),
                lanes: ends("max_link_width").filter_map(|width| Link::known_lanes(width.parse().ok()?)).min(),
            };
            self.pci.0.entry(pair[0].0).or_insert_with(|| Node { above, link: link() });
            above = Above::Switch(pair[0].0);
        }
    }
}

/// A folder's entries by name, with their links followed.
pub fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.filter_map(|it| Some((it.file_name().into_string().ok()?, it.path().canonicalize().ok()?))).collect()
}

pub fn text(folder: &Path, file: &str) -> Option<String> {
    fs::read_to_string(folder.join(file)).ok().map(|text| text.trim().to_owned())
}

fn bus_id_of(folder: &Path) -> Option<BusId> {
    BusId::parse(folder.file_name()?.to_str()?)
}

/// The PCI device that `folder` belongs to, perhaps through another bus such as virtio.
fn device_of(folder: &Path) -> Option<(BusId, PathBuf)> {
    folder.ancestors().find_map(|folder| Some((bus_id_of(folder)?, folder.to_owned())))
}

/// From a name such as `pci0000:3a`.
fn complex_of(folder: &Path) -> Option<(u32, u8)> {
    let (domain, bus) = folder.file_name()?.to_str()?.strip_prefix("pci")?.split_once(':')?;
    Some((u32::from_str_radix(domain, 16).ok()?, u8::from_str_radix(bus, 16).ok()?))
}

/// Megabits a second, from such as `400 Gb/sec (4X NDR)`.
fn port_rate(port: &Path) -> Option<u32> {
    let gigabits = text(port, "rate")?.split_whitespace().next()?.parse::<f64>().ok()?;
    Some((gigabits * 1e3) as u32).filter(|&megabits| megabits > 0)
}

/// From such as `0-23,48-71`.
fn core_list(text: &str) -> BTreeSet<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MAX_CORES - 1))
    };
    text.split(',').filter_map(range).flatten().collect()
}
