//! An address that ranks are given in place of an id, at which rank 0 listens.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use oxccl_core::settings::{self, SocketSettings};
use oxccl_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};

use crate::interfaces::{self, Interface};
use crate::{Socket, listeners};

/// What a unique id has room for.
const MAX_HOST_BYTES: usize = 70;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    host: String,
    port: u16,
    /// It is `NCCL_COMM_ID`, and not worked out from a launcher's variables.
    is_set: bool,
}

impl Endpoint {
    /// A name is kept as it is if it fits, since each host may know another address for it.
    pub fn new(given: &settings::Endpoint, settings: &SocketSettings) -> Result<Self> {
        let is_set = settings.comm_id.as_ref() == Some(given);
        let mut endpoint = Self { host: given.host.to_ascii_lowercase(), port: given.port, is_set };
        if given.host.contains('%') {
            endpoint.host.clone_from(&given.host);
        }
        if endpoint.host.len() > MAX_HOST_BYTES {
            endpoint.host = endpoint.resolve(settings)?[0].ip().to_string();
        }
        Ok(endpoint)
    }

    /// There is at least one.
    pub fn resolve(&self, settings: &SocketSettings) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        let found = found.map_err(|cause| error!(InvalidUsage, "cannot find the host of {self}: {cause}"))?;
        let mut allowed: Vec<_> = found.filter(|address| settings.allows(address.ip())).collect();
        ensure!(!allowed.is_empty(), InvalidUsage, "{self} has no address of NCCL_SOCKET_FAMILY");
        allowed.dedup();
        Ok(allowed)
    }

    pub fn listen(&self, settings: &SocketSettings) -> Result<Vec<Socket>> {
        let addresses = self.resolve(settings)?;
        let is_literal = self.host.contains(':') || self.host.parse::<IpAddr>().is_ok();
        let listener = if is_literal || self.host == "localhost" {
            // Every host may have a name for `::1`, but not every host has the address.
            let address = *addresses.iter().min_by_key(|address| address.is_ipv6()).expect("there is one");
            let (ip, ours) = (address.ip(), Interface::all()?);
            ensure!(
                ip.is_loopback() || ip.is_unspecified() || ours.iter().any(|interface| interface.address == ip),
                InvalidUsage,
                "{self} must be an address of rank 0's host, which has {}",
                interfaces::describe(&ours)
            );
            listeners::at(address, false)
        } else {
            // A host's own name often stands for loopback there, and for another address everywhere else.
            listeners::everywhere(self.port, settings.family)
        };
        listener.map(|listener| vec![listener]).map_err(|cause| {
            let cause = std::io::Error::from(cause);
            error!(System, "rank 0 cannot listen at {self}: {cause}; choose a free port with NCCL_COMM_ID")
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = settings::Endpoint { host: self.host.clone(), port: self.port };
        write!(f, "{}{text}", if self.is_set { "NCCL_COMM_ID=" } else { "" })
    }
}
