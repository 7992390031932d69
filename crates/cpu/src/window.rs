//! Mapping the ranks' parts of a window.

use std::ops::Range;
use std::sync::Arc;

use oxccl_core::{Exchange, Mapping, Result, ensure, error};
use oxccl_node::{HostAllocation, SharedMemory};

use crate::HostEngine;

impl HostEngine {
    /// Maps every rank's checked `buffer`. Every rank calls this.
    pub fn map_window(&mut self, exchange: &mut impl Exchange, buffer: &Range<usize>) -> Result<Mapping> {
        let own = window_allocation(buffer)?;
        let start = own.as_ptr().expose_provenance();
        let spans = exchange.all_gather(&(buffer.start - start..buffer.end - start))?;
        let (mut views, mut mapped) = (Vec::new(), Vec::new());
        for (rank, span) in spans.into_iter().enumerate() {
            let is_own = rank == self.roster.rank();
            let file = exchange.share_file(is_own.then(|| own.share()).transpose()?)?;
            if is_own {
                views.push(buffer.clone());
                continue;
            }
            let memory = SharedMemory::map(&file)?;
            let fits = span.start <= span.end && span.end <= memory.bytes();
            ensure!(fits, Internal, "rank {rank}'s part of a window lies outside the memory that it shared");
            let start = memory.as_ptr().expose_provenance();
            views.push(start + span.start..start + span.end);
            mapped.push(memory);
        }
        Ok(Mapping { views, owner: Box::new((own, mapped)) })
    }
}

/// The allocation that holds `buffer`. Memory that cannot be a window is an invalid argument.
pub fn window_allocation(buffer: &Range<usize>) -> Result<Arc<HostAllocation>> {
    HostAllocation::around(buffer).ok_or_else(|| {
        error!(
            InvalidArgument,
            "register_window: the {} bytes at buff {:#x} are not within memory from ncclMemAlloc or a HostBuffer, \
             and peers can map no other",
            buffer.len(),
            buffer.start
        )
    })
}
