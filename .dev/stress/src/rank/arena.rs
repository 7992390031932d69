//! The memory of a step's calls, and what it must hold afterwards.

use std::ops::Range;

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::{Communicator, HostBuffer, Result, Window};

pub const BYTES: usize = 12 << 20;
/// Fills an output before its call.
const POISON: u8 = 0xa5;

pub struct Arena<'a> {
    /// On a GPU, a copy.
    host: HostBuffer<u8>,
    device: Option<(DeviceBuffer<u8>, &'a Stream)>,
    used: usize,
    /// Each range must be a repetition of these bytes.
    expected: Vec<(Range<usize>, Vec<u8>)>,
}

impl<'a> Arena<'a> {
    /// It can be a window.
    pub fn new(stream: Option<&'a Stream>) -> Result<Self> {
        let device = stream.map(|stream| DeviceBuffer::shareable(stream, BYTES).map(|it| (it, stream))).transpose()?;
        Ok(Self { host: HostBuffer::zeroed(BYTES)?, device, used: 0, expected: Vec::new() })
    }

    /// Makes all of it resident, so that a large call does not look like a leak.
    pub fn touch(&mut self) {
        self.host.fill(POISON);
    }

    pub fn register(&self, comm: &Communicator) -> Result<Window> {
        match &self.device {
            Some((buffer, stream)) => comm.on(stream).register_window(buffer),
            None => comm.register_window(&self.host),
        }
    }

    /// The offset of `bytes` of poison.
    pub fn take(&mut self, bytes: usize) -> usize {
        let start = self.used;
        self.used = (start + bytes).next_multiple_of(64);
        self.host[start..self.used].fill(POISON);
        start
    }

    pub fn write(&mut self, start: usize, bytes: usize, period: &[u8]) {
        for chunk in self.host[start..][..bytes].chunks_mut(period.len().max(1)) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }

    pub fn expect(&mut self, start: usize, bytes: usize, period: Vec<u8>) {
        self.expected.push((start..start + bytes, period));
    }

    pub fn pointer(&mut self, offset: usize) -> *mut u8 {
        self.device.as_ref().map_or(self.host.as_mut_ptr(), |(buffer, _)| buffer.as_ptr()).wrapping_add(offset)
    }

    /// Comes between the writes and the calls.
    pub fn upload(&mut self) -> Result<()> {
        self.device.iter_mut().try_for_each(|(buffer, stream)| buffer.write(stream, 0, &self.host[..self.used]))
    }

    /// Says what is not as expected, and starts afresh. The calls must have finished.
    pub fn verify(&mut self, spoils_result: bool) -> Result<Option<String>> {
        self.device.iter().try_for_each(|(buffer, stream)| buffer.read(stream, 0, &mut self.host[..self.used]))?;
        if let Some((range, _)) = self.expected.iter().rfind(|(range, _)| spoils_result && !range.is_empty()) {
            self.host[range.end - 1] ^= 1;
        }
        let wrong = self.expected.iter().find_map(|(range, period)| {
            let mut chunks = self.host[range.clone()].chunks(period.len().max(1));
            let chunk = chunks.position(|chunk| *chunk != period[..chunk.len()])?;
            Some(format!("bytes {range:?} are wrong from about {}", range.start + chunk * period.len()))
        });
        self.clear();
        Ok(wrong)
    }

    pub fn clear(&mut self) {
        self.used = 0;
        self.expected.clear();
    }
}
