//! The processors that a thread may run on.

use rustix::thread::{CpuSet, sched_getaffinity};

/// Their numbers, in ascending order. If the system does not say, it is all that there can be.
pub fn usable_cores() -> Vec<usize> {
    let set = sched_getaffinity(None).ok();
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_none_or(|set| set.is_set(core))).collect()
}
