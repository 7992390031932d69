//! How the processes that a launcher started find each other.

use std::env;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_core::{Result, error};

use crate::{Communicator, Config, Device, UniqueId};

impl Communicator {
    /// Joins the other processes that `oxccl run` started. Each call makes another communicator of them all.
    /// Unless `config` has a device, it is [`Device::for_local_rank`].
    pub fn from_env(config: &Config) -> Result<Self> {
        static JOINED: AtomicU64 = AtomicU64::new(0);
        let (id, rank, size): (UniqueId, _, _) =
            (launch_var("OXCCL_ID")?, launch_var("RANK")?, launch_var("WORLD_SIZE")?);
        let config = config.or_device(|| Device::for_local_rank(rank))?;
        Self::join(&id.derive("launch", JOINED.fetch_add(1, Ordering::Relaxed)), rank, size, &config)
    }
}

fn launch_var<T: FromStr<Err: ToString>>(name: &str) -> Result<T> {
    let text = env::var(name).map_err(|_| error!(InvalidUsage, "{name} is not set: start this with `oxccl run`"))?;
    text.trim().parse().map_err(|cause: T::Err| error!(InvalidUsage, "{name} is not valid: {}", cause.to_string()))
}
