//! The calls that the GPU engine has yet to gain.
#![allow(missing_docs, unused_variables, clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks)]

use std::ops::Range;

use oxccl_core::{Algorithm, Call, Exchange, Mapping, MemoryStats, Put, Result, Transfer, Wait, Windows};
use oxccl_node::Pace;

use crate::GpuEngine;

pub const MAX_FUSED: usize = 16;

pub struct Rejoin;

impl Rejoin {
    pub unsafe fn finish(self) -> Result<()> {
        todo!()
    }
}

impl GpuEngine {
    pub async unsafe fn queue<'c>(
        &mut self,
        call: &Call,
        next: impl Iterator<Item = &'c Call>,
        windows: &Windows,
        pace: Pace<'_>,
    ) -> Result<usize> {
        unsafe { self.queue_one(call, pace).await.map(|()| 1) }
    }
    pub async unsafe fn transfer(
        &mut self,
        transfers: &[Transfer],
        aside: bool,
        pace: Pace<'_>,
    ) -> Result<Option<Rejoin>> {
        todo!()
    }
    pub unsafe fn put(&mut self, put: &Put, destination: usize) -> Result<()> {
        todo!()
    }
    pub unsafe fn wait(&mut self, wait: &Wait) -> Result<()> {
        todo!()
    }
    pub fn route(&self, call: &Call, windows: &Windows) -> (Algorithm, usize) {
        todo!()
    }
    pub fn reaches_peers(&self) -> bool {
        todo!()
    }
    pub fn check_window(&self, buffer: &Range<usize>) -> Result<()> {
        todo!()
    }
    pub fn map_window(&mut self, exchange: &mut impl Exchange, buffer: &Range<usize>, slot: usize) -> Result<Mapping> {
        todo!()
    }
    pub fn forget_window(&self, slot: usize) -> Result<()> {
        todo!()
    }
    pub fn suspend(&mut self) -> Result<()> {
        todo!()
    }
    pub fn resume(&mut self, exchange: &mut impl Exchange) -> Result<()> {
        todo!()
    }
    pub fn memory(&self) -> MemoryStats {
        todo!()
    }
}
