//! How a buffer is divided among the ranks.

use std::ops::Range;

use crate::Call;

/// A buffer cut into one shard a rank. The last shards may be short or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shards {
    /// Bytes from one shard's start to the next one's.
    pub stride: usize,
    /// Bytes in the whole buffer.
    pub total: usize,
}

impl Shards {
    /// The shards of the larger buffer of `call`. Where the call leaves the cut to us, it falls on `granule` bytes.
    #[inline]
    pub fn of(call: &Call, size: usize, granule: usize) -> Self {
        let bytes = call.bytes();
        if call.collective.has_parts() {
            Self { stride: bytes, total: bytes * size }
        } else {
            Self { stride: bytes.div_ceil(size).next_multiple_of(granule), total: bytes }
        }
    }

    /// Where in the buffer the piece lies that starts `offset` bytes into `rank`'s shard and has at most `limit` bytes.
    #[inline]
    pub fn piece(self, rank: usize, offset: usize, limit: usize) -> Range<usize> {
        let end = ((rank + 1) * self.stride).min(self.total);
        let start = (rank * self.stride + offset).min(end);
        start..(start + limit).min(end)
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;
    use crate::{Collective, DataType};

    #[test]
    fn pieces_cover_the_buffer_once_and_in_order() {
        for (count, size) in [(1, 8), (63, 3), (1000, 7), (4096, 64)] {
            let call = Call::new(Collective::AllReduce, ptr::null(), ptr::null_mut(), count, DataType::U8);
            let shards = Shards::of(&call, size, 16);
            let pieces = (0..size).flat_map(|r| (0..shards.stride).step_by(48).map(move |at| shards.piece(r, at, 48)));
            assert!(pieces.flatten().eq(0..count));
        }
    }
}
