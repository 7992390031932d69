//! The transport over an NCCL network plugin.

use std::sync::Arc;

use oxccl_core::{Result, Settings, error};
use oxccl_transport::Transport;

/// Loads the plugin, and returns the name of its network too. It takes the device that comes first in `nearest`, a
/// list of groups of equally near PCI paths. `Unsupported` says why there is none to use.
pub fn open(_settings: &Settings, _nearest: &[Vec<String>]) -> Result<(String, Arc<dyn Transport>)> {
    Err(error!(Unsupported, "there is no network plugin"))
}
