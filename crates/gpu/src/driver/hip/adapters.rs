//! Each function of the driver's table, done by HIP. A context is its device's ordinal, plus one.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use super::table::{self as theirs, PointerAttributes};
use super::{hip, runtime, virtual_memory};
use crate::driver::table::{self as ours, Access, Address, AllocationProperties, Cuda, Handle, LaunchConfig, Status};

pub type Outcome = Result<(), Status>;

/// HIP gives each priority its own hardware queues. So a kernel that waits on one of our streams is never ahead of
/// work on an ordinary stream of the caller's.
const HIGH_PRIORITY: c_int = -1;

thread_local! {
    /// The devices that pushes have displaced, the last in the low bits. It needs no drop, as exit handlers push too.
    static DISPLACED: Cell<u128> = const { Cell::new(0) };
}
const DEVICE_BITS: u32 = u16::BITS;

/// Declares the table, whose other functions answer that they are not supported.
macro_rules! adapters {
    ($($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*) => {
        $(#[allow(non_snake_case, unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the caller keeps the rules of CUDA's function, and the body passes them on to HIP's.
            let outcome: Outcome = unsafe { $body };
            outcome.err().unwrap_or(0)
        })*

        pub static DRIVER: Cuda = Cuda { $($name,)* ..Cuda::UNSUPPORTED };
    };
}

