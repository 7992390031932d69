//! Registering windows and buffers.

use std::any::Any;
use std::ops::Range;

use oxccl_core::{Element, Exchange, MAX_WINDOWS, Mapping, Place, Region, Result, Window, ensure, error, log};
use oxccl_gpu::DeviceBuffer;
use oxccl_gpu::device_api::Record;

use crate::meeting::Forum;
use crate::{Communicator, Device, HostBuffer, OnStream};

/// Keeps a buffer registered with the network. See [`Communicator::register_buffer`].
#[derive(Clone, Debug)]
pub struct Registration {
    _held: Option<oxccl_cluster::Registration>,
}

impl Communicator {
    /// Makes `buffer` this rank's part of a symmetric window. Every rank calls it, each with a buffer of any length.
    ///
    /// Large collectives then read and write the ranks' buffers directly, wherever in such windows they lie.
    pub fn register_window<T: Element>(&self, buffer: &HostBuffer<T>) -> Result<Window> {
        self.register(buffer.as_ptr().addr(), size_of_val(&**buffer), true, Box::new(()))
    }

    /// As [`Self::register_window`], for [`Memory`](crate::raw::Memory) or, on a GPU, any memory that the driver's
    /// virtual memory calls made shareable as a file. Collectives ignore a window that is not `symmetric`.
    ///
    /// # Safety
    /// The memory is not freed while it is registered.
    pub unsafe fn register_raw_window(&self, start: *mut u8, bytes: usize, symmetric: bool) -> Result<Window> {
        self.register(start.addr(), bytes, symmetric, Box::new(()))
    }

    /// Ends this rank's use of a window. It waits for nothing: if calls are still queued, the memory stays mapped until
    /// a flush, registration or deregistration that comes after them. Replays that use it must have finished. Only a
    /// GPU rank with links to other hosts or to CPU ranks does wait for its queued calls. One with GIN waits until what
    /// its kernels have put has been sent.
    pub fn deregister_window(&self, window: Window) -> Result<()> {
        self.check()?;
        let mut engine = self.engine()?;
        engine.windows.buffer(window)?;
        if let Some((gpu, _)) = engine.on_gpu() {
            self.gin.remove_window(gpu.window_record(window.slot()).1.id)?;
        }
        engine.retire_window(window)
    }

    /// The addresses of this rank's part of a window.
    pub fn window_buffer(&self, window: Window) -> Result<Range<usize>> {
        self.check()?;
        self.engine()?.windows.buffer(window)
    }

    /// Whether ranks can reach each other's windows. If not, puts are refused and collectives ignore windows.
    pub fn reaches_peers(&self) -> Result<bool> {
        self.check()?;
        Ok(self.peers.get().is_none() || self.engine()?.reaches_peers())
    }

    /// Lets the network send from and receive into this memory with no copy, for as long as the result lives. Where it
    /// cannot, calls stage the memory as they do any other.
    ///
    /// # Safety
    /// The memory is not freed until the result has been dropped, and the calls that use it are done.
    pub unsafe fn register_buffer(&self, start: *const u8, bytes: usize) -> Result<Registration> {
        self.check()?;
        let range = start.addr()..start.addr().saturating_add(bytes);
        ensure!(!start.is_null() || bytes == 0, InvalidArgument, "buff is null");
        ensure!(range.len() == bytes, InvalidArgument, "buff {start:p} is not the address of {bytes} bytes");
        let Some(cluster) = self.cluster().filter(|_| bytes > 0) else { return Ok(Registration { _held: None }) };
        let region = match self.device() {
            Device::Cpu => Ok(Region::host(range)),
            Device::Gpu(gpu) => gpu.region(range).inspect_err(|refusal| log!(Reg, "{self:?}: {refusal}")),
        };
        // SAFETY: the caller's promise.
        Ok(Registration { _held: region.ok().and_then(|region| unsafe { cluster.register(&region) }) })
    }

