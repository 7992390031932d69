//! What each stage asks of its busiest rank, in closed form and for cells of one element.
//!
//! With equal hosts whose number is a power of two, the bytes are exact. Otherwise they are an upper bound. The scratch
//! is always one, which the verifier checks.

use oxccl_core::Collective::*;

use crate::grid::Cut;
use crate::plan::Job;
use crate::schedule::{BATCH, levels, slot_size};
use crate::{Algorithm, Link, Phase};

/// One stage of a round.
#[derive(Clone, Debug)]
pub struct Leg {
    pub name: &'static str,
    pub phase: Phase,
    pub hops: usize,
    /// Of the hops, and of the credits that they wait for.
    pub latency_ns: u64,
    pub messages: usize,
    pub bytes: usize,
    /// The time of the bytes on one rank's link, and along the longest path.
    pub busy_ps: u128,
    pub path_ps: u128,
    /// A rank goes on after its own hop, while the data travels further.
    pub streams: bool,
    /// Scratch that is held to the end of the round, and that is free again after the stage.
    kept: usize,
    borrowed: usize,
}

impl Leg {
    fn new(name: &'static str, phase: Phase) -> Self {
        let (hops, latency_ns, messages, bytes, busy_ps, path_ps, kept, borrowed) = Default::default();
        Self { name, phase, hops, latency_ns, messages, bytes, busy_ps, path_ps, streams: false, kept, borrowed }
    }

    /// Adds `count` hops, in each of which the rank moves `bytes` in so many `messages`.
    fn hops(self, count: usize, link: Link, bytes: usize, messages: usize) -> Self {
        let time = transfer_ps(count * bytes, link);
        // The first hop waits for its credit, and by then the others have theirs.
        let credit = usize::from(self.hops == 0 && count > 0);
        Self {
            hops: self.hops + count,
            messages: self.messages + count * messages,
            bytes: self.bytes + count * bytes,
            busy_ps: self.busy_ps + time,
            path_ps: self.path_ps + time,
            ..self.waiting(count + credit, link.latency_ns)
        }
    }

    /// Adds `count` hops that other ranks make, each of `bytes`.
    fn relayed(self, count: usize, link: Link, bytes: usize) -> Self {
        let (hops, path_ps) = (self.hops + count, self.path_ps + transfer_ps(count * bytes, link));
        Self { hops, path_ps, ..self.waiting(count, link.latency_ns) }
    }

    fn waiting(self, times: usize, ns: u32) -> Self {
        Self { latency_ns: self.latency_ns + times as u64 * u64::from(ns), ..self }
    }

    fn keeping(self, slots: usize, cells: usize, width: u8) -> Self {
        Self { kept: self.kept + slots * slot_size(cells, width), ..self }
    }

    fn borrowing(self, slots: usize, cells: usize, width: u8) -> Self {
        Self { borrowed: self.borrowed + slots * slot_size(cells, width), ..self }
    }
}

fn transfer_ps(bytes: usize, link: Link) -> u128 {
    (bytes as u128 * 1_000_000).div_ceil(link.megabytes_per_s.get().into())
}

/// A lane's scratch.
pub fn footprint(legs: &[Leg]) -> usize {
    let kept = legs.iter().scan(0, |kept, leg| {
        *kept += leg.kept;
        Some(*kept + leg.borrowed)
    });
    kept.max().unwrap_or(0)
}

pub fn legs(job: &Job) -> Vec<Leg> {
    let model = Model::new(job);
    let mut legs = match job.algorithm {
        Algorithm::Direct => vec![model.direct()],
        Algorithm::Relay => model.relay(),
        Algorithm::DoubleTree { compact } if job.grid.cut == Cut::Whole => model.through_host_trees(compact),
        _ if model.hosts == 1 => vec![model.first(), model.last()],
        _ => [vec![model.first()], model.between_hosts(), vec![model.last()]].concat(),
    };
    // In every algorithm it is the first stage on the network that combines what it gets.
    if let Some(megabytes_per_s) = job.topology.links().combining_megabytes_per_s.filter(|_| job.request.combines())
        && let Some(leg) = legs.iter_mut().find(|leg| leg.phase == Phase::BetweenHosts)
    {
        let time = transfer_ps(leg.bytes, Link { latency_ns: 0, megabytes_per_s });
        (leg.busy_ps, leg.path_ps) = (leg.busy_ps + time, leg.path_ps + time);
    }
    legs
}

