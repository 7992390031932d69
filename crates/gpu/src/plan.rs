//! From a call to a kernel and its argument. All that peers must agree on follows from facts that they share.

use oxccl_core::tuning::{Key, Values};
use oxccl_core::{
    Algorithm, Call, Collective, DataType, MAX_LOCAL_RANKS, Place, Places, ReduceOp, Scalar, Settings, Shards,
    Signature,
};

use crate::inbox::ON_DEVICE;
use crate::kernels::{Flavour, Kernel};
use crate::layout::{Launch, PAYLOAD_BYTES, SCALE_AT_ADDRESS, SCALE_BY_VALUE, UNROLLED_RANKS, UNSCALED, VECTOR_BYTES};
use crate::topology::Topology;

/// Shards and pieces start on cache lines.
pub const LINE_BYTES: usize = 128;
const MOST_FULL_ROUNDS: usize = 3;
const MOST_ONE_SHOT_ROUNDS: usize = 4;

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
    pub channels: usize,
    threads_per_block: usize,
    /// Calls in which a rank sends at most this much to each peer go as packets.
    pub packet_limit: usize,
    /// The most that one channel moves to one peer in one step, in a short call and in a long one.
    most_pieces: [usize; 2],
    most_one_shot_piece: usize,
    pub tuning: Values,
}

impl Planner {
    pub fn new(template: Launch, topology: &Topology, threads_per_block: usize) -> Self {
        let (size, channels) = (template.size as usize, topology.channels);
        let room = template.staging_half_bytes as usize;
        let round_bytes = topology.tuning[Key::RoundBytes] / topology.most_in_context;
        let channels = channels.min(room / size / LINE_BYTES);
        let most_piece = |round: usize, slots: usize| {
            let lines = slots * channels * LINE_BYTES;
            round.div_ceil(lines).min(room / lines).max(1) * LINE_BYTES
        };
        let long_round_bytes = if topology.time_sliced { round_bytes } else { round_bytes / 2 };
        Self {
            template,
            channels,
            threads_per_block,
            packet_limit: packet_limit(&topology.tuning, size, template.packets_per_source as usize),
            tuning: topology.tuning,
            most_pieces: [round_bytes, long_round_bytes].map(|round| most_piece(round, size)),
            most_one_shot_piece: most_piece(round_bytes, (size - 1).max(1)),
        }
    }

    /// For shards of `bytes`. A call of many rounds keeps both halves of the staging buffers in use, so to stay in the
    /// cache it takes smaller pieces. In a shorter one, or where each costs a turn of the GPU, the added steps
    /// would cost more.
    pub fn most_piece(&self, bytes: usize) -> usize {
        let [short, long] = self.most_pieces;
        if bytes > MOST_FULL_ROUNDS * self.channels * short { long } else { short }
    }

    /// Whether the call is too large for packets, and so gains from windows.
    #[inline]
    pub fn is_large(&self, call: &Call) -> bool {
        call.bytes() > self.packet_limit
    }

    /// Whether it can share a launch. Where each step needs its own, none can.
    #[inline]
    pub fn can_fuse(&self, call: &Call) -> bool {
        let is_ordinary = !call.zero_ctas && call.norm.is_none();
        self.template.rings_doorbells == 0
            && is_ordinary
            && call.bytes() <= self.tuning[Key::FusedBytes].min(self.packet_limit)
    }

    /// `places` only matter for a large call.
    #[inline]
    pub fn plan(&self, call: &Call, places: Places) -> Plan {
        let launch = self.describe(call);
        let mut plan = match self.is_large(call) {
            false => self.packets(call, launch),
            true if places.allow_direct(call.collective) => self.direct(call, places, launch),
            true if self.saves_a_turn(call) => self.one_shot(call, launch, self.most_one_shot_piece),
            true => self.staged(call, launch),
        };
        plan.blocks = plan.blocks.min(call.max_blocks.max(1).into());
        plan
    }

    /// A staged call whose data the copy engines move, through the two halves of `staging`, an offset and a size.
    pub fn adds(&self, call: &Call, (offset, bytes): (usize, usize)) -> Plan {
        let (staging_offset, staging_half_bytes) = (offset as u32, (bytes / 2) as u32);
        let launch = Launch { staging_offset, staging_half_bytes, adds_only: 1, ..self.describe(call) };
        let lines = bytes / 2 / self.template.size as usize / LINE_BYTES;
        let channels = self.channels.min(lines);
        let planner = Self { channels, most_pieces: [lines / channels * LINE_BYTES; 2], ..*self };
        let mut plan = planner.staged(call, launch);
        plan.blocks = plan.blocks.min(call.max_blocks.max(1).into());
        plan
    }

