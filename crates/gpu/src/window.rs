//! Mapping the ranks' parts of a window.

use std::ops::Range;

use oxccl_core::{Exchange, Mapping, Result, error};
use oxccl_node::{Pace, block_on};
use serde::{Deserialize, Serialize};

use crate::GpuEngine;
use crate::device_api::{Placed, Record};
use crate::driver::table::Address;
use crate::shareable::{AddressRange, Physical};

/// One rank's buffer, which may start and end anywhere in a row of physical allocations.
#[derive(Serialize, Deserialize)]
struct Part {
    /// The bytes of the first allocation that are before the buffer.
    lead: usize,
    bytes: usize,
    segments: Vec<usize>,
}

impl Part {
    /// The bytes of its allocations, if the buffer lies within them.
    fn span(&self) -> Option<usize> {
        let span = self.segments.iter().try_fold(0usize, |sum, &bytes| sum.checked_add(bytes))?;
        (self.lead.checked_add(self.bytes)? <= span).then_some(span)
    }
}

impl GpuEngine {
    /// Whether the GPUs can map each other's memory.
    pub fn reaches_peers(&self) -> bool {
        self.resources().inboxes.are_on_devices()
    }

    /// Refuses memory that cannot be a window.
    pub fn check_window(&self, buffer: &Range<usize>) -> Result<()> {
        let _context = self.gpu.enter_relaxed()?;
        let export = |segment: &Range<Address>| Physical::at(self.gpu, segment.start)?.export().map(drop);
        self.gpu.allocations_behind(buffer).and_then(|segments| segments.iter().try_for_each(export)).map_err(|cause| {
            error!(
                InvalidArgument,
                "register_window: buff {:#x} is not {} bytes of device memory that can be shared, \
                 such as that of ncclMemAlloc or DeviceBuffer::shareable ({cause})",
                buffer.start,
                buffer.len()
            )
        })
    }

    /// Maps the checked `buffer` of every rank that this one reaches, as the window in `slot`, and describes it to
    /// kernels in `record`. Every rank calls this.
    pub fn map_window(
        &mut self,
        exchange: &mut impl Exchange,
        buffer: &Range<usize>,
        (slot, record): (usize, Option<Record>),
    ) -> Result<Mapping> {
        let (gpu, rank, reaches_peers) = (self.gpu, self.roster.rank(), self.reaches_peers());
        let (_context, own) = (gpu.enter_relaxed()?, gpu.allocations_behind(buffer)?);
        let record = record.map_or_else(|| self.reserve_record(), Ok)?;
        let segments = own.iter().map(|segment| (segment.end - segment.start) as usize).collect();
        let lead = buffer.start - own[0].start as usize;
        let parts = exchange.all_gather(&Part { lead, bytes: buffer.len(), segments })?;
        let outside = || error!(Internal, "a rank's part of a window lies outside its memory");
        // Parts that start equally far into a granule are shifted by whole granules, until they are evenly spaced.
        let granule = gpu.granularity()?;
        let most_lead = parts.iter().map(|part| part.lead - part.lead % granule).max().unwrap_or(0);
        let shift = |part: &Part| most_lead - (part.lead - part.lead % granule);
        let span = parts.iter().try_fold(0, |span, part| Some(part.span()?.checked_add(shift(part))?.max(span)));
        let space = &mut self.resources_mut().windows;
        let place = space.flats.reserve(span.filter(|span| span >> 48 == 0).ok_or_else(outside)?)?;

        let (range, mut views, mut segments) = (space.flats.range(&place), Vec::new(), Vec::new());
        for (owner, part) in parts.iter().enumerate().filter(|(owner, _)| reaches_peers || *owner == rank) {
            let mut offset = place.offset_of(owner) + shift(part);
            let start = if owner == rank { buffer.start } else { range.address as usize + offset + part.lead };
            views.extend(reaches_peers.then_some(start..start + part.bytes));
            for (nth, &bytes) in part.segments.iter().enumerate() {
                let physical = (owner == rank).then(|| Physical::at(gpu, own[nth].start)).transpose()?;
                if let Some(physical) = &physical {
                    range.map(offset, bytes, physical)?;
                    segments.push((offset - place.offset_of(rank), bytes));
                }
                if reaches_peers {
                    let file = physical.map(|physical| physical.export()).transpose()?;
                    AddressRange::share(Ok(range), exchange, file, (offset, bytes))??;
                }
                offset += bytes;
            }
        }
        let is_even = parts[space.lsa.clone()].iter().all(|part| part.lead % granule == lead % granule);
        let sizes = parts.iter().map(|part| part.bytes).collect();
        let lead = most_lead + lead % granule;
        let window =
            Placed { record, place, lead, is_even, buffer: buffer.clone(), segments, sizes, views: views.clone() };
        self.publish_window(exchange, slot, window)?;
        Ok(Mapping { views, owner: Box::new(()) })
    }

    /// Tells the kernels that `slot` is free, and unmaps its window.
    pub fn forget_window(&mut self, slot: usize) -> Result<()> {
        self.describe_window(slot, None)?;
        self.resources_mut().windows.remove(slot);
        Ok(())
    }

    /// Writes each of `texts` to its address in this rank's device memory.
    ///
    /// # Safety
    /// The memory is the engine's, and no kernel reads it meanwhile.
    pub(crate) unsafe fn write_tables(&self, texts: &[(Address, &[u8])]) -> Result<()> {
        let (_context, stream) = (self.gpu.enter_relaxed()?, self.resources().stream.as_raw());
        // SAFETY: the caller's promise, and the stream is ours. A copy from pageable memory is done with it when it
        // returns, but may wait in the driver for the stream, where no failure could end the wait.
        unsafe {
            block_on(self.finish(stream, Pace::Block))?;
            texts.iter().try_for_each(|(to, text)| self.gpu.copy(*to, text.as_ptr() as Address, text.len(), stream))?;
            block_on(self.finish(stream, Pace::Block))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_lies_within_its_segments() {
        let span = |lead, bytes, segments: &[usize]| Part { lead, bytes, segments: segments.to_vec() }.span();
        assert_eq!(span(1, 7, &[4, 4]), Some(8));
        assert_eq!([span(1, 8, &[4, 4]), span(usize::MAX, 2, &[4]), span(0, 1, &[usize::MAX, 4])], [None; 3]);
    }
}
