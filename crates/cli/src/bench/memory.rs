//! Whether a sweep fits, which is better learnt now than from the kernel's out-of-memory killer.

use anyhow::{Result, ensure};
use indicatif::BinaryBytes;

use crate::system::System;

pub fn ensure_room(ranks: usize, bytes_per_rank: usize) -> Result<()> {
    let system = System::here();
    let limit = [system.available_memory(), system.group_memory()].into_iter().flatten().min().unwrap_or(u64::MAX);
    ensure!(
        (bytes_per_rank as u64).saturating_mul(ranks as u64) <= limit,
        "the buffers take {} on each of {ranks} ranks, but only {} of memory is available: ask for smaller sizes",
        BinaryBytes(bytes_per_rank as u64),
        BinaryBytes(limit)
    );
    Ok(())
}
