//! A call with its algorithm chosen, and the pipeline loop that gives its steps their sizes.

use std::ops::Range;

use oxccl_core::Collective;

use crate::grid::{Cut, Grid};
use crate::request::Numerics;
use crate::{
    Algorithm, Buffer, Cells, Choice, Policy, Prediction, Protocol, Request, Span, Stage, Topology, cost, schedule,
};

/// How a call is run. It is the same on every rank.
///
/// Each lane of a rank runs its [stages](Self::stages) once for each of its rounds. Lanes share no memory and no
/// signals, so an executor polls them in any order. The call is over, and the next may start, when all have finished.
#[derive(Clone, Copy, Debug)]
pub struct Plan<'a> {
    pub(crate) job: Job<'a>,
    pub(crate) choice: Choice,
    /// A lane's scratch, in bytes if a cell held one element.
    pub(crate) footprint: usize,
    /// Elements from one part of a buffer to the next.
    pub(crate) stride: usize,
}

/// What was chosen for a request, from which [`Planner::resume`](crate::Planner::resume) makes the plan again.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub(crate) request: Request,
    pub(crate) choice: Choice,
    pub(crate) footprint: usize,
}

impl<'a> Plan<'a> {
    /// What was chosen.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// What it is for.
    pub fn request(&self) -> Request {
        self.job.request
    }

    /// What to keep of it, since choosing takes far longer than a small call.
    pub fn recipe(&self) -> Recipe {
        Recipe { request: self.job.request, choice: self.choice, footprint: self.footprint }
    }

    /// The same for a piece of a larger call, whose parts lie `elements` apart.
    #[must_use]
    pub fn with_stride(self, elements: usize) -> Self {
        Self { stride: elements, ..self }
    }

    /// Whether the settings let data travel ahead of a fence or a credit.
    pub fn allows_packets(&self) -> bool {
        self.job.policy.protocols(self.job.request.collective).contains(&Protocol::Packets)
    }

    /// How many rounds there are, on all lanes together. A collective of count 0 has none, but a barrier has one.
    pub fn rounds(&self) -> usize {
        self.job.rounds(self.choice.cell_len)
    }

    /// How many of the first lanes have steps of their own, for different rings or trees. The others repeat them.
    pub fn distinct_lanes(&self) -> usize {
        self.job.period().min(self.choice.lanes)
    }

    /// The scratch that is enough for any rank.
    pub fn scratch_bytes(&self) -> usize {
        self.choice.lanes * self.footprint * self.choice.cell_len
    }

    /// What `rank` does in each round of `lane`. No other rank's stages are built, and long ones yield steps lazily.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn stages(&self, rank: usize, lane: usize) -> Vec<Stage<'a>> {
        schedule::build(self.job, rank, lane)
    }

    /// The bytes of its buffer that `span` stands for in `round`, in the order in which they travel. There is one
    /// range, except for a range a cell in a buffer that has a part for each rank. Ranges past the end of the data are
    /// empty.
    pub fn bytes(&self, span: Span, round: usize) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let Job { grid, request: Request { count, .. }, .. } = self.job;
        let (full, width, cells) = (self.choice.cell_len, usize::from(span.width), span.cells);
        let (cell_len, first, len) = if grid.cut == Cut::Parts {
            let cell_len = full.min(count - round * full);
            (cell_len, round * full, cells.count() * cell_len)
        } else {
            let start = |cell| ((round * grid.all().count() + cell as usize) * full).min(count);
            (full, start(cells.start), start(cells.end) - start(cells.start))
        };
        let (has_parts, stride) = (self.has_parts(span.buffer), self.stride);
        let start = match span.buffer {
            Buffer::Scratch(at) => round % self.choice.lanes * self.footprint * full + at as usize * cell_len,
            _ => first * width,
        };
        (cells.start..if has_parts { cells.end } else { cells.start + 1 }).map(move |cell| {
            let (offset, len) = if has_parts { (grid.rank_of_part(cell) * stride, cell_len) } else { (0, len) };
            start + offset * width..start + (offset + len) * width
        })
    }

    /// Whether [`Self::bytes`] gives several ranges for `span`.
    pub fn is_scattered(&self, span: Span) -> bool {
        span.cells.count() > 1 && self.has_parts(span.buffer)
    }

    fn has_parts(&self, buffer: Buffer) -> bool {
        use Collective::*;
        match buffer {
            Buffer::Input => matches!(self.job.request.collective, ReduceScatter | Scatter | AllToAll),
            Buffer::Output => matches!(self.job.request.collective, AllGather | Gather | AllToAll),
            Buffer::Scratch(_) => false,
        }
    }

    /// What the cost model expects of it.
    pub fn prediction(&self) -> Prediction {
        cost::predict(self)
    }
}

/// All that steps depend on, which leaves out the size of a round.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    pub topology: &'a Topology,
    pub policy: &'a Policy,
    pub request: Request,
    pub algorithm: Algorithm,
    pub numerics: Numerics,
    pub grid: Grid<'a>,
}

impl<'a> Job<'a> {
    pub fn new(topology: &'a Topology, policy: &'a Policy, request: Request, algorithm: Algorithm) -> Self {
        let cut = match algorithm {
            _ if request.collective.has_parts() => Cut::Parts,
            Algorithm::DoubleTree { .. } if !request.collective.has_root() && policy.has_trees_for(topology) => {
                Cut::Whole
            }
            Algorithm::DoubleTree { .. } | Algorithm::Exchange { .. } => Cut::Shards,
            Algorithm::Ring if request.collective.has_root() => Cut::Shards,
            _ => Cut::Blocks,
        };
        let numerics = Numerics::new(&request, topology);
        Self { topology, policy, request, algorithm, numerics, grid: Grid { topology, cut } }
    }

    pub fn input(&self, cells: Cells) -> Span {
        Span { buffer: Buffer::Input, cells, width: self.numerics.narrow }
    }

    pub fn output(&self, cells: Cells) -> Span {
        Span { buffer: Buffer::Output, cells, width: self.numerics.narrow }
    }

    /// The length that a cell would have if there were one round.
    pub fn whole_cell_len(&self) -> usize {
        self.request.count.div_ceil(if self.grid.cut == Cut::Parts { 1 } else { self.grid.all().count() })
    }

    pub fn rounds(&self, cell_len: usize) -> usize {
        if self.request.collective == Collective::Barrier { 1 } else { self.whole_cell_len().div_ceil(cell_len) }
    }

    /// Whether the result is promised to be that of the fixed order of adds.
    pub fn order_is_fixed(&self) -> bool {
        self.request.is_inexact() && !self.policy.any_order
    }

    /// After how many lanes the steps repeat. Fewer lanes than this would leave some ring or tree unused.
    pub fn period(&self) -> usize {
        let routes = self.topology.host_sizes().iter().map(|&ranks| match self.grid.cut {
            Cut::Whole => self.policy.trees(ranks).count(),
            _ if self.ends_with_all_gather() => self.policy.rings(self.topology, ranks).count(),
            _ => 0,
        });
        routes.fold(1, usize::max) * if matches!(self.algorithm, Algorithm::DoubleTree { .. }) { 2 } else { 1 }
    }

    pub fn ends_with_all_gather(&self) -> bool {
        use Collective::*;
        matches!(self.request.collective, AllReduce | AllGather | Broadcast | Barrier)
    }
}
