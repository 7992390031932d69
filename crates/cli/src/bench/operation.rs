//! What can be timed: the collectives, and the calls that are built on them or on sends and receives.

use oxccl::ReduceOp;
use oxccl::raw::Collective::{self, *};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Plain(Collective),
    AllReduceBias,
    AllToAllV,
    /// Each rank sends to the next, and receives from the one before.
    SendRecv,
    /// The all-reduce with RMSNorm, which has a sweep and a table of its own.
    RmsNorm,
    /// A mixture of experts, likewise.
    Moe,
}

impl Operation {
    pub fn all() -> Vec<Self> {
        let plain = Collective::ALL.iter().copied().map(Self::Plain);
        plain.chain([Self::AllReduceBias, Self::AllToAllV, Self::SendRecv, Self::RmsNorm, Self::Moe]).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain(collective) => collective.name(),
            Self::AllReduceBias => "all_reduce_bias",
            Self::AllToAllV => "all_to_all_v",
            Self::SendRecv => "sendrecv",
            Self::RmsNorm => "rmsnorm",
            Self::Moe => "moe",
        }
    }

    /// `None` if it is made of sends and receives, or of puts.
    pub fn collective(self) -> Option<Collective> {
        match self {
            Self::Plain(collective) => Some(collective),
            Self::AllReduceBias | Self::RmsNorm => Some(AllReduce),
            Self::AllToAllV | Self::SendRecv | Self::Moe => None,
        }
    }

    pub fn has_data(self) -> bool {
        self != Self::Plain(Barrier)
    }

    pub fn reduces(self) -> bool {
        self.collective().is_some_and(Collective::reduces)
    }

    pub fn has_root(self) -> bool {
        self.collective().is_some_and(Collective::has_root)
    }

    pub fn has_parts(self) -> bool {
        self == Self::AllToAllV || self.collective().is_some_and(Collective::has_parts)
    }

    /// The bytes that the busiest link must carry, for each byte of the size.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self.collective() {
            Some(AllReduce) => 2.0 * others,
            _ if self.has_parts() => others,
            _ => 1.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Plain(ReduceOp),
    /// A sum in which each rank's input is multiplied by a scalar of its own.
    MulSum,
}

impl Operator {
    pub fn all() -> Vec<Self> {
        ReduceOp::NCCL.iter().copied().map(Self::Plain).chain([Self::MulSum]).collect()
    }

    pub fn name(self) -> &'static str {
        if self == Self::MulSum { "mulsum" } else { self.combines_by().name() }
    }

    pub fn combines_by(self) -> ReduceOp {
        if let Self::Plain(op) = self { op } else { ReduceOp::Sum }
    }
}
