//! The HIP runtime, over the simulated driver. It has the habits of HIP 6.3 that a caller must mind.

mod driver;
mod memory;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_uint};
use std::sync::Mutex;

use self::driver::*;
use crate::abi::{Address, Error, Handle, Out, Result, lock, require};
use crate::context;
use crate::device::{self, Gpu, Machine, PeerAccess};

thread_local! {
    static LAST_ERROR: Cell<Result> = const { Cell::new(Ok(())) };
}

/// A thread starts on the first device, and keeps an error until it is asked for it.
fn call(body: impl FnOnce() -> Result) -> Result {
    let outcome = if context::current().is_ok() { body() } else { make_current(0).and_then(|()| body()) };
    if outcome.is_err_and(|error| error != Error::NOT_READY) {
        LAST_ERROR.set(outcome);
    }
    outcome
}

fn make_current(ordinal: c_int) -> Result {
    let mut context = 0;
    // SAFETY: the first pointer is to a live local, and the second may be null.
    unsafe {
        cuDevicePrimaryCtxRetain(&mut context, ordinal)?;
        let _ = cuCtxPopCurrent_v2(0);
        cuCtxPushCurrent_v2(context)
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipInit(flags: c_uint) -> Result {
    // SAFETY: it takes no pointers.
    unsafe { cuInit(flags) }
}

#[unsafe(no_mangle)]
extern "C" fn hipRuntimeGetVersion(version: Out<c_int>) -> Result {
    version.set(60_300_000)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Result {
    LAST_ERROR.replace(Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: c_int) -> *const c_char {
    let name = match code {
        1 => c"hipErrorInvalidValue",
        2 => c"hipErrorOutOfMemory",
        100 => c"hipErrorNoDevice",
        101 => c"hipErrorInvalidDevice",
        _ => c"hipErrorUnknown",
    };
    name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(ordinal: c_int) -> Result {
    call(|| make_current(ordinal))
}

/// Many of AMD's GPUs have none.
#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetUuid(uuid: Out<[u8; 16]>, ordinal: c_int) -> Result {
    call(|| device::gpu(ordinal).and(uuid.set([0; 16])))
}

fn attribute(attribute: c_int, ordinal: c_int) -> Result<c_int> {
    const COMPUTE_MODE: c_int = 6;
    const MAX_THREADS_PER_BLOCK: c_int = 56;
    const MULTIPROCESSOR_COUNT: c_int = 63;
    const VIRTUAL_MEMORY_SUPPORTED: c_int = 89;
    const WALL_CLOCK_RATE: c_int = 10017;

    let drivers = match attribute {
        COMPUTE_MODE => 20,
        MAX_THREADS_PER_BLOCK => 1,
        MULTIPROCESSOR_COUNT => 16,
        WARP_SIZE => 10,
        VIRTUAL_MEMORY_SUPPORTED => return Ok(1),
        WALL_CLOCK_RATE => return Ok(1_000_000),
        _ => return Err(Error::INVALID_VALUE),
    };
    let mut value = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { cuDeviceGetAttribute(&mut value, drivers, ordinal) }.map(|()| value)
}
const WARP_SIZE: c_int = 87;

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetAttribute(value: Out<c_int>, which: c_int, ordinal: c_int) -> Result {
    call(|| value.set(attribute(which, ordinal)?))
}

/// The target is the driver's, so the two share their compiler and its cache, unless `OXCCL_SIM_TARGETS` names each
/// GPU's.
#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0600(properties: Out<[u8; 1472]>, ordinal: c_int) -> Result {
    const ARCHITECTURE: usize = 1160;
    call(|| {
        let (own, named) = (format!("sm_0{}", attribute(WARP_SIZE, ordinal)?), std::env::var("OXCCL_SIM_TARGETS"));
        let target = named.as_ref().ok().and_then(|all| all.split(',').nth(ordinal as usize)).unwrap_or(&own);
        let (name, mut all) = (format!("{target}:sramecc+:xnack-"), [0; _]);
        all[ARCHITECTURE..][..name.len()].copy_from_slice(name.as_bytes());
        properties.set(all)
    })
}

fn can_reach(gpu: Gpu, peer: Gpu) -> Result<bool> {
    Ok(gpu != peer && Machine::get()?.peer_access != PeerAccess::No)
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceCanAccessPeer(can: Out<c_int>, ordinal: c_int, peer: c_int) -> Result {
    call(|| can.set(can_reach(device::gpu(ordinal)?, device::gpu(peer)?)?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint) -> Result {
    const ALREADY_ENABLED: Error = Error::new(704);
    static ENABLED: Mutex<BTreeSet<(Gpu, Gpu)>> = Mutex::new(BTreeSet::new());
    call(|| {
        let (gpu, peer) = (context::current()?, device::gpu(peer)?);
        require(flags == 0 && can_reach(gpu, peer)?)?;
        if lock(&ENABLED).insert((gpu, peer)) { Ok(()) } else { Err(ALREADY_ENABLED) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLaunchKernel(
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
    extra: Option<&[usize; 5]>,
) -> Result {
    const END: usize = 3;
    call(|| {
        let Some(&[a, b, c, d, END]) = extra else { return Err(Error::INVALID_VALUE) };
        let extra = [a, b, c, d, 0];
        crate::stack::make_room(crate::module::function(function)?)?;
        // SAFETY: the caller's promise, and the list now ends as the driver's does.
        unsafe { cuLaunchKernel(function, x, y, z, threads_x, threads_y, threads_z, shared, stream, arguments, &extra) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipStreamCreateWithPriority(stream: Address, flags: c_uint, _priority: c_int) -> Result {
    // SAFETY: the caller's promise.
    call(|| unsafe { cuStreamCreate(stream, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipStreamGetCaptureInfo(stream: Handle, status: Address, id: Address) -> Result {
    // SAFETY: the caller's promise, and the other results may be declined.
    call(|| unsafe { cuStreamGetCaptureInfo_v2(stream, status, id, 0, 0, 0) })
}
