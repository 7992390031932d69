//! How the processes that a launcher started find each other.

use oxccl_core::{Result, Settings};
use oxccl_net::Launch;

use crate::{Communicator, Config, Device};

impl Communicator {
    /// Joins the other processes that `oxccl run`, torchrun, mpirun or srun started, on one host or on many. Each call
    /// makes another communicator of them all. Unless `config` has a device, it is [`Device::for_local_rank`].
    pub fn from_env(config: &Config) -> Result<Self> {
        Self::from_env_with(Ok(config.clone()))
    }

    /// As [`Self::from_env`]. An error in the place of the configuration is returned, and told to the other ranks.
    #[doc(hidden)]
    pub fn from_env_with(config: Result<Config>) -> Result<Self> {
        let usable = config.and_then(|config| Ok((config.settings()?, config)));
        let (settings, waits) = usable.clone().unwrap_or_else(|_| (Settings::despite_errors(), Config::new()));
        let found = Launch::detect(&settings)
            .and_then(|launch| Ok((launch.next_id(&settings, &waits.watch(launch.rank))?, launch)));
        let (id, Launch { rank, size, local_rank, .. }) =
            found.map_err(|error| usable.clone().err().unwrap_or(error))?;
        let config = usable.and_then(|(_, config)| config.or_device(|| Device::for_local_rank(local_rank)));
        Self::join(&id, rank, size, &config.inspect_err(|error| Self::excuse(&id, (rank, size), error))?)
    }
}
