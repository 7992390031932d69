//! The end of the interpreter, after which no call may touch its objects.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl::background::{Background, ForkSafe, interrupt};
use pyo3::prelude::*;

use crate::interrupt::{is_interrupted, waiting};

/// For work that was started and never waited for, which other ranks may need.
const GRACE: Duration = Duration::from_secs(5);

static LIVE: ForkSafe<Vec<Weak<Background>>> = ForkSafe::new(Vec::new);
static DEADLINE: ForkSafe<Option<Instant>> = ForkSafe::new(|| None);

pub fn enrol(rank: &Arc<Background>) {
    let mut live = LIVE.lock();
    live.retain(|rank| rank.strong_count() > 0);
    live.push(Arc::downgrade(rank));
}

/// Aborts the communicators that still have a call, on a GPU too. Idle ones stay usable, for later exit handlers.
#[pyfunction]
pub fn settle(py: Python<'_>) -> PyResult<()> {
    let has_crashed = py.import("sys")?.hasattr("last_value")?;
    let deadline = Instant::now() + if has_crashed { Duration::ZERO } else { GRACE };
    *DEADLINE.lock() = Some(deadline);
    let live = Vec::from_iter(LIVE.lock().iter().filter_map(Weak::upgrade));
    waiting(py, move || {
        for rank in live {
            let _ = rank.drain(Some(deadline));
            if rank.is_busy() {
                rank.comm().abort();
                let _ = rank.drain(Some(Instant::now() + GRACE / 5));
            } else {
                interrupt::during(is_time_up, || rank.finish());
            }
        }
        Ok(())
    })
}

fn is_time_up() -> bool {
    is_interrupted() || DEADLINE.lock().is_some_and(|deadline| Instant::now() >= deadline)
}
