//! What the planner chooses among.

use std::fmt;

use oxccl_core::Collective;

/// How the hosts work together. All but [`Self::Direct`] start and end within the host, and run on every rail at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Groups of `radix` hosts swap their whole shards, level by level. With a root, this is a k-nomial tree.
    Exchange {
        /// A power of two.
        radix: usize,
    },
    /// Recursive halving to reduce or scatter, and recursive doubling to gather, `radix` ways a level.
    Halving {
        /// A power of two.
        radix: usize,
    },
    /// An all-reduce that reduces by halving, in the fixed order, and gathers round a ring.
    HalvingRing {
        /// A power of two.
        radix: usize,
    },
    /// A ring through the hosts, domain by domain. With a root, it is a chain.
    Ring,
    /// Two binary trees, in which no host but one is an inner node of both.
    DoubleTree {
        /// The inner nodes of a tree come from one half of the domains, and its leaves from the other.
        compact: bool,
    },
    /// An all-to-all that sorts parts by rail within the host, and sends one message to each other host.
    Relay,
    /// Each part goes straight to its rank.
    Direct,
}

impl Algorithm {
    /// All that can run `collective`. The earlier one wins a tie.
    pub(crate) fn all_for(collective: Collective, hosts: usize, domains: usize) -> Vec<Self> {
        let radices = || [2, 4, 8, 16].into_iter().filter(move |&radix| radix <= hosts.next_power_of_two().max(2));
        let exchange = radices().map(|radix| Self::Exchange { radix });
        let halving = radices().map(|radix| Self::Halving { radix });
        match collective {
            Collective::AllReduce => {
                let trees = [false, true].into_iter().take(domains).map(|compact| Self::DoubleTree { compact });
                let mixed = radices().map(|radix| Self::HalvingRing { radix });
                exchange.chain(halving).chain(mixed).chain([Self::Ring]).chain(trees).collect()
            }
            Collective::Broadcast | Collective::Reduce => {
                exchange.chain(halving).chain([Self::Ring, Self::DoubleTree { compact: false }]).collect()
            }
            Collective::ReduceScatter | Collective::AllGather => halving.chain([Self::Ring]).collect(),
            Collective::Gather | Collective::Scatter => halving.chain([Self::Direct]).collect(),
            Collective::AllToAll => vec![Self::Relay, Self::Direct],
            Collective::Barrier => exchange.collect(),
            _ => Vec::new(),
        }
    }

    /// Whether a reduction by it combines in the fixed order.
    pub fn keeps_order(self) -> bool {
        !matches!(self, Self::Ring | Self::DoubleTree { .. })
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Exchange { radix } => format!("exchange, radix {radix}"),
            Self::Halving { radix } => format!("halving/doubling, radix {radix}"),
            Self::HalvingRing { radix } => format!("halving/ring, radix {radix}"),
            Self::Ring => "ring".into(),
            Self::DoubleTree { compact: false } => "double tree".into(),
            Self::DoubleTree { compact: true } => "double tree, compact".into(),
            Self::Relay => "relay".into(),
            Self::Direct => "direct".into(),
        })
    }
}

/// How a transport carries a put. The steps are the same for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The data, a fence, then the signal: NCCL's `Simple`.
    Staged,
    /// Every 4 bytes carry a flag of their own, so there is no fence: NCCL's `LL` and `LL128`.
    Packets,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Staged { "staged" } else { "packets" })
    }
}

/// All that the cost model decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The protocol.
    pub protocol: Protocol,
    /// How many rounds are in flight. Round r runs on lane r modulo this, with that lane's scratch and signals.
    pub lanes: usize,
    /// The elements in a cell, which fixes how many rounds there are.
    pub cell_len: usize,
}
