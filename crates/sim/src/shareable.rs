//! The virtual memory calls: memory that is created, shared by descriptor, and mapped into reserved ranges.
//!
//! The memory is a `memfd` with one more byte at its end, which names its GPU. Only its creator keeps a descriptor
//! while it is mapped.
//! Access is per process, not per GPU: once any GPU may use a mapping, all can.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use crate::abi::{Address, Error, Handle, Out, Result, array, lock, new_handle, require};
use crate::device::{self, Gpu, Machine, PeerAccess};
use crate::memory::{Backing, Region, Regions};
use crate::multicast;
use crate::pages::{Charge, Pages};

pub const GRANULARITY: usize = 2 << 20;
/// In a GPU's place.
const MULTICAST: u8 = u8::MAX;
const ALLOCATION_PINNED: c_int = 1;
const HANDLE_TYPE_POSIX_FD: c_int = 1;
const LOCATION_DEVICE: c_int = 1;
const ACCESS_READ_WRITE: c_int = 3;

#[repr(C)]
struct Location {
    kind: c_int,
    id: c_int,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    _before: [u8; 9],
    is_rdma_capable: u8,
}

#[repr(C)]
struct Access {
    location: Location,
    flags: c_int,
}

pub struct Memory {
    pub file: File,
    pub bytes: usize,
    pub gpu: Gpu,
    pub is_multicast: bool,
    exportable: bool,
    is_rdma_capable: bool,
    /// Imported memory counts against its creator only.
    charge: Option<Charge>,
}

pub struct Mapping {
    reservation: Arc<Pages>,
    gpu: Gpu,
    open: bool,
    /// Unless it was imported.
    created: Option<Arc<Memory>>,
    /// Those of a multicast object.
    pub copies: Option<Vec<Pages>>,
}

static HANDLES: Mutex<BTreeMap<Handle, Arc<Memory>>> = Mutex::new(BTreeMap::new());
static RESERVATIONS: Mutex<BTreeMap<Address, Arc<Pages>>> = Mutex::new(BTreeMap::new());

impl Location {
    fn gpu(&self) -> Result<Gpu> {
        require(self.kind == LOCATION_DEVICE)?;
        device::gpu(self.id)
    }
}

impl Mapping {
    pub fn is_rdma_capable(&self) -> bool {
        self.created.as_ref().is_some_and(|memory| memory.is_rdma_capable)
    }
}

impl Memory {
    pub fn multicast(bytes: usize) -> Result<Self> {
        Self::foreign(new_file(bytes, MULTICAST)?, bytes, MULTICAST)
    }

    /// Memory that counts against no GPU of this process.
    fn foreign(file: File, bytes: usize, last_byte: u8) -> Result<Self> {
        let is_multicast = last_byte == MULTICAST;
        let gpu = if is_multicast { 0 } else { device::gpu(last_byte.into())? };
        Ok(Self { file, bytes, gpu, is_multicast, exportable: true, is_rdma_capable: false, charge: None })
    }

    pub fn get(handle: Handle) -> Result<Arc<Self>> {
        lock(&HANDLES).get(&handle).cloned().ok_or(Error::INVALID_VALUE)
    }

    pub fn into_handle(self: Arc<Self>) -> Handle {
        let handle = new_handle();
        lock(&HANDLES).insert(handle, self);
        handle
    }
}

fn new_file(bytes: usize, last_byte: u8) -> Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"oxccl-sim".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(Error::OPERATING_SYSTEM);
    }
    // SAFETY: nothing else owns the new descriptor.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all_at(&[last_byte], bytes as u64).map_err(|_| Error::OUT_OF_MEMORY)?;
    Ok(file)
}

pub fn require_granules(start: Address, bytes: usize) -> Result {
    require(bytes > 0 && start.is_multiple_of(GRANULARITY) && bytes.is_multiple_of(GRANULARITY))
}

