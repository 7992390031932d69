//! The flags, and the cluster and the call that they describe.

use std::iter;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use oxccl_core::tuning::Scope;
use oxccl_core::{Collective, DataType};
use oxccl_plan::{Link, Links, MAX_RANKS, Request, Topology};

use super::host::Host;
use crate::bench::operation::{Operation, Operator};
use crate::bench::words::{self, Choice};

const DEFAULT_RANKS_PER_HOST: usize = 8;
const FOR_HOSTS: [&str; 13] = [
    "hosts",
    "ranks_per_host",
    "topology",
    "domains",
    "host_bandwidth",
    "host_latency",
    "network_bandwidth",
    "network_latency",
    "spine_bandwidth",
    "spine_latency",
    "scratch",
    "verify",
    "svg",
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// all_reduce, all_reduce_bias, reduce_scatter, all_gather, broadcast, reduce, all_to_all, gather, scatter or
    /// barrier
    #[arg(value_parser = collective)]
    pub collective: Operation,
    /// How many hosts
    #[arg(long, value_parser = host_count(), required_unless_present = "ranks")]
    hosts: Option<usize>,
    /// In the place of hosts, this many ranks that share memory
    #[arg(short = 'n', long, value_parser = crate::tune::several_ranks(), conflicts_with_all = FOR_HOSTS)]
    pub ranks: Option<usize>,
    /// Where those are, in the words of a tuning table's heading, such as "gpu shared sm_90" [default: this machine]
    #[arg(long, value_name = "WORDS", conflicts_with = "hosts")]
    pub on: Option<Scope>,
    /// The ranks on a host, or a list such as 8,8,4 that is repeated over the hosts [default: 8]
    #[arg(long, value_name = "RANKS", value_delimiter = ',', value_parser = crate::rank_count())]
    ranks_per_host: Vec<usize>,
    /// Take the defaults for a host's ranks and bandwidths from an NCCL topology file, or from this machine with
    /// `local` [default: NCCL_TOPO_FILE]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Bytes of the larger buffer, such as 64K or 1G; a barrier needs none
    #[arg(short, long, value_parser = words::bytes)]
    size: Option<usize>,
    /// The element type
    #[arg(short, long, visible_alias = "type", default_value = "float", value_parser = dtype)]
    datatype: DataType,
    /// sum, prod, max, min, avg or mulsum
    #[arg(short, long, default_value = "sum", value_parser = operator)]
    pub op: Operator,
    /// The root's rank
    #[arg(short, long, default_value = "0")]
    root: usize,
    /// How many network domains the hosts are divided among, in order
    #[arg(long, default_value = "1", value_parser = host_count())]
    domains: usize,
    /// A rank's gigabytes a second within its host [default: 400]
    #[arg(long, value_name = "GB/S", value_parser = bandwidth)]
    host_bandwidth: Option<NonZeroU32>,
    /// Microseconds for a hop within a host [default: 1]
    #[arg(long, value_name = "US", value_parser = latency)]
    host_latency: Option<u32>,
    /// A rank's gigabytes a second to other hosts [default: 50]
    #[arg(long, value_name = "GB/S", value_parser = bandwidth)]
    network_bandwidth: Option<NonZeroU32>,
    /// Microseconds for a hop to another host [default: 4]
    #[arg(long, value_name = "US", value_parser = latency)]
    network_latency: Option<u32>,
    /// A rank's gigabytes a second to other domains, while all send there [default: half the network's]
    #[arg(long, value_name = "GB/S", value_parser = bandwidth)]
    spine_bandwidth: Option<NonZeroU32>,
    /// Microseconds for a hop to another domain [default: twice the network's]
    #[arg(long, value_name = "US", value_parser = latency)]
    spine_latency: Option<u32>,
    /// The most scratch that a rank may use
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = scratch)]
    pub scratch: u32,
    /// Check the steps of every rank
    #[arg(long)]
    pub verify: bool,
    /// Also draw the plan in this file
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Print one JSON document instead of text
    #[arg(long)]
    pub json: bool,
}

impl Args {
    pub fn host(&self) -> Result<Option<Host>> {
        Host::load(self.topology.as_deref(), self.ranks_per_host.iter().copied().max())
    }

