//! How the processes that a launcher started find each other.

use oxccl_core::Result;
use oxccl_net::Launch;

use crate::{Communicator, Config, Device};

impl Communicator {
    /// Joins the other processes that `oxccl run`, torchrun, mpirun or srun started, on one host or on many. Each call
    /// makes another communicator of them all. Unless `config` has a device, it is [`Device::for_local_rank`].
    pub fn from_env(config: &Config) -> Result<Self> {
        let settings = config.settings()?;
        let launch = Launch::detect(&settings)?;
        let config = config.or_device(|| Device::for_local_rank(launch.local_rank))?;
        Self::join(&launch.next_id(&settings, &config.watch(launch.rank))?, launch.rank, launch.size, &config)
    }
}
