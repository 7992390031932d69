//! Puts, signals, and waits for signals. The copy engines move the data, and one thread keeps the counts.

use oxccl_core::{Put, Result, StreamHandle, Wait};

use crate::GpuEngine;
use crate::driver::table::Address;
use crate::kernels::Kernel;
use crate::layout::{Launch, SIGNAL_SHAPE};
use crate::order::Queue;

impl GpuEngine {
    /// Queues the copy to `destination`, and then the signal.
    ///
    /// # Safety
    /// `put` is validated, `destination` is where its window is mapped, and its source and stream live until it is done.
    pub unsafe fn put(&mut self, put: &Put, destination: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = unsafe {
            let (_context, queue) = (self.gpu.enter()?, Queue::of(self.gpu, put.stream)?);
            self.order.before_call(queue, put.stream)?;
            self.gpu.copy(destination as Address, put.source as Address, put.bytes(), put.stream)?;
            self.launch_signal((put.peer, put.signal), 0, queue, put.stream).map(|()| queue)?
        };
        if let (Some(switchboard), Queue::Eager(_)) = (&self.switchboard, queue) {
            switchboard.raise(&self.roster, put);
        }
        Ok(())
    }

    /// Queues a wait.
    ///
    /// # Safety
    /// `wait` is validated, and its stream lives until it is done.
    pub unsafe fn wait(&mut self, wait: &Wait) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = unsafe { Queue::of(self.gpu, wait.stream)? };
        if let (Some(switchboard), Queue::Eager(_)) = (&self.switchboard, queue) {
            switchboard.await_raised(&self.roster, wait)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.launch_signal((wait.peer, wait.signal), wait.count, queue, wait.stream) }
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
