//! What a diagnosis asks of the driver and a GPU.

use oxccl_core::{Error, Result, Settings};

use crate::device::required_driver;
use crate::driver::hip::{self, hip};
use crate::driver::table::{self, Cuda};
use crate::driver::{Unavailable, Vendor, cuda};
use crate::{Gpu, GpuEngine};

/// The latest release of CUDA that the driver serves, or the release of HIP: major and minor.
pub fn driver_version() -> Result<[i32; 2]> {
    let (driver, mut version) = (required_driver()?, 0);
    if driver.vendor() == Vendor::Amd {
        return Ok(hip::runtime().release());
    }
    // SAFETY: the pointer is to a live local.
    unsafe { cuda!(driver, cuDriverGetVersion(&mut version))? };
    Ok([version / 1000, version % 1000 / 10])
}

/// Why the process has no driver of `vendor`'s, if it has none.
pub fn driver_absence(vendor: Vendor, settings: &Settings) -> Option<Error> {
    Cuda::of(vendor, settings).err().map(|(Unavailable::Absent(error) | Unavailable::Broken(error))| error)
}

/// What a GPU can do.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The threads in one of its waves.
    pub wave: usize,
    /// On AMD's GPUs, the ticks a second of the clock that the device API's timeouts count.
    pub clock_rate: Option<u64>,
    /// How many multiprocessors it has.
    pub multiprocessors: usize,
    /// Whether several processes may use it at once.
    pub can_be_shared: bool,
    /// Whether its streams can wait for 64-bit words, as the copy engines' collectives do.
    pub waits_for_words: bool,
    /// Whether it has the virtual memory that windows need.
    pub has_windows: bool,
}

impl Abilities {
    /// Those of `gpu`.
    pub fn of(gpu: Gpu) -> Result<Self> {
        let (is_amds, mut kilohertz) = (gpu.vendor() == Vendor::Amd, 0);
        if is_amds {
            // SAFETY: the pointer is to a live local.
            unsafe { hip!(hipDeviceGetAttribute(&mut kilohertz, hip::table::ATTRIBUTE_WALL_CLOCK_RATE, gpu.ordinal)) }
                .map_err(hip::failure)?;
        }
        Ok(Self {
            wave: gpu.attribute(table::ATTRIBUTE_WARP_SIZE)?,
            clock_rate: is_amds.then_some(kilohertz as u64 * 1000),
            has_windows: !is_amds || gpu.attribute(table::ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED)? != 0,
            multiprocessors: gpu.attribute(table::ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            can_be_shared: gpu.attribute(table::ATTRIBUTE_COMPUTE_MODE)? == 0,
            waits_for_words: gpu.attribute(table::ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)? != 0,
        })
    }
}

impl GpuEngine {
    /// Why the inboxes are in host memory, if they are.
    pub fn staging_cause(&self) -> Option<Error> {
        self.resources().staging_cause.clone()
    }
}
