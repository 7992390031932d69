//! One entry of the recorder, and its words.

use std::fmt;

use oxccl_core::{ALL_REDUCE_RMSNORM, Call, Collective, DataType, Direction, Put, ReduceOp, Transfer, Wait};

/// The words of an entry. A meeting has its name in the place of the stream and the turn.
pub(crate) const BEGIN: usize = 0;
pub(crate) const END: usize = 1;
pub(crate) const SHAPE: usize = 2;
pub(crate) const COUNT: usize = 3;
pub(crate) const NUMBER: usize = 4;
pub(crate) const TICKET: usize = 5;
pub(crate) const STREAM: usize = 6;
pub(crate) const TURN: usize = 7;

/// In a shape: the entry was made together with the one before.
pub(crate) const JOINS: u64 = 1 << 24;
/// In a shape's low byte.
pub(crate) const MEETING: u8 = 0x84;
/// In a ticket's place.
pub(crate) const CAPTURED: u64 = u64::MAX;

/// The kinds of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    /// Numbered with all the collectives.
    Collective(Collective),
    /// Numbered with the others to or from its peer.
    Transfer(Direction),
    /// With this signal. Its number is how often that has been raised to its peer.
    Put(u8),
    /// For this signal. Its number is how many of its peer's have been waited for.
    Wait(u8),
    /// A call that changes the communicator, with its name.
    Meeting([u8; 16]),
}

/// A call, without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deed {
    /// What it is.
    pub act: Act,
    /// From 1.
    pub number: u64,
    /// The other end, or the root.
    pub peer: usize,
    /// Elements.
    pub count: usize,
    /// Their type.
    pub dtype: DataType,
    /// For a reduction.
    pub op: ReduceOp,
    /// It is an all-reduce with RMSNorm.
    pub has_norm: bool,
}

/// Where a GPU has an eager call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// What its last kernel leaves. Never 0.
    pub ticket: u32,
    /// Unique in the process.
    pub stream: u64,
    /// The thread that queued it in the high half, and that thread's count of such calls in the low.
    pub turn: u64,
}

impl Deed {
    /// A collective.
    #[inline(always)]
    pub fn collective(call: &Call, number: u64) -> Self {
        let Call { collective, root: peer, count, dtype, op, .. } = *call;
        Self { act: Act::Collective(collective), number, peer, count, dtype, op, has_norm: call.norm.is_some() }
    }

    /// A send or a receive.
    #[inline(always)]
    pub fn transfer(transfer: &Transfer, number: u64) -> Self {
        let Transfer { direction, peer, count, dtype, .. } = *transfer;
        Self { count, dtype, ..Self::bare(Act::Transfer(direction), number, peer) }
    }

    /// A put.
    #[inline(always)]
    pub fn put(put: &Put, number: u64) -> Self {
        Self { count: put.count, dtype: put.dtype, ..Self::bare(Act::Put(put.signal as u8), number, put.peer) }
    }

    /// A wait for signals.
    #[inline(always)]
    pub fn wait(wait: &Wait, number: u64) -> Self {
        Self::bare(Act::Wait(wait.signal as u8), number, wait.peer)
    }

    /// A meeting, of whose name 16 bytes are kept.
    pub fn meeting(name: &str, number: u64) -> Self {
        let mut letters = [0; 16];
        letters.iter_mut().zip(name.bytes()).for_each(|(letter, byte)| *letter = byte);
        Self::bare(Act::Meeting(letters), number, 0)
    }

    /// As in messages: `all_reduce`, `send`, `split`.
    pub fn name(&self) -> String {
        match &self.act {
            Act::Collective(_) if self.has_norm => ALL_REDUCE_RMSNORM,
            Act::Collective(collective) => collective.name(),
            Act::Transfer(direction) => direction.name(),
            Act::Put(_) => "put_signal",
            Act::Wait(_) => "wait_signal",
            Act::Meeting(letters) => str::from_utf8(letters).unwrap_or("?").trim_end_matches('\0'),
        }
        .to_owned()
    }

    #[inline(always)]
    fn bare(act: Act, number: u64, peer: usize) -> Self {
        Self { act, number, peer, count: 0, dtype: DataType::U8, op: ReduceOp::Sum, has_norm: false }
    }

    /// From the low end: 8 bits of kind, 8 of signal or norm, 4 of type, 3 of operator, the type's fifth, 8 of flags
    /// and 32 of peer.
    #[inline(always)]
    pub(crate) fn shape(&self) -> u64 {
        let (kind, signal) = match self.act {
            Act::Collective(collective) => (collective as u8, self.has_norm.into()),
            Act::Transfer(direction) => (0x80 + direction as u8, 0),
            Act::Put(signal) => (0x82, signal),
            Act::Wait(signal) => (0x83, signal),
            Act::Meeting(_) => (MEETING, 0),
        };
        u64::from(kind)
            | u64::from(signal) << 8
            | u64::from(self.dtype as u8 & 0xf | self.dtype as u8 >> 4 << 7) << 16
            | (self.op as u64) << 20
            | (self.peer as u64) << 32
    }

    /// The deed in an entry's words, unless they are garbled.
    pub(crate) fn of(words: &[u64; 8]) -> Option<(Self, Option<Place>)> {
        let [kind, signal, types, ..] = words[SHAPE].to_le_bytes();
        let act = match kind {
            0x80 => Act::Transfer(Direction::Send),
            0x81 => Act::Transfer(Direction::Recv),
            0x82 => Act::Put(signal),
            0x83 => Act::Wait(signal),
            MEETING => Act::Meeting(bytemuck::cast([words[STREAM], words[TURN]])),
            _ => Act::Collective(*Collective::ALL.get(usize::from(kind))?),
        };
        let dtype = *DataType::ALL.get(usize::from(types & 0xf | types >> 7 << 4))?;
        let op = *ReduceOp::ALL.get(usize::from(types >> 4 & 7))?;
        let (peer, count) = ((words[SHAPE] >> 32) as usize, words[COUNT] as usize);
        let ticket = u32::try_from(words[TICKET]).ok().filter(|&ticket| ticket != 0);
        let place = ticket.map(|ticket| Place { ticket, stream: words[STREAM], turn: words[TURN] });
        let has_norm = act == Act::Collective(Collective::AllReduce) && signal == 1;
        Some((Self { act, number: words[NUMBER], peer, count, dtype, op, has_norm }, place))
    }
}

/// "all_reduce #41", "recv #3 from rank 2".
impl fmt::Display for Deed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, peer, .. } = self;
        f.write_str(&self.name())?;
        match self.act {
            Act::Collective(_) => write!(f, " #{number}"),
            Act::Transfer(Direction::Send) => write!(f, " #{number} to rank {peer}"),
            Act::Transfer(Direction::Recv) => write!(f, " #{number} from rank {peer}"),
            Act::Put(signal) => write!(f, " with signal {signal} to rank {peer}"),
            Act::Wait(signal) => write!(f, " for signal {signal} from rank {peer}"),
            Act::Meeting(_) => Ok(()),
        }
    }
}
