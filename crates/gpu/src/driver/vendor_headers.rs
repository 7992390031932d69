//! Checks our hand-written table against NVIDIA's headers, by having a C++ compiler assert each fact.

use std::io::Write;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::table::*;

const SIZES: &str = "
#include <stddef.h>
#include <type_traits>
#include <utility>
template <class Status, class... Arguments> std::index_sequence<sizeof(Arguments)...> sizes(Status (*)(Arguments...));
";

const PRELUDE: &str = "
#include <cuda.h>
#include <nvrtc.h>
// CUDA 13's header declares only the next version, which has one more argument. The driver has both.
extern \"C\" CUresult cuStreamGetCaptureInfo_v2(
    CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, size_t*);
";

/// Each is our value, and a C++ expression for the vendor's.
macro_rules! facts {
    ($($ours:expr => $theirs:literal,)*) => { vec![$(($ours as usize, $theirs)),*] };
}
pub(super) use facts;

fn all_facts() -> Vec<(usize, &'static str)> {
    facts! {
        ERROR_INVALID_VALUE => "CUDA_ERROR_INVALID_VALUE",
        ERROR_OUT_OF_MEMORY => "CUDA_ERROR_OUT_OF_MEMORY",
        ERROR_NOT_SUPPORTED => "CUDA_ERROR_NOT_SUPPORTED",
        ATTRIBUTE_WARP_SIZE => "CU_DEVICE_ATTRIBUTE_WARP_SIZE",
        ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED => "CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
        ERROR_NOT_READY => "CUDA_ERROR_NOT_READY",
        ATTRIBUTE_MAX_THREADS_PER_BLOCK => "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK",
        ATTRIBUTE_MULTIPROCESSOR_COUNT => "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
        ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        ATTRIBUTE_COMPUTE_MODE => "CU_DEVICE_ATTRIBUTE_COMPUTE_MODE",
        LIMIT_STACK_SIZE => "CU_LIMIT_STACK_SIZE",
        FUNCTION_LOCAL_SIZE_BYTES => "CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES",
        POINTER_MEMORY_TYPE => "CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
        POINTER_IS_MANAGED => "CU_POINTER_ATTRIBUTE_IS_MANAGED",
        RANGE_HANDLE_DMA_BUF => "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD",
        ATTRIBUTE_RDMA_WITH_VMM_SUPPORTED => "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED",
        MEMORY_TYPE_DEVICE => "CU_MEMORYTYPE_DEVICE",
        STREAM_NON_BLOCKING => "CU_STREAM_NON_BLOCKING",
        HOST_REGISTER_PORTABLE_AND_MAPPED => "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP",
        HANDLE_TYPE_POSIX_FD => "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
        ALLOCATION_PINNED => "CU_MEM_ALLOCATION_TYPE_PINNED",
        LOCATION_DEVICE => "CU_MEM_LOCATION_TYPE_DEVICE",
        ACCESS_READ_WRITE => "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
        CAPTURE_MODE_THREAD_LOCAL => "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL",
        CAPTURE_MODE_RELAXED => "CU_STREAM_CAPTURE_MODE_RELAXED",
        MEM_OP_WAIT_VALUE_32 => "CU_STREAM_MEM_OP_WAIT_VALUE_32",
        MEM_OP_WRITE_VALUE_32 => "CU_STREAM_MEM_OP_WRITE_VALUE_32",
        MEM_OP_WAIT_VALUE_64 => "CU_STREAM_MEM_OP_WAIT_VALUE_64",
        MEM_OP_WRITE_VALUE_64 => "CU_STREAM_MEM_OP_WRITE_VALUE_64",
        EVENT_DISABLE_TIMING => "CU_EVENT_DISABLE_TIMING",
        ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS => "CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS",
        WAIT_VALUE_GEQ => "CU_STREAM_WAIT_VALUE_GEQ",
        LAUNCH_PARAM_BUFFER_POINTER => "CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT",
        LAUNCH_PARAM_BUFFER_SIZE => "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT",
        LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION => "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
        size_of::<LaunchConfig>() => "sizeof(CUlaunchConfig)",
        offset_of!(LaunchConfig, threads) => "offsetof(CUlaunchConfig, blockDimX)",
        offset_of!(LaunchConfig, shared_bytes) => "offsetof(CUlaunchConfig, sharedMemBytes)",
        offset_of!(LaunchConfig, stream) => "offsetof(CUlaunchConfig, hStream)",
        offset_of!(LaunchConfig, attributes) => "offsetof(CUlaunchConfig, attrs)",
        offset_of!(LaunchConfig, attribute_count) => "offsetof(CUlaunchConfig, numAttrs)",
        size_of::<LaunchAttribute>() => "sizeof(CUlaunchAttribute)",
        offset_of!(LaunchAttribute, value) => "offsetof(CUlaunchAttribute, value)",
        size_of::<Location>() => "sizeof(CUmemLocation)",
        offset_of!(Location, id) => "offsetof(CUmemLocation, id)",
        size_of::<AllocationProperties>() => "sizeof(CUmemAllocationProp)",
        offset_of!(AllocationProperties, handle_types) => "offsetof(CUmemAllocationProp, requestedHandleTypes)",
        offset_of!(AllocationProperties, location) => "offsetof(CUmemAllocationProp, location)",
        offset_of!(AllocationProperties, is_rdma_capable) =>
            "offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)",
        ATTRIBUTE_MULTICAST_SUPPORTED => "CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED",
        size_of::<MulticastProperties>() => "sizeof(CUmulticastObjectProp)",
        offset_of!(MulticastProperties, bytes) => "offsetof(CUmulticastObjectProp, size)",
        offset_of!(MulticastProperties, handle_types) => "offsetof(CUmulticastObjectProp, handleTypes)",
        size_of::<Access>() => "sizeof(CUmemAccessDesc)",
        offset_of!(Access, flags) => "offsetof(CUmemAccessDesc, flags)",
        size_of::<MemOp>() => "sizeof(CUstreamBatchMemOpParams)",
        offset_of!(MemOp, address) => "offsetof(CUstreamBatchMemOpParams, waitValue.address)",
        offset_of!(MemOp, value) => "offsetof(CUstreamBatchMemOpParams, waitValue.value)",
        offset_of!(MemOp, flags) => "offsetof(CUstreamBatchMemOpParams, waitValue.flags)",
        offset_of!(MemOp, address) => "offsetof(CUstreamBatchMemOpParams, writeValue.address)",
        offset_of!(MemOp, value) => "offsetof(CUstreamBatchMemOpParams, writeValue.value64)",
        offset_of!(MemOp, flags) => "offsetof(CUstreamBatchMemOpParams, writeValue.flags)",
    }
}

