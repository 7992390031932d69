//! Runs one rank's calls in the order in which they were made, whatever streams they are on.

use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;

use oxccl_core::{Result, StreamHandle};
use oxccl_watch::Lookout;

use crate::driver::cuda;
use crate::driver::table::{Address, MemOp};
use crate::gate::LEGACY_STREAM;
use crate::kernels::Kernels;
use crate::layout::State;
use crate::{Event, Gpu};

/// What becomes of work that is put on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// It runs, on the stream with this id.
    Eager(u64),
    /// It is recorded, in the capture with this id.
    Capture(u64),
}

impl Queue {
    /// # Safety
    /// `stream` is a live stream.
    #[inline]
    pub unsafe fn of(gpu: Gpu, stream: StreamHandle) -> Result<Self> {
        // Handles 0 and 1 both mean it, and it cannot be captured.
        if stream.addr() <= 1 {
            return Ok(Self::Eager(LEGACY_STREAM));
        }
        let _context = gpu.enter()?;
        let (mut status, mut id) = (0, 0);
        // SAFETY: the caller's promise, and the pointers are to live locals or null where that is allowed.
        unsafe {
            let (graph, nodes, count) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
            cuda!(gpu.driver, cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, graph, nodes, count))?;
            if status != 0 {
                return Ok(Self::Capture(id));
            }
            cuda!(gpu.driver, cuStreamGetId(stream, &mut id))?;
        }
        Ok(Self::Eager(id))
    }
}

/// Each eager call's kernel leaves a ticket when it ends, so a call on another stream can wait for that, and calls that
/// stay on one stream pay nothing. Within a capture an event does the same, and becomes an edge of the graph.
#[derive(Debug)]
pub struct Order {
    gpu: Gpu,
    kernels: &'static Kernels,
    ticket_address: Address,
    /// The stream of the last eager call, and its ticket.
    last_stream: Option<u64>,
    last_ticket: u32,
    last_capture: Option<u64>,
    last_captured_call: Event,
    lookout: Arc<Lookout>,
    /// The end of the last eager call, where [`Self::may_hold_a_wait`] is asked.
    last_eager_call: Option<Event>,
    /// The ticket of the last put that was behind no wait.
    free_ticket: Option<u32>,
}

impl Order {
    pub fn new(
        kernels: &'static Kernels,
        state: Address,
        last_ticket: u32,
        lookout: Arc<Lookout>,
        follows_waits: bool,
    ) -> Result<Self> {
        let (gpu, ticket_address) = (kernels.gpu, state + offset_of!(State, ticket) as u64);
        let last_captured_call = Event::new(gpu)?;
        let last_eager_call = follows_waits.then(|| Event::untimed(gpu)).transpose()?;
        let (last_stream, last_capture, free_ticket) = (None, None, None);
        Ok(Self {
            gpu,
            kernels,
            ticket_address,
            last_stream,
            last_ticket,
            last_capture,
            last_captured_call,
            lookout,
            last_eager_call,
            free_ticket,
        })
    }

    /// Whether a call that is queued now may be behind one that has yet to hear from a peer.
    pub fn may_hold_a_wait(&self, queue: Queue) -> Result<bool> {
        match (&self.last_eager_call, queue) {
            (Some(last), Queue::Eager(_)) if !self.has_captured() => {
                Ok(self.free_ticket != Some(self.last_ticket) && !last.is_reached()?)
            }
            _ => Ok(true),
        }
    }

    /// Notes that the last call waits for no peer, and is behind none that does.
    pub fn note_free_call(&mut self) {
        self.free_ticket = Some(self.last_ticket);
    }

    /// Whether graphs may run calls that the host does not know of.
    pub fn has_captured(&self) -> bool {
        self.last_capture.is_some()
    }

    /// Where the last eager call leaves its ticket, and that ticket.
    pub fn last_ticket(&self) -> (Address, u32) {
        (self.ticket_address, self.last_ticket)
    }

    /// The ticket for the next call on `queue`.
    #[inline]
    pub fn next_ticket(&self, queue: Queue) -> u32 {
        match queue {
            Queue::Eager(_) => self.last_ticket.wrapping_add(1).max(1),
            Queue::Capture(_) => 0,
        }
    }

    /// Makes `stream` wait for the call before.
    ///
    /// # Safety
    /// The context is current, and `stream` is a live stream whose queue is `queue`.
    #[inline]
    pub unsafe fn before_call(&self, queue: Queue, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise; the ticket and the event live as long as the communicator.
        unsafe {
            match (queue, self.last_stream) {
                (Queue::Eager(id), Some(last)) if id != last => {
                    self.kernels.operate(stream, &mut [MemOp::wait(self.ticket_address, self.last_ticket)])
                }
                (Queue::Capture(id), _) if Some(id) == self.last_capture => self.last_captured_call.precede_raw(stream),
                _ => Ok(()),
            }
        }
    }

    /// As [`Self::after_call`], for a call that has no kernel to leave its ticket.
    ///
    /// # Safety
    /// As for [`Self::before_call`].
    pub unsafe fn after_copies(&mut self, queue: Queue, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Queue::Eager(_) = queue {
                self.kernels.operate(stream, &mut [MemOp::write(self.ticket_address, self.next_ticket(queue))])?;
            }
            self.after_call(queue, stream)
        }
    }

    /// Notes that a call's last kernel has been queued.
    ///
    /// # Safety
    /// As for [`Self::before_call`].
    #[inline]
    pub unsafe fn after_call(&mut self, queue: Queue, stream: StreamHandle) -> Result<()> {
        match queue {
            Queue::Eager(id) => {
                (self.last_stream, self.last_ticket) = (Some(id), self.next_ticket(queue));
                // Each context has its own default stream.
                self.lookout
                    .queued(self.last_ticket, if id == LEGACY_STREAM { !(self.gpu.context as u64) } else { id });
                if let Some(event) = &self.last_eager_call {
                    // SAFETY: the caller's promise.
                    unsafe { cuda!(self.gpu.driver, cuEventRecord(event.as_raw(), stream))? };
                }
            }
            Queue::Capture(id) => {
                self.lookout.captured();
                self.last_capture = Some(id);
                // SAFETY: the caller's promise.
                unsafe { cuda!(self.gpu.driver, cuEventRecord(self.last_captured_call.as_raw(), stream))? };
            }
        }
        Ok(())
    }
}

/// The same for eager work that leaves no ticket, at the cost of an event.
#[derive(Debug)]
pub struct Succession {
    gpu: Gpu,
    last_stream: Option<u64>,
    end: Event,
}

impl Succession {
    /// One with no work yet.
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { gpu, last_stream: None, end: Event::untimed(gpu)? })
    }

    /// Has what `work` queues on `stream` follow the work before.
    ///
    /// # Safety
    /// `stream` is a live stream of the GPU.
    pub unsafe fn queue_raw(&mut self, stream: StreamHandle, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the caller's promise, and the event is alive.
        unsafe {
            let Queue::Eager(id) = Queue::of(self.gpu, stream)? else { return work() };
            if self.last_stream.replace(id).is_some_and(|last| last != id) {
                self.end.precede_raw(stream)?;
            }
            work().and(cuda!(self.gpu.driver, cuEventRecord(self.end.as_raw(), stream)))
        }
    }
}
