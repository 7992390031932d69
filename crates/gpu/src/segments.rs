//! The physical allocations behind a range of addresses, and how a NIC is given them.

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use oxccl_core::{Region, Result, Segment, ensure, error, log};
use rustix::process::{Resource, getrlimit};

use crate::Gpu;
use crate::driver::table::{self, Address};
use crate::driver::{Vendor, cuda, hip};
use crate::shareable::Physical;

impl Gpu {
    /// Describes `range` to a network. Device memory has a segment for each allocation that it touches.
    #[doc(hidden)]
    pub fn region(&self, range: Range<usize>) -> Result<Region> {
        let buffer = format!("the {} bytes at {:#x}", range.len(), range.start);
        ensure!(!range.is_empty(), InvalidArgument, "{buffer} are no memory");
        let _context = self.enter_relaxed()?;
        let is_on_device = |address: Address| {
            let kind = self.memory_type(address)?;
            let is_managed = kind.is_some() && self.pointer_attribute(table::POINTER_IS_MANAGED, address)? != Some(0);
            ensure!(!is_managed, InvalidUsage, "{buffer} are managed memory, which moves, so no NIC can be given it");
            Ok(kind == Some(table::MEMORY_TYPE_DEVICE))
        };
        if !is_on_device(range.start as Address)? && !is_on_device(range.end as Address - 1)? {
            return Ok(Region::host(range));
        }

        let partly = |cause: &str| error!(InvalidArgument, "{buffer} are only in part device memory ({cause})");
        let mut segments = Vec::new();
        for allocation in self.allocations_behind(&range).map_err(|cause| partly(cause.message()))? {
            if !is_on_device(allocation.start)? {
                return Err(partly("the rest is pinned"));
            }
            let range = range.start.max(allocation.start as usize)..range.end.min(allocation.end as usize);
            segments.push(Segment { range, dma_buf: None });
        }
        let count = segments.len();
        let refusal = self.export_all(&mut segments).err().map(|cause| format!(" ({cause})")).unwrap_or_default();
        let exported = segments.iter().filter(|segment| segment.dma_buf.is_some()).count();
        log!(Reg, "device memory: {buffer} lie in {count} segments, {exported} with a dma-buf{refusal}");
        Ok(Region { segments, is_on_device: true })
    }

    /// The allocations that together hold `buffer`.
    pub(crate) fn allocations_behind(&self, buffer: &Range<usize>) -> Result<Vec<Range<Address>>> {
        let (mut allocations, mut next) = (Vec::new(), buffer.start as Address);
        while next < buffer.end as Address {
            let allocation = self.allocation_around(next)?;
            next = allocation.end;
            allocations.push(allocation);
        }
        Ok(allocations)
    }

