//! The first message each way, which every version of oxccl can read.
//!
//! Its layout never changes, so that ranks of two versions get far enough to name each other. Any local user can
//! connect to an abstract socket or squat on a name just freed, so both ends prove that they hold the id.

use oxccl_core::{Result, ensure};

/// Covers all else that crosses between ranks: set-up messages and shared layouts.
const WIRE_VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"oxccl-hi";

/// On the wire: the magic, the proof, then the three numbers in 32 bits, lowest byte first.
#[derive(Clone, Copy, Debug)]
pub struct Greeting {
    proof: [u8; 32],
    version: u32,
    pub rank: usize,
    pub size: usize,
}

impl Greeting {
    pub fn new(proof: [u8; 32], rank: usize, size: usize) -> Self {
        Self { proof, version: WIRE_VERSION, rank, size }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let numbers = [self.version, self.rank as u32, self.size as u32].map(u32::to_le_bytes);
        [MAGIC, &self.proof[..], numbers.as_flattened()].concat()
    }

    /// `None` unless the sender has shown `proof`. What follows the numbers is left to later versions.
    pub fn from_bytes(bytes: &[u8], proof: [u8; 32]) -> Option<Self> {
        let (shown, numbers) = bytes.strip_prefix(MAGIC)?.split_first_chunk::<32>()?;
        let [version, rank, size] = numbers.as_chunks().0.first_chunk()?.map(u32::from_le_bytes);
        // Hashes are compared in constant time.
        let is_proven = blake3::Hash::from(proof) == *shown;
        (is_proven && rank < size).then_some(Self { proof, version, rank: rank as usize, size: size as usize })
    }

    /// Whether the two can understand each other's later messages. The error reads the same at both ends.
    pub fn check_versions(hub: &Self, member: &Self) -> Result<()> {
        ensure!(
            hub.version == member.version,
            Mismatch,
            "ranks have different versions of oxccl: rank {} speaks wire version {}, but rank {} speaks {}",
            member.rank,
            member.version,
            hub.rank,
            hub.version
        );
        Ok(())
    }
}
