//! The memory that the driver knows: plain allocations, registered host memory, and the map of all regions.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::abi::{Address, Error, Handle, Out, Result, lock, require};
use crate::device::{Gpu, Machine};
use crate::pages::{Charge, GPU_BYTES, Pages, page_bytes};
use crate::shareable::Mapping;
use crate::{capture, context, stream};

/// Regions that do not overlap, by their start.
pub struct Regions(pub BTreeMap<Address, Region>);

pub struct Region {
    pub bytes: usize,
    pub backing: Backing,
}

pub enum Backing {
    Allocated(Arc<Allocation>),
    Mapped(Mapping),
    Registered,
}

pub struct Allocation {
    gpu: Gpu,
    pub is_managed: bool,
    _pages: Pages,
    _charge: Charge,
}

/// `CUmemorytype`.
#[derive(Clone, Copy, PartialEq)]
pub enum MemoryType {
    Host = 1,
    Device = 2,
}

impl Regions {
    pub fn lock() -> MutexGuard<'static, Self> {
        static REGIONS: Mutex<Regions> = Mutex::new(Regions(BTreeMap::new()));
        lock(&REGIONS)
    }

    /// The last region that overlaps a range, and its end.
    pub fn overlap(&self, start: Address, bytes: usize) -> Option<(&Region, Address)> {
        let (first, region) = self.0.range(..start.saturating_add(bytes)).next_back()?;
        Some((region, first + region.bytes)).filter(|&(_, end)| end > start)
    }
}

/// The type of a range, or `None` if it is pageable. A range that runs off the end of its memory is an error.
pub fn type_of(start: Address, bytes: usize) -> Result<Option<MemoryType>> {
    let regions = Regions::lock();
    let Some((region, mut end)) = regions.overlap(start, 1) else { return Ok(None) };
    while end - start < bytes {
        end += regions.0.get(&end).ok_or(Error::INVALID_VALUE)?.bytes;
    }
    Ok(Some(if matches!(region.backing, Backing::Registered) { MemoryType::Host } else { MemoryType::Device }))
}

fn allocate(bytes: usize, is_managed: bool) -> Result<(Address, Arc<Allocation>)> {
    const ALIGNMENT: usize = 256;

    let gpu = context::current()?;
    require(bytes > 0)?;
    let charge = Charge::new(gpu, bytes)?;
    let pages = Pages::reserve(bytes.next_multiple_of(page_bytes()), page_bytes())?;
    pages.open_dirty(pages.start, pages.bytes)?;
    // As near to the faulting page as it can be, so that an overrun shows.
    let start = pages.start + pages.bytes - bytes.next_multiple_of(ALIGNMENT);
    let allocation = Arc::new(Allocation { gpu, is_managed, _pages: pages, _charge: charge });
    Regions::lock().0.insert(start, Region { bytes, backing: Backing::Allocated(allocation.clone()) });
    Ok((start, allocation))
}

fn allocation_at(start: Address) -> Result<Arc<Allocation>> {
    match Regions::lock().0.get(&start) {
        Some(Region { backing: Backing::Allocated(allocation), .. }) => Ok(allocation.clone()),
        _ => Err(Error::INVALID_VALUE),
    }
}

/// Keeps an allocation until a stream gets this far or, in a capture, for as long as the graph can run.
fn keep(allocation: &Arc<Allocation>, stream: Handle) -> Result {
    let allocation = allocation.clone();
    stream::submit(stream, move || _ = Arc::as_ptr(&allocation)).map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Result {
    free.offer(GPU_BYTES - Charge::total(context::current()?));
    total.offer(GPU_BYTES);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<Address>, bytes: usize) -> Result {
    capture::check_mode()?;
    address.set(allocate(bytes, false)?.0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: Out<Address>, bytes: usize, _flags: c_uint) -> Result {
    capture::check_mode()?;
    address.set(allocate(bytes, true)?.0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: Address) -> Result {
    context::current()?;
    capture::check_mode()?;
    if address != 0 {
        let allocation = allocation_at(address)?;
        context::synchronize(allocation.gpu);
        Regions::lock().0.remove(&address);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<Address>, bytes: usize, stream: Handle) -> Result {
    if bytes == 0 {
        return address.set(0);
    }
    let (start, allocation) = allocate(bytes, false)?;
    keep(&allocation, stream).inspect_err(|_| drop(Regions::lock().0.remove(&start)))?;
    address.set(start)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: Address, stream: Handle) -> Result {
    if address != 0 {
        let allocation = allocation_at(address)?;
        keep(&allocation, stream)?;
        Regions::lock().0.remove(&address);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: Address, bytes: usize, _flags: c_uint) -> Result {
    context::current()?;
    capture::check_mode()?;
    require(start != 0 && bytes > 0 && start.checked_add(bytes).is_some())?;
    let mut regions = Regions::lock();
    if regions.overlap(start, bytes).is_some() {
        return Err(Error::HOST_MEMORY_ALREADY_REGISTERED);
    }
    regions.0.insert(start, Region { bytes, backing: Backing::Registered });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: Address) -> Result {
    let gpu = context::current()?;
    capture::check_mode()?;
    if !matches!(Regions::lock().0.get(&start), Some(Region { backing: Backing::Registered, .. })) {
        return Err(Error::HOST_MEMORY_NOT_REGISTERED);
    }
    context::synchronize(gpu);
    Regions::lock().0.remove(&start);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(address: Out<Address>, host: Address, _flags: c_uint) -> Result {
    context::current()?;
    require(type_of(host, 1)? == Some(MemoryType::Host))?;
    address.set(host)
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(value: Out<c_uint>, attribute: c_int, address: Address) -> Result {
    const MEMORY_TYPE: c_int = 2;
    const IS_MANAGED: c_int = 8;

    Machine::get()?;
    let kind = type_of(address, 1)?.ok_or(Error::INVALID_VALUE)?;
    let is_managed = |region: &Region| matches!(&region.backing, Backing::Allocated(it) if it.is_managed);
    value.set(match attribute {
        MEMORY_TYPE => kind as c_uint,
        IS_MANAGED => Regions::lock().overlap(address, 1).is_some_and(|(region, _)| is_managed(region)).into(),
        _ => return Err(Error::INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(start: Out<Address>, bytes: Out<usize>, address: Address) -> Result {
    context::current()?;
    let regions = Regions::lock();
    let (region, end) = regions.overlap(address, 1).ok_or(Error::NOT_FOUND)?;
    start.offer(end - region.bytes);
    bytes.offer(region.bytes);
    Ok(())
}
