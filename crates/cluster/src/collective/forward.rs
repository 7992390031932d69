//! Leaving out the copies between the user's buffers and the scratch.
//!
//! A plan lets peers write only the scratch, and so starts and ends with copies. Here a range of scratch that only ever
//! holds a copy of the input, or what is then copied to the output, is replaced by that buffer. Peers cannot tell.

use std::ops::Range;

use oxccl_core::{Call, DataType};
use oxccl_plan::{Arithmetic, Buffer, Cells, Plan, Span, Step};

/// The search takes the square of this. Longer programs have many peers, and copies are the least of their cost.
const MAX_STEPS: usize = 512;

/// How a call's input and output lie to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Overlap {
    Apart,
    /// A cell of both is the same memory, or of only one.
    InPlace,
    Odd,
}

impl Overlap {
    /// For a piece whose parts lie `stride` elements apart.
    pub fn of(piece: &Call, stride: usize, rank: usize, size: usize) -> Self {
        let mut whole = *piece;
        whole.count = stride;
        let (send, recv) = (whole.send.addr(), whole.recv.addr());
        let (send_bytes, recv_bytes) = (whole.send_bytes(rank, size), whole.recv_bytes(rank, size));
        if send_bytes == 0 || recv_bytes == 0 || send + send_bytes <= recv || recv + recv_bytes <= send {
            Self::Apart
        } else if whole.overlaps_oddly(rank, size) {
            Self::Odd
        } else {
            Self::InPlace
        }
    }
}

/// `writes_anywhere` says whether a peer's puts cost no more outside the scratch.
pub fn forward(steps: &mut Vec<Step>, plan: &Plan, overlap: Overlap, writes_anywhere: impl Fn(usize) -> bool) {
    if overlap == Overlap::Odd || steps.len() > MAX_STEPS {
        return;
    }
    if let Some((input, scratch)) = steps.first().and_then(|first| as_copy(first, plan))
        && input.buffer == Buffer::Input
        && uses(&steps[1..], scratch).is_some_and(|uses| uses.iter().all(|it| !it.writes))
    {
        steps.remove(0);
        replace(steps, scratch, Buffer::Input);
    }
    for index in (0..steps.len()).rev() {
        let Step::Copy { from: scratch, to: output } = steps[index] else { continue };
        if output.buffer != Buffer::Output || output.cells != scratch.cells {
            continue;
        }
        let Some(uses) = uses(steps, scratch) else { continue };
        let writes = Vec::from_iter(uses.iter().filter(|it| it.writes));
        let is_only = |write: &Use| writes.iter().filter(|other| meet(other.span.cells, write.span.cells)).count() == 1;
        let spares_input = |write: &Use| {
            let reads_it =
                |step: &Step| spans(step).any(|(it, _)| it.buffer == Buffer::Input && meet(it.cells, write.span.cells));
            overlap == Overlap::Apart || !steps[write.step + 1..].iter().any(reads_it)
        };
        let can_land = |write: &Use| match steps[write.step] {
            Step::Signal { to, credit } => {
                writes_anywhere(to) && !plan.is_scattered(Span { buffer: Buffer::Output, ..credit })
            }
            _ => true,
        };
        if writes.iter().all(|write| write.step < index && is_only(write) && spares_input(write) && can_land(write)) {
            steps.remove(index);
            replace(steps, scratch, Buffer::Output);
        }
    }
}

/// A lone rank's result for its host is its input, unless rounding that changes it: an fp8 infinity saturates. NaNs are
/// made alike by the reduction between hosts.
fn as_copy(step: &Step, plan: &Plan) -> Option<(Span, Span)> {
    match *step {
        Step::Copy { from, to } => Some((from, to)),
        Step::Reduce { ref inputs, to, arithmetic } if arithmetic == Arithmetic::default() => match **inputs {
            [from] if from.width == to.width && plan.request().dtype != DataType::F8E5M2 => Some((from, to)),
            _ => None,
        },
        _ => None,
    }
    .filter(|(from, to)| from.cells == to.cells)
}

struct Use {
    step: usize,
    span: Span,
    writes: bool,
}

/// All uses of the bytes of `scratch`, unless it is no scratch or one of them takes those for other cells.
fn uses(steps: &[Step], scratch: Span) -> Option<Vec<Use>> {
    let (bytes, mut uses) = (extent(scratch)?, Vec::new());
    for (step, (span, writes)) in
        steps.iter().enumerate().flat_map(|(index, step)| spans(step).map(move |it| (index, it)))
    {
        if extent(span).is_some_and(|other| other.start < bytes.end && bytes.start < other.end) {
            uses.push(is_part(span, scratch).then_some(Use { step, span, writes })?);
        }
    }
    Some(uses)
}

fn replace(steps: &mut [Step], scratch: Span, buffer: Buffer) {
    let visit = |span: &mut Span| {
        if is_part(*span, scratch) {
            span.buffer = buffer;
        }
    };
    for step in steps {
        match step {
            Step::Signal { credit: span, .. } | Step::Put { from: span, .. } => visit(span),
            Step::Copy { from, to } => [from, to].into_iter().for_each(visit),
            Step::Reduce { inputs, to, .. } => inputs.iter_mut().chain([to]).for_each(visit),
            Step::Wait { .. } => {}
        }
    }
}

/// Each with whether the step writes it.
fn spans(step: &Step) -> impl Iterator<Item = (Span, bool)> {
    let (reads, write): (&[Span], _) = match step {
        Step::Signal { credit, .. } => (&[], Some(*credit)),
        Step::Put { from, .. } => (std::slice::from_ref(from), None),
        Step::Copy { from, to } => (std::slice::from_ref(from), Some(*to)),
        Step::Reduce { inputs, to, .. } => (inputs, Some(*to)),
        Step::Wait { .. } => (&[], None),
    };
    reads.iter().map(|&span| (span, false)).chain(write.map(|span| (span, true)))
}

fn extent(span: Span) -> Option<Range<usize>> {
    let Buffer::Scratch(at) = span.buffer else { return None };
    Some(at as usize..at as usize + span.cells.count() * usize::from(span.width))
}

fn is_part(span: Span, whole: Span) -> bool {
    whole.cells.start <= span.cells.start && span.cells.end <= whole.cells.end && whole.part(span.cells) == span
}

fn meet(a: Cells, b: Cells) -> bool {
    a.start < b.end && b.start < a.end
}
