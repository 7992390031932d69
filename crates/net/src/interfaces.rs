//! This host's addresses, and which of them to tell the other ranks.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{io, iter, ptr};

use oxccl_core::settings::SocketSettings;
use oxccl_core::{Result, ensure, refused};

/// What a unique id has room for, at a byte more than each address's own length.
const ADDRESS_BYTES: usize = 56;

/// One address of an interface that is up.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    /// How many of its bits name the subnet.
    pub prefix: u32,
    /// Which link a link-local address is on.
    pub scope: u32,
    pub has_carrier: bool,
}

/// From the likeliest to lead to another host, to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Promise {
    /// The how-manieth name of `NCCL_SOCKET_IFNAME` it matches.
    Named(usize),
    InfiniBand,
    /// On the subnet of `NCCL_COMM_ID`.
    BesideRank0,
    Ordinary,
    Bridge,
    NoCarrier,
}

impl Interface {
    pub fn all() -> Result<Vec<Self>> {
        let mut list = ptr::null_mut();
        // SAFETY: it writes one pointer.
        if unsafe { libc::getifaddrs(&mut list) } != 0 {
            return Err(refused("list the network interfaces")(io::Error::last_os_error()));
        }
        // SAFETY: the entries and all that they point to last until the list is freed, after the last use.
        unsafe {
            let entries = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
            let all = entries.filter_map(|entry| Self::read(entry)).collect();
            libc::freeifaddrs(list);
            Ok(all)
        }
    }

    /// # Safety
    /// `entry` is from `getifaddrs`.
    unsafe fn read(entry: &libc::ifaddrs) -> Option<Self> {
        // SAFETY: the name is a C string, and the addresses are null or whole.
        let (name, (address, scope), mask) =
            unsafe { (CStr::from_ptr(entry.ifa_name), read_address(entry.ifa_addr)?, read_address(entry.ifa_netmask)) };
        let (name, prefix) = (name.to_string_lossy().into_owned(), mask.map_or(0, |mask| bits(mask.0).leading_ones()));
        let has = |flag| entry.ifa_flags & flag as u32 != 0;
        has(libc::IFF_UP).then(|| Self { name, address, prefix, scope, has_carrier: has(libc::IFF_RUNNING) })
    }

    fn is_beside(&self, other: IpAddr) -> bool {
        self.address.is_ipv6() == other.is_ipv6() && (bits(self.address) ^ bits(other)).leading_zeros() >= self.prefix
    }

    /// `None` if the settings rule it out.
    fn promise(&self, settings: &SocketSettings) -> Option<Promise> {
        const BRIDGES: [&str; 8] = ["docker", "virbr", "br-", "podman", "cni", "lxcbr", "lxdbr", "kube-"];
        if !settings.allows(self.address) {
            return None;
        }
        if let Some(filter) = &settings.interfaces {
            match (filter.position(&self.name), filter.excludes) {
                (Some(position), false) => return Some(Promise::Named(position)),
                (None, true) => {}
                _ => return None,
            }
        }
        Some(if !self.has_carrier {
            Promise::NoCarrier
        } else if BRIDGES.iter().any(|bridge| self.name.starts_with(bridge)) {
            Promise::Bridge
        } else if self.name.starts_with("ib") {
            Promise::InfiniBand
        } else if settings.comm_id.as_ref().and_then(|it| it.host.parse().ok()).is_some_and(|it| self.is_beside(it)) {
            Promise::BesideRank0
        } else {
            Promise::Ordinary
        })
    }
}

/// Also gives its scope.
///
/// # Safety
/// `address` is null, or of the type that its family says.
unsafe fn read_address(address: *const libc::sockaddr) -> Option<(IpAddr, u32)> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()).into(), 0))
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some((Ipv6Addr::from(address.sin6_addr.s6_addr).into(), address.sin6_scope_id))
            }
            _ => None,
        }
    }
}

/// From the highest bit down.
fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// The interfaces to tell others of, the best first. Without `NCCL_SOCKET_IFNAME` there may be none.
pub fn choose(all: &[Interface], settings: &SocketSettings) -> Result<Vec<Interface>> {
    let mut allowed: Vec<_> = all.iter().filter_map(|it| Some((it.promise(settings)?, it))).collect();
    if let Some(filter) = &settings.interfaces {
        ensure!(
            !allowed.is_empty(),
            InvalidUsage,
            "NCCL_SOCKET_IFNAME={filter} matches no interface that is up and has an address{}: this host has {}",
            if settings.family.is_some() { " of NCCL_SOCKET_FAMILY" } else { "" },
            describe(all)
        );
    }
    // Loopback leads to no other host, and every virtual link has a link-local address: both are last resorts.
    let is_routable = |it: &Interface| !it.address.is_loopback() && !is_link_local(it.address);
    if allowed.iter().any(|(promise, it)| is_routable(it) && *promise != Promise::Bridge) {
        allowed.retain(|(_, it)| is_routable(it));
    } else if settings.interfaces.is_none() {
        allowed.retain(|(_, it)| !it.address.is_loopback());
    }

    // If not all fit, variety is worth more than a second address of one kind.
    let kind = |index: usize| (allowed[index].0, allowed[index].1.address.is_ipv6());
    let mut order: Vec<_> = (0..allowed.len()).collect();
    order.sort_by_cached_key(|&index| ((0..index).filter(|&other| kind(other) == kind(index)).count(), kind(index)));
    let mut room = ADDRESS_BYTES;
    let mut seen = Vec::new();
    order.retain(|&index| {
        let address = allowed[index].1.address;
        let left = room.checked_sub(if address.is_ipv6() { 17 } else { 5 }).filter(|_| !seen.contains(&address));
        seen.push(address);
        left.inspect(|&left| room = left).is_some()
    });
    order.sort_by_key(|&index| (kind(index), index));
    Ok(order.into_iter().map(|index| allowed[index].1.clone()).collect())
}

/// Those that a rank would tell others of, the best first, by name and address.
pub fn announced(settings: &SocketSettings) -> Result<Vec<(String, IpAddr)>> {
    Ok(choose(&Interface::all()?, settings)?.into_iter().map(|it| (it.name, it.address)).collect())
}

/// Whether it means something only together with a link.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

pub fn describe(interfaces: &[Interface]) -> String {
    let each: Vec<_> = interfaces.iter().map(|it| format!("{} ({})", it.name, it.address)).collect();
    if each.is_empty() { "none".into() } else { each.join(", ") }
}
