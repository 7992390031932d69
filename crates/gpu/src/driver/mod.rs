//! Loading the vendor's libraries, and turning their statuses into errors.

pub mod hip;
pub mod table;
#[cfg(test)]
mod vendor_headers;

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;
use oxccl_core::{DeviceKind, Error, Result, Settings, error, log};

use serde::{Deserialize, Serialize};

use self::table::{Cuda, Status};

const ERROR_STUB_LIBRARY: Status = 34;
const ERROR_NO_DEVICE: Status = 100;

/// Calls a driver function and names it in the error. Needs `unsafe`, as the function does.
macro_rules! cuda {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let driver: &$crate::driver::table::Cuda = $driver;
        match (driver.$function)($($argument),*) {
            0 => Ok(()),
            status => Err(driver.error(stringify!($function), status)),
        }
    }};
}
pub(crate) use cuda;

/// Why there is no driver.
#[derive(Clone, Debug)]
pub enum Unavailable {
    /// The machine has no such GPU for us, which is no fault.
    Absent(Error),
    /// It seems to have one, but that does not work.
    Broken(Error),
}

/// Who made a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    /// Its GPUs run CUDA.
    Nvidia,
    /// Its GPUs run HIP.
    Amd,
}

impl Vendor {
    /// Each argument is by vendor. AMD comes first only on a sign that NVIDIA lacks: an MPI may load HIP in any job.
    fn in_order(named_by_user: [bool; 2], loaded_by_application: [bool; 2]) -> [Self; 2] {
        match (named_by_user, loaded_by_application) {
            ([false, true], _) | ([false, false], [false, true]) => [Self::Amd, Self::Nvidia],
            _ => [Self::Nvidia, Self::Amd],
        }
    }
}

impl Unavailable {
    pub fn error(&self) -> &Error {
        let (Self::Absent(error) | Self::Broken(error)) = self;
        error
    }
}

type Loaded = Result<&'static Cuda, Unavailable>;

/// By vendor. Each is loaded and initialised on first use.
static DRIVERS: [OnceLock<Loaded>; 2] = [const { OnceLock::new() }; 2];

impl Cuda {
    /// The driver that the settings choose.
    pub fn get(settings: &Settings) -> Loaded {
        static FOUND: OnceLock<Loaded> = OnceLock::new();
        log::find_device_with(|| DRIVERS.iter().find_map(|driver| driver.get()?.as_ref().ok()?.current_device()));
        match settings.device {
            DeviceKind::Cuda => Self::of(Vendor::Nvidia, settings),
            DeviceKind::Hip => Self::of(Vendor::Amd, settings),
            DeviceKind::Auto | DeviceKind::Cpu => FOUND.get_or_init(|| Self::find(settings)).clone(),
        }
    }

    /// The first that has GPUs.
    fn find(settings: &Settings) -> Loaded {
        let named = [settings.cuda_library.is_some(), settings.hip_library.is_some()];
        let [first, second] = Vendor::in_order(named, [hip::is_cuda_loaded(), hip::loaded_from().is_some()]);
        Self::of(first, settings).or_else(|reason| match reason {
            Unavailable::Broken(_) => Err(reason),
            Unavailable::Absent(_) => match Self::of(second, settings) {
                Err(Unavailable::Absent(other)) => {
                    log::info(settings, format_args!("there is no GPU: {}; {other}", reason.error()));
                    Err(reason)
                }
                outcome => outcome,
            },
        })
    }

    pub fn of(vendor: Vendor, settings: &Settings) -> Loaded {
        let load = || match vendor {
            Vendor::Nvidia => Self::load(settings.cuda_library.as_deref()),
            Vendor::Amd => hip::load(settings.hip_library.as_deref()),
        };
        DRIVERS[vendor as usize].get_or_init(load).clone()
    }

    #[inline]
    pub fn vendor(&self) -> Vendor {
        if ptr::eq(self, &hip::DRIVER) { Vendor::Amd } else { Vendor::Nvidia }
    }

    fn load(chosen: Option<&Path>) -> Loaded {
        let unusable = |cause: String| error!(Device, "cannot use the CUDA driver, 12.0 or later: {cause}");
        let library = open(&[chosen.unwrap_or(Path::new("libcuda.so.1")).into()]).map_err(|cause| match chosen {
            Some(_) => Unavailable::Broken(unusable(format!("OXCCL_CUDA_LIBRARY: {cause}"))),
            None => Unavailable::Absent(unusable(cause)),
        })?;
        let driver = Self::resolve(library).map_err(|cause| Unavailable::Broken(unusable(cause)))?;
        // SAFETY: it takes no pointers.
        let status = unsafe { (driver.cuInit)(0) };
        if status == 0 {
            return Ok(Box::leak(Box::new(driver)));
        }
        let error = driver.error("cuInit", status);
        Err(match status {
            ERROR_NO_DEVICE | ERROR_STUB_LIBRARY => Unavailable::Absent(error),
            _ => Unavailable::Broken(error),
        })
    }

    fn current_device(&self) -> Option<i32> {
        let mut ordinal = 0;
        // SAFETY: the pointer is to a live local.
        (unsafe { (self.cuCtxGetDevice)(&mut ordinal) } == 0).then_some(ordinal)
    }

    #[cold]
    pub fn error(&self, function: &str, status: Status) -> Error {
        if self.vendor() == Vendor::Amd {
            return hip::adapter_failure(function, status);
        }
        let mut name = ptr::null();
        // SAFETY: on success the driver points `name` at a static C string.
        let name = unsafe {
            if (self.cuGetErrorName)(status, &mut name) == 0 { CStr::from_ptr(name) } else { c"an unknown error" }
        };
        error!(Device, "{function} failed with {} ({status})", name.to_string_lossy())
    }
}

impl table::Multicast {
    /// Those of the driver that is loaded already.
    pub fn get(settings: &Settings) -> Result<&'static Self> {
        static CALLS: OnceLock<Result<table::Multicast, String>> = OnceLock::new();
        let path = settings.cuda_library.as_deref().unwrap_or(Path::new("libcuda.so.1"));
        let calls = CALLS.get_or_init(|| open(&[path.into()]).and_then(Self::resolve));
        calls.as_ref().map_err(|cause| error!(Unsupported, "the CUDA driver has no multicast: {cause}"))
    }
}

/// The first of `candidates` that loads.
fn open(candidates: &[PathBuf]) -> Result<Library, String> {
    let mut causes = Vec::new();
    for path in candidates {
        // SAFETY: the vendor's libraries, and those that the user names in their place, may be loaded at any time.
        match unsafe { Library::new(path) } {
            Ok(library) => return Ok(library),
            Err(cause) => causes.push(std::error::Error::source(&cause).unwrap_or(&cause).to_string()),
        }
    }
    Err(causes.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hip_comes_first_only_where_nothing_speaks_for_cuda() {
        let (none, cuda, hip, both) = ([false; 2], [true, false], [false, true], [true; 2]);
        let first = |(named, loaded)| Vendor::in_order(named, loaded)[0];
        assert_eq!([(hip, both), (none, hip)].map(first), [Vendor::Amd; 2]);
        assert_eq!([(none, none), (none, both), (cuda, hip), (both, hip)].map(first), [Vendor::Nvidia; 4]);
    }
}
