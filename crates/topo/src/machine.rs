//! The model of one machine, and how a description corrects it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::pci::{BusId, Place, Tree};

/// One machine's NUMA nodes, PCI tree, GPUs and NICs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// Each NUMA node's cores.
    pub(crate) cores: BTreeMap<u32, BTreeSet<usize>>,
    pub(crate) pci: Tree,
    pub(crate) gpus: BTreeMap<BusId, Gpu>,
    /// In PCI order.
    pub(crate) nics: Vec<Nic>,
}

/// A physical GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gpu {
    /// NVIDIA's compute capability, such as 90.
    pub capability: Option<u32>,
    /// The megabytes a second, in each direction, of its NVLink or xGMI links to each peer.
    pub links: BTreeMap<Peer, u32>,
    /// Empty unless it is divided.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    /// NVSwitches, which together reach every GPU.
    Switches,
    Gpu(BusId),
}

/// A part of a GPU that a rank sees as a GPU of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partition {
    /// A MIG instance, which has the whole GPU's bus id. A file gives no UUID.
    Instance(Option<[u8; 16]>),
    /// AMD's, whose bus id has this function, though sysfs has no such device.
    Function(u8),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    pub name: String,
    pub kind: NicKind,
    pub anchor: Anchor,
    /// Its PCI device in sysfs.
    pub path: Option<PathBuf>,
    pub megabits_per_s: Option<u32>,
    pub is_up: bool,
}

/// The most useful first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NicKind {
    Rdma,
    Interface,
    /// A PCI device that shows neither, as in a container. Its name is its bus id.
    Bare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anchor {
    Device(BusId),
    Node(Option<u32>),
}

/// What a PCI class makes a device.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Gpu,
    Nic,
    Other,
}

impl Class {
    /// From such as `0x030200`. AMD's Instinct GPUs are of the class of accelerators.
    pub fn parse(text: &str) -> Self {
        match text.get(..4) {
            Some("0x03" | "0x12") => Self::Gpu,
            Some("0x02") => Self::Nic,
            _ => Self::Other,
        }
    }
}

impl Gpu {
    /// How many GPUs ranks see in it.
    pub fn parts(&self) -> usize {
        self.partitions.len().max(1)
    }
}

impl Nic {
    pub fn bare(id: BusId, path: Option<PathBuf>) -> Self {
        let (name, anchor) = (id.to_string(), Anchor::Device(id));
        Self { name, kind: NicKind::Bare, anchor, path, megabits_per_s: None, is_up: true }
    }
}

impl Machine {
    /// How many GPUs there are, with each partition counted as one.
    pub fn gpu_count(&self) -> usize {
        self.gpus.values().map(Gpu::parts).sum()
    }

    /// The place among those, in PCI order, of the one that its driver identifies so.
    pub fn gpu_number(&self, bus_id: &str, uuid: [u8; 16]) -> Option<usize> {
        let stated = BusId::parse(bus_id)?;
        let id = if self.gpus.contains_key(&stated) { stated } else { stated.first_function() };
        let own = [Partition::Instance(Some(uuid)), Partition::Function(stated.function)];
        let part = self.gpus.get(&id)?.partitions.iter().position(|partition| own.contains(partition));
        Some(self.gpus.range(..id).map(|(_, gpu)| gpu.parts()).sum::<usize>() + part.unwrap_or(0))
    }

    /// The PCI bus id of GPU `number`, which must be below [`Self::gpu_count`].
    pub fn gpu_bus_id(&self, number: usize) -> String {
        self.gpu(number).0.to_string()
    }

    /// Whether `description` lists GPUs, of which this machine has none.
    pub fn is_foreign_to(&self, description: &Self) -> bool {
        !description.gpus.is_empty() && !description.gpus.keys().any(|id| self.gpus.contains_key(id))
    }

    /// Lets all that `description` states override what was found. It adds no NIC, and GPUs only if none was found:
    /// one file serves machines of several sizes.
    pub fn correct(&mut self, description: &Self) {
        for (&node, stated) in &description.cores {
            let cores = self.cores.entry(node).or_default();
            if !stated.is_empty() {
                cores.clone_from(stated);
            }
        }
        self.pci.correct(&description.pci);
        if self.gpus.is_empty() {
            self.gpus.clone_from(&description.gpus);
        }
        for (id, gpu) in &mut self.gpus {
            if let Some(stated) = description.gpus.get(id).filter(|stated| !stated.links.is_empty()) {
                gpu.links.clone_from(&stated.links);
                // A dump takes from it what kind of link they are.
                gpu.capability = stated.capability.or(gpu.capability);
            }
        }
        for nic in &mut self.nics {
            if let Some(stated) = description.nics.iter().find(|stated| stated.name == nic.name) {
                (nic.anchor, nic.megabits_per_s) = (stated.anchor, stated.megabits_per_s.or(nic.megabits_per_s));
            }
        }
        self.sort_nics();
    }

    pub(crate) fn gpu(&self, number: usize) -> (BusId, &Gpu) {
        let mut parts = self.gpus.iter().flat_map(|(&id, gpu)| std::iter::repeat_n((id, gpu), gpu.parts()));
        parts.nth(number).expect("the caller has counted the GPUs")
    }

    pub(crate) fn place(&self, anchor: Anchor) -> Place {
        let mut place = match anchor {
            Anchor::Device(id) => self.pci.place(id),
            Anchor::Node(node) => Place::on_node(node),
        };
        // Where there is only one node, devices seldom name it.
        if self.cores.len() <= 1 && !place.steps.is_empty() {
            place.root.numa_node = place.root.numa_node.or(self.cores.keys().next().copied()).or(Some(0));
        }
        place
    }

    pub(crate) fn sort_nics(&mut self) {
        self.nics.sort_by(|a, b| (a.anchor, a.kind, &a.name).cmp(&(b.anchor, b.kind, &b.name)));
    }
}
