//! The end of the interpreter, after which no call may touch its objects.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl::background::{Background, ForkSafe};
use pyo3::prelude::*;

use crate::interrupt::waiting;

/// For work that was started and never waited for, which other ranks may need.
const GRACE: Duration = Duration::from_secs(5);

static LIVE: ForkSafe<Vec<Weak<Background>>> = ForkSafe::new(Vec::new);

pub fn enrol(rank: &Arc<Background>) {
    let mut live = LIVE.lock();
    live.retain(|rank| rank.strong_count() > 0);
    live.push(Arc::downgrade(rank));
}

/// Aborts the communicators that are still in a call. Idle ones stay usable, for the exit handlers that follow.
#[pyfunction]
pub fn settle(py: Python<'_>) -> PyResult<()> {
    let has_crashed = py.import("sys")?.hasattr("last_value")?;
    let deadline = Instant::now() + if has_crashed { Duration::ZERO } else { GRACE };
    let live = Vec::from_iter(LIVE.lock().iter().filter_map(Weak::upgrade));
    waiting(py, move || {
        for rank in live {
            let _ = rank.drain(Some(deadline));
            if rank.is_busy() {
                rank.comm().abort();
                let _ = rank.drain(Some(Instant::now() + GRACE / 5));
            }
        }
        Ok(())
    })
}
