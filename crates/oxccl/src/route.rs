//! How a call would travel, and roughly how long that would take.

use std::time::Duration;

use oxccl_core::{Algorithm, Call, Collective, Error, Result};

use crate::{Communicator, Device};

/// What a collective would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// How its data would travel.
    pub algorithm: Algorithm,
    /// The blocks in its kernel, or 0 if it has none.
    pub blocks: usize,
}

impl Communicator {
    /// What `call` would do, if every rank made the same call. Its buffers are not touched, and may be null.
    pub fn route(&self, call: &Call) -> Result<Route> {
        self.check()?;
        call.validate_counts(self.size())?;
        let is_local = self.size() == 1 || call.is_empty();
        let (algorithm, blocks) = if is_local { (Algorithm::Local, 0) } else { self.engine()?.route(call) };
        Ok(Route { algorithm, blocks })
    }

    /// Why its GPUs exchange data through host memory, if they do.
    #[doc(hidden)]
    pub fn staging_cause(&self) -> Result<Option<Error>> {
        Ok(self.engine()?.staging_cause())
    }
}

/// The bytes that the busiest rank has to move.
pub fn traffic(call: &Call, size: usize) -> usize {
    let (bytes, peers) = (call.bytes(), size - 1);
    match call.collective {
        collective if collective.has_parts() || !call.bias.is_null() && call.norm.is_none() => bytes * peers,
        Collective::AllReduce => 2 * bytes * peers / size,
        _ => bytes * peers.min(1),
    }
}

/// A latency plus a time a byte, rounded from the all-reduces of two ranks in `docs/performance.md`.
pub fn time(device: Device, bytes: usize) -> Duration {
    let (seconds, bytes_per_second) = if device == Device::Cpu { (0.2e-6, 10e9) } else { (7e-6, 400e9) };
    Duration::from_secs_f64(seconds + bytes as f64 / bytes_per_second)
}