struct Model<'a> {
    job: &'a Job<'a>,
    hosts: usize,
    /// The most ranks on a host.
    ranks: usize,
    /// The cells in a round, in the largest shard and in the largest block.
    all: usize,
    shard: usize,
    block: usize,
    host: Link,
    network: Link,
    /// The link of a hop that may leave its domain while all others do too.
    far: Link,
}

impl<'a> Model<'a> {
    fn new(job: &'a Job<'a>) -> Self {
        let (topology, grid, links) = (job.topology, job.grid, job.topology.links());
        let megabytes_per_s = links.spine.megabytes_per_s.min(links.network.megabytes_per_s);
        Self {
            job,
            hosts: topology.hosts(),
            ranks: topology.largest_host(),
            all: grid.all().count(),
            shard: grid.shard(0).count(),
            block: grid.largest_block(),
            host: links.host,
            network: links.network,
            far: if topology.domains() > 1 { Link { megabytes_per_s, ..links.spine } } else { links.network },
        }
    }

    /// One hop within the host, in which a rank trades `cells` with each of `peers`.
    fn local(&self, name: &'static str, peers: usize, cells: usize, width: u8) -> Leg {
        Leg::new(name, Phase::WithinHost).hops(peers.min(1), self.host, peers * cells * usize::from(width), peers)
    }

    /// The most other ranks that the root trades shards with.
    fn rails_beside_root(&self) -> usize {
        self.job.topology.rails().min(self.ranks - 1)
    }

    fn first(&self) -> Leg {
        let (numerics, narrow, shard) = (self.job.numerics, self.job.numerics.narrow, self.shard);
        match self.job.request.collective {
            Broadcast | Scatter => {
                self.local("scatter", self.rails_beside_root(), shard, narrow).keeping(1, shard, narrow)
            }
            AllGather | Gather => self.local("gather", self.block - 1, 1, narrow).keeping(1, self.block, narrow),
            _ => self
                .local("reduce-scatter", self.ranks - 1, shard, numerics.operand)
                .keeping(1, shard, numerics.partial.width)
                .borrowing(self.ranks, shard, numerics.operand),
        }
    }

    fn last(&self) -> Leg {
        let (job, width, shard) = (self.job, self.job.numerics.total.width, self.shard);
        let leg = match job.request.collective {
            ReduceScatter | Scatter => return self.local("scatter", self.block - 1, 1, width).borrowing(1, 1, width),
            Reduce | Gather => self.local("gather", self.rails_beside_root(), shard, width),
            _ if job.policy.has_rings_for(job.topology) => Leg::new("ring all-gather", Phase::WithinHost)
                .hops(self.ranks - 1, self.host, shard * usize::from(width), 1)
                .waiting(self.ranks.saturating_sub(2), self.host.latency_ns),
            _ => self.local("all-gather", self.ranks - 1, shard, width),
        };
        leg.keeping(usize::from(job.request.biased), self.all, width).borrowing(job.topology.rails(), shard, width)
    }

