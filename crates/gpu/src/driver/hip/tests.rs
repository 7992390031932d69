//! Checks against AMD's own headers and runtime, neither of which needs a GPU, and on the simulated one.

use std::io::Write;
use std::mem::offset_of;
use std::path::PathBuf;

use oxccl_core::Settings;

use super::table::*;
use super::*;
use crate::driver::table::{self as shared, Access, AllocationProperties, Location};
use crate::driver::vendor_headers::{assert_in_headers, facts};
use crate::shareable::{AddressRange, Physical};
use crate::{Allocation, Event, Gpu, Vendor};

const PRELUDE: &str = "
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>
// C++ has more of this name.
#define hipMallocAsync static_cast<hipError_t (*)(void**, size_t, hipStream_t)>(hipMallocAsync)
// A number that is cast to a pointer is no constant, so this takes the digit before the last bracket of its text.
#define TEXT(it) #it
#define NUMBER(it) (TEXT(it)[sizeof TEXT(it) - 3] - '0')
";

fn all_facts() -> Vec<(usize, &'static str)> {
    facts! {
        ERROR_NO_DEVICE => "hipErrorNoDevice",
        ERROR_INVALID_DEVICE => "hipErrorInvalidDevice",
        ERROR_PEER_ACCESS_ALREADY_ENABLED => "hipErrorPeerAccessAlreadyEnabled",
        ATTRIBUTE_COMPUTE_MODE => "hipDeviceAttributeComputeMode",
        ATTRIBUTE_MAX_THREADS_PER_BLOCK => "hipDeviceAttributeMaxThreadsPerBlock",
        ATTRIBUTE_MULTIPROCESSOR_COUNT => "hipDeviceAttributeMultiprocessorCount",
        ATTRIBUTE_WARP_SIZE => "hipDeviceAttributeWarpSize",
        ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED => "hipDeviceAttributeVirtualMemoryManagementSupported",
        ATTRIBUTE_WALL_CLOCK_RATE => "hipDeviceAttributeWallClockRate",
        MEMORY_TYPE_UNREGISTERED => "hipMemoryTypeUnregistered",
        MALLOC_UNCACHED => "hipDeviceMallocUncached",
        ALLOCATION_UNCACHED => "hipMemAllocationTypeUncached",
        MEMCPY_DEFAULT => "hipMemcpyDefault",
        IPC_LAZY_ENABLE_PEER_ACCESS => "hipIpcMemLazyEnablePeerAccess",
        LAUNCH_PARAM_END => "NUMBER(HIP_LAUNCH_PARAM_END)",
        STREAM_LEGACY => "NUMBER(hipStreamLegacy)",
        STREAM_PER_THREAD => "NUMBER(hipStreamPerThread)",
        size_of::<IpcHandle>() => "sizeof(hipIpcMemHandle_t)",
        size_of::<PointerAttributes>() => "sizeof(hipPointerAttribute_t)",
        offset_of!(PointerAttributes, kind) => "offsetof(hipPointerAttribute_t, type)",
        offset_of!(PointerAttributes, on_device) => "offsetof(hipPointerAttribute_t, devicePointer)",
        offset_of!(PointerAttributes, is_managed) => "offsetof(hipPointerAttribute_t, isManaged)",
        size_of::<DeviceProperties>() => "sizeof(hipDeviceProp_tR0600)",
        offset_of!(DeviceProperties, architecture) => "offsetof(hipDeviceProp_tR0600, gcnArchName)",

        // What the adapters pass on as it is.
        shared::ERROR_INVALID_VALUE => "hipErrorInvalidValue",
        shared::ERROR_OUT_OF_MEMORY => "hipErrorOutOfMemory",
        shared::ERROR_NOT_READY => "hipErrorNotReady",
        shared::ERROR_NOT_SUPPORTED => "hipErrorNotSupported",
        shared::MEMORY_TYPE_DEVICE => "hipMemoryTypeDevice",
        shared::STREAM_NON_BLOCKING => "hipStreamNonBlocking",
        shared::HOST_REGISTER_PORTABLE_AND_MAPPED => "hipHostRegisterPortable | hipHostRegisterMapped",
        shared::HANDLE_TYPE_POSIX_FD => "hipMemHandleTypePosixFileDescriptor",
        shared::ALLOCATION_PINNED => "hipMemAllocationTypePinned",
        shared::LOCATION_DEVICE => "hipMemLocationTypeDevice",
        shared::ACCESS_READ_WRITE => "hipMemAccessFlagsProtReadWrite",
        shared::CAPTURE_MODE_THREAD_LOCAL => "hipStreamCaptureModeThreadLocal",
        shared::CAPTURE_MODE_RELAXED => "hipStreamCaptureModeRelaxed",
        shared::EVENT_DISABLE_TIMING => "hipEventDisableTiming",
        shared::LAUNCH_PARAM_BUFFER_POINTER => "NUMBER(HIP_LAUNCH_PARAM_BUFFER_POINTER)",
        shared::LAUNCH_PARAM_BUFFER_SIZE => "NUMBER(HIP_LAUNCH_PARAM_BUFFER_SIZE)",
        0 => "hipComputeModeDefault | int(hipStreamCaptureStatusNone) | int(hipMemAllocationGranularityMinimum)",
        size_of::<Location>() => "sizeof(hipMemLocation)",
        offset_of!(Location, id) => "offsetof(hipMemLocation, id)",
        size_of::<AllocationProperties>() => "sizeof(hipMemAllocationProp)",
        offset_of!(AllocationProperties, handle_types) => "offsetof(hipMemAllocationProp, requestedHandleType)",
        offset_of!(AllocationProperties, location) => "offsetof(hipMemAllocationProp, location)",
        size_of::<Access>() => "sizeof(hipMemAccessDesc)",
        offset_of!(Access, flags) => "offsetof(hipMemAccessDesc, flags)",
    }
}

