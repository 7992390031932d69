//! Calls with inputs that any rank can work out, and so with known results.

use fastrand::Rng;
use oxccl::raw::Collective::{self, *};
use oxccl::raw::{Call, Scalar, Transfer};
use oxccl::{DataType, ReduceOp};
use oxccl_reference::{Data, fill, reduce_across};

use super::arena::Arena;
use crate::trial::Field;

/// Inputs repeat after so many elements, which keeps the scalar reference quick. No piece or shard is a multiple of it.
const PERIOD: usize = 251;
/// In the place of a part's number.
const BIAS: usize = 254;
const SCALAR: usize = 255;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    seed: u64,
    collective: Collective,
    count: usize,
    dtype: DataType,
    op: ReduceOp,
    root: usize,
    in_place: bool,
    scale: bool,
    bias: bool,
}

pub fn pick<T: Copy>(random: &mut Rng, among: &[T]) -> T {
    among[random.usize(..among.len())]
}

impl Case {
    /// One whose larger buffer has about `bytes`.
    pub fn draw(random: &mut Rng, size: usize, bytes: usize) -> Self {
        let collective = if random.u8(..4) == 0 { AllReduce } else { pick(random, Collective::ALL) };
        let (dtype, op) = (pick(random, DataType::NCCL), pick(random, ReduceOp::NCCL));
        Self {
            seed: random.u64(..),
            collective,
            count: 1 + bytes / dtype.size() / if collective.has_parts() { size } else { 1 },
            dtype,
            op,
            root: random.usize(..size),
            in_place: random.bool() && !collective.has_parts(),
            scale: collective.reduces() && op == ReduceOp::Sum && random.u8(..4) == 0,
            bias: collective == AllReduce && random.u8(..8) == 0,
        }
    }

    /// Two that differ in `field`, and what an error must say of them.
    pub fn draw_pair(random: &mut Rng, size: usize, bytes: usize, field: Field) -> ([Self; 2], [String; 2]) {
        loop {
            let one = Self::draw(random, size, if field == Field::Size { bytes % 64 } else { bytes });
            let drawn = Self::draw(random, size, bytes);
            let other = match field {
                Field::Collective => drawn,
                Field::Count => Self { count: one.count + 1, ..one },
                Field::Size => Self { count: random.usize(1 << 19..1 << 21) / one.dtype.size() / size, ..one },
                Field::Type => Self { dtype: pick(random, DataType::NCCL), count: one.count % (1 << 15) + 1, ..one },
                Field::Operator => Self { op: drawn.op, scale: false, ..one },
                Field::Root => Self { root: drawn.root, ..one },
                Field::Bias => Self { bias: one.collective == AllReduce && !one.bias, ..one },
                _ => Self { scale: one.collective.reduces() && one.op == ReduceOp::Sum && !one.scale, ..one },
            };
            let one = if field == Field::Type { Self { count: other.count, ..one } } else { one };
            let pair = if random.bool() { [one, other] } else { [other, one] };
            let words = pair.map(|case| case.describe(field));
            if words[0] != words[1] {
                return (pair, words);
            }
        }
    }

    /// Empty if the collective does not use the field.
    fn describe(&self, field: Field) -> String {
        let (collective, reduces) = (self.collective, self.collective.reduces());
        match field {
            Field::Collective => format!("called {collective}"),
            _ if collective == Barrier => String::new(),
            Field::Count | Field::Size if reduces => format!("count {}", self.count),
            Field::Count | Field::Size => format!("count {} bytes", self.count * self.dtype.size()),
            Field::Root if collective.has_root() => format!("root {}", self.root),
            _ if !reduces => String::new(),
            Field::Type => format!("type {}", self.dtype),
            Field::Operator | Field::Scale if self.scale => "operator pre-multiplied sum".into(),
            Field::Operator | Field::Scale => format!("operator {}", self.op),
            Field::Bias => if self.bias { "a bias" } else { "no bias" }.into(),
            _ => String::new(),
        }
    }

