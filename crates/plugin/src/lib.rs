//! The transport over an NCCL network plugin.
//!
//! A plugin gives one-way connections, on which sends meet receives in order, between buffers that were registered
//! with that connection. A channel has two kinds in each direction:
//!
//! - *Control* connections always have receives posted. They carry *frames* of *records*: notes, offers, small puts,
//!   and the start of each larger put.
//! - The *data* connection carries the larger puts in *pieces*, in the order in which they were started. Both ends
//!   work out the same pieces from the two *layouts*, so the pieces need no header, and go straight to their place.

mod abi;
mod buffer;
mod channel;
mod closing;
mod connection;
mod context;
mod control;
mod data;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod layout;
mod library;
mod logger;
mod network;
mod registry;
mod setup;
mod worker;

use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use oxccl_core::{Result, Settings, error, log};
use oxccl_transport::Transport;

use crate::context::Context;
use crate::library::Plugin;
use crate::network::Network;
pub use crate::worker::OnGpu;

const DEFAULT_LIBRARY: &str = "libnccl-net.so";

/// Loads the plugin, and returns the name of its network too. It takes the device that comes first in `nearest`, a
/// list of groups of equally near PCI paths. `communicator` is the same on all ranks, and tells theirs from others.
///
/// `Unsupported` says why there is none to use, and `InvalidUsage` that none of those named can be loaded.
pub fn open(
    settings: &Settings,
    nearest: &[Vec<String>],
    communicator: u64,
    on_gpu: Option<OnGpu>,
) -> Result<(String, Arc<dyn Transport>)> {
    let chosen = settings.net_plugin.as_deref();
    let mut reasons = Vec::new();
    let mut give_up = |reason: String| {
        log::info(settings, format_args!("NET/Plugin: {reason}"));
        reasons.push(reason);
    };
    if chosen.is_some_and(|list| list.eq_ignore_ascii_case("none")) {
        give_up("NCCL_NET_PLUGIN is none".into());
        return Err(error!(Unsupported, "{}", reasons[0]));
    }
    let (mut has_loaded, mut has_failed) = (false, false);
    for name in chosen.unwrap_or(DEFAULT_LIBRARY).split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let Ok(plugin) = Plugin::load(name).map_err(&mut give_up) else { continue };
        has_loaded = true;
        if let Some(net) = settings.net.as_deref().filter(|net| !net.eq_ignore_ascii_case(&plugin.name)) {
            give_up(format!("the network of {name} is {}, and NCCL_NET is {net}", plugin.name));
            continue;
        }
        match Context::open(plugin, nearest, communicator, on_gpu.clone()).and_then(|it| Network::new(it, settings)) {
            Ok(network) => {
                log::info(settings, format_args!("NET/Plugin: loaded {} from {name}", network.describe()));
                return Ok((plugin.name.clone(), Arc::new(network)));
            }
            Err(error) => {
                has_failed = true;
                give_up(error.to_string());
            }
        }
    }
    let reasons = if reasons.is_empty() { "it names no library".into() } else { reasons.join("; ") };
    match chosen {
        Some(list) if !has_loaded => {
            return Err(error!(InvalidUsage, "NCCL_NET_PLUGIN={list} is not valid: {reasons}"));
        }
        Some(list) if has_failed => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| log::warn(format_args!("NCCL_NET_PLUGIN={list} is not used: {reasons}")));
        }
        _ => {}
    }
    Err(error!(Unsupported, "{reasons}"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
