//! Opening sockets that listen.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use oxccl_core::settings::Family;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};

use crate::interfaces::Interface;
use crate::{Contact, Socket};

/// The kernel lowers it to its own limit.
const BACKLOG: i32 = 65535;

pub fn near(contact: &Contact) -> rustix::io::Result<Socket> {
    let socket = Socket::new(AddressFamily::UNIX)?;
    net::bind(&socket, &contact.unix_address())?;
    net::listen(&socket, BACKLOG).map(|()| socket)
}

/// One socket serves both families, unless the kernel has no IPv6.
pub fn everywhere(port: u16, family: Option<Family>) -> rustix::io::Result<Socket> {
    let four = || at((Ipv4Addr::UNSPECIFIED, port).into(), false);
    let six = |is_alone| at((Ipv6Addr::UNSPECIFIED, port).into(), is_alone);
    match family {
        Some(Family::V4) => four(),
        Some(Family::V6) => six(true),
        None => six(false).or_else(|cause| if cause == Errno::ADDRINUSE { Err(cause) } else { four() }),
    }
}

/// All on one port, since a contact has room for no more.
pub fn on(interfaces: &[Interface]) -> rustix::io::Result<Vec<Socket>> {
    let attempt = || {
        let mut port = 0;
        let listen_on_one = |interface: &Interface| {
            let address = match interface.address {
                IpAddr::V4(address) => (address, port).into(),
                IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, interface.scope).into(),
            };
            let listener = at(address, true)?;
            port = port_of(&listener)?;
            Ok(listener)
        };
        interfaces.iter().map(listen_on_one).collect::<rustix::io::Result<Vec<_>>>()
    };
    (0..64).map(|_| attempt()).find(|it| !matches!(it, Err(Errno::ADDRINUSE))).unwrap_or(Err(Errno::ADDRINUSE))
}

pub fn at(address: SocketAddr, is_one_family: bool) -> rustix::io::Result<Socket> {
    let socket = Socket::new(if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET })?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, is_one_family)?;
        // A new address cannot otherwise be bound until the kernel has found that nobody else has it.
        let _ = sockopt::set_ip_freebind(&socket, !address.ip().is_unspecified());
    }
    // A port that was asked for by number must not wait for an earlier job's connections to fade.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG).map(|()| socket)
}

pub fn port_of(listener: &Socket) -> rustix::io::Result<u16> {
    Ok(SocketAddr::try_from(net::getsockname(listener)?)?.port())
}
