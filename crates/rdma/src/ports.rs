//! Finding the ports to use, and the path from one to a peer's.

use std::cmp::Reverse;
use std::sync::Arc;

use oxccl_core::settings::RdmaSettings;
use oxccl_core::{Result, ensure, error, log};
use serde::{Deserialize, Serialize};

use crate::gid::{self, Candidate};
use crate::verbs::abi::*;
use crate::verbs::{Device, Verbs};

/// The most ports that a rank uses.
pub const MAX_PORTS: usize = 4;
const MAX_READS: i32 = 16;

/// An active port.
#[derive(Clone, Debug)]
pub struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub number: u8,
    pub megabytes_per_s: Option<u32>,
    pub address: PortAddress,
    gid_index: u8,
    reads_issued: u8,
}

/// What a peer must know of a port.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PortAddress {
    is_ethernet: bool,
    needs_global_route: bool,
    lid: u16,
    gid: [u8; 16],
    mtu: u8,
    reads_served: u8,
}

/// The usable ports of the first group in `nearest` that has any, or else of the whole machine.
pub fn choose(
    verbs: &'static Verbs,
    settings: &RdmaSettings,
    nearest: &[Vec<String>],
) -> Result<Vec<(Arc<Device>, Port)>> {
    let mut untried = Device::names(verbs);
    ensure!(!untried.is_empty(), Unsupported, "there is no InfiniBand or RoCE device");
    untried.sort();
    let (everything, mut objections) = (untried.clone(), Vec::new());
    for group in nearest.iter().chain([&everything]) {
        let mut ports = Vec::new();
        for name in group.iter().filter(|&name| untried.extract_if(.., |untried| untried == name).count() > 0) {
            let device = Device::open(verbs, name).map_err(|cause| objections.push(cause.to_string()));
            let Ok(device) = device else { continue };
            for number in 1..=device.attributes.ports {
                match Port::examine(&device, number, settings) {
                    Ok(port) => ports.push((device.clone(), port)),
                    Err(cause) => objections.push(cause.to_string()),
                }
            }
        }
        let Some((_, fastest)) = ports.iter().min_by_key(|(_, port)| Reverse(port.megabytes_per_s)).cloned() else {
            continue;
        };
        ports.retain(|(_, port)| port.can_work_beside(&fastest));
        ports.truncate(if settings.merges_nics { MAX_PORTS } else { 1 });
        objections.iter().for_each(|objection| log!(Net, "IB: {objection}"));
        ports.iter().for_each(|(_, port)| log!(Net, "IB: {} is {}, GID {}", port.name, port.address, port.gid_index));
        return Ok(ports);
    }
    Err(error!(Unsupported, "no RDMA port can be used: {}", objections.join("; ")))
}

impl Port {
    fn examine(device: &Device, number: u8, settings: &RdmaSettings) -> Result<Self> {
        let name = format!("{}:{number}", device.name);
        let is_allowed = settings.ports.as_ref().is_none_or(|filter| filter.allows(&device.name, number));
        ensure!(is_allowed, Unsupported, "NCCL_IB_HCA leaves out {name}");
        let attributes = device.port(number)?;
        ensure!(attributes.state == PORT_ACTIVE, Unsupported, "{name} is not active");
        let pkey = settings.pkey_index;
        ensure!(pkey < attributes.pkeys.max(1), Unsupported, "{name} has no partition at NCCL_IB_PKEY={pkey}");

        let is_ethernet = attributes.link_layer == LINK_LAYER_ETHERNET;
        let (gid_index, gid) = if let Some(index) = settings.gid_index.or((!is_ethernet).then_some(0)) {
            let missing = || error!(Unsupported, "{name} has no address at NCCL_IB_GID_INDEX={index}");
            (index, device.gid(number, index).ok_or_else(missing)?)
        } else {
            let table = (0..=u8::MAX).take(attributes.gids as usize).filter_map(|index| {
                let gid = device.gid(number, index)?;
                Some(Candidate { index, gid, roce_version: gid::roce_version(&device.name, number, index) })
            });
            let within = if settings.address_range.is_some() { " in NCCL_IB_ADDR_RANGE" } else { "" };
            let best = gid::choose(table, settings).ok_or_else(|| error!(Unsupported, "{name} has no address{within}"));
            best.map(|best| (best.index, best.gid))?
        };
        let address = PortAddress {
            is_ethernet,
            needs_global_route: is_ethernet || attributes.flags & PORT_NEEDS_GRH != 0,
            lid: attributes.lid,
            gid,
            mtu: attributes.mtu as u8,
            reads_served: device.attributes.max_reads_served.clamp(1, MAX_READS) as u8,
        };
        let reads_issued = device.attributes.max_reads_issued.clamp(1, MAX_READS) as u8;
        let megabytes_per_s = megabytes_per_s(attributes.width, attributes.speed);
        Ok(Self { name, number, megabytes_per_s, address, gid_index, reads_issued })
    }

