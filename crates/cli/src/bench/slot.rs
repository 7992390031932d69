//! The buffers of one call on one rank: where they lie, and what they hold before and after it.

use std::ops::Range;

use oxccl::raw::{Call, Collective};

use super::pattern::{Pattern, Patterns};
use super::sweep::Case;

/// No two buffers share a cache line.
pub const ALIGNMENT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    OutOfPlace,
    InPlace,
}

impl Placement {
    /// The bytes of a slot for a case of `bytes`.
    pub fn slot_bytes(self, bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(ALIGNMENT) * if self == Self::InPlace { 1 } else { 2 }
    }
}

#[derive(Debug)]
pub struct Slot<'a> {
    case: Case,
    pub bytes: usize,
    input: Span<'a>,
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
        let (part, bytes) = (case.part_bytes(), placement.slot_bytes(case.bytes()));
        let (send, recv) = match (placement, case.collective) {
            (Placement::OutOfPlace, _) => (0, bytes / 2),
            (Placement::InPlace, Collective::AllGather) => (rank * part, 0),
            (Placement::InPlace, Collective::ReduceScatter) => (0, rank * part),
            (Placement::InPlace, _) => (0, 0),
        };
        let send_bytes = match case.collective {
            Collective::AllGather => part,
            Collective::Broadcast if rank != case.root => 0,
            _ => case.bytes(),
        };
        let input = Span { range: send..send + send_bytes, pattern: &patterns.inputs[rank], lead: 0 };
        let output =
            |nth: usize, pattern, lead| Span { range: recv + nth * part..recv + (nth + 1) * part, pattern, lead };
        let outputs = match case.collective {
            Collective::AllGather => (0..case.ranks).map(|from| output(from, &patterns.inputs[from], 0)).collect(),
            Collective::ReduceScatter => vec![output(0, &patterns.reduced, rank * case.count)],
            Collective::Broadcast => vec![output(0, &patterns.inputs[case.root], 0)],
            Collective::Reduce if rank != case.root => vec![],
            _ => vec![output(0, &patterns.reduced, 0)],
        };
        Self { case, bytes, input, recv, outputs }
    }

    /// The call on a slot at `start`, which touches nothing outside the slot.
    pub fn call(&self, start: *mut u8) -> Call {
        let Case { collective, count, dtype, op, root, .. } = self.case;
        if collective == Collective::Barrier {
            return Call::barrier();
        }
        let (send, recv) = (start.wrapping_add(self.input.range.start), start.wrapping_add(self.recv));
        Call::new(collective, send, recv, count, dtype).with_op(op).with_root(root)
    }

    /// Writes the input, and poisons whatever of the output that leaves.
    pub fn prepare(&self, phase: usize, slot: &mut [u8]) {
        for output in self.outputs.iter().filter(|output| !self.input.range.contains(&output.range.start)) {
            output.pattern.poison(phase + output.lead, &mut slot[output.range.clone()]);
        }
        self.input.pattern.write(phase, &mut slot[self.input.range.clone()]);
    }

    pub fn count_wrong(&self, phase: usize, slot: &[u8]) -> usize {
        self.outputs.iter().map(|span| span.pattern.count_wrong(phase + span.lead, &slot[span.range.clone()])).sum()
    }
}
