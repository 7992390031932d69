//! The addresses at which windows are mapped. Kernels find a rank's part a multiple of 4 GiB after the one before.
//!
//! A *flat* is one reservation with such a stride, and windows share it: 4 GiB a rank for each would soon use up the
//! address space.

use std::collections::BTreeMap;

use oxccl_core::Result;

use crate::Gpu;
use crate::shareable::AddressRange;

const STRIDE_UNIT: usize = 4 << 30;

pub struct Flats {
    gpu: Gpu,
    ranks: usize,
    /// By where each would start if their strides lay in one row, as they do in multicast addresses.
    flats: BTreeMap<usize, Flat>,
}

struct Flat {
    range: AddressRange,
    stride: usize,
    /// The offset and the bytes of each window.
    taken: BTreeMap<usize, usize>,
}

/// The same stretch of every rank's stride.
pub struct Place {
    flat: usize,
    offset: usize,
    pub bytes: usize,
    pub stride: usize,
    /// No two places overlap here, whatever their flats.
    pub multicast_offset: usize,
}

impl Place {
    /// Where the stretch of `rank` starts in the flat.
    pub fn offset_of(&self, rank: usize) -> usize {
        rank * self.stride + self.offset
    }
}

impl Flats {
    pub fn new(gpu: Gpu, ranks: usize) -> Self {
        Self { gpu, ranks, flats: BTreeMap::new() }
    }

    /// Room for `bytes` of each rank, in whole granules. The context must be current.
    pub fn reserve(&mut self, bytes: usize) -> Result<Place> {
        let fit = |(&start, flat): (&usize, &Flat)| {
            let offset = first_gap(flat.taken.iter().map(|(&offset, &bytes)| (offset, bytes)), bytes);
            (offset + bytes <= flat.stride).then_some((start, offset))
        };
        let (start, offset) = match self.flats.iter().find_map(fit) {
            Some(found) => found,
            None => {
                let stride = bytes.next_multiple_of(STRIDE_UNIT);
                let start = first_gap(self.flats.iter().map(|(&start, flat)| (start, flat.stride)), stride);
                let range = AddressRange::reserve(self.gpu, self.ranks * stride)?;
                self.flats.insert(start, Flat { range, stride, taken: BTreeMap::new() });
                (start, 0)
            }
        };
        let flat = self.flat(start);
        flat.taken.insert(offset, bytes);
        Ok(Place { flat: start, offset, bytes, stride: flat.stride, multicast_offset: start + offset })
    }

    pub fn range(&mut self, place: &Place) -> &mut AddressRange {
        &mut self.flat(place.flat).range
    }

    /// Unmaps what is there.
    pub fn release(&mut self, place: Place) {
        let flat = self.flat(place.flat);
        let stretch = place.offset..place.offset + place.bytes;
        flat.taken.remove(&place.offset);
        flat.range.unmap_where(|offset| stretch.contains(&(offset % place.stride)));
        if flat.taken.is_empty() {
            self.flats.remove(&place.flat);
        }
    }

    fn flat(&mut self, start: usize) -> &mut Flat {
        self.flats.get_mut(&start).expect("a flat lasts as long as its places")
    }
}

/// The lowest offset at which `bytes` fit among the offsets and sizes that are `taken`, in ascending order.
fn first_gap(taken: impl Iterator<Item = (usize, usize)>, bytes: usize) -> usize {
    taken.fold(0, |free, (offset, size)| if free + bytes <= offset { free } else { offset + size })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_gap_that_fits_is_taken() {
        let gap = |bytes| first_gap([(1, 1), (4, 2), (9, 1)].into_iter(), bytes);
        assert_eq!([gap(1), gap(2), gap(3), gap(4)], [0, 2, 6, 10]);
    }
}
