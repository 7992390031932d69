//! Device memory that other processes can map. All of it needs the context to be current.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use oxccl_core::{Exchange, Result, ensure};

use crate::Gpu;
use crate::driver::cuda;
use crate::driver::table::{self, Access, Address, AllocationProperties, Location};

/// A hold on one physical allocation. That lives until its last hold and its last mapping have gone, so a rank that
/// ends takes nothing from under its peers' kernels.
#[derive(Debug)]
pub struct Physical {
    gpu: Gpu,
    handle: u64,
}

impl Physical {
    /// The allocation that is mapped at `address`.
    pub fn at(gpu: Gpu, address: Address) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the driver only looks the address up, and the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuMemRetainAllocationHandle(&mut handle, address as *mut _))? };
        Ok(Self { gpu, handle })
    }

    /// The file through which others map it.
    pub fn export(&self) -> Result<OwnedFd> {
        let (mut file, kind) = (-1, table::HANDLE_TYPE_POSIX_FD);
        // SAFETY: the pointer is to a live local, in which a successful export leaves a new descriptor.
        unsafe {
            cuda!(self.gpu.driver, cuMemExportToShareableHandle((&raw mut file).cast(), self.handle, kind, 0))?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    /// # Safety
    /// `handle` is a hold that nothing else releases.
    pub unsafe fn from_handle(gpu: Gpu, handle: u64) -> Self {
        Self { gpu, handle }
    }

    pub fn handle(&self) -> u64 {
        self.handle
    }

    pub fn import(gpu: Gpu, file: &OwnedFd) -> Result<Self> {
        let (mut handle, file) = (0, file.as_raw_fd() as usize as *mut _);
        // SAFETY: the pointer is to a live local, and the driver takes a descriptor in a pointer's place.
        unsafe { cuda!(gpu.driver, cuMemImportFromShareableHandle(&mut handle, file, table::HANDLE_TYPE_POSIX_FD))? };
        Ok(Self { gpu, handle })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the hold is ours.
        unsafe { (self.gpu.driver.cuMemRelease)(self.handle) };
    }
}

/// Addresses of this GPU's, at which allocations of any rank are mapped side by side.
#[derive(Debug)]
pub struct AddressRange {
    gpu: Gpu,
    pub address: Address,
    bytes: usize,
    mapped: Vec<(Address, usize)>,
}

impl AddressRange {
    pub fn reserve(gpu: Gpu, bytes: usize) -> Result<Self> {
        let (granularity, mut address) = (gpu.granularity()?, 0);
        ensure!(bytes.is_multiple_of(granularity), Device, "the GPU maps memory in units of {granularity} bytes");
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(gpu.driver, cuMemAddressReserve(&mut address, bytes, 0, 0, 0))? };
        Ok(Self { gpu, address, bytes, mapped: Vec::new() })
    }

    /// Allocates `bytes` on this GPU, and maps them `offset` bytes in.
    pub fn create(&mut self, offset: usize, bytes: usize) -> Result<Physical> {
        let mut handle = 0;
        // SAFETY: the pointers are to live values.
        unsafe { cuda!(self.gpu.driver, cuMemCreate(&mut handle, bytes, &properties(self.gpu), 0))? };
        let physical = Physical { gpu: self.gpu, handle };
        self.map(offset, bytes, &physical).map(|()| physical)
    }

    /// Collective: `owner` passes a file, and every other rank maps its `bytes` at `offset`. The inner error is this
    /// rank's alone. One file goes at a time, as 64 threads that each held 64 would pass the usual limit.
    pub fn share(
        range: Result<&mut Self>,
        exchange: &mut impl Exchange,
        file: Option<OwnedFd>,
        (offset, bytes): (usize, usize),
    ) -> Result<Result<()>> {
        let is_own = file.is_some();
        let (_, file) = exchange.exchange(Vec::new(), file)?;
        Ok(range.and_then(|range| match file {
            Some(file) if !is_own => range.map(offset, bytes, &Physical::import(range.gpu, &file)?),
            _ => Ok(()),
        }))
    }

    /// Lets the process's other GPUs use the memory too, as far as they can reach it.
    pub fn open_to_other_gpus(&self) {
        let others = (0..Gpu::count().unwrap_or(0) as i32).filter(|&ordinal| ordinal != self.gpu.ordinal);
        others.for_each(|ordinal| _ = self.open(self.address, self.bytes, ordinal));
    }

    /// Keeps the addresses. No kernel may use them until they are mapped again.
    pub fn unmap(&mut self) {
        self.unmap_where(|_| true);
    }

    /// The same, for the allocations whose offsets are chosen.
    pub fn unmap_where(&mut self, is_chosen: impl Fn(usize) -> bool) {
        for (at, bytes) in self.mapped.extract_if(.., |(at, _)| is_chosen((*at - self.address) as usize)) {
            // SAFETY: it is our mapping, and the owner has waited for the kernels that use it.
            self.gpu.clean_up(|driver| unsafe { (driver.cuMemUnmap)(at, bytes) });
        }
    }

    pub fn map(&mut self, offset: usize, bytes: usize, physical: &Physical) -> Result<()> {
        assert!(offset + bytes <= self.bytes);
        let at = self.address + offset as u64;
        // SAFETY: the addresses are within our reservation, and the driver refuses those that are already mapped.
        unsafe { cuda!(self.gpu.driver, cuMemMap(at, bytes, 0, physical.handle, 0))? };
        self.mapped.push((at, bytes));
        self.open(at, bytes, self.gpu.ordinal)
    }

    fn open(&self, at: Address, bytes: usize, ordinal: i32) -> Result<()> {
        let location = Location { kind: table::LOCATION_DEVICE, id: ordinal };
        let access = Access { location, flags: table::ACCESS_READ_WRITE };
        // SAFETY: the range is ours, and the pointer is to a live local.
        unsafe { cuda!(self.gpu.driver, cuMemSetAccess(at, bytes, &access, 1)) }
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        self.unmap();
        // SAFETY: it is our reservation, and nothing is mapped in it.
        self.gpu.clean_up(|driver| unsafe { (driver.cuMemAddressFree)(self.address, self.bytes) });
    }
}

impl Gpu {
    /// The unit in which shareable memory is allocated and mapped.
    pub(crate) fn granularity(self) -> Result<usize> {
        let mut granularity = 0;
        // SAFETY: the pointers are to live values.
        unsafe { cuda!(self.driver, cuMemGetAllocationGranularity(&mut granularity, &properties(self), 0))? };
        Ok(granularity)
    }
}

fn properties(gpu: Gpu) -> AllocationProperties {
    AllocationProperties {
        kind: table::ALLOCATION_PINNED,
        handle_types: table::HANDLE_TYPE_POSIX_FD,
        location: Location { kind: table::LOCATION_DEVICE, id: gpu.ordinal },
        before: [0; 9],
        // Without this no NIC can be given the memory.
        is_rdma_capable: gpu.attribute(table::ATTRIBUTE_RDMA_WITH_VMM_SUPPORTED) == Ok(1),
        after: [0; 6],
    }
}