    fn between_hosts(&self) -> Vec<Leg> {
        let (collective, numerics) = (self.job.request.collective, self.job.numerics);
        let (scatters, gathers) =
            (!matches!(collective, AllGather | Gather), !matches!(collective, ReduceScatter | Scatter));
        let halves =
            |first: Leg, second: Leg| scatters.then_some(first).into_iter().chain(gathers.then_some(second)).collect();
        let ring_all_gather =
            self.ring("ring all-gather", [numerics.total.width; 2]).keeping(1, self.shard, numerics.total.width);
        match self.job.algorithm {
            Algorithm::Exchange { radix } => vec![self.ascend(radix)],
            Algorithm::Halving { radix } => halves(self.ascend(radix), self.descend(radix)),
            Algorithm::HalvingRing { radix } => halves(self.ascend(radix), ring_all_gather),
            Algorithm::Ring if collective.has_root() => vec![self.chain()],
            Algorithm::Ring => {
                let reduce = self.ring("ring reduce-scatter", [numerics.narrow, numerics.hop]);
                halves(reduce.keeping(4, self.block, numerics.wide), ring_all_gather)
            }
            Algorithm::DoubleTree { compact } if collective.has_root() => {
                let [up, down] = self.double_tree(compact);
                vec![Leg {
                    streams: true,
                    ..if collective == Reduce { up } else { down.keeping(1, 1, numerics.narrow) }
                }]
            }
            Algorithm::DoubleTree { compact } => self.double_tree(compact).into(),
            Algorithm::Relay | Algorithm::Direct => unreachable!("these have stages of their own"),
        }
    }

    /// For each level: its link, the seats that a host may play, a seat's peers, and the cells in a message.
    fn levels(&self, radix: usize) -> impl Iterator<Item = (Link, usize, usize, usize)> {
        let has_padding = !self.hosts.is_power_of_two() && self.hosts > radix;
        levels(self.hosts, radix).map(move |level| {
            let is_near = !has_padding && self.job.topology.groups_stay_in_domain(level.above);
            let blocks = if self.job.grid.cut == Cut::Shards { 1 } else { self.hosts.div_ceil(level.above) };
            let peers = (level.above / level.below).min(self.hosts) - 1;
            (if is_near { self.network } else { self.far }, 1 + usize::from(has_padding), peers, blocks * self.block)
        })
    }

    fn ascend(&self, radix: usize) -> Leg {
        let (request, numerics) = (self.job.request, self.job.numerics);
        let name = match (self.job.grid.cut, request.collective) {
            (Cut::Shards, Broadcast) => "k-nomial broadcast",
            (Cut::Shards, Reduce) => "k-nomial reduce",
            (Cut::Shards, _) => "exchange",
            (_, Broadcast | Scatter) => "halving scatter",
            _ => "halving reduce-scatter",
        };
        self.levels(radix).fold(Leg::new(name, Phase::BetweenHosts), |leg, (link, seats, peers, cells)| {
            let width = if leg.hops == 0 { numerics.narrow } else { numerics.wide };
            let (sums, slots) = if request.combines() { (seats, seats * peers) } else { (0, seats) };
            let leg = leg.hops(1, link, seats * peers * cells * usize::from(width), seats * peers);
            leg.keeping(slots, cells, width).keeping(sums, cells, numerics.wide)
        })
    }

    fn descend(&self, radix: usize) -> Leg {
        let width = self.job.numerics.total.width;
        let name = if self.job.ends_with_all_gather() { "doubling all-gather" } else { "doubling gather" };
        let leg = Leg::new(name, Phase::BetweenHosts).keeping(
            2 - usize::from(self.hosts.is_power_of_two()),
            self.shard,
            width,
        );
        self.levels(radix).fold(leg, |leg, (link, seats, peers, cells)| {
            leg.hops(1, link, seats * peers * cells * usize::from(width), seats * peers)
        })
    }

    /// A ring or a plain tree leaves a domain at few hosts, so those hops are slower to start but have a NIC's speed.
    fn crossing(&self, leg: Leg, times: usize) -> Leg {
        leg.waiting(times, self.far.latency_ns.saturating_sub(self.network.latency_ns))
    }

    fn ring(&self, name: &'static str, widths: [u8; 2]) -> Leg {
        let [first, later] = widths.map(|width| self.block * usize::from(width));
        let leg = Leg::new(name, Phase::BetweenHosts).hops(1, self.network, first, 1);
        self.crossing(leg.hops(self.hosts - 2, self.network, later, 1), self.job.topology.domains())
    }

    fn chain(&self) -> Leg {
        let (name, width) =
            (if self.job.request.combines() { "chain reduce" } else { "chain broadcast" }, self.job.numerics.hop);
        let leg = Leg::new(name, Phase::BetweenHosts).hops(1, self.network, width.into(), 1);
        let leg = self.crossing(leg.relayed(self.hosts - 2, self.network, width.into()), self.job.topology.domains());
        Leg { streams: true, ..leg.keeping(2, 1, width) }
    }

