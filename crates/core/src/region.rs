//! How a back end describes its memory to a network.

use std::ops::Range;
use std::os::fd::OwnedFd;

/// Consecutive addresses that a NIC may be given, as the allocations that lie behind them.
#[derive(Debug)]
pub struct Region {
    /// In order, with no gaps, and at least one.
    pub segments: Vec<Segment>,
    /// Whether it is a GPU's memory, which the CPU must never touch.
    pub is_on_device: bool,
}

/// The part of a [`Region`] that lies in one physical allocation.
#[derive(Debug)]
pub struct Segment {
    /// Its addresses.
    pub range: Range<usize>,
    /// A dma-buf that holds it, and where in that it starts.
    pub dma_buf: Option<(OwnedFd, u64)>,
}

impl Region {
    /// Ordinary host memory.
    pub fn host(range: Range<usize>) -> Self {
        Self { segments: vec![Segment { range, dma_buf: None }], is_on_device: false }
    }

    /// All its addresses.
    pub fn range(&self) -> Range<usize> {
        self.segments[0].range.start..self.segments[self.segments.len() - 1].range.end
    }
}
