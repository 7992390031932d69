//! AMD's HIP runtime, behind the table of CUDA's driver.

mod adapters;
mod find;
pub mod table;
#[cfg(test)]
mod tests;
mod virtual_memory;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::path::Path;
use std::sync::OnceLock;

use libloading::Library;
use oxccl_core::{Error, error};

pub use self::adapters::DRIVER;
pub use self::find::{is_cuda_loaded, loaded_from};
use self::table::{ERROR_INVALID_DEVICE, ERROR_NO_DEVICE, Hip, Hsa, StreamIds};
pub use self::virtual_memory::has_uncached;
use super::table::{Cuda, ERROR_NOT_READY, Status};
use super::{Unavailable, open};

const NOT_FOUND: &str = "libamdhip64.so is not found; install ROCm, or set ROCM_PATH or OXCCL_HIP_LIBRARY";

/// As `HIP_VERSION` counts.
const fn version(major: i32, minor: i32) -> i32 {
    major * 10_000_000 + minor * 100_000
}

pub struct Runtime {
    pub required: Hip,
    pub hsa: Option<Hsa>,
    stream_ids: Option<StreamIds>,
    error_name: unsafe extern "C" fn(Status) -> *const c_char,
    version: i32,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

thread_local! {
    /// HIP's function that failed last, since callers know only the adapter's name.
    static CULPRIT: Cell<Option<(&'static str, Status)>> = const { Cell::new(None) };
}

/// Calls a function of HIP's. Needs `unsafe`, as the function does.
macro_rules! hip {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let runtime = $crate::driver::hip::runtime();
        runtime.outcome(stringify!($function), (runtime.required.$function)($($argument),*))
    }};
}
pub(crate) use hip;

#[inline]
pub fn runtime() -> &'static Runtime {
    RUNTIME.get().expect("only a loaded runtime hands out its table")
}

/// Call it once.
pub(super) fn load(chosen: Option<&Path>) -> Result<&'static Cuda, Unavailable> {
    let loaded = Runtime::start(chosen)?;
    RUNTIME.get_or_init(|| loaded);
    Ok(&DRIVER)
}

/// The error for what [`hip!`] has just returned.
#[cold]
pub fn failure(status: Status) -> Error {
    adapter_failure("a call of HIP", status)
}

/// The same, where the adapter `function` may have failed without calling HIP.
pub(super) fn adapter_failure(function: &str, status: Status) -> Error {
    let culprit = CULPRIT.take().filter(|culprit| culprit.1 == status);
    runtime().error(culprit.map_or(function, |culprit| culprit.0), status)
}

impl Runtime {
    fn start(chosen: Option<&Path>) -> Result<Self, Unavailable> {
        // Many machines have a HIP that no job uses. So one that is of no use is a fault only if the user has named it.
        let refuse = |error| if chosen.is_some() { Unavailable::Broken(error) } else { Unavailable::Absent(error) };
        let unusable = |cause: String| refuse(error!(Device, "cannot use the HIP runtime, 6.3 or later: {cause}"));
        let library = match chosen {
            Some(chosen) => open(&[chosen.into()]).map_err(|cause| unusable(format!("OXCCL_HIP_LIBRARY: {cause}")))?,
            None => find::search().map_err(|cause| unusable(cause.unwrap_or(NOT_FOUND.into())))?,
        };
        // It starts threads as it is loaded.
        let mut runtime = Self::resolve(Box::leak(Box::new(library))).map_err(unusable)?;
        // SAFETY: it takes no pointers.
        let status = unsafe { (runtime.required.hipInit)(0) };
        match status {
            0 => {}
            ERROR_NO_DEVICE | ERROR_INVALID_DEVICE => {
                return Err(Unavailable::Absent(runtime.error("hipInit", status)));
            }
            _ => return Err(refuse(runtime.error("hipInit", status))),
        }
        // SAFETY: the pointer is to a live field.
        unsafe { (runtime.required.hipRuntimeGetVersion)(&mut runtime.version) };
        match runtime.release() {
            [major, minor] if runtime.version < version(6, 3) => Err(unusable(format!("it is {major}.{minor}"))),
            _ => Ok(runtime),
        }
    }

    fn resolve(library: &'static Library) -> Result<Self, String> {
        Ok(Self {
            required: Hip::resolve_in(library)?,
            hsa: Hsa::resolve_in(library).ok(),
            stream_ids: StreamIds::resolve_in(library).ok(),
            // SAFETY: the type is the vendor's declaration, and the library stays loaded.
            error_name: *unsafe { library.get("hipGetErrorName") }.map_err(|_| "it has no hipGetErrorName")?,
            version: 0,
        })
    }

    /// Major and minor.
    pub fn release(&self) -> [i32; 2] {
        [self.version / version(1, 0), self.version % version(1, 0) / version(0, 1)]
    }

    #[inline]
    pub fn outcome(&self, function: &'static str, status: Status) -> Result<(), Status> {
        if status != 0 && status != ERROR_NOT_READY {
            CULPRIT.set(Some((function, status)));
            // HIP keeps the error, and the application's next check would take it for its own.
            // SAFETY: it takes no arguments.
            unsafe { (self.required.hipGetLastError)() };
        }
        if status == 0 { Ok(()) } else { Err(status) }
    }

    fn error(&self, function: &str, status: Status) -> Error {
        // SAFETY: HIP returns a static C string for any number.
        let name = unsafe { CStr::from_ptr((self.error_name)(status)) };
        error!(Device, "{function} failed with {} ({status})", name.to_string_lossy())
    }
}
