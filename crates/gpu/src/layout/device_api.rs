//! The structs of `include/nccl_device/types.h`, field for field.

use std::fmt::Write;
use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};
use oxccl_core::MAX_WINDOWS;

/// `OXCCL_DEVICE_MAGIC`.
pub const DEVICE_MAGIC: u32 = 0x0cc1_de02;

/// Records are used in turn, so that a stale `ncclWindow_t` names no other window for a long time.
pub const RECORDS: usize = 4 * MAX_WINDOWS;

/// `ncclWindow_vidmem`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "the header has them")]
pub struct WindowRecord {
    pub unused: u64,
    pub lsa_flat_base: u64,
    pub lsa_rank: u32,
    pub world_rank: u32,
    pub stride_4g: u32,
    pub mc_offset_4k: u32,
    pub id: u32,
    pub slot: u32,
    pub user_ptr: u64,
    pub bytes: u64,
    pub lsa_parts: u64,
    pub reserved: [u64; 8],
}

/// `oxcclWatch`.
#[repr(C, align(64))]
pub struct Watch {
    pub clock: AtomicU64,
    pub misuse: AtomicU64,
    /// The ranks in an LSA team, for the monitor.
    pub lsa_size: AtomicU64,
    unused: AtomicU64,
    pub facts: [AtomicU64; 4],
    pub reports: [[AtomicU64; 2]; 64],
}

/// `ncclDevComm`. A handle of barriers is its first resource or signal, and their count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[expect(missing_docs, reason = "the header has them")]
pub struct DevComm {
    pub magic: u32,
    pub version: u32,
    pub rank: u32,
    pub n_ranks: u32,
    pub lsa_rank: u32,
    pub lsa_size: u32,
    pub resource_window: u64,
    pub resource_flat_base: u64,
    pub resource_stride_4g: u32,
    pub resource_mc_offset_4k: u32,
    pub lsa_multimem: u64,
    pub lsa_barrier: [u32; 2],
    pub hybrid_lsa_barrier: [u32; 2],
    pub windows: u64,
    pub watch: u64,
    pub abort_flag: u64,
    pub has_stopped: u64,
    pub gin_context_count: u32,
    pub gin_signal_count: u32,
    pub gin_counter_count: u32,
    pub unused: u32,
    pub rail_gin_barrier: [u32; 2],
    pub world_gin_barrier: [u32; 2],
    pub hybrid_rail_gin_barrier: [u32; 2],
    pub hybrid_world_gin_barrier: [u32; 2],
    pub gin: [u64; 4],
}

/// Has the kernels' compiler hold the header to these.
pub fn check_structs(out: &mut String) {
    let facts = [
        ("OXCCL_DEVICE_MAGIC", DEVICE_MAGIC as usize),
        ("OXCCL_MAX_WINDOWS", MAX_WINDOWS),
        ("sizeof(ncclWindow_vidmem)", size_of::<WindowRecord>()),
        ("sizeof(oxcclWatch)", size_of::<Watch>()),
        ("sizeof(ncclDevComm)", size_of::<DevComm>()),
    ];
    facts.iter().for_each(|(theirs, ours)| _ = writeln!(out, "static_assert({theirs} == {ours}, \"\");"));
}