#[test]
fn the_table_agrees_with_nvidias_headers() {
    let home = std::env::var_os("CUDA_HOME");
    let include = home.as_ref().map_or("/usr/local/cuda".into(), PathBuf::from).join("include");
    if home.is_none() && !include.exists() {
        let _ = writeln!(std::io::stderr(), "skipped the_table_agrees_with_nvidias_headers: CUDA_HOME is not set");
        return;
    }
    assert_in_headers(
        &include,
        PRELUDE,
        all_facts(),
        Cuda::SIGNATURES.iter().chain(Multicast::SIGNATURES).chain(Nvrtc::SIGNATURES),
    );
}

pub(super) fn assert_in_headers<'a>(
    include: &Path,
    prelude: &str,
    facts: Vec<(usize, &str)>,
    signatures: impl Iterator<Item = &'a (&'a str, &'a [usize])>,
) {
    let values = facts.into_iter().map(|(ours, theirs)| format!("static_assert(({theirs}) == {ours});\n"));
    let functions = signatures.map(|(name, sizes)| {
        let sizes = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        format!("static_assert(std::is_same_v<decltype(sizes({name})), std::index_sequence<{sizes}>>, \"{name}\");\n")
    });
    let source = prelude.to_owned() + SIZES + &values.chain(functions).collect::<String>();

    let mut command = Command::new("c++");
    command.args(["-std=c++17", "-fsyntax-only", "-x", "c++", "-", "-I"]).arg(include);
    let mut compiler = command.stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
