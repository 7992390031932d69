//! HIP's memory. Uncached memory is the driver's shareable memory, and its IPC handle names a descriptor.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Mutex;

use super::call;
use super::driver::*;
use crate::abi::{Address, Error, Handle, Out, Result, lock, require};
use crate::context;
use crate::memory::{Backing, Regions};

const POSIX_FD: c_int = 1;
const GRANULE: usize = 2 << 20;

/// The size of each uncached allocation, and its file if this process made it.
static UNCACHED: Mutex<BTreeMap<Address, (usize, Option<File>)>> = Mutex::new(BTreeMap::new());

/// `hipIpcMemHandle_t`.
#[repr(C)]
struct IpcHandle {
    process: usize,
    descriptor: usize,
    bytes: usize,
    unused: [usize; 5],
}

/// `hipPointerAttribute_t`.
#[derive(Default)]
#[repr(C)]
struct PointerAttributes {
    kind: c_int,
    device: c_int,
    on_device: Address,
    on_host: Address,
    is_managed: c_int,
    flags: c_uint,
}

/// Maps the memory for the current GPU, and gives up `handle`.
fn map_uncached(handle: Handle, bytes: usize, file: Option<File>) -> Result<Address> {
    let (mut start, grant) = (0, [1, context::current()? as c_int, 3]);
    // SAFETY: the pointers are to live locals.
    let opened = unsafe {
        cuMemAddressReserve(&mut start, bytes, 0, 0, 0)?;
        cuMemMap(start, bytes, 0, handle, 0).and(cuMemRelease(handle))?;
        cuMemSetAccess(start, bytes, &grant, 1)
    };
    lock(&UNCACHED).insert(start, (bytes, file));
    opened.inspect_err(|_| _ = unmap_uncached(start)).map(|()| start)
}

fn unmap_uncached(start: Address) -> Result {
    context::synchronize(context::current()?);
    let (bytes, _) = lock(&UNCACHED).remove(&start).ok_or(Error::INVALID_VALUE)?;
    // SAFETY: they take no pointers.
    unsafe { cuMemUnmap(start, bytes).and(cuMemAddressFree(start, bytes)) }
}

