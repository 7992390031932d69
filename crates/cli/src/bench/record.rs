//! What a benchmark found. The fields are the JSON format, which `docs/cli.md` describes.

use std::collections::HashSet;

use anyhow::Result;
use oxccl::{Communicator, Device};
use serde::Serialize;

use super::Args;
use super::args::Average;
use super::sweep::Case;
use super::words::type_name;

/// Rises when a field goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// What was run, where and how.
#[derive(Debug, Serialize)]
pub struct Setting {
    format_version: u32,
    pub oxccl_version: &'static str,
    pub collective: &'static str,
    pub ranks: usize,
    pub hosts: usize,
    pub ranks_are: &'static str,
    pub device: &'static str,
    pub gpu: Option<String>,
    pub average: Average,
    pub warmup_iters: usize,
    pub agg_iters: usize,
    pub graph_launches: u16,
    pub local_register: u8,
    pub cta_policy: u8,
}

#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub setting: Setting,
    pub results: Vec<Row>,
    pub wrong: Option<u64>,
    pub avg_busbw_gbps: f64,
}

impl Setting {
    pub fn new(args: &Args, comm: &Communicator) -> Result<Self> {
        let gpu = if let Device::Gpu(gpu) = comm.device() { Some(gpu.name()?) } else { None };
        Ok(Self {
            format_version: FORMAT_VERSION,
            oxccl_version: env!("CARGO_PKG_VERSION"),
            collective: args.operation.name(),
            ranks: comm.size(),
            hosts: HashSet::<usize>::from_iter(comm.hosts()).len(),
            ranks_are: if args.launched || args.ranks.is_none() { "processes" } else { "threads" },
            device: match comm.device() {
                Device::Gpu(gpu) if gpu.vendor() == oxccl_gpu::Vendor::Amd => "hip",
                Device::Gpu(_) => "cuda",
                _ => "cpu",
            },
            gpu,
            average: args.average,
            warmup_iters: args.warmup_iters,
            agg_iters: args.agg_iters,
            graph_launches: args.cudagraph,
            local_register: args.local_register,
            cta_policy: args.cta_policy,
        })
    }
}

impl Record {
    pub fn new(args: &Args, comm: &Communicator) -> Result<Self> {
        Ok(Self { setting: Setting::new(args, comm)?, results: Vec::new(), wrong: None, avg_busbw_gbps: 0.0 })
    }

    /// Works out the totals.
    pub fn close(&mut self) {
        let timings = || self.results.iter().flat_map(Row::timings);
        self.wrong = timings().map(|timing| timing.wrong).sum();
        self.avg_busbw_gbps = timings().map(|timing| timing.busbw_gbps).sum::<f64>() / timings().count() as f64;
    }
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub size: usize,
    pub count: usize,
    #[serde(rename = "type")]
    pub dtype: Option<&'static str>,
    pub redop: Option<&'static str>,
    pub root: Option<usize>,
    out_of_place: Timing,
    in_place: Timing,
}

impl Row {
    pub fn new(case: Case, out_of_place: Timing, in_place: Timing) -> Self {
        Self {
            size: case.bytes(),
            count: case.count,
            dtype: case.operation.has_data().then(|| type_name(case.dtype)),
            redop: case.operation.reduces().then(|| case.op.name()),
            root: case.operation.has_root().then_some(case.root),
            out_of_place,
            in_place,
        }
    }

    pub fn timings(&self) -> [&Timing; 2] {
        [&self.out_of_place, &self.in_place]
    }
}

#[derive(Debug, Serialize)]
pub struct Timing {
    calls: usize,
    pub time_us: f64,
    pub algbw_gbps: f64,
    pub busbw_gbps: f64,
    /// `None` if nothing was checked.
    pub wrong: Option<u64>,
}

impl Timing {
    pub fn new(case: Case, calls: usize, seconds_per_call: f64, wrong: Option<u64>) -> Self {
        let algbw_gbps = if seconds_per_call > 0.0 { case.bytes() as f64 / seconds_per_call / 1e9 } else { 0.0 };
        Self {
            calls,
            time_us: seconds_per_call * 1e6,
            algbw_gbps,
            busbw_gbps: algbw_gbps * case.operation.bus_factor(case.ranks),
            wrong,
        }
    }
}
