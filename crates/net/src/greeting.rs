//! What two ranks first tell each other: the dialler in its label, and the listener in its first message.
//!
//! Its layout never changes, so that ranks of two versions get far enough to name each other.

use oxccl_core::{Result, ensure};

/// Covers all else that crosses between ranks: set-up messages and shared layouts.
const WIRE_VERSION: u32 = 1;

/// On the wire: the three numbers in 32 bits, lowest byte first.
#[derive(Clone, Copy, Debug)]
pub struct Greeting {
    version: u32,
    pub rank: usize,
    pub size: usize,
}

impl Greeting {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { version: WIRE_VERSION, rank, size }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [self.version, self.rank as u32, self.size as u32].map(u32::to_le_bytes).concat()
    }

    /// Also gives what follows the numbers, whose meaning depends on the version.
    pub fn from_bytes(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (numbers, rest) = bytes.split_first_chunk::<12>()?;
        let [version, rank, size] = numbers.as_chunks().0.first_chunk()?.map(u32::from_le_bytes);
        (rank < size).then_some((Self { version, rank: rank as usize, size: size as usize }, rest))
    }

    /// Whether the two can be of one communicator. The error reads the same at both ends.
    pub fn check(parent: &Self, child: &Self) -> Result<()> {
        let (Self { rank, size, version }, other) = (child, parent.rank);
        ensure!(
            *version == parent.version,
            Mismatch,
            "ranks have different versions of oxccl: rank {rank} speaks wire version {version}, \
             but rank {other} speaks {}",
            parent.version
        );
        ensure!(
            *size == parent.size,
            InvalidArgument,
            "ranks disagree on nranks: rank {rank} passed {size}, but rank {other} passed {}",
            parent.size
        );
        Ok(())
    }
}
