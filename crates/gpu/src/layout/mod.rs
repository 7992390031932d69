//! All that the host and the kernels both know, defined once. [`header`] writes it out as the kernels' `layout.h`.

mod declare;
mod device_api;
mod relay;
mod rmsnorm;

use std::fmt::Write;
use std::sync::atomic::{AtomicU32, AtomicU64};

use oxccl_core::{Collective, DataType, MAX_LOCAL_RANKS, MAX_WINDOWS, Place, ReduceOp, SIGNALS, SMALL_SENDS};

pub use self::declare::CType;
use self::declare::shared_structs;
pub use self::device_api::*;
pub use self::relay::*;
pub use self::rmsnorm::*;
use crate::driver::table::{MEM_OP_WAIT_VALUE_32, MEM_OP_WAIT_VALUE_64, MEM_OP_WRITE_VALUE_32};

pub const MAX_THREADS: usize = 512;
pub const MAX_CHANNELS: usize = 256;
/// The most ranks that the specialised sum kernels take.
pub const UNROLLED_RANKS: usize = 8;
pub const VECTOR_BYTES: usize = 16;
pub const PACKET_BYTES: usize = 16;
/// The data in a packet; the rest is flags.
pub const PAYLOAD_BYTES: usize = 8;

/// The most collectives in one launch.
pub const MAX_FUSED: usize = 16;
/// The most rings that lead to one rank, from all sources.
pub const MAX_LANES: usize = 128;
pub const RING_SLOTS: usize = SMALL_SENDS;
/// The most sends and receives that one rank makes together, and the most that fit a kernel's argument.
pub const MAX_MESSAGES: usize = 32 << 10;
pub const INLINE_MESSAGES: usize = 32;
pub const UPLOAD_WORDS: usize = 500;
/// The most stream waits and writes in one launch.
pub const MAX_OPERATIONS: usize = 48;

/// What a launch is to the caller's call: all of it, a part among the ranks of a host, or the relay's part.
const ROLE_WHOLE: u32 = 0;
pub const ROLE_PHASE: u32 = 1;
pub const ROLE_RELAY: u32 = 2;

/// An inbox starts with a [`Control`].
pub const RINGS_OFFSET: usize = 2 << 20;
const _: () = assert!(size_of::<Control>() <= RINGS_OFFSET);

/// In a signature's place, for the calls that are not collectives.
pub const TRANSFERS_SHAPE: u64 = 0xf0;
pub const SIGNAL_SHAPE: u64 = 0xf1;

pub const UNSCALED: u32 = 0;
pub const SCALE_BY_VALUE: u32 = 1;
pub const SCALE_AT_ADDRESS: u32 = 2;

/// A kernel has given up, so later ones must not start.
const HALT_BROKEN: u32 = 1;
pub const HALT_SUSPENDED: u32 = 2;

pub const FAULT_MISMATCH: u32 = 1;
pub const FAULT_LOST: u32 = 2;
pub const FAULT_OVERLAP: u32 = 3;
pub const FAULT_LENGTH: u32 = 4;
pub const FAULT_WINDOW: u32 = 5;
pub const FAULT_SUSPENDED: u32 = 6;

/// The byte of a doorbell that the host sets to let a stream pass for good. Kernels only touch the first two.
pub const DOORBELL_OPEN: u32 = 1 << 16;

