//! The settings of TCP.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use super::Reader;
use super::syntax::{Choice, Count, Seconds, Syntax};

/// How ranks reach each other over TCP.
#[derive(Clone, Debug, PartialEq)]
pub struct SocketSettings {
    /// `NCCL_SOCKET_NTHREADS` times `NCCL_NSOCKS_PERTHREAD`: the connections that carry large messages to one peer.
    pub streams: Option<usize>,
    /// `OXCCL_SILENCE_TIMEOUT`: how long a host may answer nothing before it counts as lost.
    pub silence_timeout: Duration,
    /// `NCCL_SOCKET_IFNAME`.
    pub interfaces: Option<InterfaceFilter>,
    /// `NCCL_SOCKET_FAMILY`.
    pub family: Option<Family>,
    /// `NCCL_COMM_ID`: where rank 0 listens.
    pub comm_id: Option<Endpoint>,
    /// `OXCCL_SECRET`: what ranks prove to each other when no unique id was passed around.
    pub secret: Option<Secret>,
}

impl SocketSettings {
    /// Whether `NCCL_SOCKET_FAMILY` lets `address` be used.
    pub fn allows(&self, address: IpAddr) -> bool {
        self.family.is_none_or(|family| (family == Family::V6) == address.is_ipv6())
    }

    pub(super) fn read(vars: &mut Reader) -> Self {
        let factors = [vars.optional("NCCL_SOCKET_NTHREADS", Count), vars.optional("NCCL_NSOCKS_PERTHREAD", Count)];
        Self {
            streams: factors.into_iter().flatten().reduce(usize::saturating_mul),
            silence_timeout: vars.or("OXCCL_SILENCE_TIMEOUT", Seconds, Duration::from_secs(25)),
            interfaces: vars.optional("NCCL_SOCKET_IFNAME", Interfaces),
            family: vars.optional("NCCL_SOCKET_FAMILY", Choice(&[("AF_INET", Family::V4), ("AF_INET6", Family::V6)])),
            comm_id: vars.optional("NCCL_COMM_ID", HostAndPort),
            secret: vars.optional("OXCCL_SECRET", Hidden),
        }
    }
}

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// A list of network interfaces: `[^][=]name,name...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceFilter {
    /// They are the ones to leave out.
    pub excludes: bool,
    is_exact: bool,
    names: Vec<String>,
}

impl InterfaceFilter {
    /// The first entry that matches `interface`.
    pub fn position(&self, interface: &str) -> Option<usize> {
        self.names.iter().position(|name| if self.is_exact { interface == name } else { interface.starts_with(name) })
    }
}

impl fmt::Display for InterfaceFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let marks = (if self.excludes { "^" } else { "" }, if self.is_exact { "=" } else { "" });
        write!(f, "{}{}{}", marks.0, marks.1, self.names.join(","))
    }
}

struct Interfaces;

impl Syntax for Interfaces {
    type Value = InterfaceFilter;

    fn parse(&self, text: &str) -> Option<InterfaceFilter> {
        let (list, excludes) = text.strip_prefix('^').map_or((text, false), |list| (list.trim_start(), true));
        let (list, is_exact) = list.strip_prefix('=').map_or((list, false), |list| (list, true));
        // People repeat the list's marks before each name. That is harmless, but a mark on only some is a mistake.
        let unmarked = |name: &str| {
            let name = name.strip_prefix('^').filter(|_| excludes).unwrap_or(name);
            let name = name.strip_prefix('=').filter(|_| is_exact).unwrap_or(name);
            (!name.is_empty() && !name.contains(['^', '=', ' ', '\t'])).then(|| name.to_owned())
        };
        let names: Vec<_> =
            list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(unmarked).collect::<Option<_>>()?;
        (!names.is_empty()).then_some(InterfaceFilter { excludes, is_exact, names })
    }

    fn expected(&self) -> String {
        "beginnings of interface names, joined by commas, after ^ to leave them out or = for whole names".into()
    }

    fn show(&self, value: &InterfaceFilter) -> String {
        value.to_string()
    }
}

/// A host and a TCP port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an address. One of IPv6 has no brackets, and may end in `%interface`.
    pub host: String,
    /// Never 0.
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

struct HostAndPort;

impl Syntax for HostAndPort {
    type Value = Endpoint;

    fn parse(&self, text: &str) -> Option<Endpoint> {
        let (host, port) = text.rsplit_once(':')?;
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter))
        };
        let host = match host.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']').filter(|host| {
                let (address, interface) = host.split_once('%').unwrap_or((host, "any"));
                address.parse::<Ipv6Addr>().is_ok() && is_name(interface)
            })?,
            None => Some(host).filter(|host| is_name(host))?,
        };
        Some(Endpoint { host: host.to_owned(), port: port.parse().ok().filter(|&port| port != 0)? })
    }

    fn expected(&self) -> String {
        "host:port, ipv4:port or [ipv6]:port, with a port from 1 to 65535".into()
    }

    fn show(&self, value: &Endpoint) -> String {
        value.to_string()
    }
}

/// Text that no log or list of settings shows.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Hidden.show(self))
    }
}

struct Hidden;

impl Syntax for Hidden {
    type Value = Secret;

    fn parse(&self, text: &str) -> Option<Secret> {
        Some(Secret(text.to_owned()))
    }

    fn expected(&self) -> String {
        "text".into()
    }

    fn show(&self, _: &Secret) -> String {
        "(hidden)".into()
    }
}