adapters! {
    cuDeviceGetCount(count: *mut c_int) => hip!(hipGetDeviceCount(count));
    cuDeviceGetName(name: *mut c_char, room: c_int, device: c_int) => hip!(hipDeviceGetName(name, room, device));
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int) => unique_id(&mut *uuid, device);
    cuDeviceGetPCIBusId(id: *mut c_char, room: c_int, device: c_int) => hip!(hipDeviceGetPCIBusId(id, room, device));
    cuDeviceGetAttribute(value: *mut c_int, which: c_int, device: c_int) => attribute(&mut *value, which, device);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int) => context_of(Ok(device), &mut *context);

    cuCtxGetCurrent(context: *mut Handle) => context_of(current_device(), &mut *context);
    cuCtxGetDevice(device: *mut c_int) => hip!(hipGetDevice(device));
    cuCtxPushCurrent_v2(context: Handle) => push(context.addr() as c_int - 1);
    cuCtxPopCurrent_v2(_context: *mut Handle) => pop();
    cuCtxSynchronize() => synchronize();

    cuModuleLoadData(module: *mut Handle, image: *const c_void) => hip!(hipModuleLoadData(module, image));
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char) =>
        hip!(hipModuleGetFunction(function, module, name));
    cuLaunchKernelEx(
        config: *const LaunchConfig, function: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    ) => {
        // The two differ in what ends the list, which for us is always a buffer and its size.
        let mut list = extra.cast::<[_; 4]>().as_ref().map(|&[a, b, c, d]| [a, b, c, d, theirs::LAUNCH_PARAM_END as _]);
        let extra = list.as_mut().map_or(ptr::null_mut(), |list| list.as_mut_ptr());
        let LaunchConfig { blocks: [x, y, z], threads: [tx, ty, tz], shared_bytes, stream, .. } = *config;
        hip!(hipModuleLaunchKernel(function, x, y, z, tx, ty, tz, shared_bytes, usual(stream), arguments, extra))
    };

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) => hip!(hipMemGetInfo(free, total));
    cuMemAlloc_v2(start: *mut Address, bytes: usize) => hip!(hipMalloc(start, bytes));
    cuMemFree_v2(start: Address) => hip!(hipFree(start));
    cuMemAllocAsync(start: *mut Address, bytes: usize, stream: Handle) =>
        hip!(hipMallocAsync(start, bytes, usual(stream)));
    cuMemFreeAsync(start: Address, stream: Handle) => hip!(hipFreeAsync(start, usual(stream)));
    cuMemcpyAsync(to: Address, from: Address, bytes: usize, stream: Handle) =>
        hip!(hipMemcpyAsync(to, from, bytes, theirs::MEMCPY_DEFAULT, usual(stream)));
    cuMemsetD32Async(start: Address, word: c_uint, count: usize, stream: Handle) =>
        hip!(hipMemsetD32Async(start, word, count, usual(stream)));
    cuMemHostRegister_v2(start: *mut c_void, bytes: usize, flags: c_uint) => hip!(hipHostRegister(start, bytes, flags));
    cuMemHostUnregister(start: *mut c_void) => hip!(hipHostUnregister(start));
    cuMemHostGetDevicePointer_v2(address: *mut Address, start: *mut c_void, flags: c_uint) =>
        hip!(hipHostGetDevicePointer(address, start, flags));
    cuMemGetAddressRange_v2(start: *mut Address, bytes: *mut usize, address: Address) =>
        hip!(hipMemGetAddressRange(start, bytes, address));
    cuPointerGetAttribute(value: *mut c_void, which: c_int, address: Address) =>
        pointer_attribute(&mut *value.cast(), which, address);

    cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const AllocationProperties, which: c_int) =>
        hip!(hipMemGetAllocationGranularity(bytes, properties, which));
    cuMemCreate(handle: *mut u64, bytes: usize, properties: *const AllocationProperties, _flags: u64) =>
        virtual_memory::create(&mut *handle, bytes, &*properties);
    cuMemRetainAllocationHandle(handle: *mut u64, address: *mut c_void) =>
        virtual_memory::retain(&mut *handle, address);
    cuMemRelease(handle: u64) => virtual_memory::release(handle);
    cuMemExportToShareableHandle(file: *mut c_void, handle: u64, kind: c_int, flags: u64) =>
        hip!(hipMemExportToShareableHandle(file, handle, kind, flags));
    cuMemImportFromShareableHandle(handle: *mut u64, file: *mut c_void, kind: c_int) =>
        virtual_memory::import(&mut *handle, file.addr() as c_int, kind);
    cuMemAddressReserve(start: *mut Address, bytes: usize, alignment: usize, wanted: Address, flags: u64) =>
        hip!(hipMemAddressReserve(start, bytes, alignment, wanted, flags));
    cuMemAddressFree(start: Address, bytes: usize) => hip!(hipMemAddressFree(start, bytes));
    cuMemMap(start: Address, bytes: usize, offset: usize, handle: u64, flags: u64) =>
        hip!(hipMemMap(start, bytes, offset, handle, flags));
    cuMemUnmap(start: Address, bytes: usize) => hip!(hipMemUnmap(start, bytes));
    cuMemSetAccess(start: Address, bytes: usize, grants: *const Access, count: usize) =>
        hip!(hipMemSetAccess(start, bytes, grants, count));

    cuStreamCreate(stream: *mut Handle, flags: c_uint) =>
        hip!(hipStreamCreateWithPriority(stream, flags, HIGH_PRIORITY));
    cuStreamDestroy_v2(stream: Handle) => hip!(hipStreamDestroy(usual(stream)));
    cuStreamGetId(stream: Handle, id: *mut u64) => stream_id(stream, &mut *id);
    cuStreamQuery(stream: Handle) => hip!(hipStreamQuery(usual(stream)));
    cuStreamSynchronize(stream: Handle) => hip!(hipStreamSynchronize(usual(stream)));
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) =>
        hip!(hipStreamWaitEvent(usual(stream), event, flags));

    cuEventCreate(event: *mut Handle, flags: c_uint) => hip!(hipEventCreateWithFlags(event, flags));
    cuEventDestroy_v2(event: Handle) => hip!(hipEventDestroy(event));
    cuEventRecord(event: Handle, stream: Handle) => hip!(hipEventRecord(event, usual(stream)));
    cuEventQuery(event: Handle) => hip!(hipEventQuery(event));
    cuEventElapsedTime(time: *mut f32, start: Handle, end: Handle) => hip!(hipEventElapsedTime(time, start, end));

    cuThreadExchangeStreamCaptureMode(mode: *mut c_int) => hip!(hipThreadExchangeStreamCaptureMode(mode));
    cuStreamBeginCapture_v2(stream: Handle, mode: c_int) => hip!(hipStreamBeginCapture(usual(stream), mode));
    cuStreamEndCapture(stream: Handle, graph: *mut Handle) => hip!(hipStreamEndCapture(usual(stream), graph));
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: *mut c_int, id: *mut u64, _graph: *mut Handle, _nodes: *mut *const Handle,
        _count: *mut usize
    ) => hip!(hipStreamGetCaptureInfo(usual(stream), status, id));
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64) =>
        hip!(hipGraphInstantiateWithFlags(executable, graph, flags));
    cuGraphLaunch(executable: Handle, stream: Handle) => hip!(hipGraphLaunch(executable, usual(stream)));
    cuGraphExecDestroy(executable: Handle) => hip!(hipGraphExecDestroy(executable));
    cuGraphDestroy(graph: Handle) => hip!(hipGraphDestroy(graph));
}

/// HIP 6.3 takes `hipStreamLegacy` for a pointer in many calls. The null stream is the same one.
#[inline]
fn usual(stream: Handle) -> Handle {
    if stream.addr() == theirs::STREAM_LEGACY { ptr::null_mut() } else { stream }
}

