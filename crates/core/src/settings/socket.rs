//! The settings of TCP.

use std::time::Duration;

use super::Reader;
use super::syntax::{Count, Seconds};

/// How ranks reach each other over TCP.
#[derive(Clone, Debug, PartialEq)]
pub struct SocketSettings {
    /// `NCCL_SOCKET_NTHREADS` times `NCCL_NSOCKS_PERTHREAD`: the connections that carry large messages to one peer.
    pub streams: Option<usize>,
    /// `OXCCL_SILENCE_TIMEOUT`: how long a host may answer nothing before it counts as lost.
    pub silence_timeout: Duration,
}

impl SocketSettings {
    pub(super) fn read(vars: &mut Reader) -> Self {
        let factors = [vars.optional("NCCL_SOCKET_NTHREADS", Count), vars.optional("NCCL_NSOCKS_PERTHREAD", Count)];
        Self {
            streams: factors.into_iter().flatten().reduce(usize::saturating_mul),
            silence_timeout: vars.or("OXCCL_SILENCE_TIMEOUT", Seconds, Duration::from_secs(25)),
        }
    }
}
