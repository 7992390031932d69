//! Whether a sweep fits, which is better learnt now than from the kernel's out-of-memory killer.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use indicatif::BinaryBytes;

pub fn ensure_room(ranks: usize, bytes_per_rank: usize) -> Result<()> {
    let limit = [available(), control_group_limit()].into_iter().flatten().min().unwrap_or(u64::MAX);
    ensure!(
        (bytes_per_rank as u64).saturating_mul(ranks as u64) <= limit,
        "the buffers take {} on each of {ranks} ranks, but only {} of memory is available: lower --maxbytes",
        BinaryBytes(bytes_per_rank as u64),
        BinaryBytes(limit)
    );
    Ok(())
}

fn available() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}

/// A container's limit, which `/proc/meminfo` does not show.
fn control_group_limit() -> Option<u64> {
    let text = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = Path::new(text.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let limit = |group| fs::read_to_string(Path::new("/sys/fs/cgroup").join(group).join("memory.max")).ok();
    group.ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).min()
}