    /// A reduce-scatter or an all-gather of `call.bytes()` from each of `shards`, as a part of some larger call.
    pub fn phase(&self, call: &Call, shards: Shards) -> Plan {
        self.staged_shards(call, self.describe(call), (shards, call.bytes()), self.most_piece(call.bytes()))
    }

    #[inline]
    pub fn describe(&self, call: &Call) -> Launch {
        let (rank, size) = (self.template.rank as usize, self.template.size as usize);
        let Signature { shape, count } = Signature::of(call);
        let (scale, scalar) = match call.scale {
            Some(Scalar::Value(bytes)) => (SCALE_BY_VALUE, u64::from_le_bytes(bytes)),
            Some(Scalar::At(address)) => (SCALE_AT_ADDRESS, address as u64),
            _ => (UNSCALED, 0),
        };
        Launch {
            send: if call.send_bytes(rank, size) > 0 { call.send as u64 } else { 0 },
            recv: if call.recv_bytes(rank, size) > 0 { call.recv as u64 } else { 0 },
            bias: call.bias as u64,
            extras: [scalar, 0],
            shape,
            count,
            collective: call.collective as u32,
            dtype: call.dtype as u32,
            op: call.op as u32,
            root: call.root as u32,
            element_bytes: call.dtype.size() as u32,
            scale,
            ..self.template
        }
    }

    fn packets(&self, call: &Call, launch: Launch) -> Plan {
        // The signatures get threads of their own, so that their round trips do not add to the packets'.
        let tasks = call.bytes().div_ceil(PAYLOAD_BYTES) + MAX_LOCAL_RANKS;
        let least_threads = tasks.div_ceil(self.channels).max(tasks.min(self.tuning[Key::PacketThreads]));
        let threads = least_threads.next_multiple_of(MAX_LOCAL_RANKS).min(self.threads_per_block);
        Plan {
            kernel: Kernel::Packets(flavour(call, launch.size)),
            blocks: tasks.div_ceil(threads).min(self.channels),
            threads,
            launch: Launch { shard_stride: call.bytes() as u64, steps: 2, ..launch },
        }
    }

    fn direct(&self, call: &Call, Places { send, recv }: Places, launch: Launch) -> Plan {
        let shards = Shards::of(call, launch.size as usize, LINE_BYTES);
        let channels = shards.stride.div_ceil(self.threads_per_block * VECTOR_BYTES).min(self.channels);
        // A peer is told only of what it may use, since it may have deregistered any other window.
        let (send, recv) = match call.collective {
            Collective::AllGather | Collective::Scatter => (Place::default(), recv),
            Collective::ReduceScatter | Collective::AllToAll | Collective::Gather => (send, Place::default()),
            _ => (send, recv),
        };
        let launch = Launch {
            extras: [send.0, recv.0],
            shape: Signature::of(call).with_route(true, false).shape,
            shard_stride: shards.stride as u64,
            total_bytes: shards.total as u64,
            channels: channels as u32,
            steps: 3,
            ..launch
        };
        let kernel = Kernel::Direct(flavour(call, launch.size));
        Plan { kernel, blocks: channels, threads: self.threads_per_block, launch }
    }

    /// Whether the one-shot has fewer steps, where each costs a turn of the GPU. In a long call its traffic costs more.
    fn saves_a_turn(&self, call: &Call) -> bool {
        if self.template.rings_doorbells == 0 || call.collective != Collective::AllReduce {
            return false;
        }
        let rounds = call.bytes().div_ceil(self.channels * self.most_one_shot_piece);
        let shard = Shards::of(call, self.template.size as usize, LINE_BYTES).stride;
        rounds <= shard.div_ceil(self.channels * self.most_piece(shard)).min(MOST_ONE_SHOT_ROUNDS)
    }

    /// An all-reduce in which every rank reduces the whole buffer.
    fn one_shot(&self, call: &Call, launch: Launch, most_piece: usize) -> Plan {
        self.staged_shards(call, launch, (Shards { stride: 0, total: call.bytes() }, call.bytes()), most_piece)
    }

