//! What a machine means for one rank.

use crate::describe::gigabits;
use crate::machine::{Anchor, Machine, Nic, NicKind};
use crate::nearest::Origin;

/// TCP can fill a slower link.
const FAST_MEGABITS_PER_S: u32 = 40_000;

/// What lies around one rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// The machine's RDMA devices, such as `mlx5_0`, in groups of equally good ones, the best group first. That is the
    /// rank's own share of the nearest.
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

impl Machine {
    /// The site of a rank. A GPU's number must be below [`Self::gpu_count`].
    pub fn site(&self, origin: &Origin) -> Site {
        let of_kind = |kind| Vec::from_iter(self.nics.iter().filter(|nic| nic.kind == kind));
        let (rdma, interfaces) =
            (self.groups(origin, &of_kind(NicKind::Rdma)), self.groups(origin, &of_kind(NicKind::Interface)));
        // A device's most useful side is its first, and stands for it.
        let mut devices = Vec::from_iter(self.nics.iter().filter(|nic| nic.path.is_some()));
        devices.dedup_by_key(|nic| nic.path.clone());

        let is_fast = |nic: &&&Nic| {
            nic.is_up && matches!(nic.anchor, Anchor::Device(_)) && nic.megabits_per_s >= Some(FAST_MEGABITS_PER_S)
        };
        let fast = rdma.iter().flatten().find(is_fast);
        let socket = interfaces.iter().flatten().filter(|nic| nic.is_up).find_map(|nic| nic.megabits_per_s);
        let gpu_number = if let Origin::Gpu(number) = *origin { Some(number) } else { None };
        Site {
            nic_names: labels(&rdma, |nic| Some(nic.name.clone())),
            nic_paths: labels(&self.groups(origin, &devices), |nic| Some(nic.path.as_ref()?.display().to_string())),
            fast_nic: fast.and_then(|nic| Some(format!("{} ({})", nic.name, gigabits(nic.megabits_per_s?)))),
            socket_megabytes_per_s: socket.map(|megabits| megabits.div_ceil(8)),
            peer_megabytes_per_s: gpu_number.and_then(|number| self.peer_megabytes_per_s(number)),
            gpu_number,
        }
    }
}

fn labels(groups: &[Vec<&Nic>], label: impl Fn(&Nic) -> Option<String>) -> Vec<Vec<String>> {
    groups.iter().map(|group| group.iter().filter_map(|nic| label(nic)).collect()).collect()
}
