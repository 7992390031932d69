//! Typed device memory for the safe API.

use std::marker::PhantomData;
use std::sync::Arc;

use oxccl_core::{Element, Result, ensure};

use crate::held_stream::await_stream;
use crate::memory::Allocation;
use crate::{Gpu, Stream};

/// Elements in a GPU's memory. Dropping it waits for all work on that GPU.
///
/// A failed call holds its stream until its communicator is aborted, revoked or dropped. Meanwhile a buffer's drop does
/// not wait, and its memory is freed afterwards. A method that waits for a stream of that GPU returns the failure if
/// the stream stays busy for a second.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// `len` zeros on the stream's GPU. It waits for the stream.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        Self::cleared(Allocation::private(stream.gpu, T::TYPE.bytes_of(len)?)?, stream, len)
    }

    /// As [`Self::zeroed`], in memory that can be a window. That comes in units of 2 MiB.
    pub fn shareable(stream: &Stream, len: usize) -> Result<Self> {
        Self::cleared(Allocation::shareable(stream.gpu, T::TYPE.bytes_of(len)?)?, stream, len)
    }

    fn cleared(allocation: Allocation, stream: &Stream, len: usize) -> Result<Self> {
        await_stream(stream)?;
        // SAFETY: the allocation has that many bytes, rounded up to a word.
        unsafe { stream.fill(allocation.address, len * size_of::<T>(), 0)? };
        Ok(Self { allocation: Arc::new(allocation), len, element: PhantomData })
    }

    #[doc(hidden)]
    pub fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    /// A copy of `values` on the stream's GPU. It waits for the stream.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(stream, values.len())?;
        buffer.write(stream, 0, values)?;
        Ok(buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU that holds it.
    pub fn gpu(&self) -> Gpu {
        self.allocation.gpu
    }

    /// Its address on the device, which the host must not dereference.
    pub fn as_ptr(&self) -> *mut T {
        self.allocation.address as *mut T
    }

    /// Overwrites elements from index `start`, after the work on `stream`, and waits until that is done.
    pub fn write(&mut self, stream: &Stream, start: usize, values: &[T]) -> Result<()> {
        let to = self.address_of(start, values.len())?;
        await_stream(stream)?;
        // SAFETY: both ranges have that many bytes, and stay borrowed until the copy is done.
        unsafe { stream.gpu.copy(to, values.as_ptr() as u64, size_of_val(values), stream.as_raw())? };
        stream.synchronize()
    }

    /// Reads elements from index `start`, after the work on `stream`, and waits until that is done.
    pub fn read(&self, stream: &Stream, start: usize, values: &mut [T]) -> Result<()> {
        let from = self.address_of(start, values.len())?;
        await_stream(stream)?;
        // SAFETY: both ranges have that many bytes and stay borrowed until the copy is done. Any bits are an element.
        unsafe { stream.gpu.copy(values.as_mut_ptr() as u64, from, size_of_val(values), stream.as_raw())? };
        stream.synchronize()
    }

    /// All elements, after the work on `stream`.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len);
        self.read(stream, 0, &mut values)?;
        Ok(values)
    }

    /// Queues a copy of the first `len` elements of `source` over those of this buffer.
    pub fn copy_from(&mut self, stream: &Stream, source: &Self, len: usize) -> Result<()> {
        let (to, from) = (self.address_of(0, len)?, source.address_of(0, len)?);
        // SAFETY: both ranges have that many bytes, and neither buffer is freed before the copy is done.
        unsafe { stream.gpu.copy(to, from, len * size_of::<T>(), stream.as_raw()) }
    }

    fn address_of(&self, start: usize, len: usize) -> Result<u64> {
        let fits = start <= self.len && len <= self.len - start;
        ensure!(fits, InvalidArgument, "{len} elements from index {start} do not fit a buffer of {}", self.len);
        Ok(self.allocation.address + (start * size_of::<T>()) as u64)
    }
}