shared_structs! {
    /// One call, as the argument of its kernel. Nothing in it may change between replays of a graph.
    #[derive(Clone, Copy, Debug, Default)]
    struct Launch {
        /// Zero if this rank sends nothing.
        send: u64,
        /// Zero if this rank receives nothing.
        recv: u64,
        /// Zero if there is none.
        bias: u64,
        /// The scalar or its address, as `scale` says; or the places of the input and the output. For a put or a
        /// signal, the first is not zero if the copy engines have run a collective.
        extras: [u64; 2],
        /// This rank's [`State`].
        state: u64,
        /// Every rank's [`Board`].
        boards: u64,
        /// Every rank's inbox, `inbox_bytes` apart. If that is zero, a table of their addresses.
        inboxes: u64,
        /// Every rank's packets and staging buffers, likewise.
        scratches: u64,
        /// The earlier collectives that no kernel has counted, for messages. The relay's first kernel of a collective
        /// has 1, and counts that.
        uncounted_calls: u64,
        /// The call's signature.
        shape: u64,
        count: u64,
        /// The shards of a staged call, which in a one-shot have no stride. For packets, the stride is the bytes that
        /// one rank sends to another.
        shard_stride: u64,
        shard_bytes: u64,
        total_bytes: u64,

        rank: u32,
        size: u32,
        inbox_bytes: u32,
        scratch_bytes: u32,
        packets_per_source: u32,
        staging_offset: u32,
        staging_half_bytes: u32,
        rings_doorbells: u32,

        collective: u32,
        dtype: u32,
        op: u32,
        root: u32,
        element_bytes: u32,
        scale: u32,
        signal: u32,
        /// It only combines what the copy engines have staged.
        adds_only: u32,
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
        role: u32,
    }

    struct Fused {
        count: u64,
        launches: [Launch; MAX_FUSED],
    }

    /// The sends and receives that a rank makes together.
    struct TransferList {
        launch: Launch,
        /// Each message's buffer and bytes, queue after queue, unless they are uploaded to [`Control::messages`].
        messages: [u64; 2 * INLINE_MESSAGES],
        is_uploaded: u32,
        /// The rings of each pair of ranks, those that the longest message needs, and the size of their slots.
        lanes: u32,
        lanes_used: u32,
        slot_bytes: u32,
        queue_count: u32,
        /// From the low end: 1 for sends, 7 bits of peer, and the first message. One more entry ends the last queue.
        queues: [u32; 2 * MAX_LOCAL_RANKS + 1],
    }

    struct Upload {
        to: u64,
        count: u64,
        words: [u64; UPLOAD_WORDS],
    }

    struct Operations {
        count: u64,
        addresses: [u64; MAX_OPERATIONS],
        values: [u64; MAX_OPERATIONS],
        kinds: [u32; MAX_OPERATIONS],
    }

    /// The start of an inbox, which begins as zeros. Arrays are indexed by the peer first, unless they say otherwise.
    struct Control {
        /// From peers: two words from each, in two sets on which calls take turns.
        signatures: [u64; 4 * MAX_LOCAL_RANKS],
        extras: [u64; 4 * MAX_LOCAL_RANKS],
        /// From peers: the steps that each has finished, by channel first.
        flags: [u64; MAX_CHANNELS * MAX_LOCAL_RANKS],
        /// From peers: the slots that each has ever filled in its rings to here, and emptied in the rings from here.
        filled: [u64; MAX_LANES],
        emptied: [u64; MAX_LANES],
        /// From peers: the bytes of the message that starts in a slot.
        lengths: [u64; MAX_LANES * RING_SLOTS],
        signals_arrived: [u64; MAX_LOCAL_RANKS * SIGNALS],
        /// From peers: not zero once a kernel of theirs has given up.
        withdrawn: [u32; MAX_LOCAL_RANKS],
        tokens: [u32; MAX_LOCAL_RANKS],

        /// This rank's own ends of the counters above.
        sent: [u64; MAX_LANES],
        received: [u64; MAX_LANES],
        /// The messages that the first lane has received from each peer.
        messages_received: [u64; MAX_LOCAL_RANKS],
        signals_raised: [u64; MAX_LOCAL_RANKS * SIGNALS],
        signals_awaited: [u64; MAX_LOCAL_RANKS * SIGNALS],
        /// This rank's scalar, for peers to read while the copy engines run a call.
        scalar: u64,
        /// Where this rank has mapped each rank's part of each window, by slot first. Zero for a free slot.
        windows: [u64; MAX_WINDOWS * MAX_LOCAL_RANKS],
        messages: [u64; 2 * MAX_MESSAGES],
        /// The address of each window's [`WindowRecord`], by slot, and the room for those.
        record_addresses: [u64; MAX_WINDOWS],
        records: [u64; RECORDS * size_of::<WindowRecord>() / 8],
    }

    /// A rank's counters, in device memory.
    #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
    struct State {
        /// The collectives that kernels have run, and the other calls.
        calls: u64,
        other_calls: u64,
        steps: u64,
        /// Those that the blocks of a direct call have taken, besides their channels' own.
        claimed_tiles: u64,
        /// With a relay: the caller's collectives, the requests posted, and each block's tasks.
        relayed_calls: u64,
        requests: u64,
        tasks_done: [u64; RELAY_BLOCKS],
        /// Why kernels must not start, or zero.
        halt: u32,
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
        /// From the kernel: the signature that `peer` sent, or the bytes that were expected and those that it sent.
        peer_shape: AtomicU64,
        peer_count: AtomicU64,
        /// From the kernel: how many of each peer's messages came before the one whose bytes differ.
        good_messages: [AtomicU64; MAX_LOCAL_RANKS],
        /// From the stream: the number and the signature of the call that the copy engines are running.
        copied_call: [AtomicU64; 3],
        /// From the stream: where that call's shared buffer is, if it has one.
        copied_place: AtomicU64,
        /// From the peers' streams: words of 64 bits, as halves. See `rendezvous`.
        arrivals: [AtomicU32; 3 * 2 * MAX_LOCAL_RANKS],
        /// From the kernel: the first fault, and whom it concerns.
        fault: AtomicU32,
        peer: AtomicU32,
        /// From the kernel: the ticket of the eager call before the one that waits.
        last_ticket: AtomicU32,
        /// From the kernel: its stream waits at the doorbells next.
        at_doorbells: AtomicU32,
        /// From the probe kernel.
        tokens_seen: AtomicU32,
        /// From the host: stop waiting and end.
        release: AtomicU32,
        /// From the stream: the rendezvous at which it waits, or zero.
        rendezvous: AtomicU32,
        /// From the kernel, again and again while it waits for a peer. The host clears them.
        awaited: [AtomicU32; MAX_LOCAL_RANKS],
        /// From the host: the peers that will send nothing more.
        gone: [AtomicU32; MAX_LOCAL_RANKS],
        /// From the peers' kernels: not zero once a peer has finished the step that this rank's stream waits for.
        doorbells: [AtomicU32; MAX_LOCAL_RANKS],
        /// From the proxy: not zero once the relay's next step has tasks. Steps take turns on them.
        relay_doorbells: [AtomicU32; STEPS_AHEAD],
    }
}

