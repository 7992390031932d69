//! The calls that the host engine has yet to gain.

use std::ops::Range;

use oxccl_core::{Exchange, Mapping, MemoryStats, Put, Result, Transfer, Wait};
use oxccl_node::Pace;

use crate::HostEngine;

#[allow(unused_variables)]
impl HostEngine {
    /// Does all of `transfers` together. The future must be polled to its end. An error fails the communicator.
    ///
    /// # Safety
    /// They have passed [`Transfer::validate`] and [`Transfer::validate_together`], and their buffers are host memory
    /// that nothing else uses meanwhile.
    pub async unsafe fn transfer(&mut self, transfers: &[Transfer], pace: Pace<'_>) -> Result<()> {
        todo!()
    }

    /// Copies the data to `destination` and raises the signal. It never waits.
    ///
    /// # Safety
    /// `put` is validated, its source is host memory, and `destination` is where its window is mapped.
    pub unsafe fn put(&mut self, put: &Put, destination: usize) {
        todo!()
    }

    /// Waits for validated signals. An error fails the communicator.
    pub fn wait(&mut self, wait: &Wait) -> Result<()> {
        todo!()
    }

    /// Refuses memory that cannot be a window, as an invalid argument.
    pub fn check_window(&self, buffer: &Range<usize>) -> Result<()> {
        todo!()
    }

    /// Maps every rank's checked `buffer`. Every rank calls this.
    pub fn map_window(&mut self, exchange: &mut impl Exchange, buffer: &Range<usize>) -> Result<Mapping> {
        todo!()
    }

    /// Gives the staging memory back. No rank may be in a collective. It returns by itself when it is next used.
    pub fn suspend(&mut self) -> Result<()> {
        todo!()
    }

    /// The most shared memory that this rank fills.
    pub fn memory(&self) -> MemoryStats {
        todo!()
    }
}
