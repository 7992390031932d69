//! The cases that the flags ask for, one for each row of the table.

use std::iter;
use std::ops::Range;

use anyhow::{Result, ensure};
use oxccl::{DataType, Device, ReduceOp};

use super::Args;
use super::batches::Batches;
use super::moe::Model;
use super::operation::{Operation, Operator};
use super::rmsnorm::Shapes;
use super::words::Choice;

const MAX_SIZES: usize = 100_000;

#[derive(Debug)]
pub struct Sweep {
    operation: Operation,
    ranks: usize,
    dtypes: Vec<DataType>,
    ops: Vec<Operator>,
    roots: Vec<usize>,
    sizes: Vec<usize>,
    /// In the place of all those, for rmsnorm.
    pub shapes: Option<Shapes>,
    /// Or for moe.
    pub model: Option<Model>,
}

impl Sweep {
    pub fn new(args: &Args, ranks: usize) -> Result<Self> {
        let operation = args.operation;
        let roots = args.root.among(&Vec::from_iter(0..ranks));
        ensure!(roots[0] < ranks, "--root {} is out of range for {ranks} ranks", roots[0]);
        let (sizes, has_data) = (sizes(args)?, operation.has_data());
        let shapes = (operation == Operation::RmsNorm).then(|| Shapes::new(args)).transpose()?;
        let has_shape = !args.hidden.is_empty() || !args.tokens.is_empty();
        let model = (operation == Operation::Moe).then(|| Model::new(args, ranks)).transpose()?;
        ensure!(shapes.is_some() || model.is_some() || !has_shape, "only rmsnorm and moe take --hidden and --tokens");
        let has_experts = [args.inter, args.experts, args.topk] != [None; 3];
        ensure!(model.is_some() || !has_experts, "only moe takes --inter, --experts and --topk");
        let datatype = args.datatype.unwrap_or(Choice::One(DataType::F32));
        Ok(Self {
            shapes,
            model,
            operation,
            ranks,
            dtypes: if has_data { datatype.among(DataType::NCCL) } else { vec![DataType::U8] },
            ops: if operation.reduces() {
                args.op.among(&Operator::all())
            } else {
                vec![Operator::Plain(ReduceOp::Sum)]
            },
            roots: if operation.has_root() { roots } else { vec![0] },
            sizes: if has_data { sizes } else { vec![0] },
        })
    }

    /// The memory that one rank needs.
    pub fn most_bytes(&self, args: &Args, device: Device) -> usize {
        if let Some(model) = &self.model {
            return model.host_bytes(device);
        }
        let largest = *self.sizes.last().expect("a sweep has a first size");
        let (weight, largest) = self.shapes.as_ref().map_or((0, largest), Shapes::most_bytes);
        Batches::most_bytes(args, device, largest).saturating_add(weight)
    }

    pub fn len(&self) -> usize {
        self.dtypes.len() * self.ops.len() * self.roots.len() * self.sizes.len()
    }

    /// The pairs that each have their own data.
    pub fn types_and_ops(&self) -> impl Iterator<Item = (DataType, Operator)> {
        self.dtypes.iter().flat_map(|&dtype| self.ops.iter().map(move |&op| (dtype, op)))
    }

    pub fn cases(&self, dtype: DataType, op: Operator) -> impl Iterator<Item = Case> {
        let &Self { operation, ranks, .. } = self;
        // As in nccl-tests, a size is that of the larger buffer, and one rank's part of it is a multiple of 16 bytes.
        let count =
            move |bytes: usize| if operation.has_parts() { bytes / ranks / 16 * 16 } else { bytes } / dtype.size();
        let case = move |root, bytes| Case { operation, ranks, dtype, op, root, count: count(bytes) };
        self.roots.iter().flat_map(move |&root| self.sizes.iter().map(move |&bytes| case(root, bytes)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub operation: Operation,
    pub ranks: usize,
    pub dtype: DataType,
    pub op: Operator,
    pub root: usize,
    /// As NCCL takes it: the elements of one rank's part if there are parts, and for all-to-all-v their mean.
    pub count: usize,
}

impl Case {
    /// The bytes in `count` elements.
    pub fn part_bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The bytes of the larger buffer.
    pub fn bytes(&self) -> usize {
        self.part_bytes() * if self.operation.has_parts() { self.ranks } else { 1 }
    }

    /// Whether the order of combining can change the result.
    pub fn is_inexact(&self) -> bool {
        use DataType::*;
        let is_float = matches!(self.dtype, F16 | F32 | F64 | Bf16 | F8E4M3 | F8E5M2);
        self.operation.reduces() && is_float && !matches!(self.op.combines_by(), ReduceOp::Min | ReduceOp::Max)
    }

    /// In all-to-all-v, the elements of either of `rank`'s buffers that it exchanges with `peer`.
    ///
    /// The parts are in the ratio 1 : 3 : 5 and so on. Each rank has one of each, and two ranks agree on theirs.
    pub fn uneven_part(&self, rank: usize, peer: usize) -> Range<usize> {
        let boundary = |nth: usize| (self.count as u128 * (nth * nth) as u128 / self.ranks as u128) as usize;
        let len = |peer: usize| boundary((rank + peer) % self.ranks + 1) - boundary((rank + peer) % self.ranks);
        let start = (0..peer).map(len).sum();
        start..start + len(peer)
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_parts_fill_the_buffer_and_match_between_ranks() {
        let (operation, op) = (Operation::AllToAllV, Operator::MulSum);
        let case = Case { operation, ranks: 3, dtype: DataType::U8, op, root: 0, count: 30 };
        let parts = [0, 1, 2].map(|rank| [0, 1, 2].map(|peer| case.uneven_part(rank, peer)));
        assert_eq!(parts, [[0..10, 10..40, 40..90], [0..30, 30..80, 80..90], [0..50, 50..60, 60..90]]);
    }
}
