//! The kinds of memory that kernels can reach.

use std::sync::Arc;

use oxccl_core::Result;
use oxccl_node::SharedMemory;

use crate::Gpu;
use crate::driver::hip::{self, hip};
use crate::driver::table::{self, Address};
use crate::driver::{Vendor, cuda};
use crate::held_stream::free;
use crate::shareable::AddressRange;

/// Device memory.
#[derive(Debug)]
pub struct Allocation {
    pub(crate) gpu: Gpu,
    /// The first byte.
    pub address: Address,
    shareable: Option<AddressRange>,
}

impl Allocation {
    /// At least `bytes`, in whole words, that only this process uses.
    pub fn private(gpu: Gpu, bytes: usize) -> Result<Self> {
        let (_context, mut address) = (gpu.enter_relaxed()?, 0);
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuMemAlloc_v2(&mut address, bytes.max(1).next_multiple_of(4)))? };
        Ok(Self { gpu, address, shareable: None })
    }

    /// `bytes` on one of AMD's GPUs that no cache holds. The context must be current.
    pub(crate) fn uncached(gpu: Gpu, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { hip!(hipExtMallocWithFlags(&mut address, bytes, hip::table::MALLOC_UNCACHED)) }
            .map_err(hip::failure)?;
        Ok(Self { gpu, address, shareable: None })
    }

    /// At least `bytes` that can be a window, if the GPU can have windows.
    pub fn shareable(gpu: Gpu, bytes: usize) -> Result<Self> {
        if gpu.vendor() == Vendor::Amd && gpu.attribute(table::ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED)? == 0 {
            return Self::private(gpu, bytes);
        }
        let _context = gpu.enter_relaxed()?;
        let bytes = bytes.max(1).next_multiple_of(gpu.granularity()?);
        let mut range = AddressRange::reserve(gpu, bytes)?;
        range.create(0, bytes)?;
        range.open_to_other_gpus();
        Ok(Self { gpu, address: range.address, shareable: Some(range) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (address, range) = (self.address, self.shareable.take());
        // SAFETY: the memory is ours. A free first waits for the work that may use it, but an unmapping does not.
        free(self.gpu, move |driver| unsafe {
            if range.is_some() {
                (driver.cuCtxSynchronize)()
            } else {
                (driver.cuMemFree_v2)(address)
            };
            drop(range);
        });
    }
}

/// Host memory of this process that a GPU's kernels can reach.
#[derive(Debug)]
pub struct Pinned(Registered);

impl Pinned {
    /// `bytes` zeros. They must outlive the kernels that use them.
    pub fn new(gpu: Gpu, bytes: usize) -> Result<Self> {
        let _context = gpu.enter_relaxed()?;
        Registered::new(gpu, Arc::new(SharedMemory::private(bytes)?)).map(Self)
    }

    /// The first byte, for kernels.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// The first byte, for the host.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.memory.as_ptr()
    }
}

/// Shared host memory that this GPU's kernels can reach.
#[derive(Debug)]
pub struct Registered {
    gpu: Gpu,
    memory: Arc<SharedMemory>,
    pub address: Address,
}

impl Registered {
    /// The context must be current.
    pub fn new(gpu: Gpu, memory: Arc<SharedMemory>) -> Result<Self> {
        let (start, flags) = (memory.as_ptr().cast(), table::HOST_REGISTER_PORTABLE_AND_MAPPED);
        // SAFETY: the range is a mapping that `self` keeps until it has unregistered it.
        unsafe { cuda!(gpu.driver, cuMemHostRegister_v2(start, memory.bytes(), flags))? };
        let mut registered = Self { gpu, memory, address: 0 };
        // SAFETY: the range is registered, and the pointer is to a live field.
        unsafe { cuda!(gpu.driver, cuMemHostGetDevicePointer_v2(&mut registered.address, start, 0))? };
        Ok(registered)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let memory = self.memory.clone();
        // SAFETY: `new` registered this range.
        free(self.gpu, move |driver| _ = unsafe { (driver.cuMemHostUnregister)(memory.as_ptr().cast()) });
    }
}