    /// A port for management would hold back the fast ones beside it.
    fn can_work_beside(&self, fastest: &Self) -> bool {
        let [ours, best] = [self, fastest].map(|port| port.megabytes_per_s.unwrap_or(0));
        self.address.is_ethernet == fastest.address.is_ethernet && 2 * ours >= best
    }

    /// The attributes of a connection to `peer`.
    pub fn path_to(&self, peer: &PortAddress, settings: &RdmaSettings) -> Result<QpAttributes> {
        /// 0.64 ms, and no end to the tries. The stream's credits keep a receiver from running short at all.
        const NOT_READY: (u8, u8) = (12, 7);
        let ours = &self.address;
        let family = |address: &PortAddress| address.is_ethernet.then(|| gid::address(address.gid).is_ipv4());
        ensure!(
            family(ours) == family(peer),
            InvalidUsage,
            "{} is {ours}, and cannot reach the peer's port, which is {peer}: see NCCL_IB_HCA and NCCL_IB_GID_INDEX",
            self.name
        );
        let route = GlobalRoute {
            gid: Gid(peer.gid),
            flow_label: 0,
            source_gid_index: self.gid_index,
            hop_limit: u8::MAX,
            traffic_class: settings.traffic_class,
        };
        // Within an InfiniBand subnet the LID is enough.
        let is_global = ours.needs_global_route || peer.needs_global_route || ours.gid[..8] != peer.gid[..8];
        let (lid, service_level, port) = (peer.lid, settings.service_level, self.number);
        Ok(QpAttributes {
            mtu: ours.mtu.min(peer.mtu).into(),
            path: Path { route, lid, service_level, is_global: is_global.into(), port, ..Path::default() },
            pkey_index: settings.pkey_index,
            reads_issued: self.reads_issued.min(peer.reads_served),
            reads_served: ours.reads_served,
            not_ready_timer: NOT_READY.0,
            not_ready_retries: NOT_READY.1,
            port,
            timeout: settings.timeout,
            retries: settings.retries,
            ..QpAttributes::default()
        })
    }
}

impl std::fmt::Display for PortAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.is_ethernet {
            true => write!(f, "RoCE at {}", gid::address(self.gid)),
            false => write!(f, "InfiniBand at LID {}", self.lid),
        }
    }
}

/// Both arguments have one bit set.
fn megabytes_per_s(width: u8, speed: u8) -> Option<u32> {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    /// From SDR to NDR.
    const MEGABITS: [u32; 8] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    Some(LANES.get(width.trailing_zeros() as usize)? * MEGABITS.get(speed.trailing_zeros() as usize)? / 8)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::settings;

    fn infiniband(subnet: u8, lid: u16, mtu: u8) -> Port {
        let gid = [subnet; 16];
        let address = PortAddress { is_ethernet: false, needs_global_route: false, lid, gid, mtu, reads_served: 4 };
        Port { name: "a:2".into(), number: 2, megabytes_per_s: None, address, gid_index: 0, reads_issued: 16 }
    }

    #[test]
    fn infiniband_goes_by_lid_within_a_subnet() {
        let settings = settings("NCCL_IB_SL=3 NCCL_IB_TC=106 NCCL_IB_PKEY=1").rdma;
        let near = infiniband(1, 7, 5).path_to(&infiniband(1, 9, 3).address, &settings).unwrap();
        assert_eq!((near.path.is_global, near.path.lid, near.path.service_level, near.path.port), (0, 9, 3, 2));
        assert_eq!((near.mtu, near.pkey_index, near.reads_issued), (3, 1, 4));
        let far = infiniband(1, 7, 5).path_to(&infiniband(2, 9, 5).address, &settings).unwrap().path;
        assert_eq!((far.is_global, far.route.gid.0, far.route.traffic_class), (1, [2; 16], 106));

        let ethernet = PortAddress { is_ethernet: true, ..infiniband(1, 0, 5).address };
        let error = infiniband(1, 7, 5).path_to(&ethernet, &settings).err().unwrap();
        assert!(error.message().contains("a:2 is InfiniBand at LID 7, and cannot reach"), "{error}");
    }

    #[test]
    fn a_slow_port_is_left_out_beside_a_fast_one() {
        let port = |width, speed| Port { megabytes_per_s: megabytes_per_s(width, speed), ..infiniband(1, 1, 5) };
        let ndr = port(2, 128);
        assert_eq!((ndr.megabytes_per_s, port(2, 0).megabytes_per_s), (Some(50_000), None));
        assert!(port(2, 64).can_work_beside(&ndr) && !port(1, 32).can_work_beside(&ndr));
    }
}
