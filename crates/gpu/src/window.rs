//! Mapping the ranks' parts of a window.

use std::mem::offset_of;
use std::ops::Range;

use oxccl_core::{Exchange, Mapping, Result, error};
use oxccl_node::{Pace, block_on};
use serde::{Deserialize, Serialize};

use crate::GpuEngine;
use crate::driver::table::Address;
use crate::layout::Control;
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

    /// Maps every rank's checked `buffer`, as the window in `slot`. Every rank calls this.
    pub fn map_window(&mut self, exchange: &mut impl Exchange, buffer: &Range<usize>, slot: usize) -> Result<Mapping> {
        if !self.reaches_peers() {
            return Ok(Mapping { views: Vec::new(), owner: Box::new(()) });
        }
        let (_context, rank, own) =
            (self.gpu.enter_relaxed()?, self.roster.rank(), self.gpu.allocations_behind(buffer)?);
        let segments = own.iter().map(|segment| (segment.end - segment.start) as usize).collect();
        let lead = buffer.start - own[0].start as usize;
        let parts = exchange.all_gather(&Part { lead, bytes: buffer.len(), segments })?;
        let stride = parts.iter().try_fold(0, |stride, part| Some(part.span()?.max(stride)));
        let stride = stride.filter(|stride| stride.checked_mul(parts.len()).is_some());
        let stride = stride.ok_or_else(|| error!(Internal, "a rank's part of a window lies outside its memory"))?;
        let mut range = AddressRange::reserve(self.gpu, parts.len() * stride)?;

        let mut views = Vec::new();
        for (owner, part) in parts.iter().enumerate() {
            let mut offset = owner * stride;
            let start = if owner == rank { buffer.start } else { range.address as usize + offset + part.lead };
            views.push(start..start + part.bytes);
            for (nth, &bytes) in part.segments.iter().enumerate() {
                let file = (owner == rank).then(|| Physical::at(self.gpu, own[nth].start)?.export()).transpose()?;
                AddressRange::share(Ok(&mut range), exchange, file, (offset, bytes))??;
                offset += bytes;
            }
        }
        self.set_window(slot, &views.iter().map(|view| view.start as u64).collect::<Vec<_>>())?;
        Ok(Mapping { views, owner: Box::new(range) })
    }

    /// Tells the kernels that `slot` is free.
    pub fn forget_window(&self, slot: usize) -> Result<()> {
        self.set_window(slot, &vec![0; self.roster.size()])
    }

    fn set_window(&self, slot: usize, views: &[Address]) -> Result<()> {
        let (_context, stream, bytes) =
            (self.gpu.enter_relaxed()?, self.resources().stream.as_raw(), size_of_val(views));
        let entries =
            self.resources().launch.inbox(self.roster.rank()) + (offset_of!(Control, windows) + slot * bytes) as u64;
        // SAFETY: the stream is ours and the table has room for every slot. A copy from pageable memory is done with
        // it when it returns, but may wait in the driver for the stream, where no failure could end the wait.
        unsafe {
            block_on(self.finish(stream, Pace::Block))?;
            self.gpu.copy(entries, views.as_ptr() as Address, bytes, stream)?;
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
