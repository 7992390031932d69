//! The choices that a rank makes when it joins.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxccl_core::{DeviceKind, Result, Settings, ensure, error};
use oxccl_gpu::Gpu;
use oxccl_net::Watch;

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
        DeviceKind::Cuda | DeviceKind::Hip => Ok(true),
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
    zero_ctas: bool,
    max_blocks: Option<usize>,
    abort_flag: Option<Arc<AtomicBool>>,
    pub(crate) first_count: u64,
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

    /// On a GPU, has the copy engines move the data of collectives, which leaves the multiprocessors to other work.
    /// It holds for all ranks if any asks for it, here or by `NCCL_CTA_POLICY`.
    #[must_use]
    pub fn zero_ctas(self) -> Self {
        Self { zero_ctas: true, ..self }
    }

    /// On a GPU, keeps kernels to `blocks`. The least limit of any rank, here or by `NCCL_MAX_CTAS`, holds for all.
    #[must_use]
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self { max_blocks: Some(blocks), ..self }
    }

    /// Gives up joining or splitting once `flag` is set. With that, either can run on a thread of its own while the
    /// program goes on, and can be abandoned if a rank never comes.
    #[must_use]
    pub fn abort_flag(self, flag: Arc<AtomicBool>) -> Self {
        Self { abort_flag: Some(flag), ..self }
    }

    /// Starts the counters ten short of 2^32, so that a test can see them pass it. All ranks must do so.
    #[doc(hidden)]
    #[must_use]
    pub fn near_wrap(self) -> Self {
        Self { first_count: (1 << 32) - 10, ..self }
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        ensure!(self.max_blocks != Some(0), InvalidArgument, "max_blocks is 0, but a kernel needs a block");
        let mut settings = Settings::from_env()?;
        oxccl_cluster::Policy::of(&settings)?;
        settings.timeout = self.timeout.or(settings.timeout);
        settings.zero_ctas |= self.zero_ctas;
        settings.max_blocks = self.max_blocks.into_iter().chain(settings.max_blocks).min();
        Ok(settings)
    }

    pub(crate) fn watch(&self, rank: usize) -> Watch {
        let flag = self.abort_flag.clone();
        Arc::new(move |_| {
            let is_set = flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
            ensure!(!is_set, Aborted, "rank {rank} aborted its set-up");
            Ok(())
        })
    }

    /// What a communicator on `device` keeps of it.
    pub(crate) fn inheritance(&self, device: Device) -> Self {
        Self { device: Some(device), abort_flag: None, ..self.clone() }
    }

    /// The same, with the device that `choose` gives unless one is set.
    pub(crate) fn or_device(&self, choose: impl FnOnce() -> Result<Device>) -> Result<Self> {
        Ok(self.clone().device(self.device.map_or_else(choose, Ok)?))
    }
}