/// The whole mappings that make up a range, each with its start and size.
fn mappings(regions: &mut Regions, start: Address, bytes: usize) -> Result<Vec<(Address, usize, &mut Mapping)>> {
    let end = start.checked_add(bytes).ok_or(Error::INVALID_VALUE)?;
    let (mut found, mut next) = (Vec::new(), start);
    for (&first, region) in regions.0.range_mut(start..end) {
        let Backing::Mapped(mapping) = &mut region.backing else { return Err(Error::INVALID_VALUE) };
        require(first == next)?;
        found.push((first, region.bytes, mapping));
        next += region.bytes;
    }
    require(bytes > 0 && next == end).map(|()| found)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(bytes: Out<usize>, properties: Option<&Properties>, _: c_int) -> Result {
    properties.ok_or(Error::INVALID_VALUE)?.location.gpu()?;
    bytes.set(GRANULARITY)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: Out<Handle>, bytes: usize, properties: Option<&Properties>, _flags: u64) -> Result {
    let properties = properties.filter(|given| given.kind == ALLOCATION_PINNED).ok_or(Error::INVALID_VALUE)?;
    let gpu = properties.location.gpu()?;
    require_granules(0, bytes)?;
    let charge = Some(Charge::new(gpu, bytes)?);
    let file = new_file(bytes, gpu as u8)?;
    let view = Pages::reserve(bytes, GRANULARITY)?;
    view.replace(view.start, bytes, Some(&file))?;
    view.open_dirty(view.start, bytes)?;
    let exportable = properties.handle_types & HANDLE_TYPE_POSIX_FD != 0;
    let is_rdma_capable = properties.is_rdma_capable != 0;
    handle.set(
        Arc::new(Memory { file, bytes, gpu, is_multicast: false, exportable, is_rdma_capable, charge }).into_handle(),
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: Address) -> Result {
    let memory = match Regions::lock().overlap(address, 1) {
        Some((Region { backing: Backing::Mapped(mapping), .. }, _)) => mapping.created.clone(),
        _ => None,
    };
    handle.set(memory.ok_or(Error::INVALID_VALUE)?.into_handle())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Handle) -> Result {
    lock(&HANDLES).remove(&handle).map(drop).ok_or(Error::INVALID_VALUE)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(descriptor: Out<c_int>, handle: Handle, kind: c_int, _flags: u64) -> Result {
    let memory = Memory::get(handle)?;
    require(kind == HANDLE_TYPE_POSIX_FD && memory.exportable)?;
    descriptor.set(memory.file.try_clone().map_err(|_| Error::OPERATING_SYSTEM)?.into_raw_fd())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemImportFromShareableHandle(handle: Out<Handle>, descriptor: usize, kind: c_int) -> Result {
    require(kind == HANDLE_TYPE_POSIX_FD && c_int::try_from(descriptor).is_ok())?;
    // SAFETY: the caller keeps its descriptor open during the call.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor as c_int) };
    let file = File::from(descriptor.try_clone_to_owned().map_err(|_| Error::OPERATING_SYSTEM)?);
    let bytes = file.metadata().map_or(0, |metadata| metadata.len().saturating_sub(1)) as usize;
    require_granules(0, bytes)?;
    let mut ordinal = [0];
    file.read_exact_at(&mut ordinal, bytes as u64).map_err(|_| Error::INVALID_VALUE)?;
    handle.set(Arc::new(Memory::foreign(file, bytes, ordinal[0])?).into_handle())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(start: Out<Address>, bytes: usize, alignment: usize, _: Address, _: u64) -> Result {
    Machine::get()?;
    require_granules(0, bytes)?;
    require(alignment == 0 || alignment.is_power_of_two())?;
    let pages = Pages::reserve(bytes, alignment.max(GRANULARITY))?;
    start.set(pages.start)?;
    lock(&RESERVATIONS).insert(pages.start, Arc::new(pages));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(start: Address, bytes: usize) -> Result {
    let mut reservations = lock(&RESERVATIONS);
    require(reservations.get(&start).is_some_and(|pages| pages.bytes == bytes))?;
    require(Regions::lock().overlap(start, bytes).is_none())?;
    reservations.remove(&start);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(start: Address, bytes: usize, offset: usize, handle: Handle, _flags: u64) -> Result {
    let memory = Memory::get(handle)?;
    require_granules(start, bytes)?;
    if offset != 0 || bytes > memory.bytes {
        return Err(Error::NOT_SUPPORTED);
    }
    let nearest = lock(&RESERVATIONS).range(..=start).next_back().map(|(_, pages)| pages.clone());
    let reservation = nearest.filter(|pages| pages.holds(start, bytes)).ok_or(Error::INVALID_VALUE)?;
    let copies = memory.is_multicast.then(|| multicast::copies_of(&memory)).transpose()?;
    let mut regions = Regions::lock();
    require(regions.overlap(start, bytes).is_none())?;
    reservation.replace(start, bytes, Some(&memory.file))?;
    let mapping = Mapping {
        reservation,
        gpu: memory.gpu,
        open: false,
        copies,
        created: Some(memory).filter(|it| it.charge.is_some()),
    };
    regions.0.insert(start, Region { bytes, backing: Backing::Mapped(mapping) });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(start: Address, bytes: usize) -> Result {
    let mut regions = Regions::lock();
    for (first, bytes, mapping) in mappings(&mut regions, start, bytes)? {
        mapping.reservation.replace(first, bytes, None)?;
    }
    regions.0.retain(|first, _| !(start..start + bytes).contains(first));
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(start: Address, bytes: usize, grants: *const Access, count: usize) -> Result {
    let peer_access = Machine::get()?.peer_access;
    // SAFETY: the caller passes `count` descriptions.
    let grants = unsafe { array(grants, count) };
    require(count > 0 && grants.iter().all(|grant| grant.flags == ACCESS_READ_WRITE))?;
    let gpus = grants.iter().map(|grant| grant.location.gpu()).collect::<Result<Vec<_>>>()?;
    for (first, bytes, mapping) in mappings(&mut Regions::lock(), start, bytes)? {
        if mapping.copies.is_some() {
            continue;
        }
        if peer_access == PeerAccess::No && gpus.iter().any(|&gpu| gpu != mapping.gpu) {
            return Err(Error::INVALID_DEVICE);
        }
        // One address cannot lead to two memories, so a mapping that its own GPU uses stays whole.
        if peer_access == PeerAccess::Broken && !mapping.open && !gpus.contains(&mapping.gpu) {
            mapping.reservation.replace(first, bytes, None)?;
        }
        mapping.reservation.open(first, bytes)?;
        mapping.open = true;
    }
    Ok(())
}
