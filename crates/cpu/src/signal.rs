//! Puts, and waits for their signals. A signal is a 64-bit count from 0, which only its sender writes.

use std::sync::atomic::Ordering;

use oxccl_core::{Put, Result, Wait, ensure};
use oxccl_node::sync::ptr;
use oxccl_node::{Bell, Pace, RankSet, block_on};

use crate::HostEngine;

impl HostEngine {
    /// Copies the data to `destination` and raises the signal. It never waits.
    ///
    /// # Safety
    /// `put` is validated, its source is host memory, and `destination` is where its window is mapped.
    pub unsafe fn put(&mut self, put: &Put, destination: usize) {
        if put.count > 0 {
            // SAFETY: the caller's promise. In a put to this rank the two may overlap.
            unsafe { ptr::copy(put.source, ptr::with_exposed_provenance_mut(destination), put.bytes()) };
        }
        // Release: pairs with the acquire load in `wait`.
        self.area.signals(self.roster.rank(), put.peer)[put.signal].fetch_add(1, Ordering::Release);
        Bell::ring([self.area.own_bell(put.peer)]);
    }

    /// Waits for validated signals. An error fails the communicator.
    pub fn wait(&mut self, wait: &Wait) -> Result<()> {
        let (rank, Wait { peer, signal, .. }) = (self.roster.rank(), *wait);
        self.signals_seen[peer][signal] += u64::from(wait.count);
        let wanted = |other: usize| self.signals_seen[other][signal] + u64::from(other != peer);
        // Acquire: pairs with the release in `put`.
        let has_come = |other| self.area.signals(other, rank)[signal].load(Ordering::Acquire) >= wanted(other);
        ensure!(
            peer != rank || has_come(rank),
            InvalidUsage,
            "wait_signal: rank {rank} would wait for ever for its own signal {signal}; raise it first"
        );
        let call = || format!("wait_signal for signal {signal}");
        loop {
            let end = if wait.needs_higher_ranks { self.roster.size() } else { peer };
            let higher = (peer + 1..end).filter(|&other| other != rank && !has_come(other));
            let peers = RankSet::from_iter(higher.chain([peer]));
            block_on(self.roster.wait_for_any(peers, self.area.own_bell(rank), Pace::Block, has_come, call))?;
            if has_come(peer) {
                return Ok(());
            }
        }
    }
}
