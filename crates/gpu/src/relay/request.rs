//! What a kernel asks of the proxy, and the words in which it does. They refer to nothing that the host would have to
//! keep for as long as a graph lives.

use std::ptr;

use oxccl_core::{
    Call, Collective, DataType, Direction, Norm, Put, ReduceOp, Result, Scalar, Transfer, Wait, Window, error,
};

use crate::layout::{MESSAGE_WORDS, SCALE_AT_ADDRESS, SCALE_BY_VALUE, UNSCALED};

/// One kernel's work. Its addresses are the GPU's, and its streams are null.
#[derive(Clone, Debug)]
pub enum Request {
    /// It has a step that fetches the first pieces, and then one for each piece.
    Collective(Portion),
    /// Sends and receives, in one step.
    Transfers(Vec<Transfer>),
    /// It has one step.
    Put(Put),
    /// It has an empty step, and one that delivers what was put.
    Wait(Wait),
}

/// What a [`Portion`] is to the caller's collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// All of it.
    Whole,
    /// Only the proof that all ranks have come and agree. Phases within the hosts and along the rails follow.
    Opening,
    /// Some of what passes between this rank and those that have its place on the other hosts.
    Rail,
    /// The last of that.
    LastRail,
}

/// A collective, or a part of one.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    /// What it is to the caller's collective.
    pub phase: Phase,
    /// Along a rail it has the rail's own buffers and count.
    pub call: Call,
    /// How many parts of `call.count` elements the input has.
    pub send_parts: usize,
    /// How many the output has.
    pub recv_parts: usize,
    /// The bytes from one part to the next.
    pub stride: usize,
    /// The most elements of each part in one piece.
    pub piece_len: usize,
    /// At least one. The last may be empty, so that siblings on different rails have equally many steps.
    pub pieces: usize,
}

const COLLECTIVE: u64 = 1;
const TRANSFERS: u64 = 2;
const PUT: u64 = 3;
const WAIT: u64 = 4;

impl Request {
    pub(super) fn steps(&self) -> u32 {
        match self {
            Self::Collective(portion) => 1 + portion.pieces as u32,
            Self::Transfers(_) | Self::Put(_) => 1,
            Self::Wait(_) => 2,
        }
    }

    /// The most bytes that its kernel copies in one task.
    pub(super) fn largest_copy(&self) -> usize {
        match self {
            Self::Collective(Portion { call, send_parts, recv_parts, piece_len, .. }) => {
                call.count.min(*piece_len) * call.dtype.size() * send_parts.max(recv_parts)
            }
            Self::Transfers(transfers) => transfers.iter().map(Transfer::bytes).max().unwrap_or(0),
            Self::Put(put) => put.bytes(),
            // Nobody knows yet.
            Self::Wait(_) => usize::MAX,
        }
    }

    /// Its kind, and its words.
    pub(super) fn encode(&self) -> (u64, Vec<u64>) {
        match self {
            Self::Collective(Portion { phase, call, send_parts, recv_parts, stride, piece_len, pieces }) => {
                let (scale, scalar) = match call.scale {
                    Some(Scalar::Value(bytes)) => (SCALE_BY_VALUE, u64::from_le_bytes(bytes)),
                    Some(Scalar::At(address)) => (SCALE_AT_ADDRESS, address as u64),
                    _ => (UNSCALED, 0),
                };
                // The proxy needs of a norm only what is in the signature. A call that has one has no scalar.
                let (output, scalar) = call.norm.map_or((0, scalar), |norm| {
                    (1 + norm.output_type as u8, (norm.hidden as u64) << 32 | u64::from(norm.epsilon.to_bits()))
                });
                let codes =
                    [*phase as u8, call.collective as u8, call.dtype as u8, call.op as u8, scale as u8, output, 0, 0];
                let addresses = [call.send as u64, call.recv as u64, call.bias as u64];
                let numbers = [call.count, call.root, *send_parts, *recv_parts, *stride, *piece_len, *pieces];
                let words = [u64::from_le_bytes(codes), scalar].into_iter().chain(addresses);
                (COLLECTIVE, words.chain(numbers.map(|number| number as u64)).collect())
            }
            Self::Transfers(transfers) => {
                let words = |it: &Transfer| -> [u64; MESSAGE_WORDS] {
                    [
                        it.buffer as u64,
                        it.bytes() as u64,
                        2 * it.peer as u64 + u64::from(it.direction == Direction::Send),
                    ]
                };
                (TRANSFERS, transfers.iter().flat_map(words).collect())
            }
            Self::Put(put) => {
                let words = [put.peer, put.signal, put.source.addr(), put.bytes()].map(|number| number as u64);
                let target = put.target.map(|(window, offset)| window.to_words().into_iter().chain([offset as u64]));
                (PUT, words.into_iter().chain(target.into_iter().flatten()).collect())
            }
            Self::Wait(wait) => (WAIT, vec![wait.peer as u64, wait.signal as u64, wait.count.into()]),
        }
    }

