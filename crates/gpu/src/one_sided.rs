//! Puts, signals, and waits for signals.

use oxccl_core::{Put, Result, StreamHandle, Wait};

use crate::GpuEngine;
use crate::driver::table::Address;
use crate::kernels::Kernel;
use crate::layout::{Launch, SIGNAL_SHAPE, VECTOR_BYTES};
use crate::order::Queue;
use crate::pageable::StandIn;
use crate::resources::Side;

impl GpuEngine {
    /// Queues the copy to `destination`, and then the signal.
    ///
    /// # Safety
    /// `put` is validated, and its source and stream live until it is done. `destination` is where its window is
    /// mapped, unless the put goes through the relay.
    pub unsafe fn put(&mut self, put: &Put, destination: usize) -> Result<()> {
        let (gpu, put) = (self.gpu, &put.with_stream(self.stream_for(put.stream, put.is_streamless)?));
        // SAFETY: the caller's promise, and the stand-in outlives the work on the stream.
        let queue = unsafe {
            let (_context, queue) = (gpu.enter()?, Queue::of(gpu, put.stream)?);
            self.order.before_call(queue, put.stream)?;
            // A copy cannot be stopped, so behind a wait that is given up it would write what the peer still uses.
            let is_copy = self.topology.zero_ctas && !self.order.may_hold_a_wait(queue)?;
            // An abort also ends a wait.
            self.roster.check()?;
            // The copy engines take any memory.
            let needs_reach = put.count > 0 && !is_copy;
            let is_pageable = needs_reach && gpu.is_pageable("put_signal", "localbuff", put.source, put.stream)?;
            let stand_in = is_pageable.then(|| StandIn::copy_of(gpu, put.source, put.bytes(), put.stream));
            let (stand_in, mut put) = (stand_in.transpose()?, *put);
            put.source = stand_in.as_ref().map_or(put.source, |stand_in| stand_in.address as _);
            match self.reached_peer(put.peer) {
                Some(peer) => {
                    if is_copy {
                        gpu.copy(destination as Address, put.source as Address, put.bytes(), put.stream)?;
                    } else if put.count > 0 {
                        self.write(&put, destination as Address, queue)?;
                    }
                    self.launch_signal((peer, put.signal), 0, queue, put.stream)?;
                    if is_copy {
                        self.order.note_free_call();
                    }
                }
                None => self.relay_put(&put, queue)?,
            }
            queue
        };
        if let Some(sibling) = self.roster.find(put.peer).filter(|&peer| self.uses_switchboard(peer, queue)) {
            self.switchboard.raise(&self.roster, sibling, put);
        }
        Ok(())
    }

    /// Queues a wait.
    ///
    /// # Safety
    /// `wait` is validated, and its stream lives until it is done.
    pub unsafe fn wait(&mut self, wait: &Wait) -> Result<()> {
        let wait = &wait.with_stream(self.stream_for(wait.stream, wait.is_streamless)?);
        // SAFETY: the caller's promise.
        let queue = unsafe { Queue::of(self.gpu, wait.stream)? };
        if let Some(sibling) = self.roster.find(wait.peer).filter(|&peer| self.uses_switchboard(peer, queue)) {
            self.switchboard.await_raised(&self.roster, sibling, wait)?;
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.reached_peer(wait.peer) {
                Some(peer) => self.launch_signal((peer, wait.signal), wait.count, queue, wait.stream),
                None => self.relay_wait(wait, queue),
            }
        }
    }

    /// The roster's name for the rank with `number`, unless its puts and signals go through the relay.
    fn reached_peer(&self, number: usize) -> Option<usize> {
        self.roster
            .find(number)
            .filter(|_| self.relay.is_none() || self.reaches_peers() || number == self.roster.number())
    }

    /// Siblings share the null stream, so a wait on it could hold up the very put that it depends on.
    fn stream_for(&self, stream: StreamHandle, is_streamless: bool) -> Result<StreamHandle> {
        if is_streamless { self.resources().side_stream(Side::Eager) } else { Ok(stream) }
    }

    /// # Safety
    /// As for [`Self::put`]. The context is current, the put's stream has `queue`, and its source is within reach.
    unsafe fn write(&self, put: &Put, destination: Address, queue: Queue) -> Result<()> {
        let (send, bytes, threads) = (put.source as Address, put.bytes(), self.kernels.threads_per_block);
        let launch = Launch { send, recv: destination, total_bytes: bytes as u64, ..self.one_sided_call(queue) };
        let blocks = bytes.div_ceil(threads * VECTOR_BYTES).min(self.topology.channels);
        // SAFETY: the caller's promise.
        unsafe { self.kernels.launch(Kernel::Put, (blocks, threads), &launch, put.stream) }
    }

    fn one_sided_call(&self, queue: Queue) -> Launch {
        Launch { extras: [self.copied_calls, 0], ..self.other_call(SIGNAL_SHAPE, queue) }
    }

    /// Waits for `count` signals, or raises one if that is 0.
    ///
    /// # Safety
    /// `stream` is alive and has `queue`.
    unsafe fn launch_signal(
        &mut self,
        (peer, signal): (usize, usize),
        count: u32,
        queue: Queue,
        stream: StreamHandle,
    ) -> Result<()> {
        let (root, signal) = (peer as u32, signal as u32);
        let launch = Launch { root, signal, count: count.into(), ..self.one_sided_call(queue) };
        // SAFETY: the caller's promise.
        unsafe { self.launch_whole(Kernel::Signal, 1, &launch, queue, stream) }
    }
}
