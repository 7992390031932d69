//! What one rank's buffers hold, as runs of cells.

use std::ops::Range;

use oxccl_core::Collective::*;

use super::terms::Term;
use super::{Fault, FaultKind};
use crate::grid::Cut;
use crate::{Buffer, Cells, Plan, Span};

/// Cells that each hold `term` of the inputs' cells from `origin` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub cells: u32,
    pub origin: u32,
    pub term: Term,
}

/// A run where it lies, in bytes if a cell held one element. Without a term, it is open to a put.
#[derive(Clone, Copy)]
struct Piece {
    start: u32,
    end: u32,
    origin: u32,
    term: Option<Term>,
    width: u8,
}

/// Sorted, and apart.
#[derive(Default)]
struct Pieces(Vec<Piece>);

impl Pieces {
    fn touching(&self, bytes: &Range<u32>) -> Range<usize> {
        self.0.partition_point(|it| it.end <= bytes.start)..self.0.partition_point(|it| it.start < bytes.end)
    }

    /// What is left of an element that is partly overwritten is forgotten.
    fn replace(&mut self, bytes: &Range<u32>, new: impl Iterator<Item = Piece>) {
        let old = self.touching(bytes);
        let cut = |piece: &Piece, at: u32| (at - piece.start, u32::from(piece.width));
        let before = self.0[old.clone()].first().filter(|it| it.start < bytes.start).map(|it| {
            let (offset, width) = cut(it, bytes.start);
            Piece { end: it.start + offset / width * width, ..*it }
        });
        let after = self.0[old.clone()].last().filter(|it| it.end > bytes.end).map(|it| {
            let (offset, width) = cut(it, bytes.end);
            let skipped = offset.div_ceil(width);
            Piece { start: it.start + skipped * width, origin: it.origin + skipped, ..*it }
        });
        self.0.splice(old, before.into_iter().chain(new).chain(after).filter(|it| it.start < it.end));
    }
}

pub struct Memory {
    /// The cells that the call gives this rank in each of its buffers.
    input: Cells,
    pub output: Cells,
    input_term: Term,
    written: Pieces,
    scratch: Pieces,
}

impl Memory {
    pub fn new(plan: &Plan, rank: usize, input_term: Term) -> Self {
        let (grid, request, none) = (plan.job.grid, plan.job.request, Cells::at(0, 0));
        let at_root = if rank == request.root { grid.all() } else { none };
        let (input, output) = match request.collective {
            ReduceScatter => (grid.all(), grid.part(rank)),
            AllGather => (grid.part(rank), grid.all()),
            Broadcast => (at_root, grid.all()),
            Reduce => (grid.all(), at_root),
            Gather => (grid.part(rank), at_root),
            Scatter => (at_root, grid.part(rank)),
            _ => (grid.all(), grid.all()),
        };
        Self { input, output, input_term, written: Pieces::default(), scratch: Pieces::default() }
    }

    pub fn read(&self, plan: &Plan, span: Span) -> Result<Vec<Run>, Fault> {
        let bytes = self.locate(plan, span)?;
        if span.buffer == Buffer::Input {
            // In these two, any whole parts of the input and the output may be the same memory.
            let may_coincide = matches!(plan.job.request.collective, ReduceScatter | AllGather);
            if !self.written.touching(&bytes).is_empty() || may_coincide && !self.written.0.is_empty() {
                return Err(Fault::new(FaultKind::InPlace, "the output may have overwritten this input"));
            }
            return Ok(vec![Run { cells: span.cells.count() as u32, origin: span.cells.start, term: self.input_term }]);
        }
        let pieces = if span.buffer == Buffer::Output { &self.written } else { &self.scratch };
        let (touched, width) = (&pieces.0[pieces.touching(&bytes)], u32::from(span.width));
        ensure_closed(touched)?;
        let (mut runs, mut at) = (Vec::new(), bytes.start);
        for piece in touched {
            if piece.start > at {
                break;
            }
            if piece.width != span.width || !(at - piece.start).is_multiple_of(width) {
                return Err(Fault::new(FaultKind::Malformed, "it reads elements of another width"));
            }
            let (end, origin) = (piece.end.min(bytes.end), piece.origin + (at - piece.start) / width);
            append(&mut runs, Run { cells: (end - at) / width, origin, term: piece.term.expect("it is closed") });
            at = end;
        }
        if at < bytes.end {
            return Err(Fault::new(FaultKind::Leftover, "it reads what this round has not written"));
        }
        ensure_in_own_cells(plan, span, &runs)?;
        Ok(runs)
    }

