//! A GPU, as one context on it.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::{fmt, ptr};

use oxccl_core::{Result, Settings, ensure};

use crate::driver::hip::table::DeviceProperties;
use crate::driver::hip::{self, hip};
use crate::driver::table::{self, Cuda, Handle};
use crate::driver::{Unavailable, Vendor, cuda};

/// One of NVIDIA's or AMD's GPUs. It is cheap to copy, and can be used from any thread.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub(crate) driver: &'static Cuda,
    /// As an address, since the driver's handles may be used from any thread.
    pub(crate) context: usize,
    pub(crate) ordinal: c_int,
}

impl Gpu {
    /// How many GPUs this process can use: zero on a machine with no GPU or no driver.
    pub fn count() -> Result<usize> {
        let driver = match Cuda::get(&Settings::from_env()?) {
            Ok(driver) => driver,
            Err(Unavailable::Absent(_)) => return Ok(0),
            Err(Unavailable::Broken(error)) => return Err(error),
        };
        let mut count = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(driver, cuDeviceGetCount(&mut count))? };
        Ok(count as usize)
    }

    /// GPU `ordinal`, in the context that the CUDA or HIP runtime uses for it. That stays open until the process ends.
    pub fn new(ordinal: usize) -> Result<Self> {
        let (driver, count) = (required_driver()?, Self::count()?);
        ensure!(ordinal < count, InvalidArgument, "device {ordinal} is out of range: there are {count} GPUs");
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(driver, cuDevicePrimaryCtxRetain(&mut context, ordinal as c_int))? };
        Ok(Self { driver, context: context as usize, ordinal: ordinal as c_int })
    }

    /// The GPU that this thread has chosen with `cudaSetDevice`, `hipSetDevice` or the like, or else GPU 0.
    pub fn current() -> Result<Self> {
        let driver = required_driver()?;
        let (mut context, mut ordinal) = (ptr::null_mut(), 0);
        // SAFETY: the pointers are to live locals.
        unsafe {
            cuda!(driver, cuCtxGetCurrent(&mut context))?;
            if context.is_null() {
                return Self::new(0);
            }
            cuda!(driver, cuCtxGetDevice(&mut ordinal))?;
        }
        Ok(Self { driver, context: context as usize, ordinal })
    }

    /// Its number among the GPUs that this process sees.
    pub fn ordinal(&self) -> usize {
        self.ordinal as usize
    }

    #[doc(hidden)]
    #[inline]
    pub fn vendor(&self) -> Vendor {
        self.driver.vendor()
    }

    /// What its kernels are compiled for, such as `sm_90` or `gfx942`.
    pub fn target(&self) -> Result<String> {
        if self.vendor() == Vendor::Nvidia {
            let major = self.attribute(table::ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            return Ok(format!("sm_{major}{}", self.attribute(table::ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?));
        }
        let mut properties = DeviceProperties { before: [0; _], architecture: [0; _], after: [0; _] };
        // SAFETY: the pointer is to a live local.
        unsafe { hip!(hipGetDevicePropertiesR0600(&mut properties, self.ordinal)) }.map_err(hip::failure)?;
        // Its modes follow, as in `gfx942:sramecc+:xnack-`. Our code runs in any.
        let name = properties.architecture.split(|byte| b":\0".contains(byte)).next().unwrap_or_default();
        Ok(String::from_utf8_lossy(name).into_owned())
    }

    /// Whether a running kernel may miss another GPU's writes to a window.
    #[doc(hidden)]
    pub fn caches_windows(&self) -> bool {
        self.vendor() == Vendor::Amd && !hip::has_uncached(self.ordinal)
    }

    /// Its product name.
    pub fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most the given length, which leaves the last zero in place.
        unsafe { cuda!(self.driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.ordinal))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The bytes of its memory that are free.
    pub fn free_memory(&self) -> Result<usize> {
        let _context = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live locals.
        unsafe { cuda!(self.driver, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    /// Its PCI bus id, spelled as in sysfs, and its UUID. Partitions of one GPU may differ only in the UUID.
    #[doc(hidden)]
    pub fn identity(&self) -> Result<(String, [u8; 16])> {
        let mut id = [0u8; 32];
        // SAFETY: the driver writes at most the given length, which leaves the last zero in place.
        unsafe { cuda!(self.driver, cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, self.ordinal))? };
        let id = CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().to_lowercase();
        Ok((id, self.uuid()?))
    }

    pub(crate) fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: the pointer is to a live local of the size that the driver writes.
        unsafe { cuda!(self.driver, cuDeviceGetUuid_v2(&mut uuid, self.ordinal))? };
        Ok(uuid)
    }

    pub(crate) fn attribute(&self, attribute: c_int) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(self.driver, cuDeviceGetAttribute(&mut value, attribute, self.ordinal))? };
        Ok(value as usize)
    }

    /// Makes the context current on this thread, until the guard is dropped.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(self.driver, cuCtxGetCurrent(&mut current))? };
        let pushed = current as usize != self.context;
        if pushed {
            // SAFETY: the context is retained by us, or by the caller whose current one it was.
            unsafe { cuda!(self.driver, cuCtxPushCurrent_v2(self.context as Handle))? };
        }
        Ok(Entered { driver: self.driver, pushed, capture_mode: None, _one_thread: PhantomData })
    }

    /// As [`Self::enter`], for allocating and freeing, which would otherwise spoil a capture on any other thread.
    pub(crate) fn enter_relaxed(&self) -> Result<Entered> {
        let mut entered = self.enter()?;
        let mut mode = table::CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live local.
        unsafe { cuda!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode))? };
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// Runs foreign code that expects the context to be current, and that reports for itself if it is not.
    #[doc(hidden)]
    pub fn run_in_context(&self, job: &mut dyn FnMut()) {
        let _context = self.enter_relaxed();
        job();
    }

    /// Runs `free` in the context. Errors are dropped: they mean that the context, and all in it, is already gone.
    pub(crate) fn clean_up<T>(&self, free: impl FnOnce(&Cuda) -> T) {
        if let Ok(_context) = self.enter_relaxed() {
            free(self.driver);
        }
    }
}

pub(crate) fn required_driver() -> Result<&'static Cuda> {
    Cuda::get(&Settings::from_env()?).map_err(|(Unavailable::Absent(error) | Unavailable::Broken(error))| error)
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.context == other.context
    }
}

impl Eq for Gpu {}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({})", self.ordinal)
    }
}

/// Restores the thread's context and capture mode. Never hold one across an `await`: they must nest.
pub(crate) struct Entered {
    driver: &'static Cuda,
    pushed: bool,
    capture_mode: Option<c_int>,
    _one_thread: PhantomData<Handle>,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointers are to live values, and both calls undo what this thread did in `enter`.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                (self.driver.cuThreadExchangeStreamCaptureMode)(mode);
            }
            if self.pushed {
                (self.driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut());
            }
        }
    }
}
