//! What a topology says about each host: its ranks, their speeds and their NICs.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use oxccl_core::{MAX_LOCAL_RANKS, Settings};
use oxccl_topo::Machine;
use serde::Serialize;

/// In place of a file, for this machine.
const LOCAL: &str = "local";

#[derive(Serialize)]
pub struct Host {
    pub source: String,
    /// One for each rank.
    pub gpus: Vec<GpuRow>,
}

#[derive(Serialize)]
pub struct GpuRow {
    pub bus_id: String,
    pub nics: Vec<String>,
    pub nearness: Option<String>,
    pub host_gbps: Option<f64>,
    pub network_gbps: Option<f64>,
}

impl Host {
    /// From `--topology` or else `NCCL_TOPO_FILE`, if either is given. Without `ranks`, each GPU has one.
    pub fn load(flag: Option<&Path>, ranks: Option<usize>) -> Result<Option<Self>> {
        let settings = Settings::from_env()?;
        let (path, description) = match flag {
            Some(path) if path.as_os_str() != LOCAL => {
                let read = Machine::from_file(path).map_err(|why| anyhow!("--topology {}: {why}", path.display()));
                (Some(path), Some(read?))
            }
            None if settings.topo_file.is_none() => return Ok(None),
            _ => (settings.topo_file.as_deref(), oxccl_topo::description(&settings)?),
        };
        let (mut machine, name) = (Machine::here(true), path.map(|path| path.display().to_string()));
        let mut source = name.as_ref().map_or("this machine".into(), |name| format!("this machine and {name}"));
        match (description, name) {
            (Some(description), Some(name)) if machine.is_foreign_to(&description) => {
                (machine, source) = (description, name)
            }
            (Some(description), _) => machine.correct(&description),
            (None, _) => {}
        }
        let ranks = ranks.unwrap_or(machine.gpu_count());
        ensure!(ranks <= MAX_LOCAL_RANKS, "{source} has {ranks} GPUs; give --ranks-per-host, up to {MAX_LOCAL_RANKS}");
        Ok(Some(Self { source, gpus: rows(&machine, ranks) }))
    }

    /// The slowest rank's megabytes a second, among those whose `speed` is known.
    pub fn slowest(&self, speed: impl Fn(&GpuRow) -> Option<f64>) -> Option<NonZeroU32> {
        NonZeroU32::new(self.gpus.iter().filter_map(speed).map(|gbps| (gbps * 1e3).round() as u32).min()?)
    }
}

/// Ranks take the GPUs in turn.
fn rows(machine: &Machine, ranks: usize) -> Vec<GpuRow> {
    let (count, routes) = (machine.gpu_count(), machine.routes(ranks));
    let gbps = |megabytes: u32| f64::from(megabytes) / 1e3;
    let row = |(rank, gpu): (usize, usize)| {
        let (route, sharers) = (routes.get(rank), (ranks - gpu).div_ceil(count) as u32);
        GpuRow {
            bus_id: machine.gpu_bus_id(gpu),
            nics: route.map(|route| route.nics.clone()).unwrap_or_default(),
            nearness: route.map(|route| route.nearness.to_string()),
            host_gbps: machine.peer_megabytes_per_s(gpu).map(|speed| gbps(speed / sharers)),
            network_gbps: route.and_then(|route| route.megabytes_per_s).map(gbps),
        }
    };
    (0..count).cycle().take(ranks).enumerate().map(row).collect()
}
