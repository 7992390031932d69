//! What is said of a unique id that oxccl did not make.

use std::net::{IpAddr, SocketAddr};

use oxccl_core::{Error, error};
use rustix::net::AddressFamily;

use crate::UniqueId;

pub fn refusal(bytes: &[u8; UniqueId::BYTES]) -> Error {
    match nccl_address(bytes) {
        Some(address) => error!(
            InvalidArgument,
            "the unique id (commId) was made by NVIDIA's NCCL or AMD's RCCL, at {address}, not by oxccl: \
             the two cannot talk, so every rank and whatever makes the id must load oxccl"
        ),
        None => error!(
            InvalidArgument,
            "the unique id (commId) was not made by oxccl: it is unset or damaged, or another library made it"
        ),
    }
}

/// NCCL's id is 8 random bytes, the `sockaddr` at which its maker listens, a count, and zeros.
fn nccl_address(bytes: &[u8; UniqueId::BYTES]) -> Option<SocketAddr> {
    let (family, port) = (u16::from_ne_bytes([bytes[8], bytes[9]]), u16::from_be_bytes([bytes[10], bytes[11]]));
    let host = match AddressFamily::from_raw(family) {
        AddressFamily::INET => IpAddr::from(*bytes[12..].first_chunk::<4>()?),
        AddressFamily::INET6 => IpAddr::from(*bytes[16..].first_chunk::<16>()?),
        _ => return None,
    };
    (port != 0 && bytes[64..].iter().all(|&byte| byte == 0)).then_some(SocketAddr::new(host, port))
}
