//! Streams, events and graphs.

use std::ffi::c_uint;
use std::ptr;
use std::time::Duration;

use oxccl_core::{Result, StreamHandle};
use oxccl_node::Pace;

use crate::Gpu;
use crate::driver::cuda;
use crate::driver::table::{self, Address, Handle};

/// A queue of work on a GPU. It does not wait for the default stream.
#[derive(Debug)]
pub struct Stream {
    pub(crate) gpu: Gpu,
    handle: usize,
}

impl Stream {
    /// A new stream on `gpu`.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let _context = gpu.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuStreamCreate(&mut handle, table::STREAM_NON_BLOCKING))? };
        Ok(Self { gpu, handle: handle as usize })
    }

    /// The GPU that it belongs to.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// The `cudaStream_t` or `hipStream_t`, for queueing other libraries' work.
    pub fn as_raw(&self) -> StreamHandle {
        self.handle as Handle
    }

    /// Blocks until all queued work is done. A failed collective holds its stream until the communicator is aborted,
    /// so behind a collective use `Communicator::synchronize`, which returns the failure instead.
    pub fn synchronize(&self) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the stream is alive.
        unsafe { cuda!(self.gpu.driver, cuStreamSynchronize(self.as_raw())) }
    }

    /// Whether all queued work is done.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        unsafe { self.gpu.is_idle(self.as_raw()) }
    }

    /// Fills device memory with `word`, in whole words, and waits until that is done.
    ///
    /// # Safety
    /// The range is the caller's to write.
    pub(crate) unsafe fn fill(&self, at: Address, bytes: usize, word: u32) -> Result<()> {
        let _context = self.gpu.enter_relaxed()?;
        // SAFETY: the caller's promise, and the stream is alive.
        unsafe { cuda!(self.gpu.driver, cuMemsetD32Async(at, word, bytes.div_ceil(4), self.as_raw()))? };
        self.synchronize()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets queued work finish.
        self.gpu.clean_up(|driver| unsafe { (driver.cuStreamDestroy_v2)(self.as_raw()) });
    }
}

/// Operations on streams that may be the caller's. For each, `stream` must be a live stream of this context.
impl Gpu {
    pub(crate) unsafe fn is_idle(&self, stream: StreamHandle) -> Result<bool> {
        let _context = self.enter()?;
        // SAFETY: the caller's promise.
        match unsafe { (self.driver.cuStreamQuery)(stream) } {
            0 => Ok(true),
            table::ERROR_NOT_READY => Ok(false),
            status => Err(self.driver.error("cuStreamQuery", status)),
        }
    }

    /// Waits until `stream` is idle or `check` fails.
    pub(crate) async unsafe fn drain(
        &self,
        stream: StreamHandle,
        pace: Pace<'_>,
        check: impl Fn() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        pace.until(|| Ok(unsafe { self.is_idle(stream)? } || check().map(|()| false)?)).await
    }

    /// Queues a copy between any two kinds of memory. Both ranges must stay valid until it is done.
    pub(crate) unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: StreamHandle) -> Result<()> {
        if bytes == 0 || to == from {
            return Ok(());
        }
        let _context = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cuda!(self.driver, cuMemcpyAsync(to, from, bytes, stream)) }
    }
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: usize,
}

impl Event {
    /// An event that notes the time.
    pub fn new(gpu: Gpu) -> Result<Self> {
        Self::with_flags(gpu, 0)
    }

    /// The present end of `stream`, which must be a live stream of `gpu`.
    pub(crate) unsafe fn at_end_of(gpu: Gpu, stream: StreamHandle) -> Result<Self> {
        let (_context, event) = (gpu.enter()?, Self::untimed(gpu)?);
        // SAFETY: the caller's promise.
        unsafe { cuda!(gpu.driver, cuEventRecord(event.as_raw(), stream)) }.map(|()| event)
    }

    fn with_flags(gpu: Gpu, flags: c_uint) -> Result<Self> {
        let _context = gpu.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuEventCreate(&mut handle, flags))? };
        Ok(Self { gpu, handle: handle as usize })
    }

    /// Marks the present end of `stream`.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: both are alive.
        unsafe { cuda!(self.gpu.driver, cuEventRecord(self.as_raw(), stream.as_raw())) }
    }

    /// Makes later work on `stream` wait for the marked point.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.precede_raw(stream.as_raw()) }
    }

    /// `stream` must be a live stream of the same GPU.
    pub(crate) unsafe fn precede_raw(&self, stream: StreamHandle) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cuda!(self.gpu.driver, cuStreamWaitEvent(stream, self.as_raw(), 0)) }
    }

    /// One that costs less, since it does not note the time.
    pub(crate) fn untimed(gpu: Gpu) -> Result<Self> {
        Self::with_flags(gpu, table::EVENT_DISABLE_TIMING)
    }

    /// Whether the marked point has been reached, or none is marked.
    pub(crate) fn is_reached(&self) -> Result<bool> {
        let _context = self.gpu.enter_relaxed()?;
        // SAFETY: the event is alive.
        match unsafe { (self.gpu.driver.cuEventQuery)(self.as_raw()) } {
            0 => Ok(true),
            table::ERROR_NOT_READY => Ok(false),
            status => Err(self.gpu.driver.error("cuEventQuery", status)),
        }
    }

    /// The time from `start` to this event. Both must have been reached.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let _context = self.gpu.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live local.
        unsafe { cuda!(self.gpu.driver, cuEventElapsedTime(&mut milliseconds, start.as_raw(), self.as_raw()))? };
        Ok(Duration::from_secs_f64(f64::from(milliseconds).max(0.0) / 1e3))
    }

    pub(crate) fn as_raw(&self) -> Handle {
        self.handle as Handle
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.gpu.clean_up(|driver| unsafe { (driver.cuEventDestroy_v2)(self.as_raw()) });
    }
}

/// Captured work that can be replayed.
#[derive(Debug)]
pub struct Graph {
    gpu: Gpu,
    executable: usize,
}

impl Graph {
    /// Captures what `queue` puts on `stream`, without running it.
    pub fn capture(stream: &Stream, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let gpu = stream.gpu;
        let _context = gpu.enter()?;
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is alive.
        unsafe { cuda!(gpu.driver, cuStreamBeginCapture_v2(stream.as_raw(), table::CAPTURE_MODE_THREAD_LOCAL))? };
        let queued = queue();
        // SAFETY: the pointers are to live locals, and an executable graph does not need its source.
        unsafe {
            let ended = cuda!(gpu.driver, cuStreamEndCapture(stream.as_raw(), &mut graph));
            let instantiate = |()| cuda!(gpu.driver, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            let outcome = queued.and(ended).and_then(instantiate);
            if !graph.is_null() {
                (gpu.driver.cuGraphDestroy)(graph);
            }
            outcome.map(|()| Self { gpu, executable: executable as usize })
        }
    }

    /// Queues one replay.
    ///
    /// # Safety
    /// The buffers and communicators that the captured work uses must live until the replay is done.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the graph and the stream are alive, and the rest is the caller's promise.
        unsafe { cuda!(self.gpu.driver, cuGraphLaunch(self.executable as Handle, stream.as_raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the driver lets running replays finish.
        self.gpu.clean_up(|driver| unsafe { (driver.cuGraphExecDestroy)(self.executable as Handle) });
    }
}
