//! Which ranks share a host, which hosts share a network domain, and how fast the links are.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU32;

use oxccl_core::{MAX_LOCAL_RANKS, Result, ensure};

use crate::grid::Tables;

/// The most ranks that can be planned for.
pub const MAX_RANKS: usize = 1 << 20;

/// One rank's share of a link, in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// Nanoseconds from the start of a small put until its target sees it.
    pub latency_ns: u32,
    /// Millions of bytes a second.
    pub megabytes_per_s: NonZeroU32,
}

/// The links, by how far they reach. The defaults are round figures for NVLink and a 400 Gb/s NIC a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Links {
    /// Within a host.
    pub host: Link,
    /// Between hosts of one domain.
    pub network: Link,
    /// Between domains, while every rank sends there.
    pub spine: Link,
    /// Nanoseconds that a rank takes to post one message on the network, or to take one in.
    pub message_ns: u32,
    /// How fast a rank combines what comes over the network, if its thread must do that between messages.
    pub combining_megabytes_per_s: Option<NonZeroU32>,
}

impl Default for Links {
    fn default() -> Self {
        let link = |latency_ns, speed| Link { latency_ns, megabytes_per_s: NonZeroU32::new(speed).expect("not zero") };
        Self {
            host: link(1_000, 400_000),
            network: link(4_000, 50_000),
            spine: link(8_000, 25_000),
            message_ns: 200,
            combining_megabytes_per_s: None,
        }
    }
}

/// A communicator's ranks and hosts. Hosts are numbered in the order of their lowest ranks.
///
/// Building it takes time in proportion to the ranks, once. Schedules then only look things up in it.
#[derive(Clone, Debug)]
pub struct Topology {
    /// Each host's ranks, ascending.
    members: Vec<Vec<usize>>,
    /// Each rank's host, and its place among that host's ranks.
    seats: Vec<(usize, usize)>,
    /// The different numbers of ranks that hosts have, ascending.
    host_sizes: Vec<usize>,
    /// For each host, its ranks' places in the order of their devices. Empty if that is their own order.
    by_device: Vec<Vec<usize>>,
    domains: Domains,
    links: Links,
    pub(crate) tables: Tables,
}

impl Topology {
    /// One domain of hosts, from any number that identifies each rank's host.
    pub fn new(host_of_each_rank: impl IntoIterator<Item = u64>) -> Result<Self> {
        let (mut numbers, mut members, mut seats) = (HashMap::new(), Vec::<Vec<usize>>::new(), Vec::new());
        for (rank, identity) in host_of_each_rank.into_iter().enumerate() {
            ensure!(rank < MAX_RANKS, InvalidArgument, "there can be at most {MAX_RANKS} ranks");
            let host = *numbers.entry(identity).or_insert(members.len());
            if host == members.len() {
                members.push(Vec::new());
            }
            let local = members[host].len();
            ensure!(local < MAX_LOCAL_RANKS, InvalidArgument, "host {host} has more than {MAX_LOCAL_RANKS} ranks");
            seats.push((host, local));
            members[host].push(rank);
        }
        ensure!(!seats.is_empty(), InvalidArgument, "there must be at least one rank");
        let host_sizes = Vec::from_iter(members.iter().map(Vec::len).collect::<BTreeSet<_>>());
        let (tables, domains) = (Tables::new(&members, host_sizes[0]), Domains::new(&vec![0; members.len()]));
        Ok(Self { members, seats, host_sizes, by_device: Vec::new(), domains, links: Links::default(), tables })
    }

    /// Hosts that each have the same number of consecutive ranks.
    pub fn uniform(hosts: usize, ranks_per_host: usize) -> Result<Self> {
        Self::new((0..hosts.saturating_mul(ranks_per_host)).map(|rank| (rank / ranks_per_host) as u64))
    }