    pub fn write(&mut self, plan: &Plan, span: Span, runs: &[Run]) -> Result<(), Fault> {
        let bytes = self.locate(plan, span)?;
        match span.buffer {
            Buffer::Input => return Err(Fault::new(FaultKind::Malformed, "it writes the input")),
            Buffer::Output if !self.written.touching(&bytes).is_empty() => {
                return Err(Fault::new(FaultKind::Coverage, "it writes the output a second time"));
            }
            Buffer::Output => {}
            Buffer::Scratch(_) => ensure_closed(&self.scratch.0[self.scratch.touching(&bytes)])?,
        }
        self.fill(plan, span, runs)
    }

    /// Opens `span` to a put.
    pub fn open(&mut self, plan: &Plan, span: Span) -> Result<(), Fault> {
        let Buffer::Scratch(_) = span.buffer else {
            return Err(Fault::new(FaultKind::Malformed, "only scratch can be credited"));
        };
        let bytes = self.locate(plan, span)?;
        ensure_closed(&self.scratch.0[self.scratch.touching(&bytes)])?;
        let open = Piece { start: bytes.start, end: bytes.end, origin: 0, term: None, width: span.width };
        self.scratch.replace(&bytes, [open].into_iter());
        Ok(())
    }

    /// Stores `runs` whatever `span` held, as the put into an open span does.
    pub fn fill(&mut self, plan: &Plan, span: Span, runs: &[Run]) -> Result<(), Fault> {
        let bytes = self.locate(plan, span)?;
        if runs.iter().map(|run| run.cells as usize).sum::<usize>() != span.cells.count() {
            return Err(Fault::new(FaultKind::Malformed, "the source and the target differ in length"));
        }
        ensure_in_own_cells(plan, span, runs)?;
        let mut end = bytes.start;
        let pieces = runs.iter().map(|run| {
            let start = end;
            end += run.cells * u32::from(span.width);
            Piece { start, end, origin: run.origin, term: Some(run.term), width: span.width }
        });
        if span.buffer == Buffer::Output { &mut self.written } else { &mut self.scratch }.replace(&bytes, pieces);
        Ok(())
    }

    fn locate(&self, plan: &Plan, span: Span) -> Result<Range<u32>, Fault> {
        let (numerics, width, cells) = (plan.job.numerics, u32::from(span.width), span.cells);
        let size = cells.end.saturating_sub(cells.start) * width;
        let is_in = |all: Cells| span.width == numerics.narrow && all.start <= cells.start && cells.end <= all.end;
        let (start, fits) = match span.buffer {
            Buffer::Input => (cells.start * width, is_in(self.input)),
            Buffer::Output => (cells.start * width, is_in(self.output)),
            Buffer::Scratch(at) => {
                let is_typed = [numerics.narrow, numerics.wide].contains(&span.width) && at.is_multiple_of(width);
                (at, is_typed && at as usize + size as usize <= plan.footprint)
            }
        };
        if fits && size > 0 {
            Ok(start..start + size)
        } else {
            Err(Fault::new(FaultKind::Malformed, "a span is empty, misaligned or outside its buffer"))
        }
    }
}

/// Adds `run`, as part of the last if it continues that.
pub fn append(runs: &mut Vec<Run>, run: Run) {
    match runs.last_mut() {
        Some(last) if last.term == run.term && last.origin + last.cells == run.origin => last.cells += run.cells,
        _ => runs.push(run),
    }
}

fn ensure_closed(pieces: &[Piece]) -> Result<(), Fault> {
    if pieces.iter().all(|piece| piece.term.is_some()) {
        Ok(())
    } else {
        Err(Fault::new(FaultKind::Race, "a peer may be putting into this scratch"))
    }
}

/// Without parts, the last round's cells differ in length. So a span must name the cells whose data it holds.
fn ensure_in_own_cells(plan: &Plan, span: Span, runs: &[Run]) -> Result<(), Fault> {
    let next = |cell, run: &Run| (run.origin == cell).then_some(cell + run.cells);
    if plan.job.grid.cut == Cut::Parts || runs.iter().try_fold(span.cells.start, next).is_some() {
        Ok(())
    } else {
        Err(Fault::new(FaultKind::WrongResult, "data is taken for that of other cells"))
    }
}
