//! A machine's GPUs, NICs and the paths between them.
//!
//! A [`Machine`] is read from sysfs, completed by the GPUs' drivers, and corrected by a file in NCCL's format.
//! [`survey`] does that for this machine, and says what it means for one rank.

mod describe;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod kfd;
mod machine;
mod nearest;
mod nvml;
mod pci;
mod peers;
mod site;
mod sysfs;
mod xml;

use std::fs;
use std::path::Path;

use oxccl_core::log::Subsystem;
use oxccl_core::{ForkSafe, Result, Settings, error, log};

pub use crate::machine::Machine;
pub use crate::nearest::{Origin, Route};
pub use crate::pci::Nearness;
pub use crate::site::Site;

const SYSFS: &str = "/sys";
const NVML: &str = "libnvidia-ml.so.1";
/// Where NVIDIA's topology daemon describes a virtual machine.
const DEFAULT_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// A rank's place in its communicator and on its host.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    /// Rank 0 writes `NCCL_TOPO_DUMP_FILE`.
    pub rank: usize,
    /// Its place among its host's ranks.
    pub local_rank: usize,
    /// How many ranks its host has.
    pub local_ranks: usize,
}

/// The site of a rank on the GPU with this PCI bus id and UUID, or else on this thread's cores.
///
/// Only a bad `NCCL_TOPO_FILE` is an error.
pub fn survey(settings: &Settings, gpu: Option<(&str, [u8; 16])>, seat: Seat) -> Result<Site> {
    let mut machine = Machine::here(gpu.is_some());
    if let Some(description) = description(settings)? {
        machine.correct(&description);
    }
    if seat.local_rank == 0 && log::enabled(Subsystem::Graph) {
        machine.to_string().lines().for_each(|line| log!(Graph, "topology: {line}"));
    }
    if let Some(path) = settings.topo_dump_file.as_ref().filter(|_| seat.rank == 0)
        && let Err(cause) = fs::write(path, machine.to_xml())
    {
        log::warn(format_args!("cannot write NCCL_TOPO_DUMP_FILE={}: {cause}", path.display()));
    }
    let origin = match gpu.and_then(|(bus_id, uuid)| machine.gpu_number(bus_id, uuid)) {
        Some(number) => Origin::Gpu(number),
        None => Origin::Cores {
            cores: oxccl_core::usable_cores(),
            local_rank: seat.local_rank,
            local_ranks: seat.local_ranks,
        },
    };
    let site = machine.site(&origin);
    log!(Graph, "topology: rank {} {site}", seat.rank);
    Ok(site)
}

/// What `NCCL_TOPO_FILE` says, or else the default file. It is read each time, as a program may set it late.
pub fn description(settings: &Settings) -> Result<Option<Machine>> {
    let Some(path) = &settings.topo_file else {
        let default = Path::new(DEFAULT_FILE).exists().then(|| Machine::from_file(DEFAULT_FILE.as_ref()));
        return Ok(default.and_then(|it| it.inspect_err(|why| log!(Graph, "{DEFAULT_FILE} is ignored: {why}")).ok()));
    };
    let invalid = |why| error!(InvalidUsage, "NCCL_TOPO_FILE={} is not valid: {why}", path.display());
    Machine::from_file(path).map(Some).map_err(invalid)
}

impl Machine {
    /// This machine, as the process first found it. NVML can take seconds to start, so it is asked only on request.
    pub fn here(asks_nvml: bool) -> Self {
        static FOUND: ForkSafe<[Option<Machine>; 2]> = ForkSafe::new(|| [None, None]);
        let [plain, with_nvml] = &mut *FOUND.lock();
        let plain = plain.get_or_insert_with(|| Self::from_sysfs(SYSFS.as_ref()));
        if asks_nvml { with_nvml.get_or_insert_with(|| plain.clone().with_nvml(NVML.as_ref())) } else { plain }.clone()
    }
}
