//! A communicator's windows, as GIN's proxies know them.

use std::collections::HashMap;

use oxccl_core::{Result, ensure, error};

/// Which of the communicator's registrations made a window, from 1. Unlike a slot, it is never used again.
pub type Serial = u32;

#[derive(Default)]
pub struct Atlas {
    charts: HashMap<Serial, Chart>,
    registrations: Serial,
}

struct Chart {
    /// Of this rank's part.
    address: u64,
    /// Each rank's.
    sizes: Vec<usize>,
}

/// Some bytes of a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub window: Serial,
    pub offset: u64,
    pub bytes: u64,
}

impl Span {
    /// Its first `bytes`, or all that it has, which it loses.
    pub fn cut(&mut self, bytes: u64) -> Self {
        let first = Self { bytes: bytes.min(self.bytes), ..*self };
        (self.offset, self.bytes) = (self.offset + first.bytes, self.bytes - first.bytes);
        first
    }

    fn fits(self, size: usize) -> bool {
        self.offset.checked_add(self.bytes).is_some_and(|end| end <= size as u64)
    }
}

impl Atlas {
    pub fn add(&mut self, window: Serial, address: usize, sizes: Vec<usize>) {
        self.registrations = window;
        self.charts.insert(window, Chart { address: address as u64, sizes });
    }

    pub fn remove(&mut self, window: Serial) {
        self.charts.remove(&window);
    }

    pub fn has(&self, window: Serial) -> bool {
        self.charts.contains_key(&window)
    }

    /// Checks what a kernel has said of `owner`'s part of a window. An error goes on from "a kernel called put".
    pub fn span(&self, role: &str, owner: usize, (window, offset, bytes): (Serial, u64, u64)) -> Result<Span> {
        let chart = self
            .charts
            .get(&window)
            .ok_or_else(|| error!(InvalidUsage, "with a {role} window that is not registered"))?;
        let (span, size) = (Span { window, offset, bytes }, chart.sizes[owner]);
        ensure!(
            span.fits(size),
            InvalidUsage,
            "with a {role} of {bytes} bytes at offset {offset}, but rank {owner}'s part of that window has {size} bytes"
        );
        Ok(span)
    }

    /// Where a span is on `rank`, which is this one. `None` if its window has been deregistered.
    pub fn address(&self, rank: usize, span: Span) -> Result<Option<u64>> {
        let Span { window, offset, bytes } = span;
        ensure!((1..=self.registrations).contains(&window), Remote, "it names window #{window}, which there never was");
        let Some(Chart { address, sizes }) = self.charts.get(&window) else { return Ok(None) };
        ensure!(span.fits(sizes[rank]), Remote, "{bytes} bytes at offset {offset} lie outside its window");
        Ok(Some(address + offset))
    }
}
