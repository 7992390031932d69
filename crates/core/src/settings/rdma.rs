//! The settings of RDMA.

use std::net::IpAddr;
use std::time::Duration;

use super::Reader;
use super::syntax::{Choice, Flag, Fraction, Syntax, Whole, c_integer};

/// How ranks use InfiniBand and RoCE.
#[derive(Clone, Debug, PartialEq)]
pub struct RdmaSettings {
    /// `NCCL_IB_DISABLE`.
    pub is_disabled: bool,
    /// `NCCL_IB_HCA`.
    pub ports: Option<PortFilter>,
    /// `NCCL_IB_MERGE_NICS`: a rank may use several ports.
    pub merges_nics: bool,
    /// `NCCL_IB_GID_INDEX`.
    pub gid_index: Option<u8>,
    /// `NCCL_IB_ROCE_VERSION_NUM`.
    pub roce_version: u8,
    /// `NCCL_IB_ADDR_FAMILY` is `AF_INET6`.
    pub prefers_ipv6: bool,
    /// `NCCL_IB_ADDR_RANGE`.
    pub address_range: Option<Subnet>,
    /// `NCCL_IB_TIMEOUT`: a try lasts 4.096 µs times 2 to this power, or for ever if it is 0.
    pub timeout: u8,
    /// `NCCL_IB_RETRY_CNT`, at most 7.
    pub retries: u8,
    /// `NCCL_IB_TC`.
    pub traffic_class: u8,
    /// `NCCL_IB_SL`.
    pub service_level: u8,
    /// `NCCL_IB_PKEY`: a place in the port's table of partitions.
    pub pkey_index: u16,
    /// `NCCL_IB_QPS_PER_CONNECTION`.
    pub queue_pairs: usize,
    /// `NCCL_IB_SPLIT_DATA_ON_QPS`.
    pub splits_data: bool,
    /// `NCCL_IB_PCI_RELAXED_ORDERING` is not 0.
    pub relaxes_ordering: bool,
    /// `NCCL_NET_GDR_LEVEL` is not `LOC`.
    pub uses_gpu_direct: bool,
    /// `NCCL_DMABUF_ENABLE`.
    pub uses_dma_buf: bool,
    /// `NCCL_GDR_FLUSH_DISABLE` is 0.
    pub flushes: bool,
    /// `NCCL_MULTI_SEGMENT_REGISTER`.
    pub is_multi_segment: bool,
    /// Those that `NCCL_NET=IB-CAST` heeds.
    pub cast: CastSettings,
}

/// The `RCCL_IB_QP_SCHED_*` variables, which weight a peer's queue pairs by their completion times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CastSettings {
    /// `ENABLE`.
    pub is_enabled: bool,
    /// `WRR_ENABLE`: where data may be split, what is too short for that goes by weight too.
    pub weights_whole_messages: bool,
    /// `UPDATE_INTERVAL`: how often the weights are worked out.
    pub update_interval: Duration,
    /// `RESET_INTERVAL`: how often the measurements are forgotten.
    pub reset_interval: Option<Duration>,
    /// `WEIGHT`: a new sample's part in a moving average. `None` takes the plain mean.
    pub sample_weight: Option<f64>,
    /// `SPLIT_DATA_MIN`: the bytes for each queue pair from which a message is split.
    pub least_share: usize,
}

impl RdmaSettings {
    pub(super) fn read(vars: &mut Reader) -> Self {
        // As in NCCL, -1 stands for no value, a timeout beyond 31 is endless, and retries stop at the 7 that fit.
        let byte = |value: i32| u8::try_from(value).ok();
        let timeout = vars.or("NCCL_IB_TIMEOUT", Whole(0..=i32::MAX), 20);
        Self {
            is_disabled: vars.or("NCCL_IB_DISABLE", Flag, false),
            ports: vars.optional("NCCL_IB_HCA", Ports),
            merges_nics: vars.or("NCCL_IB_MERGE_NICS", Flag, true),
            gid_index: byte(vars.or("NCCL_IB_GID_INDEX", Whole(-1..=255), -1)),
            roce_version: vars.or("NCCL_IB_ROCE_VERSION_NUM", Whole(1..=2), 2) as u8,
            prefers_ipv6: vars.or("NCCL_IB_ADDR_FAMILY", Choice(&[("AF_INET", false), ("AF_INET6", true)]), false),
            address_range: vars.optional("NCCL_IB_ADDR_RANGE", Cidr),
            timeout: if timeout < 32 { timeout as u8 } else { 0 },
            retries: vars.or("NCCL_IB_RETRY_CNT", Whole(0..=i32::MAX), 7).min(7) as u8,
            traffic_class: byte(vars.or("NCCL_IB_TC", Whole(-1..=255), 0)).unwrap_or(0),
            service_level: byte(vars.or("NCCL_IB_SL", Whole(-1..=15), 0)).unwrap_or(0),
            pkey_index: vars.or("NCCL_IB_PKEY", Whole(0..=u16::MAX.into()), 0) as u16,
            queue_pairs: vars.or("NCCL_IB_QPS_PER_CONNECTION", Whole(1..=128), 1) as usize,
            splits_data: vars.or("NCCL_IB_SPLIT_DATA_ON_QPS", Flag, false),
            relaxes_ordering: vars.or("NCCL_IB_PCI_RELAXED_ORDERING", Whole(0..=2), 2) != 0,
            uses_gpu_direct: vars.or("NCCL_NET_GDR_LEVEL", Distance, "SYS") != "LOC",
            uses_dma_buf: vars.or("NCCL_DMABUF_ENABLE", Flag, true),
            flushes: !vars.or("NCCL_GDR_FLUSH_DISABLE", Flag, false),
            is_multi_segment: vars.or("NCCL_MULTI_SEGMENT_REGISTER", Flag, true),
            cast: CastSettings::read(vars),
        }
    }
}

