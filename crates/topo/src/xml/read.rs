//! The machine that a file describes. As in NCCL, unknown elements and attributes are passed over.

use std::collections::BTreeSet;
use std::path::Path;

use super::element::{Element, MAX_DEPTH, Parsed};
use crate::machine::{Anchor, Class, Gpu, Machine, Nic, NicKind, Partition, Peer};
use crate::pci::{Above, BusId, Link, Node, Root};
use crate::peers::{XGMI_MEGABYTES_PER_S, nvlink_megabytes_per_s};
use crate::sysfs::MAX_CORES;

const MAX_GPUS: usize = 256;
/// A dump has two levels of elements above the deepest device, and two below.
const MAX_PCI_DEPTH: usize = MAX_DEPTH - 4;
const A_BUS_ID: &str = "a PCI bus id, such as 0000:3b:00.0";
const A_NUMBER: &str = "a whole number";
/// The class of a link's far end that is a processor.
const PROCESSOR_CLASS: &str = "0x068001";
const AMD: &str = "0x1002";

impl Machine {
    /// What the file at `path` describes, which is nothing if it is empty. The error says what is wrong in it.
    pub fn from_file(path: &Path) -> Result<Self, String> {
        let mut machine = Self::default();
        for system in &Element::load(path)?.children {
            if system.name != "system" {
                return Err(system.fault("is not the <system> of a topology"));
            }
            system.required("version", "1, or RCCL's 2", |text| matches!(text, "1" | "2").then_some(()))?;
            system.named("cpu").try_for_each(|cpu| machine.add_cpu(cpu))?;
        }
        machine.sort_nics();
        Ok(machine)
    }

    fn add_cpu(&mut self, cpu: &Element) -> Parsed<()> {
        let numa_node = u32::try_from(cpu.required("numaid", A_NUMBER, integer)?).ok();
        let cores = cpu.optional("affinity", "a mask such as 0000ffff,ff000000", core_mask)?;
        if let Some(node) = numa_node {
            self.cores.entry(node).or_default().extend(cores.unwrap_or_default());
        }
        self.add_nets(cpu, Anchor::Node(numa_node))?;
        cpu.named("pci").try_for_each(|pci| self.add_pci(pci, Above::Root(Root { numa_node, complex: None })))
    }

    fn add_pci(&mut self, pci: &Element, above: Above) -> Parsed<()> {
        let id = pci.required("busid", A_BUS_ID, BusId::parse)?;
        let speed =
            |text: &str| if text.starts_with("Unknown") { Some(None) } else { Link::parse_speed(text).map(Some) };
        let link = Link {
            megatransfers_per_s: pci.optional("link_speed", "a speed such as 16.0 GT/s", speed)?.flatten(),
            lanes: pci.optional("link_width", A_NUMBER, |text| text.parse().ok())?.and_then(Link::known_lanes),
        };
        // The first mention stands, which also keeps a switch from being below itself.
        self.pci.0.entry(id).or_insert(Node { above, link });
        // Mentions of one switch in several places can chain what no single element nests.
        if self.pci.place(id).steps.len() > MAX_PCI_DEPTH {
            return Err(pci.fault(&format!("is more than {MAX_PCI_DEPTH} PCI devices deep")));
        }

        let class = Class::parse(pci.text("class").unwrap_or_default());
        if class == Class::Gpu || pci.named("gpu").next().is_some() {
            self.add_gpu(pci, id)?;
            if self.gpu_count() > MAX_GPUS {
                return Err(pci.fault(&format!("makes more than {MAX_GPUS} GPUs")));
            }
        }
        self.add_nets(pci, Anchor::Device(id))?;
        if class == Class::Nic && self.nics.iter().all(|nic| nic.anchor != Anchor::Device(id)) {
            self.nics.push(Nic::bare(id, None));
        }
        pci.named("pci").try_for_each(|below| self.add_pci(below, Above::Switch(id)))
    }

    fn add_gpu(&mut self, pci: &Element, id: BusId) -> Parsed<()> {
        // RCCL lists a GPU's further partitions as further functions.
        if id.function > 0
            && pci.text("vendor") == Some(AMD)
            && let Some(whole) = self.gpus.get_mut(&id.first_function())
        {
            whole.partitions = (0..=id.function.max((whole.parts() - 1) as u8)).map(Partition::Function).collect();
            return Ok(());
        }
        let mut gpu = Gpu::default();
        if let Some(first) = pci.named("gpu").next() {
            gpu.capability = first.optional("sm", A_NUMBER, |text| text.parse().ok())?;
            for link in &first.children {
                let each = match &*link.name {
                    "nvlink" => nvlink_megabytes_per_s(gpu.capability),
                    "xgmi" => XGMI_MEGABYTES_PER_S,
                    _ => continue,
                };
                let count = link.required("count", "a number of links", |text| text.parse::<u8>().ok())?;
                if let Some(peer) = far_end(link)?.filter(|&peer| peer != Peer::Gpu(id) && count > 0) {
                    let speed = gpu.links.entry(peer).or_default();
                    *speed = speed.saturating_add(u32::from(count) * each);
                }
            }
        }
        let parts = pci.named("gpu").count();
        gpu.partitions = vec![Partition::Instance(None); if parts > 1 { parts } else { 0 }];
        self.gpus.entry(id).or_insert(gpu);
        Ok(())
    }

    fn add_nets(&mut self, parent: &Element, anchor: Anchor) -> Parsed<()> {
        for net in parent.named("nic").flat_map(|nic| nic.named("net")) {
            let speed = net.optional("speed", "megabits a second", integer)?.and_then(|it| u32::try_from(it).ok());
            // Only RDMA devices have ports, which count from 1.
            let has_port = net.optional("port", A_NUMBER, integer)? > Some(0);
            let kind = if has_port { NicKind::Rdma } else { NicKind::Interface };
            let name = match (net.text("name"), anchor) {
                (Some(name), _) => name.to_owned(),
                (None, Anchor::Device(id)) => id.to_string(),
                (None, Anchor::Node(_)) => continue,
            };
            if self.nics.iter().all(|nic| nic.name != name) {
                let megabits_per_s = speed.filter(|&speed| speed > 0);
                self.nics.push(Nic { name, kind, anchor, path: None, megabits_per_s, is_up: true });
            }
        }
        Ok(())
    }
}

/// A switch's bus id means nothing, and is often made up.
fn far_end(link: &Element) -> Parsed<Option<Peer>> {
    Ok(match link.text("tclass") {
        Some(PROCESSOR_CLASS) => None,
        Some(class) if Class::parse(class) != Class::Gpu => Some(Peer::Switches),
        _ => Some(Peer::Gpu(link.required("target", A_BUS_ID, BusId::parse)?)),
    })
}

fn integer(text: &str) -> Option<i32> {
    text.parse().ok()
}

/// Words of 32 bits, the highest first.
fn core_mask(text: &str) -> Option<BTreeSet<usize>> {
    let words = text.rsplit(',').map(|word| u32::from_str_radix(word.trim(), 16).ok()).collect::<Option<Vec<_>>>()?;
    Some((0..MAX_CORES.min(32 * words.len())).filter(|core| words[core / 32] >> (core % 32) & 1 == 1).collect())
}
