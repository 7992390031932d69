//! What the two ends of a channel tell each other.
//!
//! On the stream a record is its length in four bytes, its encoding, a note's bytes, and padding to [`ALIGNMENT`].

use oxccl_core::{Result, ensure, error};
use oxccl_transport::Key;
use serde::{Deserialize, Serialize};

use crate::place::Directions;
use crate::stream::ALIGNMENT;

/// Room for an offer of the most segments.
const MAX_BYTES: usize = 32 << 10;
const PREFIX: usize = size_of::<u32>();

#[derive(Serialize, Deserialize)]
#[serde(remote = "Key")]
struct KeyFields(u64, u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    /// Its bytes follow.
    Note(#[serde(with = "KeyFields")] Key),
    /// Clear to send. With no target, `len` is 0 or the bytes go through the staging buffer.
    Offer {
        #[serde(with = "KeyFields")]
        key: Key,
        len: usize,
        target: Option<Directions>,
    },
    /// The receiver's staging buffer, before the first offer that needs it. The sender decides what each slot holds,
    /// so an offer that is never used takes none.
    Staging(Directions),
    /// All `len` bytes of a put are in its target. They came over the rails whose bits are set.
    Written {
        #[serde(with = "KeyFields")]
        key: Key,
        len: usize,
        rails: u8,
    },
    /// A slot holds a part of a put.
    Staged {
        #[serde(with = "KeyFields")]
        key: Key,
        offset: usize,
        len: usize,
        slot: u8,
    },
    /// The receiver has emptied this slot.
    Emptied(u8),
}

impl Record {
    /// Appends it to `bytes`, with `parts` behind it.
    pub fn write(&self, parts: &[&[u8]], bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.extend([0; PREFIX]);
        postcard::to_io(self, &mut *bytes).expect("a vector has room");
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        let len = bytes.len() - start;
        bytes[start..][..PREFIX].copy_from_slice(&(len as u32).to_le_bytes());
        bytes.resize(start + len.next_multiple_of(ALIGNMENT), 0);
    }

    /// Takes a record and what is behind it off the front of `bytes`, if all of it is there.
    pub fn read<'a>(bytes: &mut &'a [u8]) -> Result<Option<(Self, &'a [u8])>> {
        let Some(&prefix) = bytes.first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(prefix) as usize;
        ensure!((PREFIX..=MAX_BYTES).contains(&len), Remote, "the peer sent a record of {len} bytes");
        let Some(whole) = bytes.split_off(..len.next_multiple_of(ALIGNMENT)) else { return Ok(None) };
        let record = postcard::take_from_bytes(&whole[PREFIX..len]);
        record.map(Some).map_err(|cause| error!(Remote, "the peer sent a garbled record: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::place::MAX_SEGMENTS;

    #[test]
    fn the_largest_offer_fits_and_is_read_only_when_whole() {
        let target = Directions { address: u64::MAX, segments: vec![(u64::MAX, [u32::MAX; 4]); MAX_SEGMENTS] };
        let offer = Record::Offer { key: Key(u64::MAX, u64::MAX), len: usize::MAX, target: Some(target) };
        let mut bytes = Vec::new();
        offer.write(&[], &mut bytes);
        assert_eq!(Record::read(&mut &bytes[..bytes.len() - ALIGNMENT]), Ok(None));
        assert_eq!(Record::read(&mut &bytes[..]), Ok(Some((offer, &[][..]))));
    }

    #[test]
    fn garbage_is_refused() {
        for garbage in [[0; 8], [0xff; 8], [8, 0, 0, 0, 99, 0, 0, 0], [6, 0, 0, 0, 1, 1, 1, 1]] {
            assert!(Record::read(&mut &garbage[..]).is_err(), "{garbage:?}");
        }
    }
}