    /// Gives a dma-buf to each segment that can have one. The error says why some have none.
    fn export_all(&self, segments: &mut [Segment]) -> Result<()> {
        // A large tensor has thousands of segments, and the process's other threads need descriptors too.
        let spare = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |limit| limit / 2);
        ensure!(segments.len() as u64 <= spare, System, "each takes a descriptor; raise `ulimit -n`");
        let mut outcome = Ok(());
        for segment in segments {
            outcome = outcome.and(self.dma_buf(&segment.range).map(|exported| segment.dma_buf = Some(exported)));
        }
        outcome
    }

    /// The driver exports whole pages. Only those of `range` are asked for, as the GPU's PCI window may be small.
    fn dma_buf(&self, range: &Range<usize>) -> Result<(OwnedFd, u64)> {
        if self.vendor() == Vendor::Amd {
            return self.amd_dma_buf(range);
        }
        let page = rustix::param::page_size();
        let (lead, mut file, kind) = (range.start % page, -1, table::RANGE_HANDLE_DMA_BUF);
        let (start, bytes) = ((range.start - lead) as Address, (lead + range.len()).next_multiple_of(page));
        // SAFETY: the pointer is to a live local, in which a successful export leaves a new descriptor.
        unsafe {
            cuda!(self.driver, cuMemGetHandleForAddressRange((&raw mut file).cast(), start, bytes, kind, 0))?;
            Ok((OwnedFd::from_raw_fd(file), lead as u64))
        }
    }

    /// AMD's driver exports whole allocations, of which HIP's may be only a part.
    fn amd_dma_buf(&self, range: &Range<usize>) -> Result<(OwnedFd, u64)> {
        let (start, mut file, mut offset) = (range.start as Address, -1, 0);
        if let Ok(physical) = Physical::at(*self, start) {
            return Ok((physical.export()?, start - self.allocation_around(start)?.start));
        }
        let hsa = hip::runtime().hsa.as_ref().ok_or_else(|| error!(Device, "this ROCm exports no dma-bufs"))?;
        // SAFETY: the pointers are to live locals, and a successful export leaves a new descriptor in the first.
        unsafe {
            let status = (hsa.hsa_amd_portable_export_dmabuf)(start, range.len(), &mut file, &mut offset);
            ensure!(status == 0, Device, "hsa_amd_portable_export_dmabuf failed with status {status:#x}");
            Ok((OwnedFd::from_raw_fd(file), offset))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use oxccl_core::{ErrorKind, Settings};
    use oxccl_node::SharedMemory;

    use super::*;
    use crate::Allocation;
    use crate::driver::table::Cuda;
    use crate::memory::Registered;
    use crate::shareable::AddressRange;

    const MIB: usize = 1 << 20;

    /// The first driver that a process loads stays, and no other test of this crate loads one.
    fn simulated() -> Gpu {
        let library = |name: &str| (name == "OXCCL_CUDA_LIBRARY").then(|| oxccl_sim::library().display().to_string());
        Cuda::get(&Settings::parse(library).unwrap()).unwrap();
        Gpu::new(0).unwrap()
    }

    /// Allocations of 2, 4 and 2 MiB side by side, then a hole of 2 MiB and one more.
    fn row(gpu: Gpu) -> (AddressRange, usize) {
        let _context = gpu.enter().unwrap();
        let mut row = AddressRange::reserve(gpu, 12 * MIB).unwrap();
        for (offset, size) in [(0, 2), (2, 4), (6, 2), (10, 2)] {
            row.create(offset * MIB, size * MIB).unwrap();
        }
        let start = row.address as usize;
        (row, start)
    }

    /// The addresses that the simulated driver was asked to export.
    fn exported(dma_buf: OwnedFd) -> Range<usize> {
        let mut bounds = [0usize; 2];
        File::from(dma_buf).read_exact_at(bytemuck::bytes_of_mut(&mut bounds), 0).unwrap();
        bounds[0]..bounds[1]
    }

    #[test]
    fn a_range_is_cut_at_each_allocation_and_exported_in_whole_pages() {
        let (gpu, page) = (simulated(), rustix::param::page_size());
        let (_row, start) = row(gpu);
        let cases: [&[usize]; 5] = [
            &[0, 2 * MIB],
            &[MIB + 5, MIB + 6],
            &[2 * MIB - 1, 2 * MIB, 2 * MIB + 1],
            &[2 * MIB, 6 * MIB, 8 * MIB],
            &[MIB + 100, 2 * MIB, 6 * MIB, 7 * MIB + 3],
        ];
        for cuts in cases {
            let region = gpu.region(start + cuts[0]..start + cuts[cuts.len() - 1]).unwrap();
            assert_eq!((region.is_on_device, region.segments.len()), (true, cuts.len() - 1), "{cuts:?}");
            for (Segment { range, dma_buf }, cut) in region.segments.into_iter().zip(cuts.windows(2)) {
                assert_eq!(range, start + cut[0]..start + cut[1]);
                let (file, offset) = dma_buf.unwrap();
                assert!(offset < page as u64);
                assert_eq!(exported(file), range.start - offset as usize..range.end.next_multiple_of(page));
            }
        }
    }

    #[test]
    fn a_range_that_leaves_its_memory_is_refused() {
        let gpu = simulated();
        let (_row, start) = row(gpu);
        for (from, to) in [(7, 9), (7, 11), (9, 11), (1, 1)] {
            let error = gpu.region(start + from * MIB..start + to * MIB).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        }
    }

    #[test]
    fn memory_that_the_driver_will_not_export_has_no_dma_buf() {
        let gpu = simulated();
        let less_than_a_page = Allocation::private(gpu, 256).unwrap();
        let range = less_than_a_page.address as usize..less_than_a_page.address as usize + 256;
        let region = gpu.region(range.clone()).unwrap();
        assert_eq!((region.is_on_device, region.range(), region.segments.len()), (true, range, 1));
        assert!(region.segments[0].dma_buf.is_none());
    }

    #[test]
    fn pinned_and_pageable_memory_are_the_hosts() {
        let (gpu, pageable) = (simulated(), [0u8; 100]);
        let _context = gpu.enter().unwrap();
        let pinned = Registered::new(gpu, Arc::new(SharedMemory::private(MIB).unwrap())).unwrap();
        for start in [pinned.address as usize + 1, pageable.as_ptr().addr()] {
            let region = gpu.region(start..start + 100).unwrap();
            assert_eq!((region.is_on_device, region.range()), (false, start..start + 100));
        }
    }

    #[test]
    fn managed_memory_is_refused() {
        const ATTACH_GLOBAL: u32 = 1;
        let (gpu, mut start) = (simulated(), 0);
        let _context = gpu.enter().unwrap();
        // SAFETY: the library is already loaded, the type is the vendor's, and the pointer is to a live local.
        unsafe {
            let library = libloading::Library::new(oxccl_sim::library()).unwrap();
            let allocate = library.get::<unsafe extern "C" fn(*mut usize, usize, u32) -> i32>("cuMemAllocManaged");
            assert_eq!(allocate.unwrap()(&mut start, MIB, ATTACH_GLOBAL), 0);
        }
        let error = gpu.region(start..start + MIB).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidUsage && error.message().contains("managed"), "{error}");
    }

    #[test]
    fn the_bus_id_is_spelled_as_in_sysfs() {
        assert_eq!(simulated().identity().unwrap(), ("ffff:a0:00.0".into(), *b"0 oxccl sim gpu."));
    }
}
