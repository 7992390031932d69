//! What a diagnosis asks of the driver, the compiler and a GPU.

use oxccl_core::{Error, Result, Settings};

use crate::device::required_driver;
use crate::driver::cuda;
use crate::driver::table::{self, Nvrtc};
use crate::{Gpu, GpuEngine};

/// The latest release of CUDA that the driver serves: major and minor.
pub fn driver_version() -> Result<[i32; 2]> {
    let mut version = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { cuda!(required_driver()?, cuDriverGetVersion(&mut version))? };
    Ok([version / 1000, version % 1000 / 10])
}

/// NVRTC's release: major and minor.
pub fn compiler_version(settings: &Settings) -> Result<[i32; 2]> {
    let [mut major, mut minor] = [0, 0];
    // SAFETY: the pointers are to live locals.
    unsafe { (Nvrtc::get(settings)?.nvrtcVersion)(&mut major, &mut minor) };
    Ok([major, minor])
}

/// What a GPU can do.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// Its compute capability: major and minor.
    pub capability: [usize; 2],
    /// How many multiprocessors it has.
    pub multiprocessors: usize,
    /// Whether several processes may use it at once.
    pub can_be_shared: bool,
    /// Whether its streams can wait for 64-bit words, as the copy engines' collectives do.
    pub waits_for_words: bool,
}

impl Abilities {
    /// Those of `gpu`.
    pub fn of(gpu: Gpu) -> Result<Self> {
        let capability = [table::ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, table::ATTRIBUTE_COMPUTE_CAPABILITY_MINOR];
        Ok(Self {
            capability: [gpu.attribute(capability[0])?, gpu.attribute(capability[1])?],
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
