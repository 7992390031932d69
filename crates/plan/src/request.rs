//! What all ranks know of a call, and where its roundings fall.

use oxccl_core::{Call, Collective, DataType, ReduceOp, Result, ensure};

use crate::{Arithmetic, Topology};

/// A call without its buffers. The fields are those of [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// What to do.
    pub collective: Collective,
    /// Elements: those of one part if the collective has parts, else of a buffer.
    pub count: usize,
    /// The type of the elements.
    pub dtype: DataType,
    /// The operator, for the collectives that reduce.
    pub op: ReduceOp,
    /// The root, for the collectives that have one.
    pub root: usize,
    /// Whether it is a pre-multiplied sum.
    pub premultiplied: bool,
    /// Whether each rank adds a bias.
    pub biased: bool,
}

impl Request {
    /// A plain sum with root 0.
    pub fn new(collective: Collective, count: usize, dtype: DataType) -> Self {
        Self { collective, count, dtype, op: ReduceOp::Sum, root: 0, premultiplied: false, biased: false }
    }

    /// The same call, with only what its ranks must agree on: one that moves data counts bytes.
    #[must_use]
    pub fn normalised(self) -> Self {
        let root = if self.collective.has_root() { self.root } else { 0 };
        if self.collective.reduces() {
            return Self { root, ..self };
        }
        Self { root, ..Self::new(self.collective, self.count * self.dtype.size(), DataType::U8) }
    }

    /// The power of two by which each host's result is scaled down, so that rounding it cannot overflow.
    pub fn headroom(&self, topology: &Topology) -> i8 {
        let averages = self.collective.reduces() && self.op == ReduceOp::Avg;
        let overflows = self.dtype == DataType::F16 || self.dtype.is_fp8();
        if averages && overflows && topology.hosts() > 1 {
            topology.largest_host().next_power_of_two().ilog2() as i8
        } else {
            0
        }
    }

    pub(crate) fn validate(&self, ranks: usize) -> Result<()> {
        let Self { collective, count, dtype, root, .. } = *self;
        Call::new(collective, std::ptr::null(), std::ptr::null_mut(), count, dtype)
            .with_root(root)
            .validate_counts(ranks)?;
        let sums = collective.reduces() && self.op == ReduceOp::Sum;
        ensure!(sums || !self.premultiplied, InvalidArgument, "{collective}: only a sum can be pre-multiplied");
        let takes_bias = collective == Collective::AllReduce;
        ensure!(takes_bias || !self.biased, InvalidArgument, "{collective}: only all_reduce takes a bias");
        ensure!(collective != Collective::Barrier || count == 0, InvalidArgument, "barrier: it takes no data");
        Ok(())
    }

    /// A barrier is planned as an all-reduce of no elements, whose puts carry only their signals.
    pub(crate) fn combines(&self) -> bool {
        self.collective.reduces() || self.collective == Collective::Barrier
    }

    /// Whether the order of combining can change the result.
    pub(crate) fn is_inexact(&self) -> bool {
        self.collective.reduces() && self.dtype.is_float() && !matches!(self.op, ReduceOp::Min | ReduceOp::Max)
    }
}

impl From<&Call> for Request {
    fn from(call: &Call) -> Self {
        let Call { collective, count, dtype, op, root, .. } = *call;
        Self { collective, count, dtype, op, root, premultiplied: call.scale.is_some(), biased: !call.bias.is_null() }
    }
}

/// How a reduce step ends: its arithmetic, and the bytes in an element of its result.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub arithmetic: Arithmetic,
    pub width: u8,
}

impl Ending {
    pub fn plain(width: u8) -> Self {
        Self { arithmetic: Arithmetic::default(), width }
    }
}

/// The widths in which a call's values travel, and the arithmetic that goes with each rounding.
#[derive(Clone, Copy, Debug)]
pub struct Numerics {
    /// Of the element type.
    pub narrow: u8,
    /// Of a result that must not be rounded yet.
    pub wide: u8,
    /// Of partial results in a ring or tree. These round at each hop, except that an average could then overflow.
    pub hop: u8,
    /// Of a rank's input as its neighbours get it. Only the rank knows its scalar, so it sends the products.
    pub operand: u8,
    /// Gives one host's result, which on a lone host is the total.
    pub partial: Ending,
    /// Gives the result of all hosts. It stays unrounded if each rank has yet to add its bias.
    pub total: Ending,
    /// What each rank then does to it.
    pub with_bias: Option<Arithmetic>,
}

impl Numerics {
    pub fn new(request: &Request, topology: &Topology) -> Self {
        let narrow = request.dtype.size() as u8;
        // Rounding saturates the infinity that an fp8 minimum or maximum may be, so on one host it must await the bias.
        let keeps_infinity = request.biased && request.dtype == DataType::F8E5M2 && topology.hosts() == 1;
        let wide = if request.is_inexact() || keeps_infinity { narrow.max(4) } else { narrow };
        let divide = request.collective.reduces() && request.op == ReduceOp::Avg;
        let exponent = request.headroom(topology);
        let last = Arithmetic { premultiply: false, exponent, divide, bias: request.biased };
        let total = if request.biased { Ending::plain(wide) } else { Ending { arithmetic: last, width: narrow } };
        let shrunk = Ending { arithmetic: Arithmetic { exponent: -exponent, ..Arithmetic::default() }, width: narrow };
        Self {
            narrow,
            wide,
            hop: if divide || keeps_infinity { wide } else { narrow },
            operand: if request.premultiplied { wide } else { narrow },
            partial: if topology.hosts() == 1 { total } else { shrunk },
            total,
            with_bias: request.biased.then_some(last),
        }
    }
}
