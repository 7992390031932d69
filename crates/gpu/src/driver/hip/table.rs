//! The part of HIP's interface that oxccl calls. Where CUDA's table has a type or a constant, HIP's is the same.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

use crate::driver::table::{
    Access, Address, AllocationProperties, ERROR_NOT_SUPPORTED, Handle, Location, Status, function_table,
};

pub const ERROR_NO_DEVICE: Status = 100;
pub const ERROR_INVALID_DEVICE: Status = 101;
pub const ERROR_PEER_ACCESS_ALREADY_ENABLED: Status = 704;

pub const ATTRIBUTE_COMPUTE_MODE: c_int = 6;
pub const ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 56;
pub const ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 63;
pub const ATTRIBUTE_WARP_SIZE: c_int = 87;
pub const ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED: c_int = 89;
pub const ATTRIBUTE_WALL_CLOCK_RATE: c_int = 10017;

pub const MEMORY_TYPE_UNREGISTERED: c_uint = 0;
pub const MALLOC_UNCACHED: c_uint = 3;
/// From HIP 7.0.2.
pub const ALLOCATION_UNCACHED: c_int = 0x4000_0000;
pub const MEMCPY_DEFAULT: c_int = 4;
pub const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub const LAUNCH_PARAM_END: usize = 3;
pub const STREAM_LEGACY: usize = 1;
pub const STREAM_PER_THREAD: usize = 2;

/// `hipIpcMemHandle_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [[u8; 32]; 2]);

/// `hipPointerAttribute_t`.
#[derive(Default)]
#[repr(C)]
pub struct PointerAttributes {
    pub kind: c_uint,
    pub device: c_int,
    pub on_device: Address,
    pub on_host: Address,
    pub is_managed: c_uint,
    pub flags: c_uint,
}

/// `hipDeviceProp_tR0600`.
#[repr(C, align(8))]
pub struct DeviceProperties {
    pub before: [u8; 1160],
    pub architecture: [u8; 256],
    pub after: [u8; 56],
}

// All that HIP 6.3 has.
function_table!(Hip {
    hipInit(c_uint);
    hipRuntimeGetVersion(*mut c_int);
    hipGetLastError();
    hipGetDeviceCount(*mut c_int);
    hipDeviceGetName(*mut c_char, c_int, c_int);
    hipDeviceGetUuid(*mut [u8; 16], c_int);
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    hipDeviceGetAttribute(*mut c_int, c_int, c_int);
    hipGetDevicePropertiesR0600(*mut DeviceProperties, c_int);
    hipDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    hipDeviceEnablePeerAccess(c_int, c_uint);
    hipGetDevice(*mut c_int);
    hipSetDevice(c_int);

    hipModuleLoadData(*mut Handle, *const c_void);
    hipModuleGetFunction(*mut Handle, Handle, *const c_char);
    hipModuleLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void
    );

    hipMemGetInfo(*mut usize, *mut usize);
    hipMalloc(*mut Address, usize);
    hipExtMallocWithFlags(*mut Address, usize, c_uint);
    hipFree(Address);
    hipMallocAsync(*mut Address, usize, Handle);
    hipFreeAsync(Address, Handle);
    hipMemcpyAsync(Address, Address, usize, c_int, Handle);
    hipMemsetD32Async(Address, c_uint, usize, Handle);
    hipHostRegister(*mut c_void, usize, c_uint);
    hipHostUnregister(*mut c_void);
    hipHostGetDevicePointer(*mut Address, *mut c_void, c_uint);
    hipMemGetAddressRange(*mut Address, *mut usize, Address);
    hipPointerGetAttributes(*mut PointerAttributes, Address);
    hipIpcGetMemHandle(*mut IpcHandle, Address);
    hipIpcOpenMemHandle(*mut Address, IpcHandle, c_uint);
    hipIpcCloseMemHandle(Address);

    hipMemGetAllocationGranularity(*mut usize, *const AllocationProperties, c_int);
    hipMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    hipMemRetainAllocationHandle(*mut u64, *mut c_void);
    hipMemRelease(u64);
    hipMemExportToShareableHandle(*mut c_void, u64, c_int, u64);
    hipMemImportFromShareableHandle(*mut u64, *mut c_void, c_int);
    hipMemAddressReserve(*mut Address, usize, usize, Address, u64);
    hipMemAddressFree(Address, usize);
    hipMemMap(Address, usize, usize, u64, u64);
    hipMemUnmap(Address, usize);
    hipMemSetAccess(Address, usize, *const Access, usize);
    hipMemGetAccess(*mut u64, *const Location, *mut c_void);

    hipStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    hipStreamDestroy(Handle);
    hipStreamQuery(Handle);
    hipStreamSynchronize(Handle);
    hipStreamWaitEvent(Handle, Handle, c_uint);

    hipEventCreateWithFlags(*mut Handle, c_uint);
    hipEventDestroy(Handle);
    hipEventRecord(Handle, Handle);
    hipEventQuery(Handle);
    hipEventElapsedTime(*mut f32, Handle, Handle);

    hipThreadExchangeStreamCaptureMode(*mut c_int);
    hipStreamBeginCapture(Handle, c_int);
    hipStreamEndCapture(Handle, *mut Handle);
    hipStreamGetCaptureInfo(Handle, *mut c_int, *mut u64);
    hipGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    hipGraphLaunch(Handle, Handle);
    hipGraphExecDestroy(Handle);
    hipGraphDestroy(Handle);
});

// From HIP 7.1.
function_table!(StreamIds {
    hipStreamGetId(Handle, *mut u64);
});

// Of the library below HIP. HIP's own export, from 7.0, does not say where in the dma-buf the range starts.
function_table!(Hsa {
    hsa_amd_portable_export_dmabuf(Address, usize, *mut c_int, *mut u64);
});
