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
    /// `put` is validated, `destination` is where its window is mapped, and its source and stream live until it is done.
    pub unsafe fn put(&mut self, put: &Put, destination: usize) -> Result<()> {
        let put = &put.with_stream(self.stream_for(put.stream, put.is_streamless)?);
        // SAFETY: the caller's promise.
        let queue = unsafe {
            let (_context, queue) = (self.gpu.enter()?, Queue::of(self.gpu, put.stream)?);
            self.order.before_call(queue, put.stream)?;
            if put.count > 0 {
                self.write(put, destination as Address, queue)?;
            }
            self.launch_signal((put.peer, put.signal), 0, queue, put.stream).map(|()| queue)?
        };
        if self.uses_switchboard(put.peer, queue) {
            self.switchboard.raise(&self.roster, put);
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
        if self.uses_switchboard(wait.peer, queue) {
            self.switchboard.await_raised(&self.roster, wait)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.launch_signal((wait.peer, wait.signal), wait.count, queue, wait.stream) }
    }

    /// Siblings share the null stream, so a wait on it could hold up the very put that it depends on.
    fn stream_for(&self, stream: StreamHandle, is_streamless: bool) -> Result<StreamHandle> {
        if is_streamless { self.resources().side_stream(Side::Eager) } else { Ok(stream) }
    }

    /// # Safety
    /// As for [`Self::put`]. The context is current, and the put's stream has `queue`.
    unsafe fn write(&self, put: &Put, destination: Address, queue: Queue) -> Result<()> {
        let (gpu, stream, bytes, threads) = (self.gpu, put.stream, put.bytes(), self.kernels.threads_per_block);
        // SAFETY: the caller's promise, and the stand-in outlives the work on the stream.
        unsafe {
            if self.topology.zero_ctas {
                return gpu.copy(destination, put.source as Address, bytes, stream);
            }
            let is_pageable = gpu.is_pageable("put_signal", "localbuff", put.source, stream)?;
            let stand_in = is_pageable.then(|| StandIn::copy_of(gpu, put.source, bytes, stream)).transpose()?;
            let send = stand_in.as_ref().map_or(put.source as Address, |stand_in| stand_in.address);
            let launch =
                Launch { send, recv: destination, total_bytes: bytes as u64, ..self.other_call(SIGNAL_SHAPE, queue) };
            let blocks = bytes.div_ceil(threads * VECTOR_BYTES).min(self.topology.channels);
            self.kernels.launch(Kernel::Put, (blocks, threads), &launch, stream)
        }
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
        let launch = Launch { root, signal, count: count.into(), ..self.other_call(SIGNAL_SHAPE, queue) };
        // SAFETY: the caller's promise.
        unsafe { self.launch_whole(Kernel::Signal, 1, &launch, queue, stream) }
    }
}
