//! A machine as a file, which can be edited and read back.

use std::collections::BTreeSet;

use quick_xml::escape::escape;

use crate::machine::{Anchor, Gpu, Machine, NicKind, Peer};
use crate::pci::{Above, BusId};
use crate::peers::{XGMI_MEGABYTES_PER_S, nvlink_megabytes_per_s};

const GPU_CLASS: &str = "0x030200";
const NIC_CLASS: &str = "0x020000";
const BRIDGE_CLASS: &str = "0x060400";
const NVSWITCH_CLASS: &str = "0x068000";

impl Machine {
    /// The machine in NCCL's format, which has no root complexes. NICs that are down are left out.
    pub fn to_xml(&self) -> String {
        let nics = self.nics.iter().filter(|nic| nic.is_up).map(|nic| nic.anchor);
        let places =
            Vec::from_iter(self.gpus.keys().map(|&id| Anchor::Device(id)).chain(nics).map(|it| self.place(it)));
        let used = BTreeSet::from_iter(places.iter().flat_map(|place| &place.steps).map(|&(id, _)| id));
        let nodes = places.iter().map(|place| place.root.numa_node).chain(self.cores.keys().copied().map(Some));
        let cpu = |node: Option<u32>| {
            let on_node = places.iter().filter(|place| place.root.numa_node == node);
            let tops = BTreeSet::from_iter(on_node.filter_map(|place| Some(place.steps.first()?.0)));
            let inner = tops.into_iter().map(|id| self.pci_element(id, &used)).chain([self.nic(Anchor::Node(node))]);
            let cores = node.and_then(|node| self.cores.get(&node)).and_then(core_mask);
            element("cpu", &[("numaid", Some(node.map_or(-1, i64::from).to_string())), ("affinity", cores)], inner)
        };
        element("system", &[("version", Some("1".into()))], BTreeSet::from_iter(nodes).into_iter().map(cpu))
    }

    fn pci_element(&self, id: BusId, used: &BTreeSet<BusId>) -> String {
        let (gpu, link) = (self.gpus.get(&id), self.pci.0.get(&id).map(|node| node.link).unwrap_or_default());
        let is_nic = self.nics.iter().any(|nic| nic.anchor == Anchor::Device(id));
        let class = gpu.map_or(if is_nic { NIC_CLASS } else { BRIDGE_CLASS }, |_| GPU_CLASS);
        let attributes = [
            ("busid", Some(id.to_string())),
            ("class", Some(class.into())),
            ("link_speed", link.megatransfers_per_s.map(|speed| format!("{:.1} GT/s PCIe", f64::from(speed) / 1e3))),
            ("link_width", link.lanes.map(|lanes| lanes.to_string())),
        ];
        let below = self.pci.0.iter().filter(|(below, node)| node.above == Above::Switch(id) && used.contains(below));
        let parts = gpu.map(|gpu| gpu_element(gpu).repeat(gpu.parts()));
        let inner = below.map(|(&below, _)| self.pci_element(below, used)).chain(parts);
        element("pci", &attributes, inner.chain([self.nic(Anchor::Device(id))]))
    }

    /// It is empty if no named NIC is at `anchor`.
    fn nic(&self, anchor: Anchor) -> String {
        let here = self.nics.iter().filter(|nic| nic.anchor == anchor && nic.is_up && nic.kind != NicKind::Bare);
        let nets = Vec::from_iter(here.map(|nic| {
            let (speed, port) = (nic.megabits_per_s.map(|it| it.to_string()), u8::from(nic.kind == NicKind::Rdma));
            element("net", &[("name", Some(nic.name.clone())), ("speed", speed), ("port", Some(port.to_string()))], [])
        }));
        if nets.is_empty() { String::new() } else { element("nic", &[], nets) }
    }
}

fn gpu_element(gpu: &Gpu) -> String {
    let (name, each) = match gpu.capability {
        Some(_) => ("nvlink", nvlink_megabytes_per_s(gpu.capability)),
        None => ("xgmi", XGMI_MEGABYTES_PER_S),
    };
    let links = gpu.links.iter().map(|(peer, &speed)| {
        let (target, class) = match peer {
            Peer::Gpu(id) => (id.to_string(), GPU_CLASS),
            Peer::Switches => ("ffff:ff:ff.0".into(), NVSWITCH_CLASS),
        };
        let count = (speed / each).clamp(1, u8::MAX.into()).to_string();
        element(name, &[("target", Some(target)), ("count", Some(count)), ("tclass", Some(class.into()))], [])
    });
    element("gpu", &[("sm", gpu.capability.map(|it| it.to_string()))], links)
}

fn element(name: &str, attributes: &[(&str, Option<String>)], inner: impl IntoIterator<Item = String>) -> String {
    let attribute = |(key, value): &(&str, Option<String>)| Some(format!(" {key}=\"{}\"", escape(value.as_ref()?)));
    let attributes = String::from_iter(attributes.iter().filter_map(attribute));
    let inner = String::from_iter(String::from_iter(inner).lines().map(|line| format!("  {line}\n")));
    if inner.is_empty() {
        format!("<{name}{attributes}/>\n")
    } else {
        format!("<{name}{attributes}>\n{inner}</{name}>\n")
    }
}

fn core_mask(cores: &BTreeSet<usize>) -> Option<String> {
    let word = |nth: usize| cores.range(32 * nth..32 * (nth + 1)).fold(0u32, |word, core| word | 1 << (core % 32));
    Some(Vec::from_iter((0..=cores.last()? / 32).rev().map(|nth| format!("{:08x}", word(nth)))).join(","))
}
