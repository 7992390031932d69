//! The steps that an executor runs, and what it must guarantee of them.
//!
//! A rank's steps name only its own memory. The target of a put is a range of the receiver's scratch, which the
//! receiver names in a *credit*: so no rank needs to know how another lays out its scratch, and scratch is never
//! written from outside unless its owner has just offered it. From one rank to another on one lane, credits arrive in
//! order, and so do puts. Nothing else is ordered.

use std::fmt;

/// The most credits that a rank has open toward one peer on one lane, so the length of queue that a transport needs.
pub const MAX_CREDITS: usize = 8;

/// One step. A lane runs its steps in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Lets `to` put once into `credit`. This rank leaves that range alone until it has waited for the put.
    Signal {
        /// The peer.
        to: usize,
        /// A range of this rank's scratch.
        credit: Span,
    },
    /// Waits for the next event of its kind from a peer.
    Wait {
        /// The peer.
        from: usize,
        /// The kind.
        event: Event,
    },
    /// Writes to the range in the oldest unused credit from `to`, with a signal that covers only this put. The signal
    /// goes even if the range is empty. Later steps may overwrite the source.
    Put {
        /// The peer.
        to: usize,
        /// The source.
        from: Span,
    },
    /// Copies within this rank. In an in-place call the two ranges can be the same memory.
    Copy {
        /// The source.
        from: Span,
        /// The target.
        to: Span,
    },
    /// Combines `inputs` in the combining width: they are split after the largest power of two below their number, and
    /// so on down. The result is rounded only if `to` has the element type.
    Reduce {
        /// The operands, in order.
        inputs: Box<[Span]>,
        /// The target.
        to: Span,
        /// What is done besides.
        arithmetic: Arithmetic,
    },
}

/// What can be waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The peer's [`Step::Signal`].
    Credit,
    /// The data of the peer's [`Step::Put`], visible to this rank.
    Put,
}

/// What a [`Step::Reduce`] does besides combining, in the order of the fields and before it rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arithmetic {
    /// Each input is first multiplied by this rank's scalar.
    pub premultiply: bool,
    /// The result is multiplied by two to this power.
    pub exponent: i8,
    /// It is divided by the number of ranks.
    pub divide: bool,
    /// This rank's bias is added, from the cells of the target.
    pub bias: bool,
}

/// Which links a stage uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Only those within a host.
    WithinHost,
    /// The network. Direct algorithms reach a rank's neighbours in the same stage.
    BetweenHosts,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::WithinHost { "within host" } else { "between hosts" })
    }
}

/// One of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The call's input.
    Input,
    /// The call's output.
    Output,
    /// The lane's scratch, from this byte on if a cell held one element.
    Scratch(u32),
}

/// A run of the equal cells into which each round of the pipeline is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cells {
    /// The first.
    pub start: u32,
    /// One past the last.
    pub end: u32,
}

impl Cells {
    /// `count` of them, from `start` on.
    pub fn at(start: usize, count: usize) -> Self {
        Self { start: start as u32, end: (start + count) as u32 }
    }

    /// How many there are.
    pub fn count(self) -> usize {
        (self.end - self.start) as usize
    }
}

/// Cells in a buffer, whatever the size of the call. [`Plan::bytes`](crate::Plan::bytes) says where they are in a
/// round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The buffer.
    pub buffer: Buffer,
    /// The cells.
    pub cells: Cells,
    /// Bytes in an element: more than the call's type has if these are unrounded `f32`s.
    pub width: u8,
}

impl Span {
    /// Where `cells`, which are among this span's, lie in it.
    #[must_use]
    pub fn part(self, cells: Cells) -> Self {
        debug_assert!(self.cells.start <= cells.start && cells.end <= self.cells.end);
        let buffer = match self.buffer {
            Buffer::Scratch(at) => Buffer::Scratch(at + (cells.start - self.cells.start) * u32::from(self.width)),
            other => other,
        };
        Self { buffer, cells, ..self }
    }

    /// The same scratch, used for other cells.
    pub(crate) fn holding(self, cells: Cells) -> Self {
        debug_assert!(matches!(self.buffer, Buffer::Scratch(_)) && cells.count() <= self.cells.count());
        Self { cells, ..self }
    }
}
