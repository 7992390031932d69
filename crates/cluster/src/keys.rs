//! The keys of messages, which both ends work out for themselves.
//!
//! A key holds a digest of all that the two ends must agree on. So if they do not, their messages never meet, and no
//! rank takes another call's bytes for its own.

use oxccl_core::Signature;
use oxccl_transport::Key;

const COLLECTIVE: u64 = 0;
const ENVELOPE: u64 = 1;
const CHUNK: u64 = 2;
const PUT: u64 = 3;
const PUT_CHUNK: u64 = 4;
const RECEIPT: u64 = 5;
const KIND_BITS: u32 = 3;

/// The most messages from one rank to another in one round of a collective.
pub const MESSAGES_PER_ROUND: u32 = 1 << 20;

/// Heads each put. Their order is that of the notes.
pub const PUT_HEADER: Key = Key(PUT, 0);

/// What the keys of one collective have in common.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallKeys(u64);

impl CallKeys {
    pub fn new(turn: u64, signature: Signature) -> Self {
        Self(digest(COLLECTIVE, [turn, signature.shape, signature.count]))
    }

    pub fn message(self, round: u64, nth: u32) -> Key {
        Key(self.0, round * u64::from(MESSAGES_PER_ROUND) + u64::from(nth))
    }
}

/// Says how long the `nth` send is.
pub fn envelope(nth: u64) -> Key {
    Key(ENVELOPE, nth)
}

/// Says for the `nth` time that a batch of letters has been taken.
pub fn receipt(nth: u64) -> Key {
    Key(RECEIPT, nth)
}

pub fn chunk(nth: u64, bytes: usize, index: usize) -> Key {
    Key(digest(CHUNK, [nth, bytes as u64]), index as u64)
}

pub fn put_chunk(nth: u64, index: usize) -> Key {
    Key(nth << KIND_BITS | PUT_CHUNK, index as u64)
}

/// Each word is mixed by the finaliser of SplitMix64, a bijection.
fn digest<const N: usize>(kind: u64, words: [u64; N]) -> u64 {
    let mix = |state: u64, word: u64| {
        let bits = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    words.into_iter().fold(0, mix) << KIND_BITS | kind
}
