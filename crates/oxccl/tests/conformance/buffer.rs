//! Memory that notices writes outside itself.

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::{Communicator, HostBuffer, Window};

/// Fills outputs before a call, and the bytes on both sides of every buffer.
pub const POISON: u8 = 0xa5;
const GUARD: usize = 256;

/// The unit of shareable device memory.
const SHAREABLE_UNIT: usize = 2 << 20;

/// Whether a GPU's buffers end where their allocations do. A guard would hide a stray read from compute-sanitizer.
pub fn is_unguarded() -> bool {
    std::env::var_os("CONFORMANCE_UNGUARDED").is_some()
}

/// Bytes between two guards, on the host or on a GPU.
pub struct Buffer<'a> {
    storage: Storage<'a>,
    start: usize,
    pub len: usize,
}

enum Storage<'a> {
    Host(Vec<u8>),
    ShareableHost(HostBuffer<u8>),
    Device(DeviceBuffer<u8>, &'a Stream),
}

impl<'a> Buffer<'a> {
    /// Holds `bytes`, `offset` bytes past an aligned address.
    pub fn new(stream: Option<&'a Stream>, bytes: &[u8], offset: usize) -> Self {
        let len = bytes.len() + offset + 3 * GUARD;
        match stream {
            Some(stream) if is_unguarded() => {
                Self::ending(DeviceBuffer::zeroed(stream, bytes.len() + offset).unwrap(), stream, bytes)
            }
            Some(stream) => {
                Self::filled(Storage::Device(DeviceBuffer::zeroed(stream, len).unwrap(), stream), bytes, offset)
            }
            None => {
                let host = vec![0u8; len];
                let offset = offset + host.as_ptr().align_offset(GUARD);
                Self::filled(Storage::Host(host), bytes, offset)
            }
        }
    }

    /// The same in memory that can be a window.
    pub fn shareable(stream: Option<&'a Stream>, bytes: &[u8], offset: usize) -> Self {
        let len = bytes.len() + offset + 2 * GUARD;
        let storage = match stream {
            Some(stream) if is_unguarded() => {
                let memory = DeviceBuffer::shareable(stream, len.next_multiple_of(SHAREABLE_UNIT)).unwrap();
                return Self::ending(memory, stream, bytes);
            }
            Some(stream) => Storage::Device(DeviceBuffer::shareable(stream, len).unwrap(), stream),
            None => Storage::ShareableHost(HostBuffer::zeroed(len).unwrap()),
        };
        Self::filled(storage, bytes, offset)
    }

    fn filled(storage: Storage<'a>, bytes: &[u8], offset: usize) -> Self {
        let mut buffer = Self { storage, start: GUARD + offset, len: bytes.len() };
        buffer.write(bytes);
        buffer
    }

    fn ending(memory: DeviceBuffer<u8>, stream: &'a Stream, bytes: &[u8]) -> Self {
        let start = memory.len() - bytes.len();
        let mut buffer = Self { storage: Storage::Device(memory, stream), start, len: bytes.len() };
        buffer.write(bytes);
        buffer
    }

    /// Replaces the contents and the guards.
    pub fn write(&mut self, bytes: &[u8]) {
        let fill = |whole: &mut [u8]| {
            whole[..self.start].fill(POISON);
            whole[self.start..][..self.len].copy_from_slice(bytes);
            whole[self.start + self.len..].fill(POISON);
        };
        match &mut self.storage {
            Storage::Host(host) => fill(host),
            Storage::ShareableHost(host) => fill(host),
            Storage::Device(device, stream) => {
                let mut whole = vec![0; device.len()];
                fill(&mut whole);
                device.write(stream, 0, &whole).unwrap();
            }
        }
    }

    /// Makes it a symmetric window, guards included. Also returns the offset of its contents in that.
    pub fn register(&self, comm: &Communicator) -> (Window, usize) {
        let window = match &self.storage {
            Storage::Host(_) => panic!("the buffer is not shareable"),
            Storage::ShareableHost(host) => comm.register_window(host),
            Storage::Device(device, stream) => comm.on(stream).register_window(device),
        };
        (window.unwrap(), self.start)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        let base = match &self.storage {
            Storage::Host(host) => host.as_ptr().cast_mut(),
            Storage::ShareableHost(host) => host.as_ptr().cast_mut(),
            Storage::Device(device, _) => device.as_ptr(),
        };
        base.wrapping_add(self.start)
    }

    /// The contents, after checking the guards.
    pub fn read(&self) -> Vec<u8> {
        let contents = |whole: &[u8]| {
            let (before, rest) = whole.split_at(self.start);
            let (contents, after) = rest.split_at(self.len);
            assert!(before.iter().chain(after).all(|&byte| byte == POISON), "a write went outside the buffer");
            contents.to_vec()
        };
        match &self.storage {
            Storage::Host(host) => contents(host),
            Storage::ShareableHost(host) => contents(host),
            Storage::Device(device, stream) => contents(&device.to_vec(stream).unwrap()),
        }
    }
}
