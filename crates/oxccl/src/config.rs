//! The choices that a rank makes when it joins.

use std::time::Duration;

use oxccl_core::{DeviceKind, Result, Settings, error};
use oxccl_gpu::Gpu;

/// Where a rank's collectives run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// On the calling thread, with host memory.
    Cpu,
    /// On this GPU, with device or host memory.
    Gpu(Gpu),
}

impl Device {
    /// What `OXCCL_DEVICE` chooses. By default that is this thread's current GPU if the machine has any, else the CPU.
    pub fn current() -> Result<Self> {
        Ok(if uses_gpu()? { Self::Gpu(Gpu::current()?) } else { Self::Cpu })
    }

    /// As [`Self::current`], but with the machine's GPUs dealt out to its ranks in turn.
    pub fn for_local_rank(local_rank: usize) -> Result<Self> {
        Ok(if uses_gpu()? { Self::Gpu(Gpu::new(local_rank % Gpu::count()?.max(1))?) } else { Self::Cpu })
    }
}

fn uses_gpu() -> Result<bool> {
    match Settings::from_env()?.device {
        DeviceKind::Cpu => Ok(false),
        DeviceKind::Cuda => Ok(true),
        DeviceKind::Hip => Err(error!(Unsupported, "OXCCL_DEVICE=hip: this version of oxccl has no AMD back end")),
        DeviceKind::Auto => Gpu::count()
            .map(|count| count > 0)
            .map_err(|cause| error!(Device, "{cause}; set OXCCL_DEVICE=cpu to do without the GPU")),
    }
}

/// Options for joining a communicator. Those that are not set come from the environment.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) device: Option<Device>,
    timeout: Option<Duration>,
}

impl Config {
    /// No options set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs on `device`, whatever `OXCCL_DEVICE` says.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Fails a wait for a live rank after `timeout`, whatever `OXCCL_TIMEOUT` says. By default it is only reported.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let settings = Settings::from_env()?;
        Ok(Settings { timeout: self.timeout.or(settings.timeout), ..settings })
    }

    /// The same, with the device that `choose` gives unless one is set.
    pub(crate) fn or_device(&self, choose: impl FnOnce() -> Result<Device>) -> Result<Self> {
        Ok(self.clone().device(self.device.map_or_else(choose, Ok)?))
    }
}
