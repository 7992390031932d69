//! Made-up machines.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use oxccl_topo::{Machine, Origin};
use tempfile::TempDir;

pub const NVIDIA: &str = "0x10de";
pub const AMD: &str = "0x1002";

/// A sysfs tree. A device is given by its folders below `devices`, with spaces between them and no PCI domain.
pub struct Sysfs(TempDir);

impl Sysfs {
    /// With these NUMA nodes' lists of cores.
    pub fn new(nodes: &[&str]) -> Self {
        let sysfs = Self(tempfile::tempdir().unwrap());
        for (node, cores) in nodes.iter().enumerate() {
            sysfs.write(format!("devices/system/node/node{node}/cpulist"), cores);
        }
        sysfs
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn machine(&self) -> Machine {
        Machine::from_sysfs(self.root())
    }

    pub fn write(&self, file: impl AsRef<Path>, text: &str) {
        let file = self.root().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
    }

    pub fn link(&self, folder: &str, target: &Path) {
        let folder = self.root().join(folder);
        fs::create_dir_all(&folder).unwrap();
        symlink(target, folder.join(target.file_name().unwrap())).unwrap();
    }

    /// `path` is such as `10 10:01.0 11:00.0`: a root complex's bus, a port and the device. All links are PCIe 5 x16.
    pub fn device(&self, path: &str, node: i32, class: &str, vendor: &str) -> PathBuf {
        let (complex, steps) = path.split_once(' ').unwrap();
        let mut folder = self.root().canonicalize().unwrap().join(format!("devices/pci0000:{complex}"));
        for step in steps.split(' ') {
            folder.push(format!("0000:{step}"));
            self.write(folder.join("max_link_speed"), "32.0 GT/s PCIe");
            self.write(folder.join("max_link_width"), "16");
        }
        for (file, text) in [("numa_node", &*node.to_string()), ("class", class), ("vendor", vendor)] {
            self.write(folder.join(file), text);
        }
        self.link("bus/pci/devices", &folder);
        folder
    }

    pub fn gpu(&self, path: &str, node: i32) -> PathBuf {
        self.device(path, node, "0x030200", NVIDIA)
    }

    /// It returns the folder of its one port.
    pub fn rdma(&self, name: &str, path: &str, node: i32, gigabits: u32) -> PathBuf {
        let folder = self.device(path, node, "0x020700", "0x15b3").join("infiniband").join(name);
        self.write(folder.join("ports/1/state"), "4: ACTIVE");
        self.write(folder.join("ports/1/rate"), &format!("{gigabits} Gb/sec (4X NDR)"));
        self.link("class/infiniband", &folder);
        folder.join("ports/1")
    }

    pub fn interface(&self, name: &str, device: &Path, megabits: &str, state: &str) {
        let folder = device.join("net").join(name);
        self.write(folder.join("speed"), megabits);
        self.write(folder.join("operstate"), state);
        self.link("class/net", &folder);
    }
}

/// Two nodes of two switches, each with two GPUs and `nics` RDMA devices. They are made in falling PCI order.
pub fn server(nics: usize) -> Sysfs {
    let sysfs = Sysfs::new(&["0-3,8-11", "4-7,12-15"]);
    for switch in (0..4).rev() {
        let (bus, node) = (switch + 1, switch as i32 / 2);
        let below = |port: usize| format!("{bus}0 {bus}0:01.0 {bus}1:00.0 {bus}2:0{port}.0 {bus}{:x}:00.0", port + 3);
        for nic in (0..nics).rev() {
            sysfs.rdma(&format!("mlx5_{}", switch * nics + nic), &below(2 + nic), node, 400);
        }
        sysfs.gpu(&below(1), node);
        sysfs.gpu(&below(0), node);
    }
    sysfs
}

pub fn described(text: &str) -> Result<Machine, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Machine::from_file(file.path())
}

/// Groups with ` | ` between them.
pub fn order(machine: &Machine, origin: &Origin) -> String {
    Vec::from_iter(machine.site(origin).nic_names.iter().map(|group| group.join(" "))).join(" | ").replace("mlx5_", "")
}

/// The first group of each GPU.
pub fn shares(machine: &Machine) -> Vec<String> {
    let first = |gpu| order(machine, &Origin::Gpu(gpu)).split(" | ").next().unwrap().to_owned();
    (0..machine.gpu_count()).map(first).collect()
}

pub fn on_cores(cores: &[usize], local_rank: usize, local_ranks: usize) -> Origin {
    Origin::Cores { cores: cores.to_vec(), local_rank, local_ranks }
}