    fn staged(&self, call: &Call, launch: Launch) -> Plan {
        // Each rank adds its own bias before rounding, so it needs the whole sum unrounded, and works that out itself.
        if !call.bias.is_null() {
            return self.one_shot(call, launch, self.most_piece(call.bytes()));
        }
        let shards = Shards::of(call, launch.size as usize, LINE_BYTES);
        self.staged_shards(call, launch, (shards, shards.stride), self.most_piece(shards.stride))
    }

    /// Moves the first `bytes` of each shard.
    fn staged_shards(&self, call: &Call, launch: Launch, (shards, bytes): (Shards, usize), most_piece: usize) -> Plan {
        let rounds = bytes.div_ceil(self.channels * most_piece);
        let piece = bytes.div_ceil(rounds * self.channels).next_multiple_of(LINE_BYTES);
        let piece = piece.max(self.tuning[Key::PieceBytes].next_multiple_of(LINE_BYTES).min(most_piece));
        let channels = bytes.div_ceil(piece).min(self.channels);
        let stages = if shards.stride == 0 || call.collective.has_parts() { 2 } else { 3 };
        let launch = Launch {
            shard_stride: shards.stride as u64,
            shard_bytes: bytes as u64,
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

fn packet_limit(tuning: &Values, size: usize, packets_per_source: usize) -> usize {
    (tuning[Key::PacketTraffic] / (size - 1).max(1)).min(packets_per_source * PAYLOAD_BYTES)
}

/// What `call` takes among `size` GPUs that reach each other, if every rank's buffers are `on_windows` or none are.
pub fn algorithm(call: &Call, on_windows: bool, size: usize, tuning: &Values, settings: &Settings) -> Algorithm {
    let packets = ON_DEVICE.with_packets(settings.packet_bytes).packets_per_source(size);
    match call.bytes() > packet_limit(tuning, size, packets) {
        _ if settings.zero_ctas => Algorithm::CopyEngines,
        false => Algorithm::Packets,
        true if on_windows && call.is_plain() => Algorithm::Direct,
        true => Algorithm::Staged,
    }
}

fn flavour(call: &Call, size: u32) -> Flavour {
    let sums = call.collective.reduces() && call.is_plain() && matches!(call.op, ReduceOp::Sum | ReduceOp::Avg);
    match call.dtype {
        _ if !sums || size as usize > UNROLLED_RANKS => Flavour::Any,
        DataType::F32 => Flavour::F32,
        DataType::F16 => Flavour::F16,
        DataType::Bf16 => Flavour::Bf16,
        _ => Flavour::Any,
    }
}

#[cfg(test)]
mod tests {
    use oxccl_core::tuning::{Kind, Scope, Sharing, Tuning};
    use oxccl_node::RankSet;

    use super::*;

    /// The rounds and the steps of an all-reduce between 2 ranks that share a GPU.
    fn rounds_and_steps(sharing: Sharing, mebibytes: usize) -> (u32, u32) {
        let time_sliced = sharing == Sharing::Sliced;
        let topology = Topology {
            siblings: RankSet::default(),
            most_in_context: if time_sliced { 1 } else { 2 },
            time_sliced,
            one_gpu: true,
            one_vendor: true,
            p2p_disable: false,
            zero_ctas: false,
            can_multicast: false,
            channels: 66,
            packet_bytes: 0,
            tuning: Tuning::built_in().values(&Scope::new(Kind::Gpu, sharing, "sm_90", 2)),
        };
        let template =
            Launch { size: 2, staging_half_bytes: 17 << 20, rings_doorbells: time_sliced.into(), ..Launch::default() };
        let mut call = Call::barrier();
        (call.collective, call.dtype, call.count) = (Collective::AllReduce, DataType::F32, mebibytes << 18);
        let launch = Planner::new(template, &topology, 512).plan(&call, Places::default()).launch;
        (launch.rounds, launch.steps)
    }

    #[test]
    fn a_call_of_more_than_three_rounds_takes_half_pieces() {
        assert_eq!([8, 24, 32].map(|size| rounds_and_steps(Sharing::Shared, size).0), [1, 3, 8]);
    }

    #[test]
    fn ranks_that_take_turns_save_a_step_unless_the_call_is_long() {
        assert_eq!([16, 27, 128].map(|size| rounds_and_steps(Sharing::Sliced, size)), [(1, 2), (2, 3), (8, 10)]);
    }
}