    pub(super) fn decode(kind: u64, words: &[u64]) -> Result<Self> {
        let address = |word: u64| ptr::with_exposed_provenance_mut::<u8>(word as usize);
        let request = || match (kind, words) {
            (COLLECTIVE, &[codes, scalar, send, recv, bias, ref numbers @ ..]) => {
                let [phase, collective, dtype, op, scale, output, ..] = codes.to_le_bytes().map(usize::from);
                let [count, root, send_parts, recv_parts, stride, piece_len, pieces] =
                    <[u64; 7]>::try_from(numbers).ok()?.map(|number| number as usize);
                let (collective, dtype) = (*Collective::ALL.get(collective)?, *DataType::ALL.get(dtype)?);
                let call = Call::new(collective, address(send), address(recv), count, dtype);
                let mut call = call.with_op(*ReduceOp::ALL.get(op)?).with_root(root).with_bias(address(bias));
                call.scale = match scale as u32 {
                    SCALE_BY_VALUE => Some(Scalar::Value(scalar.to_le_bytes())),
                    SCALE_AT_ADDRESS => Some(Scalar::At(address(scalar))),
                    _ => None,
                };
                if let Some(output) = output.checked_sub(1) {
                    let (hidden, epsilon) = ((scalar >> 32).max(1) as usize, f32::from_bits(scalar as u32));
                    call.norm =
                        Some(Norm::new(hidden, ptr::null(), epsilon, ptr::null_mut(), *DataType::ALL.get(output)?));
                }
                let phase = *[Phase::Whole, Phase::Opening, Phase::Rail, Phase::LastRail].get(phase)?;
                Some(Self::Collective(Portion { phase, call, send_parts, recv_parts, stride, piece_len, pieces }))
            }
            (TRANSFERS, _) => {
                let transfer = |&[buffer, bytes, end]: &[u64; MESSAGE_WORDS]| {
                    let mut transfer = Transfer::recv(address(buffer), bytes as usize, DataType::U8, end as usize / 2);
                    transfer.direction = if end % 2 == 1 { Direction::Send } else { Direction::Recv };
                    transfer
                };
                Some(Self::Transfers(words.as_chunks().0.iter().map(transfer).collect()))
            }
            (PUT, &[peer, signal, source, bytes, ref target @ ..]) => {
                let mut put = Put::signal_only(peer as usize).with_signal(signal as usize);
                (put.source, put.count) = (address(source), bytes as usize);
                if let &[slot, serial, offset] = target {
                    put.target = Some((Window::from_words([slot, serial]), offset as usize));
                }
                Some(Self::Put(put))
            }
            (WAIT, &[peer, signal, count]) => {
                Some(Self::Wait(Wait::new(peer as usize, count as u32).with_signal(signal as usize)))
            }
            _ => None,
        };
        request().ok_or_else(|| error!(Internal, "a kernel posted a garbled request of kind {kind}"))
    }
}

/// A request's first word.
#[derive(Clone, Copy)]
pub struct Header {
    pub kind: u64,
    /// Those of the kernel that do the tasks.
    pub blocks: usize,
    /// Whether its stream waits at a doorbell before each step but the first.
    pub has_doorbells: bool,
    /// How many words the request has besides. They follow if there is room, and are else in the overflow.
    pub words: usize,
}

impl Header {
    pub fn encode(self) -> u64 {
        self.kind | (self.blocks as u64) << 8 | u64::from(self.has_doorbells) << 16 | (self.words as u64) << 32
    }

    pub fn decode(word: u64) -> Self {
        let [kind, blocks, has_doorbells, ..] = word.to_le_bytes();
        Self {
            kind: kind.into(),
            blocks: blocks.into(),
            has_doorbells: has_doorbells != 0,
            words: (word >> 32) as usize,
        }
    }
}