/// A free waits for all the device's work. `hipDeviceSynchronize` would spoil every capture in the process, whatever
/// this thread's mode, and then not wait.
fn synchronize() -> Outcome {
    let mut word = 0;
    // SAFETY: the pointer is to a live local, and nothing uses the memory.
    unsafe { hip!(hipMalloc(&mut word, 4)).and_then(|()| hip!(hipFree(word))) }
}

#[inline]
pub fn current_device() -> Result<c_int, Status> {
    let mut device = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { hip!(hipGetDevice(&mut device)) }.map(|()| device)
}

#[inline]
fn context_of(device: Result<c_int, Status>, context: &mut Handle) -> Outcome {
    device.map(|device| *context = ptr::without_provenance_mut(device as usize + 1))
}

fn push(device: c_int) -> Outcome {
    let displaced = current_device()?;
    // SAFETY: it takes no pointers.
    unsafe { hip!(hipSetDevice(device))? };
    DISPLACED.set(DISPLACED.get() << DEVICE_BITS | displaced as u128);
    Ok(())
}

fn pop() -> Outcome {
    let displaced = DISPLACED.replace(DISPLACED.get() >> DEVICE_BITS) as u16;
    // SAFETY: it takes no pointers.
    unsafe { hip!(hipSetDevice(displaced.into())) }
}

/// Many Radeons have no UUID, and partitions may share one, so the bus id is mixed in.
fn unique_id(id: &mut [u8; 16], device: c_int) -> Outcome {
    let mut bus_id = [0u8; 32];
    // SAFETY: the pointers are to live values of the sizes that HIP is told or expects.
    unsafe {
        hip!(hipDeviceGetUuid(id, device))?;
        hip!(hipDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), bus_id.len() as c_int, device))?;
    }
    blake3::Hasher::new().update(id).update(&bus_id).finalize_xof().fill(id);
    Ok(())
}

fn attribute(value: &mut c_int, which: c_int, device: c_int) -> Outcome {
    let which = match which {
        ours::ATTRIBUTE_MAX_THREADS_PER_BLOCK => theirs::ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        ours::ATTRIBUTE_WARP_SIZE => theirs::ATTRIBUTE_WARP_SIZE,
        ours::ATTRIBUTE_MULTIPROCESSOR_COUNT => theirs::ATTRIBUTE_MULTIPROCESSOR_COUNT,
        ours::ATTRIBUTE_COMPUTE_MODE => theirs::ATTRIBUTE_COMPUTE_MODE,
        ours::ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED => theirs::ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED,
        // A kernel of ours does stream memory operations, and all else that is asked for is NVIDIA's.
        _ => {
            *value = (which == ours::ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS).into();
            return Ok(());
        }
    };
    // SAFETY: the pointer is to a live value.
    unsafe { hip!(hipDeviceGetAttribute(value, which, device)) }
}

fn pointer_attribute(value: &mut c_uint, which: c_int, address: Address) -> Outcome {
    let mut found = PointerAttributes::default();
    if address != 0 {
        // SAFETY: HIP only looks the address up, and the pointer is to a live local.
        unsafe { hip!(hipPointerGetAttributes(&mut found, address))? };
    }
    *value = match which {
        // Kernels may have to reach registered memory at another address, and then it is as good as pageable.
        _ if found.kind == theirs::MEMORY_TYPE_UNREGISTERED || found.on_device != address => {
            return Err(ours::ERROR_INVALID_VALUE);
        }
        ours::POINTER_MEMORY_TYPE if found.is_managed != 0 => ours::MEMORY_TYPE_DEVICE,
        ours::POINTER_MEMORY_TYPE => found.kind,
        ours::POINTER_IS_MANAGED => found.is_managed,
        _ => return Err(ours::ERROR_NOT_SUPPORTED),
    };
    Ok(())
}

/// A runtime that has no ids finishes a stream's work as it destroys it, so a handle that is used again does no harm.
///
/// # Safety
/// `stream` is alive.
#[inline]
unsafe fn stream_id(stream: Handle, id: &mut u64) -> Outcome {
    match &runtime().stream_ids {
        _ if stream.addr() == theirs::STREAM_PER_THREAD => *id = DISPLACED.with(Cell::as_ptr).addr() as u64,
        // SAFETY: the caller's promise, and the pointer is to a live value.
        Some(ids) => runtime().outcome("hipStreamGetId", unsafe { (ids.hipStreamGetId)(stream, id) })?,
        None => *id = stream.addr() as u64,
    }
    Ok(())
}
