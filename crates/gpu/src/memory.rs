//! The kinds of memory that kernels can reach. Making any of them needs the context to be current.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use oxccl_core::{Result, ensure};
use oxccl_node::SharedMemory;

use crate::Gpu;
use crate::driver::cuda;
use crate::driver::table::{self, Access, Address, AllocationProperties, Location};

/// Device memory.
#[derive(Debug)]
pub struct Allocation {
    pub(crate) gpu: Gpu,
    /// The first byte.
    pub address: Address,
}

impl Allocation {
    /// At least `bytes`, in whole words, that only this process uses.
    pub(crate) fn private(gpu: Gpu, bytes: usize) -> Result<Self> {
        let (_context, mut address) = (gpu.enter_relaxed()?, 0);
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuMemAlloc_v2(&mut address, bytes.max(1).next_multiple_of(4)))? };
        Ok(Self { gpu, address })
    }

    /// At least `bytes` that can be a window.
    pub fn shareable(_gpu: Gpu, _bytes: usize) -> Result<Self> {
        todo!()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the driver first waits for the work that may use it.
        self.gpu.clean_up(|driver| unsafe { (driver.cuMemFree_v2)(self.address) });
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
        // SAFETY: `new` registered this range.
        self.gpu.clean_up(|driver| unsafe { (driver.cuMemHostUnregister)(self.memory.as_ptr().cast()) });
    }
}

/// One allocation of every rank, side by side in this GPU's address space. Each lives until its last mapping goes, so
/// a rank that ends takes nothing from under its peers' kernels.
#[derive(Debug)]
pub struct PeerRange {
    gpu: Gpu,
    pub address: Address,
    stride: usize,
    size: usize,
    mapped: Vec<Address>,
}

impl PeerRange {
    /// Reserves addresses for `size` allocations of `stride` bytes.
    pub fn reserve(gpu: Gpu, size: usize, stride: usize) -> Result<Self> {
        let (mut granularity, mut address) = (0, 0);
        // SAFETY: the pointers are to live values.
        unsafe { cuda!(gpu.driver, cuMemGetAllocationGranularity(&mut granularity, &properties(gpu), 0))? };
        ensure!(stride.is_multiple_of(granularity), Device, "the GPU maps memory in units of {granularity} bytes");
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuMemAddressReserve(&mut address, size * stride, 0, 0, 0))? };
        Ok(Self { gpu, address, stride, size, mapped: Vec::new() })
    }

    /// Allocates this rank's part, and returns the file through which peers map it.
    pub fn create(&mut self, rank: usize) -> Result<OwnedFd> {
        let (driver, mut handle, mut file) = (self.gpu.driver, 0, -1);
        // SAFETY: the pointers are to live values. A successful export leaves a new descriptor in `file`.
        unsafe {
            cuda!(driver, cuMemCreate(&mut handle, self.stride, &properties(self.gpu), 0))?;
            let kind = table::HANDLE_TYPE_POSIX_FD;
            let exported = cuda!(driver, cuMemExportToShareableHandle((&raw mut file).cast(), handle, kind, 0));
            let file = exported.map(|()| OwnedFd::from_raw_fd(file));
            self.map_and_release(rank, handle).and(file)
        }
    }

    /// Maps a peer's part.
    pub fn import(&mut self, rank: usize, file: &OwnedFd) -> Result<()> {
        let (mut handle, file) = (0, file.as_raw_fd() as usize as *mut _);
        // SAFETY: the pointer is to a live local, and the driver takes a descriptor in a pointer's place.
        unsafe {
            cuda!(self.gpu.driver, cuMemImportFromShareableHandle(&mut handle, file, table::HANDLE_TYPE_POSIX_FD))?;
            self.map_and_release(rank, handle)
        }
    }

    /// # Safety
    /// `handle` is an allocation of `stride` bytes that the caller gives up.
    unsafe fn map_and_release(&mut self, rank: usize, handle: u64) -> Result<()> {
        assert!(rank < self.size);
        let (driver, at) = (self.gpu.driver, self.address + (rank * self.stride) as u64);
        let access = Access { location: properties(self.gpu).location, flags: table::ACCESS_READ_WRITE };
        // SAFETY: the addresses are within our reservation, and a mapping keeps its allocation alive.
        unsafe {
            let mapped = cuda!(driver, cuMemMap(at, self.stride, 0, handle, 0));
            (driver.cuMemRelease)(handle);
            mapped?;
            self.mapped.push(at);
            cuda!(driver, cuMemSetAccess(at, self.stride, &access, 1))
        }
    }
}

impl Drop for PeerRange {
    fn drop(&mut self) {
        // SAFETY: these are our mappings and our reservation, and the owner has waited for the kernels that use them.
        self.gpu.clean_up(|driver| unsafe {
            for &at in &self.mapped {
                (driver.cuMemUnmap)(at, self.stride);
            }
            (driver.cuMemAddressFree)(self.address, self.size * self.stride)
        });
    }
}

fn properties(gpu: Gpu) -> AllocationProperties {
    AllocationProperties {
        kind: table::ALLOCATION_PINNED,
        handle_types: table::HANDLE_TYPE_POSIX_FD,
        location: Location { kind: table::LOCATION_DEVICE, id: gpu.ordinal },
        reserved: [0; 2],
    }
}
