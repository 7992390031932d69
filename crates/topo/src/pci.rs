//! The PCI tree, as switches and the devices below them. A switch's ports and the root's are left out.

use std::collections::BTreeMap;
use std::{fmt, iter};

/// A PCI function's address. The order is PCI order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BusId {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl BusId {
    /// Such as `0000:3b:00.0`, in either case and with a domain of any length.
    pub fn parse(text: &str) -> Option<Self> {
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        let domain = u32::from_str_radix(domain, 16).ok()?;
        Some(Self { domain, bus: byte(bus)?, device: byte(device)?, function: byte(function)? })
    }

    pub fn first_function(self) -> Self {
        Self { function: 0, ..self }
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// A device's link toward the root. Virtual machines often hide it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub megatransfers_per_s: Option<u32>,
    pub lanes: Option<u32>,
}

impl Link {
    /// From such as `16.0 GT/s PCIe`.
    pub fn parse_speed(text: &str) -> Option<u32> {
        let gigatransfers = text.split(['G', 'g']).next()?.trim().parse::<f64>().ok()?;
        (1.0..=1024.0).contains(&gigatransfers).then_some((gigatransfers * 1e3) as u32)
    }

    /// A link of unknown width says 0, or has all bits set.
    pub fn known_lanes(lanes: u32) -> Option<u32> {
        (1..=32).contains(&lanes).then_some(lanes)
    }

    /// In each direction, less the line code.
    pub fn megabytes_per_s(self) -> Option<u32> {
        let rate = self.megatransfers_per_s?;
        let (payload, total) = match rate {
            ..=5_000 => (8, 10),
            5_001..=32_000 => (128, 130),
            _ => (242, 256),
        };
        Some(rate * self.lanes? / 8 * payload / total)
    }
}

/// Where a branch of the tree meets the processors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Root {
    pub numa_node: Option<u32>,
    /// The root complex's domain and bus, which only sysfs tells.
    pub complex: Option<(u32, u8)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Above {
    Switch(BusId),
    Root(Root),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub above: Above,
    pub link: Link,
}

/// Switches and devices. A switch is added before what is below it, so there are no cycles.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree(pub BTreeMap<BusId, Node>);

impl Tree {
    pub fn place(&self, device: BusId) -> Place {
        let (mut place, mut above) = (Place::default(), Above::Switch(device));
        while let Above::Switch(id) = above {
            let node = self.0.get(&id);
            place.steps.push((id, node.and_then(|node| node.link.megabytes_per_s())));
            above = node.map_or(Above::Root(Root::default()), |node| node.above);
        }
        if let Above::Root(root) = above {
            place.root = root;
        }
        place.steps.reverse();
        place
    }

    /// Moves what `other` has to where it has it, and so all that is below that too.
    pub fn correct(&mut self, other: &Self) {
        for (&id, stated) in &other.0 {
            let node = self.0.entry(id).or_insert(*stated);
            let agrees =
                matches!((node.above, stated.above), (Above::Root(a), Above::Root(b)) if a.numa_node == b.numa_node);
            if !agrees {
                node.above = stated.above;
            }
            node.link.megatransfers_per_s = stated.link.megatransfers_per_s.or(node.link.megatransfers_per_s);
            node.link.lanes = stated.link.lanes.or(node.link.lanes);
        }
    }
}

/// Where a device or a set of cores is.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub root: Root,
    /// The switches from the root down, and last the device, each with the megabytes a second of its link upward.
    pub steps: Vec<(BusId, Option<u32>)>,
}

impl Place {
    pub fn on_node(numa_node: Option<u32>) -> Self {
        Self { root: Root { numa_node, complex: None }, steps: Vec::new() }
    }

    pub fn nearness(&self, other: &Self) -> Nearness {
        let shared = self.shared_steps(other);
        if shared > 0 {
            Nearness::Switch((self.steps.len() + other.steps.len() - 2 * shared).saturating_sub(1))
        } else if self.root == other.root && self.root.complex.is_some() {
            Nearness::RootComplex
        } else if self.root.numa_node == other.root.numa_node && self.root.numa_node.is_some() {
            Nearness::NumaNode
        } else {
            Nearness::Elsewhere
        }
    }

    /// The slowest known link on the way to `other`.
    pub fn megabytes_per_s(&self, other: &Self) -> Option<u32> {
        let shared = self.shared_steps(other);
        self.steps[shared..].iter().chain(&other.steps[shared..]).filter_map(|&(_, speed)| speed).min()
    }

    fn shared_steps(&self, other: &Self) -> usize {
        iter::zip(&self.steps, &other.steps).take_while(|(own, others)| own.0 == others.0).count()
    }
}

/// What two devices have in common, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nearness {
    /// A PCIe switch, and the path passes through this many.
    Switch(usize),
    /// A root complex.
    RootComplex,
    /// A NUMA node.
    NumaNode,
    /// Nothing that is known.
    Elsewhere,
}

impl fmt::Display for Nearness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Switch(0 | 1) => f.write_str("same switch"),
            Self::Switch(switches) => write!(f, "{switches} switches"),
            Self::RootComplex => f.write_str("same root complex"),
            Self::NumaNode => f.write_str("same NUMA node"),
            Self::Elsewhere => f.write_str("elsewhere"),
        }
    }
}
