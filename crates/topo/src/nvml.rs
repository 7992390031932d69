//! What NVIDIA's management library adds: NVLinks and MIG instances. It ignores `CUDA_VISIBLE_DEVICES`.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;

use libloading::Library;
use oxccl_core::log;

use crate::machine::{Gpu, Machine, Partition, Peer};
use crate::pci::BusId;
use crate::peers::nvlink_megabytes_per_s;

type Device = *mut c_void;

const MAX_NVLINKS: c_uint = 18;
const ENABLED: c_uint = 1;
const REMOTE_GPU: c_uint = 0;
const REMOTE_PROCESSOR: c_uint = 1;

/// `nvmlPciInfo_t`.
#[derive(Default)]
#[repr(C)]
struct PciInfo {
    before: [u32; 9],
    bus_id: [u8; 32],
}

/// Calls a function of the library, and gives `Some` if it is there and succeeds. It trusts the types, so is unsafe.
macro_rules! nvml {
    ($library:expr, $function:ident($($argument:expr => $kind:ty),*)) => {
        $library
            .get::<unsafe extern "C" fn($($kind),*) -> c_int>(stringify!($function))
            .ok()
            .and_then(|function| (function($($argument),*) == 0).then_some(()))
    };
}

impl Machine {
    /// Adds what the NVML at `library` knows, if it is there and works.
    #[must_use]
    pub fn with_nvml(mut self, library: &Path) -> Self {
        // SAFETY: the vendor's library may be loaded at any time.
        match unsafe { Library::new(library) }.ok().and_then(Nvml::start) {
            Some(nvml) => self.gpus.extend(nvml.gpus()),
            None => log!(Graph, "topology: {} is missing or does not start, so no NVLink is known", library.display()),
        }
        self
    }
}

/// The started library.
struct Nvml(&'static Library);

impl Nvml {
    fn start(library: Library) -> Option<Self> {
        // Unloading a driver that has been called is not safe.
        let library = Box::leak(Box::new(library));
        // SAFETY: it takes no arguments.
        unsafe { nvml!(library, nvmlInit_v2()) }.map(|()| Self(library))
    }

    fn gpus(&self) -> impl Iterator<Item = (BusId, Gpu)> {
        let mut count = 0;
        // SAFETY: the type is the vendor's, and the pointer is to a live local.
        unsafe { nvml!(self.0, nvmlDeviceGetCount_v2(&mut count => *mut c_uint)) };
        (0..count).filter_map(|index| self.gpu(index))
    }

    fn gpu(&self, index: c_uint) -> Option<(BusId, Gpu)> {
        let (mut device, mut pci, mut major, mut minor) = (ptr::null_mut(), PciInfo::default(), 0, 0);
        // SAFETY: the types are the vendor's, the handle is its own, and the pointers are to live locals.
        let capability = unsafe {
            nvml!(self.0, nvmlDeviceGetHandleByIndex_v2(index => c_uint, &mut device => *mut Device))?;
            nvml!(self.0, nvmlDeviceGetPciInfo_v3(device => Device, &mut pci => *mut PciInfo))?;
            nvml!(self.0, nvmlDeviceGetCudaComputeCapability(
                device => Device, &mut major => *mut c_int, &mut minor => *mut c_int
            ))
        }
        .map(|()| (major * 10 + minor) as u32);
        let mut gpu = Gpu { capability, partitions: self.instances(device), ..Gpu::default() };
        for peer in (0..MAX_NVLINKS).filter_map(|link| self.peer(device, link)) {
            *gpu.links.entry(peer).or_default() += nvlink_megabytes_per_s(capability);
        }
        Some((BusId::parse(c_text(&pci.bus_id)?)?, gpu))
    }

    /// What an active link leads to. A virtual machine may hide the switches, so whatever is unknown is one.
    fn peer(&self, device: Device, link: c_uint) -> Option<Peer> {
        let (mut state, mut kind, mut pci) = (0, c_uint::MAX, PciInfo::default());
        // SAFETY: the types are the vendor's, the handle is its own, and the pointers are to live locals.
        unsafe {
            nvml!(self.0, nvmlDeviceGetNvLinkState(device => Device, link => c_uint, &mut state => *mut c_uint))?;
            nvml!(self.0, nvmlDeviceGetNvLinkRemoteDeviceType(
                device => Device, link => c_uint, &mut kind => *mut c_uint
            ));
            nvml!(self.0, nvmlDeviceGetNvLinkRemotePciInfo_v2(
                device => Device, link => c_uint, &mut pci => *mut PciInfo
            ));
        }
        match (state, kind) {
            (ENABLED, REMOTE_GPU) => BusId::parse(c_text(&pci.bus_id)?).map(Peer::Gpu),
            (ENABLED, REMOTE_PROCESSOR) => None,
            _ => (state == ENABLED).then_some(Peer::Switches),
        }
    }

    fn instances(&self, device: Device) -> Vec<Partition> {
        let mut slots = 0;
        // SAFETY: the type is the vendor's, the handle is its own, and the pointer is to a live local.
        unsafe { nvml!(self.0, nvmlDeviceGetMaxMigDeviceCount(device => Device, &mut slots => *mut c_uint)) };
        let instance = |slot| {
            let (mut instance, mut uuid) = (ptr::null_mut(), [0; 96]);
            // SAFETY: as above, and the library writes at most the given length.
            unsafe {
                nvml!(self.0, nvmlDeviceGetMigDeviceHandleByIndex(
                    device => Device, slot => c_uint, &mut instance => *mut Device
                ))?;
                nvml!(self.0, nvmlDeviceGetUUID(instance => Device, uuid.as_mut_ptr() => *mut u8, 96 => c_uint));
            }
            Some(Partition::Instance(c_text(&uuid).and_then(parse_uuid)))
        };
        (0..slots).filter_map(instance).collect()
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: it takes no arguments, and the library counts its users.
        unsafe { nvml!(self.0, nvmlShutdown()) };
    }
}

fn c_text(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}

/// From `MIG-` and 32 digits in groups.
fn parse_uuid(text: &str) -> Option<[u8; 16]> {
    u128::from_str_radix(&text.strip_prefix("MIG-")?.replace('-', ""), 16).ok().map(u128::to_be_bytes)
}
