//! The collectives and their operators.

use std::fmt;

use crate::DataType;

/// The operations in which every rank takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all ranks' buffers.
    AllReduce,
    /// Rank r gets the r-th part of the reduction.
    ReduceScatter,
    /// Every rank gets all ranks' buffers, in rank order.
    AllGather,
    /// Every rank gets the root's buffer.
    Broadcast,
    /// The root gets the reduction.
    Reduce,
    /// No rank goes on until all have come.
    Barrier,
    /// Rank r gets the r-th part of every rank's buffer, in rank order.
    AllToAll,
    /// The root gets all ranks' buffers, in rank order.
    Gather,
    /// Rank r gets the r-th part of the root's buffer.
    Scatter,
}

impl Collective {
    /// Every collective.
    pub const ALL: &[Self] = {
        use Collective::*;
        &[AllReduce, ReduceScatter, AllGather, Broadcast, Reduce, Barrier, AllToAll, Gather, Scatter]
    };

    /// The name used in messages, such as `all_reduce`.
    pub const fn name(self) -> &'static str {
        // Every call asks for this. An array that is not a constant would be built on the stack each time.
        const NAMES: &[&str] = &[
            "all_reduce",
            "reduce_scatter",
            "all_gather",
            "broadcast",
            "reduce",
            "barrier",
            "all_to_all",
            "gather",
            "scatter",
        ];
        NAMES[self as usize]
    }

    /// Whether it takes an operator.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// Whether it takes a root.
    pub const fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether its larger buffer has one part of `count` elements for each rank.
    pub const fn has_parts(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllGather | Self::AllToAll | Self::Gather | Self::Scatter)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How the ranks' elements are combined. Those that NCCL has come first, with its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum; integers wrap.
    Sum,
    /// The product; integers wrap.
    Prod,
    /// The largest. A number beats a NaN, and +0 beats -0.
    Max,
    /// The smallest. A number beats a NaN, and -0 beats +0.
    Min,
    /// The sum divided by the number of ranks; integers round toward zero.
    Avg,
    /// Bitwise *and*, of integers or truth values.
    And,
    /// Bitwise *or*, of integers or truth values.
    Or,
    /// Bitwise *exclusive or*, of integers or truth values.
    Xor,
}

impl ReduceOp {
    /// Every operator, in the order of the discriminants.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg, Self::And, Self::Or, Self::Xor];

    /// The operators that NCCL has.
    #[doc(hidden)]
    pub const NCCL: &[Self] = Self::ALL.split_at(Self::And as usize).0;

    /// Whether it is defined for `dtype`. Floats have no bitwise operators, and truth values no average.
    #[inline]
    pub const fn takes(self, dtype: DataType) -> bool {
        match self {
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::Avg => !matches!(dtype, DataType::Bool),
            _ => true,
        }
    }

    /// Whether it treats `dtype` as numbers, as a scale or a bias needs.
    #[doc(hidden)]
    #[inline]
    pub const fn is_arithmetic(self, dtype: DataType) -> bool {
        !matches!(self, Self::And | Self::Or | Self::Xor) && !matches!(dtype, DataType::Bool)
    }

    /// The name used in messages, such as `sum`.
    pub const fn name(self) -> &'static str {
        ["sum", "prod", "max", "min", "avg", "and", "or", "xor"][self as usize]
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
