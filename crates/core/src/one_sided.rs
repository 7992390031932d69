//! Puts, signals, and waits for signals.

use std::ptr;

use crate::call::validate_range;
use crate::transfer::{checked_bytes, validate_peer};
use crate::{DataType, Result, StreamHandle, Window, ensure};

/// Each rank has this many signals to each peer, counted apart.
pub const SIGNALS: usize = 128;

/// A write to a peer's window that the peer takes no part in, followed by a signal.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Put {
    /// What to write. It may be any memory.
    pub source: *const u8,
    /// Elements.
    pub count: usize,
    /// The type of the elements.
    pub dtype: DataType,
    /// The rank that gets the data and the signal. It may be this one.
    pub peer: usize,
    /// The window, and the offset in bytes within the peer's part of it. `None` for a signal alone.
    pub target: Option<(Window, usize)>,
    /// Which signal, below [`SIGNALS`].
    pub signal: usize,
    /// The stream that orders it, on a GPU.
    pub stream: StreamHandle,
    /// On a GPU communicator: no stream of the caller's is involved, not even the null one.
    #[doc(hidden)]
    pub is_streamless: bool,
}

impl Put {
    /// A put with signal 0, on the null stream.
    pub fn new(source: *const u8, count: usize, dtype: DataType, peer: usize, window: Window, offset: usize) -> Self {
        Self { source, count, dtype, target: Some((window, offset)), ..Self::signal_only(peer) }
    }

    /// Signal 0 alone, on the null stream. It too arrives after this rank's earlier puts to `peer`.
    pub fn signal_only(peer: usize) -> Self {
        let (source, stream) = (ptr::null(), ptr::null_mut());
        Self { source, count: 0, dtype: DataType::U8, peer, target: None, signal: 0, stream, is_streamless: false }
    }

    /// The same with another signal.
    #[must_use]
    pub fn with_signal(self, signal: usize) -> Self {
        Self { signal, ..self }
    }

    /// The same on another stream.
    #[must_use]
    pub fn with_stream(self, stream: StreamHandle) -> Self {
        Self { stream, ..self }
    }

    /// Only meaningful once `validate` has passed.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// Checks all but the window.
    #[doc(hidden)]
    pub fn validate(&self, size: usize) -> Result<()> {
        validate_signal("put_signal", self.peer, self.signal, size)?;
        ensure!(self.count == 0 || self.target.is_some(), InvalidArgument, "put_signal: the data has no window");
        let bytes = checked_bytes("put_signal", self.count, self.dtype)?;
        validate_range("put_signal", "localbuff", self.source.addr(), bytes)
    }
}

/// A wait for more of one peer's signals. Each signal ends one wait, and the puts before it are then visible.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Wait {
    /// The rank that signals.
    pub peer: usize,
    /// Which signal, below [`SIGNALS`].
    pub signal: usize,
    /// How many times.
    pub count: u32,
    /// The stream that waits, on a GPU.
    pub stream: StreamHandle,
    /// On a GPU communicator: no stream of the caller's is involved, not even the null one.
    #[doc(hidden)]
    pub is_streamless: bool,
    /// On a host communicator: each higher rank's signal is awaited next, so one that is lost without it fails this
    /// wait.
    #[doc(hidden)]
    pub needs_higher_ranks: bool,
}

impl Wait {
    /// A wait for signal 0, on the null stream.
    pub fn new(peer: usize, count: u32) -> Self {
        Self { peer, signal: 0, count, stream: ptr::null_mut(), is_streamless: false, needs_higher_ranks: false }
    }

    /// The same for another signal.
    #[must_use]
    pub fn with_signal(self, signal: usize) -> Self {
        Self { signal, ..self }
    }

    /// The same on another stream.
    #[must_use]
    pub fn with_stream(self, stream: StreamHandle) -> Self {
        Self { stream, ..self }
    }

    #[doc(hidden)]
    pub fn validate(&self, size: usize) -> Result<()> {
        ensure!(self.count > 0, InvalidArgument, "wait_signal: the count (opCnt) is 0");
        validate_signal("wait_signal", self.peer, self.signal, size)
    }
}

fn validate_signal(operation: &str, peer: usize, signal: usize, size: usize) -> Result<()> {
    ensure!(signal < SIGNALS, InvalidArgument, "{operation}: signal {signal} is out of range: there are {SIGNALS}");
    validate_peer(operation, peer, size)
}