impl CastSettings {
    fn read(vars: &mut Reader) -> Self {
        let update_us = vars.or("RCCL_IB_QP_SCHED_UPDATE_INTERVAL", Whole(1..=60_000_000), 50);
        let reset_ms = vars.or("RCCL_IB_QP_SCHED_RESET_INTERVAL", Whole(0..=i32::MAX), 60_000);
        Self {
            is_enabled: vars.or("RCCL_IB_QP_SCHED_ENABLE", Flag, true),
            weights_whole_messages: vars.or("RCCL_IB_QP_SCHED_WRR_ENABLE", Flag, true),
            update_interval: Duration::from_micros(update_us as u64),
            reset_interval: (reset_ms > 0).then(|| Duration::from_millis(reset_ms as u64)),
            sample_weight: Some(vars.or("RCCL_IB_QP_SCHED_WEIGHT", Fraction, 0.0)).filter(|&weight| weight > 0.0),
            least_share: vars.or("RCCL_IB_QP_SCHED_SPLIT_DATA_MIN", Whole(1..=i32::MAX), 64 << 10) as usize,
        }
    }
}

/// The ports that `NCCL_IB_HCA` allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortFilter {
    text: String,
    is_excluding: bool,
    is_exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl PortFilter {
    /// Whether port number `port` of `device` may be used.
    pub fn allows(&self, device: &str, port: u8) -> bool {
        let is_named = |name: &str| if self.is_exact { device == name } else { device.starts_with(name) };
        self.is_excluding != self.entries.iter().any(|(name, only)| is_named(name) && only.unwrap_or(port) == port)
    }
}

/// `[^][=]name[:port[:rail[:plane]]],...`
struct Ports;

impl Ports {
    const MAX_ENTRIES: usize = 32;

    fn entry(text: &str) -> Option<(String, Option<u8>)> {
        let mut fields = text.split(':').map(str::trim);
        let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
        let name = fields.next().filter(|name| !name.is_empty() && name.chars().all(is_in_name))?;
        let number = |field: &str| if field.is_empty() { Some(None) } else { field.parse().ok().map(Some) };
        let numbers: Vec<Option<u8>> = fields.map(number).collect::<Option<_>>()?;
        let port = numbers.first().copied().flatten();
        (numbers.len() <= 3 && port != Some(0)).then(|| (name.to_owned(), port))
    }
}

impl Syntax for Ports {
    type Value = PortFilter;

    fn parse(&self, text: &str) -> Option<PortFilter> {
        let (list, is_excluding) = text.strip_prefix('^').map_or((text, false), |list| (list.trim(), true));
        let (list, is_exact) = list.strip_prefix('=').map_or((list, false), |list| (list, true));
        let entries = list.split(',').filter(|entry| !entry.trim().is_empty()).map(Self::entry);
        let entries: Vec<_> = entries.collect::<Option<_>>()?;
        let filter = PortFilter { text: text.to_owned(), is_excluding, is_exact, entries };
        (1..=Self::MAX_ENTRIES).contains(&filter.entries.len()).then_some(filter)
    }

    fn expected(&self) -> String {
        let form = "joined by commas, after an optional ^ and =, such as =mlx5_0:1,mlx5_1";
        format!("up to {} of name[:port[:rail[:plane]]], {form}", Self::MAX_ENTRIES)
    }

    fn show(&self, filter: &PortFilter) -> String {
        filter.text.clone()
    }
}

