//! The simulated machine and its GPUs.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::OnceLock;

use crate::abi::{Error, Out, Result, require};

pub const MAX_GPUS: usize = 8;

/// A GPU's ordinal, which has been checked.
pub type Gpu = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum PeerAccess {
    Yes,
    No,
    Broken,
}

pub struct Machine {
    gpus: usize,
    wave: c_int,
    multiprocessors: c_int,
    pub peer_access: PeerAccess,
    pub has_multicast: bool,
}

static MACHINE: OnceLock<Result<Machine>> = OnceLock::new();

impl Machine {
    pub fn get() -> Result<&'static Self> {
        MACHINE.get().and_then(|machine| machine.as_ref().ok()).ok_or(Error::NOT_INITIALIZED)
    }

    pub fn max_threads(&self) -> c_int {
        4 * self.wave
    }

    fn from_environment() -> Result<Self> {
        let machine = Self {
            gpus: setting("OXCCL_SIM_GPUS", "1", |text| text.parse().ok().filter(|&gpus| gpus <= MAX_GPUS))?,
            wave: wave_setting()?,
            multiprocessors: setting("OXCCL_SIM_SMS", "4", |text| text.parse().ok().filter(|&count| count > 0))?,
            peer_access: setting("OXCCL_SIM_PEER_ACCESS", "yes", |text| match text {
                "yes" => Some(PeerAccess::Yes),
                "no" => Some(PeerAccess::No),
                "broken" => Some(PeerAccess::Broken),
                _ => None,
            })?,
            has_multicast: setting("OXCCL_SIM_MULTICAST", "no", |text| {
                (["yes", "no"].contains(&text)).then(|| text == "yes")
            })?,
        };
        if machine.gpus == 0 { Err(Error::NO_DEVICE) } else { Ok(machine) }
    }
}

pub fn gpu(ordinal: c_int) -> Result<Gpu> {
    let gpus = Machine::get()?.gpus;
    Gpu::try_from(ordinal).ok().filter(|&gpu| gpu < gpus).ok_or(Error::INVALID_DEVICE)
}

pub fn parse_wave(text: &str) -> Option<c_int> {
    text.parse().ok().filter(|wave| matches!(wave, 32 | 64))
}

pub fn wave_setting() -> Result<c_int> {
    setting("OXCCL_SIM_WAVE", "32", parse_wave)
}

fn setting<T>(name: &str, default: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
    let text = std::env::var(name).unwrap_or_else(|_| default.into());
    parse(&text).ok_or(Error::INVALID_VALUE).inspect_err(|_| eprintln!("oxccl-sim: {name} cannot be {text:?}"))
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: c_uint) -> Result {
    require(flags == 0)?;
    MACHINE.get_or_init(Machine::from_environment).as_ref().map(drop).map_err(|&error| error)
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Result {
    version.set(12_000)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Result {
    count.set(Machine::get()?.gpus as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, capacity: c_int, ordinal: c_int) -> Result {
    gpu(ordinal)?;
    require(!name.is_null() && capacity > 0)?;
    // SAFETY: the caller's buffer has `capacity` bytes.
    unsafe { libc::snprintf(name, capacity as usize, c"Simulated GPU".as_ptr()) };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut c_char, capacity: c_int, ordinal: c_int) -> Result {
    gpu(ordinal)?;
    require(!id.is_null() && capacity > 0)?;
    // SAFETY: the caller's buffer has `capacity` bytes, and the format takes one int.
    unsafe { libc::snprintf(id, capacity as usize, c"FFFF:A%d:00.0".as_ptr(), ordinal) };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, ordinal: c_int) -> Result {
    let mut bytes = *b"0 oxccl sim gpu.";
    bytes[0] += gpu(ordinal)? as u8;
    uuid.set(bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int, ordinal: c_int) -> Result {
    const MAX_THREADS_PER_BLOCK: c_int = 1;
    const WARP_SIZE: c_int = 10;
    const MULTIPROCESSOR_COUNT: c_int = 16;
    const COMPUTE_MODE: c_int = 20;
    const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
    const COMPUTE_CAPABILITY_MINOR: c_int = 76;
    const RDMA_WITH_VMM_SUPPORTED: c_int = 110;
    const CAN_USE_64_BIT_STREAM_MEM_OPS: c_int = 122;
    const MULTICAST_SUPPORTED: c_int = 132;

    gpu(ordinal)?;
    let machine = Machine::get()?;
    value.set(match attribute {
        // Kernels that take all that they can get then cost less.
        MAX_THREADS_PER_BLOCK => machine.max_threads() / 2,
        MULTIPROCESSOR_COUNT => machine.multiprocessors,
        COMPUTE_MODE => 0,
        MULTICAST_SUPPORTED => machine.has_multicast.into(),
        // No real GPU has this capability, so no kernel cache mixes the two up.
        COMPUTE_CAPABILITY_MAJOR => 0,
        COMPUTE_CAPABILITY_MINOR | WARP_SIZE => machine.wave,
        CAN_USE_64_BIT_STREAM_MEM_OPS | RDMA_WITH_VMM_SUPPORTED => 1,
        _ => return Err(Error::INVALID_VALUE),
    })
}
