//! Which of a RoCE port's addresses to use.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use oxccl_core::settings::RdmaSettings;

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub index: u8,
    pub gid: [u8; 16],
    pub roce_version: u8,
}

/// The IP address that a RoCE GID holds.
pub fn address(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// A kernel that does not say has only the first version.
pub fn roce_version(device: &str, port: u8, index: u8) -> u8 {
    let kind = fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/{port}/gid_attrs/types/{index}"));
    if kind.is_ok_and(|kind| kind.contains("v2")) { 2 } else { 1 }
}

/// The first of the best within `NCCL_IB_ADDR_RANGE`. Being routable counts most, then the family, then the version.
pub fn choose(table: impl Iterator<Item = Candidate>, settings: &RdmaSettings) -> Option<Candidate> {
    let faults = |candidate: &Candidate| {
        let address = address(candidate.gid);
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        let is_other_family = address.is_ipv6() != settings.prefers_ipv6 && settings.address_range.is_none();
        [is_link_local, is_other_family, candidate.roce_version != settings.roce_version]
    };
    let mut best = None;
    for candidate in table.filter(|it| settings.address_range.is_none_or(|range| range.contains(address(it.gid)))) {
        if best.is_none_or(|best| faults(&candidate) < faults(&best)) {
            best = Some(candidate);
        }
        // Each further entry costs a system call.
        if faults(&candidate) == [false; 3] {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::settings;

    /// Each address comes in both versions, as on an mlx5.
    fn chosen(addresses: &[&str], variables: &str) -> Option<u8> {
        let gids = addresses.iter().flat_map(|text| [text.parse::<Ipv6Addr>().unwrap().octets(); 2]);
        let table = gids.zip(0..).map(|(gid, index)| Candidate { index, gid, roce_version: 1 + index % 2 });
        choose(table, &settings(variables).rdma).map(|candidate| candidate.index)
    }

    #[test]
    fn the_settings_steer_the_choice() {
        let table = ["fe80::1", "2001:db8::1", "::ffff:192.0.2.1", "::ffff:198.51.100.1"];
        assert_eq!(chosen(&table, ""), Some(5));
        assert_eq!(chosen(&table, "NCCL_IB_ROCE_VERSION_NUM=1"), Some(4));
        assert_eq!(chosen(&table, "NCCL_IB_ADDR_FAMILY=AF_INET6"), Some(3));
        assert_eq!(chosen(&table, "NCCL_IB_ADDR_RANGE=198.51.100.0/24"), Some(7));
        assert_eq!(chosen(&table, "NCCL_IB_ADDR_RANGE=2001:db8::/32"), Some(3));
        assert_eq!(chosen(&table, "NCCL_IB_ADDR_RANGE=203.0.113.0/24"), None);
    }

    #[test]
    fn a_link_local_address_is_the_last_resort() {
        assert_eq!(chosen(&["fe80::1", "::ffff:169.254.0.1", "2001:db8::1"], ""), Some(5));
        assert_eq!(chosen(&["fe80::1"], ""), Some(1));
    }
}
