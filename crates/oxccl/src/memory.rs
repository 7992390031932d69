//! Memory that can be part of a window.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::Arc;

use oxccl_core::{Element, Result, error};
use oxccl_gpu::Allocation;
use oxccl_node::HostAllocation;

use crate::Device;

/// Elements in host memory that can be a window. Collectives on such windows stage nothing.
#[derive(Debug)]
pub struct HostBuffer<T> {
    allocation: Arc<HostAllocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> HostBuffer<T> {
    /// `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self { allocation: HostAllocation::new(T::TYPE.bytes_of(len)?)?, len, element: PhantomData })
    }
}

impl<T: Element> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the pages hold `len` elements, any bits are valid, and peers write them only by an unsafe put.
        unsafe { slice::from_raw_parts(self.allocation.as_ptr().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. Peers read them only during a collective that borrows them.
        unsafe { slice::from_raw_parts_mut(self.allocation.as_ptr().cast(), self.len) }
    }
}

/// Untyped memory on either kind of device that can be a window. Its contents start undefined. Dropping GPU memory
/// waits as dropping a [`DeviceBuffer`](crate::gpu::DeviceBuffer) does.
#[derive(Debug)]
pub struct Memory(Kind);

#[derive(Debug)]
enum Kind {
    Host(Arc<HostAllocation>),
    Gpu(Allocation),
}

impl Memory {
    /// At least `bytes`, on a 4096-byte boundary.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        isize::try_from(bytes).map_err(|_| error!(InvalidArgument, "size {bytes} is more than any memory holds"))?;
        Ok(Self(match device {
            Device::Cpu => Kind::Host(HostAllocation::new(bytes)?),
            Device::Gpu(gpu) => Kind::Gpu(Allocation::shareable(gpu, bytes)?),
        }))
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        match &self.0 {
            Kind::Host(allocation) => allocation.as_ptr(),
            Kind::Gpu(allocation) => allocation.address as *mut u8,
        }
    }
}
