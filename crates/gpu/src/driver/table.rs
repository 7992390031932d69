//! The part of the CUDA driver's interface that oxccl calls, loaded at run time. HIP fills the same table.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

/// A context, module, function, stream, event or graph.
pub type Handle = *mut c_void;
/// An address in the unified address space.
pub type Address = u64;
/// What every driver call returns: 0 for success.
pub type Status = c_int;

pub const ERROR_INVALID_VALUE: Status = 1;
pub const ERROR_OUT_OF_MEMORY: Status = 2;
pub const ERROR_NOT_READY: Status = 600;
pub const ERROR_NOT_SUPPORTED: Status = 801;

pub const ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 1;
pub const ATTRIBUTE_WARP_SIZE: c_int = 10;
pub const ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const ATTRIBUTE_COMPUTE_MODE: c_int = 20;
pub const ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED: c_int = 102;
pub const ATTRIBUTE_RDMA_WITH_VMM_SUPPORTED: c_int = 110;
pub const ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS: c_int = 122;
pub const ATTRIBUTE_MULTICAST_SUPPORTED: c_int = 132;

pub const LIMIT_STACK_SIZE: c_int = 0;
pub const FUNCTION_LOCAL_SIZE_BYTES: c_int = 3;
pub const POINTER_MEMORY_TYPE: c_int = 2;
pub const POINTER_IS_MANAGED: c_int = 8;
pub const MEMORY_TYPE_DEVICE: c_uint = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const HOST_REGISTER_PORTABLE_AND_MAPPED: c_uint = 3;
pub const HANDLE_TYPE_POSIX_FD: c_int = 1;
pub const RANGE_HANDLE_DMA_BUF: c_int = 1;
pub const ALLOCATION_PINNED: c_int = 1;
pub const LOCATION_DEVICE: c_int = 1;
pub const ACCESS_READ_WRITE: c_int = 3;
pub const CAPTURE_MODE_THREAD_LOCAL: c_int = 1;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const MEM_OP_WAIT_VALUE_32: c_int = 1;
pub const MEM_OP_WRITE_VALUE_32: c_int = 2;
pub const MEM_OP_WAIT_VALUE_64: c_int = 4;
pub const MEM_OP_WRITE_VALUE_64: c_int = 5;
/// Waits until `*address - value`, as a signed number, is not negative.
pub const WAIT_VALUE_GEQ: c_uint = 0;
pub const LAUNCH_PARAM_BUFFER_POINTER: usize = 1;
pub const LAUNCH_PARAM_BUFFER_SIZE: usize = 2;
pub const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    pub id: c_int,
    pub value: [u64; 8],
}

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: Location,
    pub before: [u8; 9],
    pub is_rdma_capable: bool,
    pub after: [u8; 6],
}

/// `CUmulticastObjectProp`.
#[repr(C)]
pub struct MulticastProperties {
    pub gpus: c_uint,
    pub bytes: usize,
    pub handle_types: u64,
    pub flags: u64,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// `CUstreamBatchMemOpParams`, as a wait or a write.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemOp {
    pub operation: c_int,
    pub address: Address,
    pub value: u64,
    pub flags: c_uint,
    pub reserved: [u64; 2],
}

/// Declares a table of a library's functions, each of which returns a [`Status`].
macro_rules! function_table {
    ($table:ident { $($name:ident($($argument:ty),*);)* }) => {
        #[allow(non_snake_case)]
        #[cfg_attr(test, allow(dead_code))]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        // Not every table needs all of it.
        #[allow(dead_code)]
        impl $table {
            pub const UNSUPPORTED: Self = Self {$($name: {
                extern "C" fn refuse($(_: $argument),*) -> Status {
                    ERROR_NOT_SUPPORTED
                }
                refuse
            },)*};

            /// Each function's name, and the sizes of its arguments.
            #[cfg(test)]
            pub const SIGNATURES: &[(&str, &[usize])] = &[$((stringify!($name), &[$(size_of::<$argument>()),*])),*];

            pub fn resolve(library: Library) -> Result<Self, String> {
                Self::resolve_in(&library).inspect(|_| std::mem::forget(library))
            }

            /// The library must stay loaded for good.
            pub fn resolve_in(library: &Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: the type is the vendor's declaration.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| concat!("it is too old to have ", stringify!($name)))?,)*
                })
            }
        }
    };
}
// The simulator's tests take this file alone.
#[allow(unused_imports)]
pub(super) use function_table;

function_table!(Cuda {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);

    cuCtxGetCurrent(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSynchronize();
    cuCtxGetLimit(*mut usize, c_int);
    cuCtxSetLimit(c_int, usize);

    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncGetAttribute(*mut c_int, c_int, Handle);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);

    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut Address, usize);
    cuMemFree_v2(Address);
    cuMemAllocAsync(*mut Address, usize, Handle);
    cuMemFreeAsync(Address, Handle);
    cuMemcpyAsync(Address, Address, usize, Handle);
    cuMemsetD32Async(Address, c_uint, usize, Handle);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut Address, *mut c_void, c_uint);
    cuMemGetAddressRange_v2(*mut Address, *mut usize, Address);
    cuMemGetHandleForAddressRange(*mut c_void, Address, usize, c_int, u64);
    cuPointerGetAttribute(*mut c_void, c_int, Address);

    cuMemGetAllocationGranularity(*mut usize, *const AllocationProperties, c_int);
    cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    cuMemRetainAllocationHandle(*mut u64, *mut c_void);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_void, u64, c_int, u64);
    cuMemImportFromShareableHandle(*mut u64, *mut c_void, c_int);
    cuMemAddressReserve(*mut Address, usize, usize, Address, u64);
    cuMemAddressFree(Address, usize);
    cuMemMap(Address, usize, usize, u64, u64);
    cuMemUnmap(Address, usize);
    cuMemSetAccess(Address, usize, *const Access, usize);

    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamGetId(Handle, *mut u64);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuStreamBatchMemOp_v2(Handle, c_uint, *mut MemOp, c_uint);

    cuEventCreate(*mut Handle, c_uint);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);

    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuStreamBeginCapture_v2(Handle, c_int);
    cuStreamEndCapture(Handle, *mut Handle);
    cuStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphLaunch(Handle, Handle);
    cuGraphExecDestroy(Handle);
    cuGraphDestroy(Handle);
});

// Apart, since CUDA 12.0 lacks them.
function_table!(Multicast {
    cuMulticastGetGranularity(*mut usize, *const MulticastProperties, c_int);
    cuMulticastCreate(*mut u64, *const MulticastProperties);
    cuMulticastAddDevice(u64, c_int);
    cuMulticastBindMem(u64, usize, u64, usize, usize, u64);
    cuMulticastUnbind(u64, c_int, usize, usize);
});

// For the tests of the simulated GPU. The library calls NVRTC in another process.
#[cfg(test)]
function_table!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut c_char);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
});