    /// The same hosts, each in the domain that `domain_of_host` names.
    #[must_use]
    pub fn with_domains(self, domain_of_host: impl FnMut(usize) -> u64) -> Self {
        Self { domains: Domains::new(&Vec::from_iter((0..self.hosts()).map(domain_of_host))), ..self }
    }

    /// The same ranks, each on the device that `device_of_rank` numbers. The settings' rings and trees count a host's
    /// ranks in that order.
    #[must_use]
    pub fn with_devices(self, mut device_of_rank: impl FnMut(usize) -> usize) -> Self {
        let sorted = |members: &Vec<usize>| {
            let mut places = Vec::from_iter(0..members.len());
            places.sort_by_cached_key(|&place| device_of_rank(members[place]));
            places
        };
        Self { by_device: self.members.iter().map(sorted).collect(), ..self }
    }

    /// The same hosts on other links.
    #[must_use]
    pub fn with_links(self, links: Links) -> Self {
        Self { links, ..self }
    }

    /// One rail on its own: the same hosts, domains and links, with one rank a host.
    #[must_use]
    pub fn rail(&self) -> Self {
        let hosts = Self::uniform(self.hosts(), 1).expect("there are no more hosts than ranks");
        Self { domains: self.domains.clone(), links: self.links, ..hosts }
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.seats.len()
    }

    /// How many hosts there are.
    pub fn hosts(&self) -> usize {
        self.members.len()
    }

    /// How many network domains there are.
    pub fn domains(&self) -> usize {
        self.domains.count
    }

    /// How many rails join the hosts. Rail j is the j-th rank of each, so the smallest host decides.
    pub fn rails(&self) -> usize {
        self.host_sizes[0]
    }

    /// The links.
    pub fn links(&self) -> Links {
        self.links
    }

    /// The ranks of `host`, ascending.
    pub fn members(&self, host: usize) -> &[usize] {
        &self.members[host]
    }

    /// The host of `rank`.
    pub fn host_of(&self, rank: usize) -> usize {
        self.seats[rank].0
    }

    /// The place of `rank` among the ranks of its host.
    pub fn local_of(&self, rank: usize) -> usize {
        self.seats[rank].1
    }

    /// The place in `host` of the rank on its `nth` device.
    pub(crate) fn on_device(&self, host: usize, nth: usize) -> usize {
        self.by_device.get(host).map_or(nth, |places| places[nth])
    }

    pub(crate) fn host_sizes(&self) -> &[usize] {
        &self.host_sizes
    }

    pub(crate) fn largest_host(&self) -> usize {
        self.host_sizes[self.host_sizes.len() - 1]
    }

    /// The host at `place` when hosts are sorted by domain. Places wrap around.
    pub(crate) fn host_at(&self, place: usize) -> usize {
        self.domains.sorted[place % self.hosts()]
    }

    pub(crate) fn place_of(&self, host: usize) -> usize {
        self.domains.places[host]
    }

    /// Whether each aligned run of `hosts` hosts, a power of two, lies in one domain.
    pub(crate) fn groups_stay_in_domain(&self, hosts: usize) -> bool {
        hosts.ilog2() <= self.domains.boundary_alignment
    }
}

#[derive(Clone, Debug)]
struct Domains {
    count: usize,
    sorted: Vec<usize>,
    places: Vec<usize>,
    /// The fewest trailing zeros of a host whose domain is not that of the host before.
    boundary_alignment: u32,
}

impl Domains {
    fn new(of_host: &[u64]) -> Self {
        let mut sorted = Vec::from_iter(0..of_host.len());
        sorted.sort_by_key(|&host| of_host[host]);
        let mut places = vec![0; sorted.len()];
        for (place, &host) in sorted.iter().enumerate() {
            places[host] = place;
        }
        let count = sorted.chunk_by(|&a, &b| of_host[a] == of_host[b]).count();
        let boundaries = (1..of_host.len()).filter(|&host| of_host[host] != of_host[host - 1]);
        Self { count, sorted, places, boundary_alignment: boundaries.map(usize::trailing_zeros).min().unwrap_or(64) }
    }
}
