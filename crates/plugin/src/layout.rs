//! How a put is cut into pieces. Each end tells the other its layout, and both then find the same cuts.

use oxccl_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};

use crate::control::{FRAME_BYTES, MAX_BODY_BYTES};

/// What one end's memory allows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub len: usize,
    pub is_on_device: bool,
    pub max_piece: usize,
    /// Where one registration gives way to the next, in order.
    pub cuts: Vec<usize>,
}

impl Layout {
    /// Whether a put may travel inside a record, as far as this end goes.
    pub fn fits_in_a_record(&self) -> bool {
        self.len == 0 || (self.len <= MAX_BODY_BYTES && !self.is_on_device)
    }

    /// Where the piece that starts at `offset` must end at the latest.
    pub fn piece_end(&self, offset: usize) -> usize {
        let cut = self.cuts.get(self.cuts.partition_point(|&cut| cut <= offset));
        cut.map_or(self.len, |&cut| cut).min(offset.saturating_add(self.max_piece))
    }

    pub fn encode<'a>(&self, room: &'a mut [u8; MAX_BODY_BYTES]) -> Result<&'a [u8]> {
        let (len, segments) = (self.len, self.cuts.len() + 1);
        let encoded = postcard::to_slice(self, room).map(|encoded| &*encoded);
        encoded
            .map_err(|_| error!(InvalidUsage, "{len} bytes in {segments} segments are too many for a network plugin"))
    }

    /// The peer's.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let layout: Self = postcard::from_bytes(bytes).map_err(|_| error!(Remote, "the peer's layout is garbled"))?;
        let ends = || [&[0], &layout.cuts[..], &[layout.len]].concat();
        let are_cuts_sound = layout.cuts.is_empty() || ends().is_sorted_by(|earlier, later| earlier < later);
        ensure!(layout.max_piece >= FRAME_BYTES && are_cuts_sound, Remote, "the peer's layout is impossible");
        Ok(layout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through_the_wire(len: usize, max_piece: usize, cuts: &[usize]) -> Result<Layout> {
        let layout = Layout { len, is_on_device: false, max_piece, cuts: cuts.to_vec() };
        Layout::decode(layout.encode(&mut [0; MAX_BODY_BYTES])?)
    }

    #[test]
    fn a_piece_ends_at_a_cut_or_at_the_limit() {
        let layout = through_the_wire(100_000, 40_000, &[10, 50_000]).unwrap();
        let ends = [0, 9, 10, 40_010, 50_000, 90_000].map(|offset| layout.piece_end(offset));
        assert_eq!(ends, [10, 10, 40_010, 50_000, 90_000, 100_000]);
    }

    #[test]
    fn a_layout_that_would_stall_or_overrun_is_refused() {
        let cases: [(_, &[_]); 5] =
            [(0, &[]), (1 << 20, &[0]), (1 << 20, &[5, 5]), (1 << 20, &[6, 5]), (1 << 20, &[10])];
        for (max_piece, cuts) in cases {
            assert!(through_the_wire(10, max_piece, cuts).is_err(), "{max_piece} {cuts:?}");
        }
        assert!(Layout::decode(&[0xff; 3]).is_err());
    }

    #[test]
    fn a_window_of_the_smallest_gpu_allocations_has_room() {
        let cuts = |count: usize| (1..count).map(|index| index << 21).collect::<Vec<_>>();
        assert!(through_the_wire(2048 << 21, 1 << 30, &cuts(2048)).is_ok());
        let error = through_the_wire(4000 << 21, 1 << 30, &cuts(4000)).unwrap_err();
        assert!(error.message().contains("4000 segments"), "{error}");
    }
}
