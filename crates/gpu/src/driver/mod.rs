//! Loading the vendor's libraries, and turning their statuses into errors.

mod compiler;
pub mod table;
#[cfg(test)]
mod vendor_headers;

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;
use oxccl_core::{Error, Result, Settings, error, log};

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
    /// The machine has no NVIDIA GPU for us, which is no fault.
    Absent(Error),
    /// It seems to have one, but that does not work.
    Broken(Error),
}

impl Cuda {
    /// The process's driver, loaded and initialised on first use.
    pub fn get(settings: &Settings) -> Result<&'static Self, Unavailable> {
        static DRIVER: OnceLock<Result<Cuda, Unavailable>> = OnceLock::new();
        log::find_device_with(|| DRIVER.get()?.as_ref().ok()?.current_device());
        DRIVER.get_or_init(|| Self::load(settings.cuda_library.as_deref())).as_ref().map_err(Clone::clone)
    }

    fn load(chosen: Option<&Path>) -> Result<Self, Unavailable> {
        let unusable = |cause: String| error!(Device, "cannot use the CUDA driver, 12.0 or later: {cause}");
        let library = open(&[chosen.unwrap_or(Path::new("libcuda.so.1")).into()]).map_err(|cause| match chosen {
            Some(_) => Unavailable::Broken(unusable(format!("OXCCL_CUDA_LIBRARY: {cause}"))),
            None => Unavailable::Absent(unusable(cause)),
        })?;
        let driver = Self::resolve(library).map_err(|cause| Unavailable::Broken(unusable(cause)))?;
        // SAFETY: it takes no pointers.
        let status = unsafe { (driver.cuInit)(0) };
        if status == 0 {
            return Ok(driver);
        }
        let error = driver.error("cuInit", status);
        // Unloading a driver that has been called is not safe.
        std::mem::forget(driver);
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
        let mut name = ptr::null();
        // SAFETY: on success the driver points `name` at a static C string.
        let name = unsafe {
            if (self.cuGetErrorName)(status, &mut name) == 0 { CStr::from_ptr(name) } else { c"an unknown error" }
        };
        error!(Device, "{function} failed with {} ({status})", name.to_string_lossy())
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