/// The addresses that start with the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    address: IpAddr,
    prefix_bits: u32,
}

impl Subnet {
    /// Whether `address` is one of them.
    pub fn contains(self, address: IpAddr) -> bool {
        let common_bits = match (self.address, address) {
            (IpAddr::V4(ours), IpAddr::V4(other)) => (ours.to_bits() ^ other.to_bits()).leading_zeros(),
            (IpAddr::V6(ours), IpAddr::V6(other)) => (ours.to_bits() ^ other.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= self.prefix_bits
    }
}

struct Cidr;

impl Syntax for Cidr {
    type Value = Subnet;

    fn parse(&self, text: &str) -> Option<Subnet> {
        let (address, bits) = text.split_once('/')?;
        let subnet = Subnet { address: address.trim().parse().ok()?, prefix_bits: bits.trim().parse().ok()? };
        subnet.contains(subnet.address).then_some(subnet)
    }

    fn expected(&self) -> String {
        "an address and a prefix length, such as 192.0.2.0/24".into()
    }

    fn show(&self, subnet: &Subnet) -> String {
        format!("{}/{}", subnet.address, subnet.prefix_bits)
    }
}

/// One of NCCL's kinds of path between devices, or its older number.
struct Distance;

impl Distance {
    const NAMES: [&str; 10] = ["LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"];
    const NUMBERED: [&str; 4] = ["LOC", "PIX", "PXB", "PHB"];
}

impl Syntax for Distance {
    type Value = &'static str;

    fn parse(&self, text: &str) -> Option<&'static str> {
        let numbered = c_integer(text).map(|number| Self::NUMBERED.get(number as usize).copied().unwrap_or("SYS"));
        numbered.or_else(|| Self::NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(text)))
    }

    fn expected(&self) -> String {
        format!("one of {}, or a number", Self::NAMES.join(", "))
    }

    fn show(&self, name: &&'static str) -> String {
        name.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Result, Settings};

    fn with(name: &str, value: &str) -> Result<RdmaSettings> {
        Settings::parse(|asked| (asked == name).then(|| value.to_owned())).map(|settings| settings.rdma)
    }

    #[test]
    fn ports_are_chosen_as_in_nccl() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("bnxt_re0", 1)];
        for (text, allowed) in [
            ("mlx5", "1110"),
            ("mlx5_1:1", "1010"),
            ("=mlx5_1", "1100"),
            ("^mlx5_1:2", "1011"),
            ("^=mlx5_1,bnxt", "0011"),
            ("= mlx5_1:2:0:1 , bnxt_re0::3,", "0101"),
        ] {
            let filter = with("NCCL_IB_HCA", text).unwrap().ports.unwrap();
            let found = ports.map(|(device, port)| if filter.allows(device, port) { "1" } else { "0" });
            assert_eq!(found.concat(), allowed, "{text}");
        }
    }

    #[test]
    fn values_that_nccl_bends_are_bent_alike() {
        assert_eq!(with("NCCL_IB_RETRY_CNT", "13").unwrap().retries, 7);
        assert_eq!(with("NCCL_IB_TIMEOUT", "50").unwrap().timeout, 0);
        assert_eq!(with("NCCL_IB_GID_INDEX", "-1").unwrap().gid_index, None);
        for (level, is_on) in [("0", false), ("loc", false), ("2", true), ("5", true), ("PHB", true)] {
            assert_eq!(with("NCCL_NET_GDR_LEVEL", level).unwrap().uses_gpu_direct, is_on, "{level}");
        }
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        let too_many = vec!["mlx5"; 33].join(",");
        let lists = ["^", "=^mlx5", "mlx5_0 mlx5_1", "mlx5_0:x", "mlx5_0:0", ":1", "mlx5_0:1:0:0:0", &too_many];
        for (name, value) in lists.map(|list| ("NCCL_IB_HCA", list)).into_iter().chain([
            ("NCCL_IB_GID_INDEX", "256"),
            ("NCCL_IB_SL", "16"),
            ("NCCL_IB_TIMEOUT", "-1"),
            ("NCCL_IB_QPS_PER_CONNECTION", "0"),
            ("NCCL_IB_ADDR_RANGE", "192.0.2.0"),
            ("NCCL_IB_ADDR_RANGE", "192.0.2.0/33"),
            ("NCCL_NET_GDR_LEVEL", "far"),
            ("RCCL_IB_QP_SCHED_WEIGHT", "nan"),
        ]) {
            let error = with(name, value).unwrap_err();
            assert!(error.message().starts_with(&format!("{name}={value} is not valid")), "{error}");
        }
    }
}