    /// The checks of a registration that need no other rank. Returns the buffer's addresses.
    #[doc(hidden)]
    pub fn check_window(&self, start: usize, bytes: usize) -> Result<Range<usize>> {
        self.check()?;
        ensure!(start != 0, InvalidArgument, "register_window: buff is null");
        let fits = bytes > 0 && bytes >> Place::OFFSET_BITS == 0 && start.checked_add(bytes).is_some();
        ensure!(fits, InvalidArgument, "register_window: size {bytes} is out of range");
        let buffer = start..start + bytes;
        self.engine()?.check_window(&buffer).map(|()| buffer)
    }

    /// As [`Self::register_raw_window`], at a record that was reserved for kernels to know it by.
    ///
    /// # Safety
    /// As there.
    #[doc(hidden)]
    pub unsafe fn register_recorded_window(
        &self,
        (start, bytes): (usize, usize),
        symmetric: bool,
        record: Option<Record>,
    ) -> Result<Window> {
        let buffer = self.check_window(start, bytes)?;
        self.meet("register_window", &self.config, |forum, _| {
            self.register_in(forum, buffer, symmetric, (record, Box::new(())))
        })?
    }

    fn register(&self, start: usize, bytes: usize, symmetric: bool, keep: Box<dyn Any + Send>) -> Result<Window> {
        let buffer = self.check_window(start, bytes)?;
        self.meet("register_window", &self.config, |forum, _| self.register_in(forum, buffer, symmetric, (None, keep)))?
    }

    /// `keep` lives as long as the window. The inner error is the same on every rank, and leaves the communicator
    /// usable.
    pub(crate) fn register_in(
        &self,
        forum: &mut Forum,
        buffer: Range<usize>,
        symmetric: bool,
        (record, keep): (Option<Record>, Box<dyn Any + Send>),
    ) -> Result<Result<Window>> {
        let mut engine = self.engine()?;
        engine.release_retired_windows()?;
        let offers = forum.all_gather(&(engine.windows.slots(), symmetric, buffer.len()))?;
        if let Some(rank) = offers.iter().position(|offer| offer.1 != offers[0].1) {
            let [ours, theirs] = [0, rank].map(|rank| if offers[rank].1 { "symmetric" } else { "default" });
            return Ok(Err(error!(
                InvalidArgument,
                "ranks disagree: rank 0 called register_window with {ours} flags, but rank {rank} with {theirs} flags"
            )));
        }
        let is_free = |slot: &usize| offers.iter().all(|offer| offer.0.binary_search(slot).is_err());
        let Some(slot) = (0..MAX_WINDOWS).find(is_free) else {
            return Ok(Err(error!(InvalidUsage, "the communicator has {MAX_WINDOWS} windows, and can have no more")));
        };
        let Mapping { views, owner } = engine.map_window(forum, &buffer, (slot, record))?;
        if let Some((gpu, _)) = engine.on_gpu() {
            let sizes = offers.iter().map(|offer| offer.2).collect();
            self.gin.add_window(gpu.window_record(slot).1.id, buffer.start, sizes);
        }
        log!(Reg, "{self:?}: window {slot} is {} bytes at {:#x}, symmetric: {symmetric}", buffer.len(), buffer.start);
        let mapping = Mapping { views, owner: Box::new((owner, keep)) };
        Ok(Ok(engine.windows.insert(slot, buffer, symmetric, mapping)))
    }
}

impl OnStream<'_> {
    /// As [`Communicator::register_window`], for a buffer from [`DeviceBuffer::shareable`]. It is not queued.
    ///
    /// All ranks of a large collective must then pass memory in such windows, or none.
    pub fn register_window<T: Element>(&self, buffer: &DeviceBuffer<T>) -> Result<Window> {
        let bytes = buffer.len() * size_of::<T>();
        self.comm.register(buffer.as_ptr().addr(), bytes, true, Box::new(buffer.allocation().clone()))
    }
}