impl Launch {
    pub fn board(&self, rank: usize) -> u64 {
        self.boards + (rank * size_of::<Board>()) as u64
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
    constant("place_offset_bits", Place::OFFSET_BITS as usize);
    macro_rules! constants {
        ($($name:ident)*) => { $(constant(&stringify!($name).to_lowercase(), $name as usize);)* };
    }
    constants!(
        MAX_THREADS UNROLLED_RANKS PACKET_BYTES MAX_LANES RING_SLOTS RINGS_OFFSET SIGNALS TRANSFERS_SHAPE SIGNAL_SHAPE
        MEM_OP_WAIT_VALUE_32 MEM_OP_WAIT_VALUE_64 MEM_OP_WRITE_VALUE_32
        UNSCALED SCALE_AT_ADDRESS HALT_BROKEN HALT_SUSPENDED
        FAULT_MISMATCH FAULT_LOST FAULT_OVERLAP FAULT_LENGTH FAULT_WINDOW FAULT_SUSPENDED
        RELAY_BLOCKS REQUESTS REQUEST_WORDS TASKS TASK_WORDS STEPS_AHEAD ROLE_WHOLE ROLE_RELAY
        NORM_RUN SPAN_RUNS
    );
    declare_structs(&mut out);
    relay::declare_structs(&mut out);
    device_api::check_structs(&mut out);
    rmsnorm::declare_structs(&mut out);
    out
}
