//! Handing the calls that move data to the back end.

use oxccl_cluster::{Cluster, InPlace};
use oxccl_core::{Call, Put, Result, Transfer, Wait};
use oxccl_gpu::{Rejoin, Residence};
use oxccl_node::{Pace, block_on};
use oxccl_watch::Lookout;

use super::{Backend, Engine};
use crate::submit::Checked;

impl Engine {
    /// Makes `call`, and as many of those that follow it as it can fuse with it. Returns how many it made.
    ///
    /// # Safety
    /// As for `Communicator::submit`, and this rank has checked the calls.
    #[inline]
    pub async unsafe fn run(
        &mut self,
        call: &Call,
        residence: Residence,
        following: &[Checked],
        pace: Pace<'_>,
    ) -> Result<usize> {
        let windows = &self.windows;
        // SAFETY: the caller's promise.
        let made = unsafe {
            match &mut self.backend {
                Backend::Host(host) => host.run(call, windows, pace).await.map(|()| 1),
                Backend::Cluster(cluster) => {
                    Box::pin(run_in_cluster(cluster, &self.lookout, call, pace)).await.map(|()| 1)
                }
                Backend::Gpu(gpu) if residence.blocks() => {
                    gpu.run_to_end(call, residence, windows, pace).await.map(|()| 1)
                }
                Backend::Gpu(gpu) => {
                    let queued = following.iter().take_while(|next| !next.residence.blocks());
                    gpu.queue(call, queued.map(|next| &next.call), windows, pace).await
                }
            }
        };
        self.conclude(made)
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn run_on_host(&mut self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match &mut self.backend {
                Backend::Host(host) => host.run_now(call, &self.windows),
                Backend::Cluster(cluster) => run_in_cluster_now(cluster, &self.lookout, call),
                Backend::Gpu(_) => unreachable!("the rank is on the host"),
            }
        };
        self.conclude(outcome)
    }

    /// [`Self::transfer`], for a rank that has the thread to itself. That future has room for every back end's.
    ///
    /// # Safety
    /// As for [`Self::transfer`].
    #[inline(always)]
    pub unsafe fn transfer_now(&mut self, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let Backend::Host(host) = &mut self.backend else { return self.transfer_elsewhere(transfers) };
            let outcome = host.transfer_now(transfers);
            self.conclude(outcome)
        }
    }

    #[inline(never)]
    unsafe fn transfer_elsewhere(&mut self, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        block_on(unsafe { self.transfer(transfers, false, Pace::Block) }).map(drop)
    }

    /// Makes all of `transfers` together. If `aside`, their streams go on without them until the result is finished.
    ///
    /// # Safety
    /// As for `Communicator::transfer`, and this rank has checked the transfers.
    #[inline]
    pub async unsafe fn transfer(
        &mut self,
        transfers: &[Transfer],
        aside: bool,
        pace: Pace<'_>,
    ) -> Result<Option<Rejoin>> {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match &mut self.backend {
                Backend::Host(host) => host.transfer(transfers, pace).await.map(|()| None),
                Backend::Cluster(cluster) => {
                    self.lookout.transfers(transfers);
                    self.lookout.recorder.time_the_end();
                    Transfer::copy_to_self(transfers, cluster.rank());
                    let mut buffers = InPlace(|message: usize| transfers[message].buffer.cast_const());
                    Box::pin(cluster.transfer(transfers, &mut buffers, pace)).await.map(|()| None)
                }
                Backend::Gpu(gpu) => gpu.transfer(transfers, aside, pace).await,
            }
        };
        self.conclude(outcome)
    }

    /// # Safety
    /// As for `Communicator::put`, and this rank has checked the put.
    pub unsafe fn put(&mut self, put: &Put) -> Result<()> {
        let destination = self.windows.destination(put)?;
        self.lookout.put(put);
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match &mut self.backend {
                Backend::Host(host) => {
                    host.put(put, destination);
                    Ok(())
                }
                Backend::Cluster(cluster) => block_on(cluster.put(put, &mut InPlace(|_| put.source), Pace::Block)),
                Backend::Gpu(gpu) => gpu.put(put, destination),
            }
        };
        self.conclude(outcome)
    }

    /// # Safety
    /// As for `Communicator::wait`, and this rank has checked the wait.
    pub unsafe fn wait(&mut self, wait: &Wait) -> Result<()> {
        self.lookout.wait(wait);
        let outcome = match &mut self.backend {
            Backend::Host(host) => host.wait(wait),
            Backend::Cluster(cluster) => block_on(cluster.wait(wait, Pace::Block)),
            // SAFETY: the caller's promise.
            Backend::Gpu(gpu) => unsafe { gpu.wait(wait) },
        };
        self.conclude(outcome)
    }

    /// Ends the calls that the lookout was last told of.
    #[inline(always)]
    fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        self.settle(outcome).inspect(|_| self.lookout.end())
    }
}

/// # Safety
/// As for [`Engine::run`].
async unsafe fn run_in_cluster(cluster: &Cluster, lookout: &Lookout, call: &Call, pace: Pace<'_>) -> Result<()> {
    lookout.collective(call, false);
    lookout.recorder.time_the_end();
    // SAFETY: the caller's promise.
    unsafe { cluster.run(call, pace) }.await
}

/// Apart, so that the future's size costs the calls of one host nothing.
///
/// # Safety
/// As for [`Engine::run`].
#[inline(never)]
unsafe fn run_in_cluster_now(cluster: &Cluster, lookout: &Lookout, call: &Call) -> Result<()> {
    // SAFETY: the caller's promise.
    block_on(unsafe { run_in_cluster(cluster, lookout, call, Pace::Block) })
}
