//! The simulated driver's functions as HIP's reach them, and those of HIP's that are the same.

use std::ffi::{c_int, c_uint};

use super::call;
use crate::abi::{Address, Handle, Result};

/// Functions that differ from the driver's in name only. Pointers pass as addresses.
macro_rules! alike {
    ($($hip:ident = $driver:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" {
            pub fn $driver($($argument: $type),*) -> Result;
        }

        #[unsafe(no_mangle)]
        #[allow(clippy::unnecessary_cast)]
        unsafe extern "C" fn $hip($($argument: $type),*) -> Result {
            $(assert!(stringify!($argument) != "stream" || $argument as usize != 1, "HIP crashes on hipStreamLegacy");)*
            // SAFETY: the two have the same rules.
            call(|| unsafe { $driver($($argument),*) })
        }
    )*};
}

alike! {
    hipGetDeviceCount = cuDeviceGetCount(count: Address);
    hipDeviceGetName = cuDeviceGetName(name: Address, capacity: c_int, ordinal: c_int);
    hipDeviceGetPCIBusId = cuDeviceGetPCIBusId(id: Address, capacity: c_int, ordinal: c_int);
    hipGetDevice = cuCtxGetDevice(ordinal: Address);
    hipModuleLoadData = cuModuleLoadData(module: Address, image: Address);
    hipModuleGetFunction = cuModuleGetFunction(function: Address, module: Handle, name: Address);
    hipMemGetInfo = cuMemGetInfo_v2(free: Address, total: Address);
    hipMalloc = cuMemAlloc_v2(start: Address, bytes: usize);
    hipMallocAsync = cuMemAllocAsync(start: Address, bytes: usize, stream: Handle);
    hipFreeAsync = cuMemFreeAsync(start: Address, stream: Handle);
    hipMemsetD32Async = cuMemsetD32Async(start: Address, word: c_uint, count: usize, stream: Handle);
    hipHostRegister = cuMemHostRegister_v2(start: Address, bytes: usize, flags: c_uint);
    hipHostUnregister = cuMemHostUnregister(start: Address);
    hipHostGetDevicePointer = cuMemHostGetDevicePointer_v2(address: Address, host: Address, flags: c_uint);
    hipMemGetAddressRange = cuMemGetAddressRange_v2(start: Address, bytes: Address, address: Address);
    hipStreamDestroy = cuStreamDestroy_v2(stream: Handle);
    hipStreamQuery = cuStreamQuery(stream: Handle);
    hipStreamSynchronize = cuStreamSynchronize(stream: Handle);
    hipStreamWaitEvent = cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    hipEventCreateWithFlags = cuEventCreate(event: Address, flags: c_uint);
    hipEventDestroy = cuEventDestroy_v2(event: Handle);
    hipEventRecord = cuEventRecord(event: Handle, stream: Handle);
    hipEventQuery = cuEventQuery(event: Handle);
    hipEventElapsedTime = cuEventElapsedTime(milliseconds: Address, start: Handle, end: Handle);
    hipThreadExchangeStreamCaptureMode = cuThreadExchangeStreamCaptureMode(mode: Address);
    hipStreamBeginCapture = cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    hipStreamEndCapture = cuStreamEndCapture(stream: Handle, graph: Address);
    hipGraphInstantiateWithFlags = cuGraphInstantiateWithFlags(executable: Address, graph: Handle, flags: u64);
    hipGraphLaunch = cuGraphLaunch(executable: Handle, stream: Handle);
    hipGraphExecDestroy = cuGraphExecDestroy(executable: Handle);
    hipGraphDestroy = cuGraphDestroy(graph: Handle);
    hipMemCreate = cuMemCreate(handle: *mut Handle, bytes: usize, properties: *const [c_int; 8], flags: u64);
    hipMemAddressReserve = cuMemAddressReserve(base: *mut Address, bytes: usize, align: usize, at: Address, flags: u64);
    hipMemAddressFree = cuMemAddressFree(start: Address, bytes: usize);
    hipMemUnmap = cuMemUnmap(start: Address, bytes: usize);
    hipMemSetAccess = cuMemSetAccess(start: Address, bytes: usize, grants: *const [c_int; 3], count: usize);
}

unsafe extern "C" {
    pub fn cuInit(flags: c_uint) -> Result;
    pub fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, ordinal: c_int) -> Result;
    pub fn cuDevicePrimaryCtxRetain(context: *mut Handle, ordinal: c_int) -> Result;
    pub fn cuCtxPushCurrent_v2(context: Handle) -> Result;
    pub fn cuCtxPopCurrent_v2(context: Address) -> Result;
    pub fn cuMemFree_v2(start: Address) -> Result;
    pub fn cuMemcpyAsync(to: Address, from: Address, bytes: usize, stream: Handle) -> Result;
    pub fn cuMemGetAllocationGranularity(bytes: Address, properties: &[c_int; 8], which: c_int) -> Result;
    pub fn cuMemRelease(handle: Handle) -> Result;
    pub fn cuMemMap(start: Address, bytes: usize, offset: usize, handle: Handle, flags: u64) -> Result;
    pub fn cuMemRetainAllocationHandle(handle: *mut Handle, address: Address) -> Result;
    pub fn cuMemExportToShareableHandle(descriptor: *mut c_int, handle: Handle, kind: c_int, flags: u64) -> Result;
    pub fn cuMemImportFromShareableHandle(handle: *mut Handle, descriptor: usize, kind: c_int) -> Result;
    pub fn cuStreamCreate(stream: Address, flags: c_uint) -> Result;
    pub fn cuStreamGetCaptureInfo_v2(
        stream: Handle,
        status: Address,
        id: Address,
        _: usize,
        _: usize,
        _: usize,
    ) -> Result;
    pub fn cuLaunchKernel(
        function: Handle,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        threads_x: c_uint,
        threads_y: c_uint,
        threads_z: c_uint,
        shared: c_uint,
        stream: Handle,
        arguments: Address,
        extra: *const [usize; 5],
    ) -> Result;
}
