//! What every rank knows of every other.

use std::num::NonZeroU32;

use oxccl_core::{Result, Settings, usable_cores};
use oxccl_net::{Contact, digest, machine_identity};
use oxccl_plan::{Link, Links, Topology};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

const DEFAULT_STREAMS: usize = 2;
const MAX_STREAMS: usize = 16;

/// Where a rank is, as far as that decides which engine its communicator gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// Ranks with the same are one host.
    pub host: u64,
    /// Whether it is on a GPU.
    pub is_gpu: bool,
    /// Whether its settings let it share memory.
    pub shares_memory: bool,
}

impl Seat {
    /// That of a rank on this thread.
    pub fn here(settings: &Settings, is_gpu: bool) -> Self {
        let host =
            u64::from_le_bytes(digest(settings.host_id.as_ref().map_or(&machine_identity()[..], |id| id.as_bytes())));
        // NCCL still joins GPUs directly without shared memory.
        Self { host, is_gpu, shares_memory: !settings.shm_disable || is_gpu && !settings.p2p_disable }
    }
}

/// What a rank tells all others in set-up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub(crate) seat: Seat,
    pub(crate) contact: Contact,
    /// The network that it has besides TCP.
    pub(crate) network: Option<String>,
    megabytes_per_s: Option<u32>,
    domain: u32,
    /// Its GPU's place among all the machine's, in PCI order.
    pub(crate) gpu_number: Option<usize>,
    streams: u8,
    machine: u64,
    /// The first core that it may use, and how many.
    cores: (u16, u16),
}

impl Card {
    pub(crate) fn new(
        seat: Seat,
        contact: Contact,
        network: (Option<String>, Option<u32>),
        settings: &Settings,
    ) -> Self {
        let cores = usable_cores();
        Self {
            seat,
            contact,
            network: network.0,
            megabytes_per_s: network.1,
            gpu_number: None,
            domain: settings.domain.as_ref().map_or(0, |name| u32::from_le_bytes(digest(name.as_bytes()))),
            streams: settings.socket.streams.unwrap_or(DEFAULT_STREAMS).min(MAX_STREAMS) as u8,
            machine: u64::from_le_bytes(digest(&machine_identity())),
            cores: (cores.first().map_or(0, |&core| core as u16), cores.len() as u16),
        }
    }
}

/// How two ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Through shared memory.
    Shared,
    /// Over TCP.
    Tcp,
    /// Over verbs or a plugin, which can use registered memory directly.
    Network,
}

/// Every rank's [`Card`].
#[derive(Debug)]
pub struct Directory {
    cards: Vec<Card>,
    topology: Topology,
    has_network: bool,
    has_gpus: bool,
    streams: usize,
}

impl Directory {
    pub(crate) fn new(cards: Vec<Card>) -> Result<Self> {
        let has_network = cards.iter().all(|card| card.network.is_some() && card.network == cards[0].network);
        let topology = Topology::new(cards.iter().map(|card| card.seat.host))?.with_links(links(&cards, has_network));
        let domains = Vec::from_iter((0..topology.hosts()).map(|host| cards[topology.members(host)[0]].domain));
        let topology = topology.with_domains(|host| domains[host].into());
        let topology = topology.with_devices(|rank| cards[rank].gpu_number.unwrap_or(usize::MAX));
        let has_gpus = cards.iter().any(|card| card.seat.is_gpu);
        let streams = cards.iter().map(|card| usize::from(card.streams)).min().unwrap_or(1).clamp(1, MAX_STREAMS);
        Ok(Self { cards, topology, has_network, has_gpus, streams })
    }

    /// The hosts and their ranks.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Where `rank` is.
    pub fn seat(&self, rank: usize) -> Seat {
        self.cards[rank].seat
    }

    /// Ranks with the same can reach each other's Unix sockets.
    pub fn neighbourhood(&self, rank: usize) -> u64 {
        self.cards[rank].contact.neighbourhood()
    }

    /// Whether any rank is on a GPU.
    pub fn has_gpus(&self) -> bool {
        self.has_gpus
    }

    /// How two ranks reach each other.
    pub fn route(&self, one: usize, other: usize) -> Route {
        let (one, other) = (&self.cards[one], &self.cards[other]);
        if one.seat.host != other.seat.host {
            if self.has_network { Route::Network } else { Route::Tcp }
        } else if one.seat.shares_memory && other.seat.shares_memory && one.contact.is_near_to(&other.contact) {
            Route::Shared
        } else {
            Route::Tcp
        }
    }

    pub(crate) fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Whether all ranks have the same network besides TCP.
    pub(crate) fn has_network(&self) -> bool {
        self.has_network
    }

    /// The TCP connections to a peer that carry large messages.
    pub(crate) fn streams(&self) -> usize {
        self.streams
    }

    /// Whether `rank`'s machine has more ranks than cores.
    pub(crate) fn is_crowded(&self, rank: usize) -> bool {
        let neighbours = || self.cards.iter().filter(|card| card.machine == self.cards[rank].machine);
        let cores: FxHashMap<u16, u16> = neighbours().map(|card| card.cores).collect();
        neighbours().count() > cores.values().map(|&count| usize::from(count)).sum()
    }
}

/// Round figures for the cost model. A CPU moves the bytes within a host, and for TCP those between hosts too.
fn links(cards: &[Card], has_network: bool) -> Links {
    let link =
        |latency_ns, speed| Link { latency_ns, megabytes_per_s: NonZeroU32::new(speed).unwrap_or(NonZeroU32::MIN) };
    let slowest = cards.iter().filter_map(|card| card.megabytes_per_s).min();
    let (network, message_ns) = if has_network {
        (link(4_000, slowest.unwrap_or(12_500)), 500)
    } else {
        (link(15_000, slowest.unwrap_or(u32::MAX).min(3_000)), 5_000)
    };
    let spine = link(2 * network.latency_ns, network.megabytes_per_s.get() / 2);
    Links { host: link(1_000, 8_000), network, spine, message_ns, combining_megabytes_per_s: NonZeroU32::new(10_000) }
}