#[unsafe(no_mangle)]
extern "C" fn hipExtMallocWithFlags(start: Out<Address>, bytes: usize, flags: c_uint) -> Result {
    const UNCACHED_FLAG: c_uint = 3;
    call(|| {
        require(flags == UNCACHED_FLAG)?;
        let properties = [1, POSIX_FD, 1, context::current()? as c_int, 0, 0, 0, 0];
        let (bytes, mut handle, mut descriptor) = (bytes.next_multiple_of(GRANULE), 0, -1);
        // SAFETY: the pointers are to live locals, and nothing else owns the new descriptor.
        let file = unsafe {
            cuMemCreate(&mut handle, bytes, &properties, 0)?;
            cuMemExportToShareableHandle(&mut descriptor, handle, POSIX_FD, 0)?;
            File::from_raw_fd(descriptor)
        };
        start.set(map_uncached(handle, bytes, Some(file))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipFree(start: Address) -> Result {
    let is_uncached = lock(&UNCACHED).contains_key(&start);
    // SAFETY: it takes no pointers.
    call(|| if is_uncached { unmap_uncached(start) } else { unsafe { cuMemFree_v2(start) } })
}

#[unsafe(no_mangle)]
extern "C" fn hipIpcGetMemHandle(handle: Out<IpcHandle>, start: Address) -> Result {
    call(|| match lock(&UNCACHED).get(&start) {
        Some(&(bytes, Some(ref file))) => {
            let (process, descriptor) = (std::process::id() as usize, file.as_raw_fd() as usize);
            handle.set(IpcHandle { process, descriptor, bytes, unused: [0; _] })
        }
        _ => Err(Error::INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipIpcOpenMemHandle(start: Out<Address>, theirs: IpcHandle, flags: c_uint) -> Result {
    call(|| {
        require(flags == 1)?;
        if theirs.process == std::process::id() as usize {
            return Err(Error::INVALID_CONTEXT);
        }
        let path = format!("/proc/{}/fd/{}", theirs.process, theirs.descriptor);
        let file = File::options().read(true).write(true).open(path).map_err(|_| Error::INVALID_VALUE)?;
        let mut handle = 0;
        // SAFETY: the pointer is to a live local, and the file is open.
        unsafe { cuMemImportFromShareableHandle(&mut handle, file.as_raw_fd() as usize, POSIX_FD) }?;
        start.set(map_uncached(handle, theirs.bytes, None)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipIpcCloseMemHandle(start: Address) -> Result {
    call(|| unmap_uncached(start))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyAsync(to: Address, from: Address, bytes: usize, kind: c_int, stream: Handle) -> Result {
    const ANY_DIRECTION: c_int = 4;
    // SAFETY: the caller's promise.
    call(|| require(kind == ANY_DIRECTION).and_then(|()| unsafe { cuMemcpyAsync(to, from, bytes, stream) }))
}

/// Pageable memory is no error.
#[unsafe(no_mangle)]
extern "C" fn hipPointerGetAttributes(attributes: Out<PointerAttributes>, address: Address) -> Result {
    const HOST: c_int = 1;
    const DEVICE: c_int = 2;
    const MANAGED: c_int = 3;
    call(|| {
        require(address != 0)?;
        let kind = match Regions::lock().overlap(address, 1).map(|(region, _)| &region.backing) {
            None => return attributes.set(PointerAttributes::default()),
            Some(Backing::Registered) => HOST,
            Some(Backing::Allocated(allocation)) if allocation.is_managed => MANAGED,
            Some(_) => DEVICE,
        };
        let is_managed = (kind == MANAGED).into();
        attributes.set(PointerAttributes { kind, on_device: address, is_managed, ..Default::default() })
    })
}

fn is_virtual(address: Address) -> bool {
    let is_uncached = lock(&UNCACHED).range(..=address).next_back().is_some_and(|(at, it)| address - at < it.0);
    !is_uncached && Regions::lock().overlap(address, 1).is_some_and(|it| matches!(it.0.backing, Backing::Mapped(_)))
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetAccess(access: Out<u64>, _location: Address, address: Address) -> Result {
    call(|| require(is_virtual(address)).and_then(|()| access.set(3)))
}

/// It takes no hold. So the handle that it lends stands for an address, and releasing it is a fault.
#[unsafe(no_mangle)]
extern "C" fn hipMemRetainAllocationHandle(handle: Out<Handle>, address: Address) -> Result {
    assert!(is_virtual(address), "HIP crashes on memory that is not virtual");
    handle.set(LENT | address)
}
const LENT: Handle = 1 << 63;

fn with_handle(handle: Handle, using: impl FnOnce(Handle) -> Result) -> Result {
    let mut held = 0;
    // SAFETY: the pointer is to a live local.
    call(|| unsafe {
        if handle & LENT == 0 {
            return using(handle);
        }
        cuMemRetainAllocationHandle(&mut held, handle & !LENT)?;
        using(held).and(cuMemRelease(held))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemRelease(handle: Handle) -> Result {
    assert!(handle & LENT == 0, "HIP would free memory that is still mapped");
    // SAFETY: it takes no pointers.
    call(|| unsafe { cuMemRelease(handle) })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemMap(start: Address, bytes: usize, offset: usize, handle: Handle, flags: u64) -> Result {
    // SAFETY: it takes no pointers.
    with_handle(handle, |handle| unsafe { cuMemMap(start, bytes, offset, handle, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemExportToShareableHandle(
    file: *mut c_int,
    handle: Handle,
    kind: c_int,
    flags: u64,
) -> Result {
    // SAFETY: the caller's promise.
    with_handle(handle, |handle| unsafe { cuMemExportToShareableHandle(file, handle, kind, flags) })
}

/// HIP 6 reads the descriptor, and later ones take the pointer's low half for it. Here both must give the same.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemImportFromShareableHandle(handle: *mut Handle, file: *const c_int, kind: c_int) -> Result {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        require(file.read_unaligned() == file.addr() as c_int)?;
        cuMemImportFromShareableHandle(handle, file.read_unaligned() as usize, kind)
    })
}

/// Virtual memory cannot be uncached.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemGetAllocationGranularity(bytes: Address, properties: &[c_int; 8], which: c_int) -> Result {
    const PINNED: c_int = 1;
    call(|| {
        require(properties[0] == PINNED)?;
        // SAFETY: the caller's promise.
        unsafe { cuMemGetAllocationGranularity(bytes, properties, which) }
    })
}
