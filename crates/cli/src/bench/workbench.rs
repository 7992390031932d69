//! One rank's memory and clock. This is all that differs between the host and a GPU.

use std::ops::DerefMut;
use std::ptr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::BinaryBytes;
use oxccl::gpu::{DeviceBuffer, Gpu, Stream};
use oxccl::raw::StreamHandle;
use oxccl::{Communicator, Device, HostBuffer};
use oxccl_gpu::{Event, Graph};

use super::slot::{ALIGNMENT, Slot};
use super::work::Work;

/// Data is written and checked on the host. On a GPU the calls work on a copy of it.
pub struct Workbench {
    host: Box<dyn DerefMut<Target = [u8]>>,
    gpu: Option<OnGpu>,
}

struct OnGpu {
    buffer: DeviceBuffer<u8>,
    stream: Stream,
    start: Event,
    end: Event,
}

impl OnGpu {
    fn new(gpu: Gpu, bytes: usize, for_window: bool) -> oxccl::Result<Self> {
        let (stream, start, end) = (Stream::new(gpu)?, Event::new(gpu)?, Event::new(gpu)?);
        let allocate = if for_window { DeviceBuffer::shareable } else { DeviceBuffer::zeroed };
        Ok(Self { buffer: allocate(&stream, bytes)?, stream, start, end })
    }
}

impl Workbench {
    pub fn new(device: Device, bytes: usize, for_window: bool) -> Result<Self> {
        let no_room = |place| format!("cannot allocate {} {place} (lower --maxbytes)", BinaryBytes(bytes as u64));
        let gpu = match device {
            Device::Gpu(gpu) => Some(OnGpu::new(gpu, bytes, for_window).with_context(|| no_room("on the GPU"))?),
            _ => None,
        };
        if for_window && gpu.is_none() {
            return Ok(Self {
                host: Box::new(HostBuffer::zeroed(bytes).with_context(|| no_room("on the host"))?),
                gpu,
            });
        }
        let mut host = Vec::new();
        host.try_reserve_exact(bytes + ALIGNMENT).with_context(|| no_room("on the host"))?;
        host.resize(bytes + ALIGNMENT, 0);
        Ok(Self { host: Box::new(host), gpu })
    }

    /// The start and length of the memory that the calls work on.
    pub fn memory(&mut self) -> (*mut u8, usize) {
        let host = aligned(&mut self.host);
        self.gpu.as_ref().map_or((host.as_mut_ptr(), host.len()), |gpu| (gpu.buffer.as_ptr(), gpu.buffer.len()))
    }

    /// Lets `write` set the first `bytes`.
    pub fn write(&mut self, bytes: usize, write: impl FnOnce(&mut [u8])) -> oxccl::Result<()> {
        let host = &mut aligned(&mut self.host)[..bytes];
        write(host);
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.buffer.write(&gpu.stream, 0, host))
    }

    pub fn read(&mut self, bytes: usize) -> oxccl::Result<&[u8]> {
        let host = &mut aligned(&mut self.host)[..bytes];
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.buffer.read(&gpu.stream, 0, host))?;
        Ok(host)
    }

    /// Calls on the first `count` slots. They are valid until the next `read` or `write`.
    pub fn calls(&mut self, count: usize, slot: &Slot<'_>) -> Vec<Work> {
        let (start, bytes) = self.memory();
        assert!(count * slot.bytes <= bytes);
        (0..count).map(|nth| slot.work(start.wrapping_add(nth * slot.bytes), self.stream())).collect()
    }

    pub fn stream(&self) -> StreamHandle {
        self.gpu.as_ref().map_or(ptr::null_mut(), |gpu| gpu.stream.as_raw())
    }

    /// The graph of what `queue` submits, or `None` on the host.
    pub fn capture(&self, queue: impl FnOnce() -> oxccl::Result<()>) -> oxccl::Result<Option<Graph>> {
        self.gpu.as_ref().map(|gpu| Graph::capture(&gpu.stream, queue)).transpose()
    }

    /// How long it takes until the work of `submit` is done. On a GPU, `submit` gets the stream.
    pub fn time(
        &self,
        comm: &Communicator,
        submit: impl FnOnce(Option<&Stream>) -> oxccl::Result<()>,
    ) -> oxccl::Result<Duration> {
        let Some(OnGpu { stream, start, end, .. }) = &self.gpu else {
            let start = Instant::now();
            return submit(None).map(|()| start.elapsed());
        };
        start.record(stream)?;
        submit(Some(stream))?;
        end.record(stream)?;
        comm.synchronize(stream)?;
        end.since(start)
    }
}

fn aligned(bytes: &mut [u8]) -> &mut [u8] {
    let padding = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    &mut bytes[padding..]
}
