//! The cases that the flags ask for, one for each row of the table.

use std::iter;

use anyhow::{Result, ensure};
use oxccl::raw::Collective;
use oxccl::{DataType, ReduceOp};

use super::Args;

const MAX_SIZES: usize = 100_000;

#[derive(Debug)]
pub struct Sweep {
    collective: Collective,
    ranks: usize,
    dtypes: Vec<DataType>,
    ops: Vec<ReduceOp>,
    roots: Vec<usize>,
    sizes: Vec<usize>,
}

impl Sweep {
    pub fn new(args: &Args) -> Result<Self> {
        let &Args { collective, ranks, .. } = args;
        let roots = args.root.among(&Vec::from_iter(0..ranks));
        ensure!(roots[0] < ranks, "--root {} is out of range for {ranks} ranks", roots[0]);
        let (sizes, has_data) = (sizes(args)?, collective != Collective::Barrier);
        Ok(Self {
            collective,
            ranks,
            dtypes: if has_data { args.datatype.among(DataType::ALL) } else { vec![DataType::U8] },
            ops: if collective.reduces() { args.op.among(ReduceOp::ALL) } else { vec![ReduceOp::Sum] },
            roots: if collective.has_root() { roots } else { vec![0] },
            sizes: if has_data { sizes } else { vec![0] },
        })
    }

    /// No case has more bytes than this.
    pub fn largest(&self) -> usize {
        *self.sizes.last().expect("a sweep has a first size")
    }

    pub fn len(&self) -> usize {
        self.dtypes.len() * self.ops.len() * self.roots.len() * self.sizes.len()
    }

    /// The pairs that each have their own data.
    pub fn types_and_ops(&self) -> impl Iterator<Item = (DataType, ReduceOp)> {
        self.dtypes.iter().flat_map(|&dtype| self.ops.iter().map(move |&op| (dtype, op)))
    }

    pub fn cases(&self, dtype: DataType, op: ReduceOp) -> impl Iterator<Item = Case> {
        let &Self { collective, ranks, .. } = self;
        // As in nccl-tests, a size is that of the larger buffer, and one rank's part of it is a multiple of 16 bytes.
        let count =
            move |bytes: usize| if has_parts(collective) { bytes / ranks / 16 * 16 } else { bytes } / dtype.size();
        let case = move |root, bytes| Case { collective, ranks, dtype, op, root, count: count(bytes) };
        self.roots.iter().flat_map(move |&root| self.sizes.iter().map(move |&bytes| case(root, bytes)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub ranks: usize,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub root: usize,
    /// As NCCL takes it: for all-gather and reduce-scatter, the elements of one rank's part.
    pub count: usize,
}

impl Case {
    /// The bytes in `count` elements.
    pub fn part_bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The bytes of the larger buffer.
    pub fn bytes(&self) -> usize {
        self.part_bytes() * if has_parts(self.collective) { self.ranks } else { 1 }
    }

    /// The bytes that the busiest link must carry, for each byte of the size.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.collective {
            Collective::AllReduce => 2.0 * others,
            Collective::AllGather | Collective::ReduceScatter => others,
            _ => 1.0,
        }
    }
}

fn has_parts(collective: Collective) -> bool {
    matches!(collective, Collective::AllGather | Collective::ReduceScatter)
}

fn sizes(args: &Args) -> Result<Vec<usize>> {
    let first = args.minbytes.unwrap_or(args.maxbytes.map_or(8, |last| last.min(8)));
    let last = args.maxbytes.unwrap_or(first.max(32 << 20));
    ensure!(first <= last, "--minbytes {first} is above --maxbytes {last}");
    let factor = args.stepfactor.unwrap_or(if args.stepbytes.is_some() { 1 } else { 2 });
    let step = args.stepbytes.unwrap_or(1 << 20);
    ensure!(factor > 1 || step > 0, "--stepbytes is 0, so the sizes would never grow");
    let next = |&size: &usize| Some(if factor > 1 { size.checked_mul(factor)?.max(1) } else { size + step });
    let sizes: Vec<_> =
        iter::successors(Some(first), next).take_while(|&size| size <= last).take(MAX_SIZES + 1).collect();
    ensure!(sizes.len() <= MAX_SIZES, "--stepbytes {step} gives more than {MAX_SIZES} sizes");
    Ok(sizes)
}