    pub fn topology(&self, host: Option<&Host>) -> Result<Topology> {
        let (hosts, domains) = (self.hosts.expect("the parser requires it without ranks"), self.domains);
        ensure!(domains <= hosts, "--domains {domains} is more than --hosts {hosts}");
        let listed = self.ranks_per_host.len();
        ensure!(listed <= hosts, "--ranks-per-host lists {listed} hosts, but --hosts is {hosts}");
        let default = [host.map(|host| host.gpus.len()).filter(|&gpus| gpus > 0).unwrap_or(DEFAULT_RANKS_PER_HOST)];
        let sizes = (0..hosts as u64).zip(if listed > 0 { &self.ranks_per_host[..] } else { &default }.iter().cycle());
        let topology = Topology::new(sizes.flat_map(|(host, &ranks)| iter::repeat_n(host, ranks)))?;
        Ok(topology.with_domains(|host| (host * domains / hosts) as u64).with_links(self.links(host)))
    }

    pub fn request(&self, ranks: usize) -> Result<Request> {
        let collective = self.collective.collective().expect("the parser takes no other");
        let (dtype, parts) = (self.datatype, if collective.has_parts() { ranks } else { 1 });
        let mut request = Request::new(collective, 0, dtype);
        if collective != Collective::Barrier {
            let (size, least) = (self.size.unwrap_or(0), parts * dtype.size());
            let each = if parts > 1 { format!(" for each of {ranks} ranks") } else { String::new() };
            ensure!(size >= least, "{collective} needs a --size of at least {least}, which is one {dtype}{each}");
            request.count = size / least;
        }
        if collective.reduces() {
            (request.op, request.premultiplied) = (self.op.combines_by(), self.op == Operator::MulSum);
        }
        request.root = if collective.has_root() { self.root } else { 0 };
        request.biased = self.collective == Operation::AllReduceBias;
        Ok(request)
    }

    fn links(&self, host: Option<&Host>) -> Links {
        let link = |latency: Option<u32>, bandwidth: Option<NonZeroU32>, default: Link| Link {
            latency_ns: latency.unwrap_or(default.latency_ns),
            megabytes_per_s: bandwidth.unwrap_or(default.megabytes_per_s),
        };
        let within = self.host_bandwidth.or_else(|| host?.slowest(|gpu| gpu.host_gbps));
        let between = self.network_bandwidth.or_else(|| host?.slowest(|gpu| gpu.network_gbps));
        let network = link(self.network_latency, between, Links::default().network);
        let half = NonZeroU32::new(network.megabytes_per_s.get() / 2).unwrap_or(NonZeroU32::MIN);
        let spine = Link { latency_ns: 2 * network.latency_ns, megabytes_per_s: half };
        Links {
            host: link(self.host_latency, within, Links::default().host),
            network,
            spine: link(self.spine_latency, self.spine_bandwidth, spine),
            ..Links::default()
        }
    }
}

fn host_count() -> RangedU64ValueParser<usize> {
    (1..=MAX_RANKS as u64).into()
}

fn collective(text: &str) -> Result<Operation, String> {
    let is_planned = |operation: &Operation| operation.collective().is_some() && *operation != Operation::RmsNorm;
    let all = Operation::all().into_iter().filter(is_planned);
    words::operation(text).ok().filter(is_planned).ok_or_else(|| one_of(all.map(Operation::name)))
}

fn dtype(text: &str) -> Result<DataType, String> {
    only(words::dtype(text)).ok_or_else(|| one_of(DataType::NCCL.iter().copied().map(words::type_name)))
}

fn operator(text: &str) -> Result<Operator, String> {
    only(words::op(text)).ok_or_else(|| one_of(Operator::all().into_iter().map(Operator::name)))
}

fn only<T>(choice: Result<Choice<T>, String>) -> Option<T> {
    if let Ok(Choice::One(one)) = choice { Some(one) } else { None }
}

fn one_of(names: impl Iterator<Item = &'static str>) -> String {
    format!("expected one of {}", Vec::from_iter(names).join(", "))
}

fn bandwidth(text: &str) -> Result<NonZeroU32, &'static str> {
    thousandths(text)
        .and_then(NonZeroU32::new)
        .ok_or("expected gigabytes a second, from 0.001 to 1000000, with no unit")
}

fn latency(text: &str) -> Result<u32, &'static str> {
    thousandths(text).ok_or("expected microseconds, from 0 to 1000000, with no unit")
}

fn thousandths(text: &str) -> Option<u32> {
    text.trim()
        .parse::<f64>()
        .ok()
        .filter(|value| (0.0..=1e6).contains(value))
        .map(|value| (value * 1e3).round() as u32)
}

fn scratch(text: &str) -> Result<u32, &'static str> {
    words::bytes(text)?.try_into().map_err(|_| "it must be less than 4G")
}