/// The folder in `variable`. Without one, the test says that it is skipped.
fn folder(variable: &str, test: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable).map(PathBuf::from);
    if folder.is_none() {
        let _ = writeln!(std::io::stderr(), "skipped {test}: {variable} is not set");
    }
    folder
}

#[test]
fn the_table_agrees_with_amds_headers() {
    let Some(include) = folder("HIP_HEADERS", "the_table_agrees_with_amds_headers") else { return };
    let signatures = Hip::SIGNATURES.iter().chain(StreamIds::SIGNATURES).chain(Hsa::SIGNATURES);
    assert_in_headers(&include, PRELUDE, all_facts(), signatures);
}

#[test]
fn amds_runtime_has_our_functions_and_may_find_no_gpu() {
    let Some(libraries) = folder("HIP_LIBRARIES", "amds_runtime_has_our_functions_and_may_find_no_gpu") else { return };
    let file = libraries.join("libamdhip64.so");
    match Runtime::start(Some(&file)) {
        Ok(runtime) => assert!(runtime.release() >= [6, 3]),
        Err(Unavailable::Absent(cause)) => assert!(cause.message().contains("hipInit failed with hipError"), "{cause}"),
        Err(Unavailable::Broken(cause)) => panic!("{cause}"),
    }
    let found = find::search().unwrap();
    assert!(Runtime::resolve(Box::leak(Box::new(found))).unwrap().hsa.is_some());
    assert_eq!(loaded_from(), file.canonicalize().ok());
}

fn simulated() -> Gpu {
    let library = |name: &str| (name == "OXCCL_HIP_LIBRARY").then(|| oxccl_sim::library().display().to_string());
    Gpu { driver: Cuda::of(Vendor::Amd, &Settings::parse(library).unwrap()).unwrap(), context: 1, ordinal: 0 }
}

#[test]
fn a_failure_names_hips_function_and_is_not_left_for_the_application() {
    let gpu = simulated();
    let plain = Allocation::private(gpu, 256).unwrap();
    let error = Physical::at(gpu, plain.address).unwrap_err();
    assert_eq!(error.message(), "hipMemGetAccess failed with hipErrorInvalidValue (1)");
    assert_eq!(
        [gpu.knows(plain.address), gpu.knows(&raw const plain as u64), gpu.knows(0)],
        [true, false, false].map(Ok)
    );
    // SAFETY: it takes no arguments.
    assert_eq!(unsafe { (runtime().required.hipGetLastError)() }, 0);
}

#[test]
fn virtual_memory_is_exported_whole_with_an_offset() {
    let gpu = simulated();
    let mut row = AddressRange::reserve(gpu, 4 << 20).unwrap();
    row.create(0, 2 << 20).and(row.create(2 << 20, 2 << 20)).unwrap();
    let start = row.address as usize;
    let region = gpu.region(start + 5000..start + (3 << 20)).unwrap();
    assert_eq!(Vec::from_iter(region.segments.into_iter().map(|it| it.dma_buf.unwrap().1)), [5000, 0]);
}

#[test]
fn the_legacy_stream_is_taken_for_the_null_one() {
    let (gpu, legacy) = (simulated(), std::ptr::without_provenance_mut(STREAM_LEGACY));
    // SAFETY: that stream always lives.
    unsafe {
        Event::at_end_of(gpu, legacy).unwrap().precede_raw(legacy).unwrap();
        gpu.is_idle(legacy).unwrap();
    }
}

#[test]
fn an_old_runtime_is_known_to_cache_windows() {
    assert!(simulated().caches_windows());
}
