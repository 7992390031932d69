//! From a call to a kernel and its argument. All that peers must agree on follows from facts that they share.

use oxccl_core::{Call, DataType, MAX_LOCAL_RANKS, ReduceOp, Shards, Signature};

use crate::kernels::{Flavour, Kernel};
use crate::layout::{Launch, PAYLOAD_BYTES, UNROLLED_RANKS, VECTOR_BYTES};
use crate::topology::Topology;

/// Shards and pieces start on cache lines.
const LINE_BYTES: usize = 128;

/// The bytes that a rank sends to all its peers together, up to which packets beat staging.
const PACKET_TRAFFIC: usize = 768 << 10;
/// What all the ranks of one context stage in a round, so that it is still in the cache when it is read.
const ROUND_BYTES: usize = 16 << 20;
/// Smaller pieces, or fewer threads a block, cost more in flags and blocks than they gain by spreading out.
const LEAST_PIECE: usize = 2 << 10;
const LEAST_PACKET_THREADS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub kernel: Kernel,
    /// The most blocks that are of use. Any smaller number works too.
    pub blocks: usize,
    pub threads: usize,
    pub launch: Launch,
}

#[derive(Clone, Copy, Debug)]
pub struct Planner {
    template: Launch,
    channels: usize,
    threads_per_block: usize,
    /// Calls in which a rank sends at most this much to each peer go as packets.
    packet_limit: usize,
    /// The bounds on what one channel moves to one peer in one step.
    least_piece: usize,
    most_piece: usize,
}

impl Planner {
    pub fn new(template: Launch, topology: &Topology, threads_per_block: usize) -> Self {
        let (size, channels) = (template.size as usize, topology.channels);
        let room = template.staging_half_bytes as usize;
        // Where each step costs a turn of the GPU, the fewest steps win. Elsewhere rounds should stay in the cache.
        let (packet_traffic, round_bytes) = if topology.time_sliced {
            (usize::MAX, room)
        } else {
            (PACKET_TRAFFIC, ROUND_BYTES / topology.most_in_context)
        };
        let most_piece = (round_bytes.min(room) / size / channels / LINE_BYTES * LINE_BYTES).max(LINE_BYTES);
        Self {
            template,
            channels,
            threads_per_block,
            packet_limit: (packet_traffic / (size - 1)).min(template.packets_per_source as usize * PAYLOAD_BYTES),
            least_piece: LEAST_PIECE.min(most_piece),
            most_piece,
        }
    }

    #[inline]
    pub fn plan(&self, call: &Call) -> Plan {
        let (rank, size) = (self.template.rank as usize, self.template.size as usize);
        let Signature { shape, count } = Signature::of(call);
        let launch = Launch {
            send: if call.send_bytes(rank, size) > 0 { call.send as u64 } else { 0 },
            recv: if call.recv_bytes(rank, size) > 0 { call.recv as u64 } else { 0 },
            shape,
            count,
            collective: call.collective as u32,
            dtype: call.dtype as u32,
            op: call.op as u32,
            root: call.root as u32,
            ..self.template
        };
        if call.bytes() <= self.packet_limit { self.packets(call, launch) } else { self.staged(call, launch) }
    }

    fn packets(&self, call: &Call, launch: Launch) -> Plan {
        let packets = call.bytes().div_ceil(PAYLOAD_BYTES);
        // Spread thin, but a block needs a thread for each peer's signature.
        let least_threads = packets.div_ceil(self.channels).max(packets.min(LEAST_PACKET_THREADS)).max(1);
        let threads = least_threads.next_multiple_of(MAX_LOCAL_RANKS).min(self.threads_per_block);
        Plan {
            kernel: Kernel::Packets(flavour(call, launch.size)),
            blocks: packets.div_ceil(threads).clamp(1, self.channels),
            threads,
            launch: Launch { shard_stride: call.bytes() as u64, steps: 2, ..launch },
        }
    }

    fn staged(&self, call: &Call, launch: Launch) -> Plan {
        let shards = Shards::of(call, launch.size as usize, LINE_BYTES);
        let rounds = shards.stride.div_ceil(self.channels * self.most_piece);
        let piece = shards.stride.div_ceil(rounds * self.channels).next_multiple_of(LINE_BYTES).max(self.least_piece);
        let channels = shards.stride.div_ceil(piece).min(self.channels);
        let stages = if shards.total == call.bytes() { 3 } else { 2 };
        let launch = Launch {
            shard_stride: shards.stride as u64,
            total_bytes: shards.total as u64,
            channels: channels as u32,
            piece_bytes: piece as u32,
            piece_shift: (piece / VECTOR_BYTES).next_power_of_two().ilog2(),
            rounds: rounds as u32,
            steps: (rounds + stages - 1) as u32,
            ..launch
        };
        Plan {
            kernel: Kernel::Staged(flavour(call, launch.size)),
            blocks: channels,
            threads: self.threads_per_block,
            launch,
        }
    }
}

fn flavour(call: &Call, size: u32) -> Flavour {
    let sums = call.collective.reduces() && matches!(call.op, ReduceOp::Sum | ReduceOp::Avg);
    match call.dtype {
        _ if !sums || size as usize > UNROLLED_RANKS => Flavour::Any,
        DataType::F32 => Flavour::F32,
        DataType::F16 => Flavour::F16,
        DataType::Bf16 => Flavour::Bf16,
        _ => Flavour::Any,
    }
}
