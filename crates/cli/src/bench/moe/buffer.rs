//! Memory on either kind of device.

use anyhow::{Context, Result};
use indicatif::BinaryBytes;
use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl_moe::raw::Weights;

pub enum Buffer<'a> {
    /// Words, for their alignment.
    Host(Vec<u128>),
    Gpu(DeviceBuffer<u8>, &'a Stream),
}

impl<'a> Buffer<'a> {
    /// Zeros, on the stream's GPU if there is one.
    pub fn new(stream: Option<&'a Stream>, bytes: usize) -> Result<Self> {
        let no_room = || format!("cannot allocate {}", BinaryBytes(bytes as u64));
        Ok(match stream {
            Some(stream) => Self::Gpu(DeviceBuffer::zeroed(stream, bytes.max(1)).with_context(no_room)?, stream),
            None => Self::Host(bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(16)).ok().with_context(no_room)?),
        })
    }

    /// The address of its `nth` element of type `T`.
    pub fn at<T>(&mut self, nth: usize) -> *mut T {
        let start = match self {
            Self::Host(words) => words.as_mut_ptr().cast::<T>(),
            Self::Gpu(buffer, _) => buffer.as_ptr().cast(),
        };
        start.wrapping_add(nth)
    }

    pub fn write<T: bytemuck::Pod>(&mut self, nth: usize, values: &[T]) -> oxccl::Result<()> {
        let (start, bytes) = (nth * size_of::<T>(), bytemuck::cast_slice(values));
        match self {
            Self::Host(words) => bytemuck::cast_slice_mut(words)[start..][..bytes.len()].copy_from_slice(bytes),
            Self::Gpu(buffer, stream) => buffer.write(stream, start, bytes)?,
        }
        Ok(())
    }

    /// Its first `len` bytes.
    pub fn read(&self, len: usize) -> oxccl::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        match self {
            Self::Host(words) => bytes.copy_from_slice(&bytemuck::cast_slice(words)[..len]),
            Self::Gpu(buffer, stream) => buffer.read(stream, 0, &mut bytes)?,
        }
        Ok(bytes)
    }

    /// As the weights of experts whose down weights take `bytes` together, and come last.
    pub fn as_weights(&mut self, bytes: usize) -> Weights {
        Weights { gate_up: self.at(0), down: self.at(2 * bytes) }
    }
}