    /// Fills its buffers, which are at the same offsets on every rank, and notes what they must hold afterwards.
    pub fn prepare(&self, arena: &mut Arena, rank: usize, hosts: &[usize]) -> Call {
        let Self { collective, count, dtype, op, root, .. } = *self;
        if collective == Barrier {
            return Call::barrier();
        }
        let (bytes, size) = (count * dtype.size(), hosts.len());
        let inputs = if matches!(collective, ReduceScatter | AllToAll | Scatter) { size } else { 1 };
        let outputs = if matches!(collective, AllGather | AllToAll | Gather) { size } else { 1 };
        let send = arena.take(inputs * bytes);
        let recv = if self.in_place { send } else { arena.take(outputs * bytes) };
        (0..inputs).for_each(|part| arena.write(send + part * bytes, bytes, &self.input(rank, part)));
        if rank == root || !matches!(collective, Reduce | Gather) {
            (0..outputs).for_each(|part| arena.expect(recv + part * bytes, bytes, self.output(rank, part, hosts)));
        }

        let mut call = Call::new(collective, arena.pointer(send), arena.pointer(recv), count, dtype);
        if self.scale {
            let mut scalar = [0; 8];
            scalar[..dtype.size()].copy_from_slice(&self.input(rank, SCALAR));
            call = call.with_scale(Scalar::Value(scalar));
        }
        if self.bias {
            let bias = arena.take(bytes);
            arena.write(bias, bytes, &self.input(rank, BIAS));
            call = call.with_bias(arena.pointer(bias));
        }
        call.with_op(op).with_root(root)
    }

    /// One period of it.
    fn input(&self, rank: usize, part: usize) -> Vec<u8> {
        period(self.seed, (rank, part), self.dtype, if part == SCALAR { 1 } else { self.count })
    }

    fn output(&self, rank: usize, part: usize, hosts: &[usize]) -> Vec<u8> {
        let own = if matches!(self.collective, ReduceScatter | AllToAll | Scatter) { rank } else { 0 };
        let of_all = |part| (0..hosts.len()).map(|source| self.input(source, part)).collect::<Vec<_>>();
        match self.collective {
            Broadcast | Scatter => self.input(self.root, own),
            AllGather | AllToAll | Gather => self.input(part, own),
            _ => {
                let (scalars, bias) = (self.scale.then(|| of_all(SCALAR)), self.bias.then(|| self.input(rank, BIAS)));
                let scalars = scalars.as_deref().map(slices);
                reduce_across(self.dtype, self.op, &slices(&of_all(own)), hosts, scalars.as_deref(), bias.as_deref())
            }
        }
    }
}

/// Bytes from one rank to another.
#[derive(Clone, Copy)]
pub struct Message {
    pub seed: u64,
    pub bytes: usize,
}

impl Message {
    pub fn send(self, arena: &mut Arena, rank: usize, to: usize) -> Transfer {
        let start = arena.take(self.bytes);
        arena.write(start, self.bytes, &period(self.seed, (rank, to), DataType::U8, self.bytes));
        Transfer::send(arena.pointer(start), self.bytes, DataType::U8, to)
    }

    pub fn recv(self, arena: &mut Arena, rank: usize, from: usize) -> Transfer {
        let start = arena.take(self.bytes);
        arena.expect(start, self.bytes, period(self.seed, (from, rank), DataType::U8, self.bytes));
        Transfer::recv(arena.pointer(start), self.bytes, DataType::U8, from)
    }
}

fn period(seed: u64, (rank, part): (usize, usize), dtype: DataType, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count.min(PERIOD) * dtype.size()];
    fill(dtype, Data::Ordinary, seed ^ (rank << 8 | part) as u64, &mut bytes);
    bytes
}

fn slices(buffers: &[Vec<u8>]) -> Vec<&[u8]> {
    buffers.iter().map(Vec::as_slice).collect()
}
