//! A machine's GPUs, NICs and the paths between them.

use oxccl_core::{Result, Settings};

/// What lies around one rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// The machine's RDMA devices, such as `mlx5_0`, in groups of equally near ones, the nearest group first.
    pub nic_names: Vec<Vec<String>>,
    /// The same for all its NICs, as the sysfs paths of their PCI devices.
    pub nic_paths: Vec<Vec<String>>,
    /// A NIC that TCP would waste, and its speed in words, such as `mlx5_0 (400 Gb/s)`.
    pub fast_nic: Option<String>,
    /// The speed of the fastest network interface that is near.
    pub socket_megabytes_per_s: Option<u32>,
    /// The speed from the rank's GPU to the machine's other GPUs.
    pub peer_megabytes_per_s: Option<u32>,
    /// The place of the rank's GPU among all the machine's in PCI order, whichever of them this process can see.
    pub gpu_number: Option<usize>,
}

/// The site of a rank on the GPU with this PCI bus id and UUID, or else on this thread's cores.
pub fn survey(_settings: &Settings, _gpu: Option<(&str, [u8; 16])>) -> Result<Site> {
    Ok(Site::default())
}
