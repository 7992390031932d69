//! The transport over RDMA verbs.

use std::sync::Arc;

use oxccl_core::{Result, Settings, error};
use oxccl_transport::Transport;

/// Opens the NICs that the settings allow, of which it takes those that come first in `nearest`, a list of groups of
/// equally near devices. `Unsupported` says why this machine has none to use.
pub fn open(_settings: &Settings, _nearest: &[Vec<String>]) -> Result<Arc<dyn Transport>> {
    Err(error!(Unsupported, "there is no RDMA device"))
}
