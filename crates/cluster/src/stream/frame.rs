//! What precedes each message in a byte stream.

use bytemuck::{Pod, Zeroable};
use oxccl_transport::Key;

pub const HEADER_BYTES: usize = size_of::<Header>();

/// `len` bytes follow.
pub const NOTE: u16 = 1;
/// The sender offers `len` bytes, to be filled through `stream` or at `place`.
pub const OFFER: u16 = 2;
/// The `len` bytes for an offer follow.
pub const BODY: u16 = 3;
/// The sender has filled an offer through shared memory.
pub const FILLED: u16 = 4;

/// Lowest byte first, as on every processor that oxccl runs on.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub kind: u16,
    pub stream: u16,
    /// One more than the target's offset in its owner's scratch, if the peer has mapped that. Else 0.
    pub place: u32,
    key: [u64; 2],
    pub len: u64,
}

const _: () = assert!(cfg!(target_endian = "little"));

impl Header {
    pub fn new(kind: u16, key: Key, len: usize) -> Self {
        Self { kind, stream: 0, place: 0, key: [key.0, key.1], len: len as u64 }
    }

    pub fn key(&self) -> Key {
        Key(self.key[0], self.key[1])
    }
}