    /// A host trades with two children in one tree and with none in the other, so with one on average.
    fn double_tree(&self, compact: bool) -> [Leg; 2] {
        let (numerics, domains) = (self.job.numerics, self.job.topology.domains());
        let depth = self.hosts.next_power_of_two().ilog2() as usize;
        let crossings = domains.next_power_of_two().ilog2() as usize + usize::from(!compact);
        let link = Link { latency_ns: self.network.latency_ns, ..if compact { self.far } else { self.network } };
        let leg = |name, width: u8| {
            let leg = Leg::new(name, Phase::BetweenHosts).hops(1, link, width.into(), 1);
            self.crossing(leg.relayed(depth - 1, self.network, 2 * usize::from(width)), crossings.min(depth))
        };
        [leg("tree reduce", numerics.hop).keeping(4, 1, numerics.wide), leg("tree broadcast", numerics.total.width)]
    }

    fn through_host_trees(&self, compact: bool) -> Vec<Leg> {
        let (job, wide) = (self.job, self.job.numerics.wide);
        let trees = || job.topology.host_sizes().iter().flat_map(|&ranks| job.policy.trees(ranks));
        let (depth, fan) = trees().fold((0, 0), |most, tree| (tree.depth().max(most.0), tree.fan().max(most.1)));
        let leg = |name, width: u8| {
            let (bytes, leg) = (fan * usize::from(width), Leg::new(name, Phase::WithinHost));
            leg.hops(depth.min(1), self.host, bytes, fan).relayed(depth.saturating_sub(1), self.host, bytes)
        };
        let mut legs = vec![leg("tree reduce", job.numerics.hop).keeping(fan + 2, 1, wide)];
        if self.hosts > 1 {
            // Lanes whose trees have different roots use different NICs.
            let nics = job.topology.host_sizes().iter().map(|&ranks| job.policy.tree_roots(ranks)).min().unwrap_or(1);
            legs.extend(
                self.double_tree(compact).map(|leg| Leg { busy_ps: leg.busy_ps.div_ceil(nics as u128), ..leg }),
            );
        }
        legs.push(leg("tree broadcast", job.numerics.total.width).keeping(1, 1, wide));
        legs
    }

    /// Trades `cells` with each of `peers`, out of `count` turns. Each batch waits for its credits.
    fn in_batches(&self, name: &'static str, count: usize, peers: usize, cells: usize) -> Leg {
        let (phase, link) =
            if self.hosts > 1 { (Phase::BetweenHosts, self.far) } else { (Phase::WithinHost, self.host) };
        let (batches, narrow) = (count.div_ceil(BATCH), self.job.numerics.narrow);
        let leg = Leg::new(name, phase).hops((count - 1).min(1), link, peers * cells * usize::from(narrow), count - 1);
        leg.relayed(batches - 1, link, 0).waiting(batches - 1, link.latency_ns).borrowing(
            count.min(BATCH),
            cells,
            narrow,
        )
    }

    fn direct(&self) -> Leg {
        let topology = self.job.topology;
        let neighbours = if self.hosts > 1 { topology.rails() } else { 1 };
        self.in_batches("pairwise exchange", topology.ranks(), topology.ranks() - neighbours, 1)
    }

    fn relay(&self) -> Vec<Leg> {
        let (narrow, message, others) = (self.job.numerics.narrow, self.ranks * self.block, self.block - 1);
        let swap = self.in_batches("pairwise exchange", self.hosts, self.hosts - 1, message);
        vec![
            self.local("all-to-all", self.ranks - 1, self.shard, narrow).keeping(self.ranks, self.shard, narrow),
            swap.borrowing(self.hosts.min(BATCH), message, narrow).keeping(others, self.all, narrow),
            self.local("scatter", others, self.all, narrow).borrowing(others.min(1), self.all, narrow),
        ]
    }
}
