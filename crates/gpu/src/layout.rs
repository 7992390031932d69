//! All that the host and the kernels both know, defined once. [`header`] writes it out as the kernels' `layout.h`.

use std::fmt::Write;
use std::sync::atomic::{AtomicU32, AtomicU64};

use oxccl_core::{Collective, DataType, MAX_LOCAL_RANKS, ReduceOp};

pub const MAX_THREADS: usize = 512;
pub const MAX_CHANNELS: usize = 256;
/// The most ranks that the specialised sum kernels take.
pub const UNROLLED_RANKS: usize = 8;
pub const VECTOR_BYTES: usize = 16;
pub const PACKET_BYTES: usize = 16;
/// The data in a packet; the rest is flags.
pub const PAYLOAD_BYTES: usize = 8;

// An inbox holds these, and then the staging buffers. All before those must start as zeros.
const SIGNATURES_OFFSET: usize = 0;
const TOKENS_OFFSET: usize = SIGNATURES_OFFSET + 2 * MAX_LOCAL_RANKS * 16;
const FLAGS_OFFSET: usize = (TOKENS_OFFSET + MAX_LOCAL_RANKS * 4).next_multiple_of(4096);
pub const PACKETS_OFFSET: usize = FLAGS_OFFSET + MAX_CHANNELS * MAX_LOCAL_RANKS * 8;

pub const FAULT_MISMATCH: u32 = 1;
pub const FAULT_LOST: u32 = 2;
pub const FAULT_OVERLAP: u32 = 3;

/// The byte of a doorbell that the host sets to let a stream pass for good. Kernels only touch the first two.
pub const DOORBELL_OPEN: u32 = 1 << 16;

trait CType {
    fn declare(name: &str) -> String;
}

macro_rules! c_types {
    ($($rust:ty => $c:literal),*) => {$(
        impl CType for $rust {
            fn declare(name: &str) -> String {
                format!("{} {name}", $c)
            }
        }
    )*};
}
c_types!(u32 => "u32", AtomicU32 => "u32", u64 => "u64", AtomicU64 => "u64");

impl<T: CType, const N: usize> CType for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

macro_rules! shared_structs {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {
        $($(#[$meta])* #[repr(C)] pub struct $name { $($(#[$doc])* pub $field: $type,)* })*

        fn declare_structs(out: &mut String) {$(
            let (name, size) = (stringify!($name), size_of::<$name>());
            let fields = [$(<$type>::declare(stringify!($field))),*].join(";\n  ");
            let _ = writeln!(out, "struct {name} {{\n  {fields};\n}};\nstatic_assert(sizeof({name}) == {size}, \"\");");
        )*}
    };
}

shared_structs! {
    /// The argument of every kernel. Nothing in it may change between replays of a graph.
    #[derive(Clone, Copy, Debug, Default)]
    struct Launch {
        /// Zero if this rank sends nothing.
        send: u64,
        /// Zero if this rank receives nothing.
        recv: u64,
        /// This rank's [`State`].
        state: u64,
        /// Every rank's [`Board`].
        boards: u64,
        /// Every rank's inbox, `inbox_bytes` apart.
        inboxes: u64,
        /// The call's signature.
        shape: u64,
        count: u64,
        /// The shards of a staged call. For packets, the stride is the bytes that one rank sends to another.
        shard_stride: u64,
        total_bytes: u64,

        rank: u32,
        size: u32,
        inbox_bytes: u32,
        packets_per_source: u32,
        staging_offset: u32,
        staging_half_bytes: u32,
        rings_doorbells: u32,

        collective: u32,
        dtype: u32,
        op: u32,
        root: u32,
        channels: u32,
        piece_bytes: u32,
        /// The least power of two that is not below the vectors in a piece, as its exponent.
        piece_shift: u32,
        rounds: u32,
        /// The steps of the whole call, and those that this launch runs.
        steps: u32,
        first_step: u32,
        end_step: u32,
        /// What to leave in [`State::ticket`]. Zero in a graph.
        ticket: u32,
    }

    /// A rank's counters, in device memory. They start as zeros.
    struct State {
        calls: u64,
        steps: u64,
        /// A kernel has given up, so later ones must not start.
        broken: u32,
        rings: u32,
        finished_blocks: u32,
        /// Set during a call, to notice two at once.
        running: u32,
        /// A fault has been written to the board.
        reported: u32,
        /// That of the last eager call to finish. Other streams wait on it.
        ticket: u32,
    }

    /// Where a rank's kernels and its host talk, in host memory that all ranks map. Kernels that are not kept waiting
    /// touch only the doorbells.
    struct Board {
        /// From the kernel: the call that waits or has failed.
        call_number: AtomicU64,
        call_shape: AtomicU64,
        call_count: AtomicU64,
        /// From the kernel: the signature that `peer` sent.
        peer_shape: AtomicU64,
        peer_count: AtomicU64,
        /// From the kernel: the first fault, and whom it concerns.
        fault: AtomicU32,
        peer: AtomicU32,
        /// From the kernel: its stream waits at the doorbells next.
        at_doorbells: AtomicU32,
        /// From the probe kernel.
        tokens_seen: AtomicU32,
        /// From the host: stop waiting and end.
        release: AtomicU32,
        unused: AtomicU32,
        /// From the kernel, again and again while it waits for a peer. The host clears them.
        awaited: [AtomicU32; MAX_LOCAL_RANKS],
        /// From the host: the peers that will send nothing more.
        gone: [AtomicU32; MAX_LOCAL_RANKS],
        /// From the peers' kernels: not zero once a peer has finished the step that this rank's stream waits for.
        doorbells: [AtomicU32; MAX_LOCAL_RANKS],
    }
}

/// The text of `layout.h`.
pub fn header() -> String {
    let mut out = String::from("#pragma once\n#include \"platform.h\"\n");
    let mut constant = |name: &str, value: usize| {
        let words = name.split('_').map(|word| word[..1].to_uppercase() + &word[1..]);
        let _ = writeln!(out, "constexpr u32 k{} = {value};", words.collect::<String>());
    };
    Collective::ALL.iter().for_each(|&collective| constant(collective.name(), collective as usize));
    DataType::ALL.iter().for_each(|&dtype| constant(dtype.name(), dtype as usize));
    ReduceOp::ALL.iter().for_each(|&op| constant(op.name(), op as usize));
    constant("max_ranks", MAX_LOCAL_RANKS);
    constant("max_threads", MAX_THREADS);
    constant("unrolled_ranks", UNROLLED_RANKS);
    constant("packet_bytes", PACKET_BYTES);
    constant("signatures_offset", SIGNATURES_OFFSET);
    constant("tokens_offset", TOKENS_OFFSET);
    constant("flags_offset", FLAGS_OFFSET);
    constant("packets_offset", PACKETS_OFFSET);
    constant("fault_mismatch", FAULT_MISMATCH as usize);
    constant("fault_lost", FAULT_LOST as usize);
    constant("fault_overlap", FAULT_OVERLAP as usize);
    declare_structs(&mut out);
    out
}
