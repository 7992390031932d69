//! The buffers of one call on one rank: where they lie, and what they hold before and after it.

use std::ops::Range;

use oxccl::raw::Collective::{AllGather, AllToAll, Barrier, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use oxccl::raw::{Call, Direction, StreamHandle, Transfer};

use super::operation::Operation::{self, AllReduceBias, AllToAllV, Plain, SendRecv};
use super::pattern::{Pattern, Patterns};
use super::sweep::Case;
use super::work::Work;

/// No two buffers share a cache line.
pub const ALIGNMENT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    OutOfPlace,
    InPlace,
}

impl Placement {
    /// The bytes of a slot for a case of `bytes`.
    pub fn slot_bytes(self, operation: Operation, bytes: usize) -> usize {
        buffer_bytes(bytes) * (if self == Self::InPlace { 1 } else { 2 } + usize::from(operation == AllReduceBias))
    }
}

fn buffer_bytes(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(ALIGNMENT)
}

#[derive(Debug)]
pub struct Slot<'a> {
    case: Case,
    rank: usize,
    patterns: &'a Patterns,
    pub bytes: usize,
    input: Span<'a>,
    bias: Option<Span<'a>>,
    recv: usize,
    outputs: Vec<Span<'a>>,
}

#[derive(Debug)]
struct Span<'a> {
    range: Range<usize>,
    pattern: &'a Pattern,
    /// How many elements its phase is ahead of the call's.
    lead: usize,
}

impl<'a> Slot<'a> {
    pub fn new(case: Case, placement: Placement, rank: usize, patterns: &'a Patterns) -> Self {
        let Case { operation, ranks, root, count, dtype, .. } = case;
        let bytes = placement.slot_bytes(operation, case.bytes());
        let (send, recv) = match (placement, operation) {
            (Placement::OutOfPlace, _) => (0, buffer_bytes(case.bytes())),
            (Placement::InPlace, Plain(AllGather | Gather)) => (rank * case.part_bytes(), 0),
            (Placement::InPlace, Plain(ReduceScatter | Scatter)) => (0, rank * case.part_bytes()),
            (Placement::InPlace, _) => (0, 0),
        };
        let send_bytes = match operation {
            Plain(AllGather | Gather) => case.part_bytes(),
            Plain(Broadcast | Scatter) if rank != root => 0,
            _ => case.bytes(),
        };
        let input = Span { range: send..send + send_bytes, pattern: &patterns.inputs[rank], lead: 0 };
        let last = bytes - buffer_bytes(case.bytes());
        let bias = patterns.bias.as_ref().map(|pattern| Span { range: last..last + case.bytes(), pattern, lead: 0 });

        let output = |elements: Range<usize>, pattern, lead| Span {
            range: recv + elements.start * dtype.size()..recv + elements.end * dtype.size(),
            pattern,
            lead,
        };
        let from_each = |lead| {
            (0..ranks).map(|from| output(from * count..(from + 1) * count, &patterns.inputs[from], lead)).collect()
        };
        let outputs = match operation {
            Plain(Reduce | Gather) if rank != root => vec![],
            Plain(AllGather | Gather) => from_each(0),
            Plain(AllToAll) => from_each(rank * count),
            Plain(ReduceScatter) => vec![output(0..count, &patterns.reduced, rank * count)],
            Plain(Broadcast) => vec![output(0..count, &patterns.inputs[root], 0)],
            Plain(Scatter) => vec![output(0..count, &patterns.inputs[root], rank * count)],
            SendRecv => vec![output(0..count, &patterns.inputs[(rank + ranks - 1) % ranks], 0)],
            AllToAllV => (0..ranks)
                .map(|from| {
                    output(case.uneven_part(rank, from), &patterns.inputs[from], case.uneven_part(from, rank).start)
                })
                .collect(),
            _ => vec![output(0..count, &patterns.reduced, 0)],
        };
        Self { case, rank, patterns, bytes, input, bias, recv, outputs }
    }

    /// The call on a slot at `start`, which touches nothing outside the slot.
    pub fn work(&self, start: *mut u8, stream: StreamHandle) -> Work {
        let Case { operation, count, dtype, op, root, .. } = self.case;
        let (send, recv) = (start.wrapping_add(self.input.range.start), start.wrapping_add(self.recv));
        let mut call = match operation.collective() {
            None => return Work::Transfers(self.transfers(send, recv, stream)),
            Some(Barrier) => Call::barrier(),
            Some(collective) => Call::new(collective, send, recv, count, dtype).with_op(op.combines_by()),
        };
        call.scale = self.patterns.scale;
        if let Some(bias) = &self.bias {
            call.bias = start.wrapping_add(bias.range.start);
        }
        Work::Collective(call.with_root(root).with_stream(stream))
    }

    fn transfers(&self, send: *mut u8, recv: *mut u8, stream: StreamHandle) -> Vec<Transfer> {
        let (Case { operation, ranks, count, dtype, .. }, rank) = (self.case, self.rank);
        let transfer = |direction, peer, elements: Range<usize>| {
            let (offset, count) = (elements.start * dtype.size(), elements.len());
            let transfer = match direction {
                Direction::Send => Transfer::send(send.wrapping_add(offset), count, dtype, peer),
                Direction::Recv => Transfer::recv(recv.wrapping_add(offset), count, dtype, peer),
            };
            transfer.with_stream(stream)
        };
        if operation == SendRecv {
            let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
            return vec![transfer(Direction::Send, next, 0..count), transfer(Direction::Recv, previous, 0..count)];
        }
        let both =
            |peer| [Direction::Send, Direction::Recv].map(|end| transfer(end, peer, self.case.uneven_part(rank, peer)));
        (0..ranks).flat_map(both).collect()
    }

    /// Writes the inputs, and poisons whatever of the output that leaves.
    pub fn prepare(&self, phase: usize, slot: &mut [u8]) {
        for output in self.outputs.iter().filter(|output| !self.input.range.contains(&output.range.start)) {
            output.pattern.poison(phase + output.lead, &mut slot[output.range.clone()]);
        }
        for input in self.bias.iter().chain([&self.input]) {
            input.pattern.write(phase, &mut slot[input.range.clone()]);
        }
    }

    pub fn count_wrong(&self, phase: usize, slot: &[u8]) -> usize {
        self.outputs.iter().map(|span| span.pattern.count_wrong(phase + span.lead, &slot[span.range.clone()])).sum()
    }
}
