//! What it means when the ranks of a communicator differ in a setting.

use serde::{Deserialize, Serialize};

use super::{Setting, Source};
use crate::tuning::Tuning;
use crate::{Result, error};

/// The most characters of a value that ranks tell each other.
const QUOTED_CHARS: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Accord {
    /// Set-up compares it, and fails if ranks differ.
    Alike,
    /// The same for what the file that it names holds.
    SameContents,
    /// It says where ranks meet, so those that differ never do.
    Venue,
    /// Ranks tell each other, and a rule gives what holds between them.
    Negotiated,
    /// Nothing that peers rely on follows from it.
    Local,
}

/// Every setting. A test fails if one is missing, and `docs/settings.md` says the same to users.
const ACCORDS: [(Accord, &str); 5] = [
    (Accord::Alike, "OXCCL_ORDER NCCL_ALGO NCCL_PROTO NCCL_RINGS RCCL_TREES OXCCL_TUNING"),
    (Accord::SameContents, "OXCCL_TUNING_FILE"),
    (Accord::Venue, "NCCL_COMM_ID OXCCL_SECRET"),
    (
        Accord::Negotiated,
        "OXCCL_DEVICE NCCL_HOSTID OXCCL_NETWORK_DOMAIN OXCCL_PACKET_BYTES
         NCCL_MAX_CTAS NCCL_MAX_NCHANNELS NCCL_MAX_NRINGS NCCL_CTA_POLICY NCCL_P2P_DISABLE NCCL_SHM_DISABLE
         NCCL_NET NCCL_NET_PLUGIN NCCL_IB_DISABLE NCCL_SOCKET_NTHREADS NCCL_NSOCKS_PERTHREAD
         NCCL_IB_QPS_PER_CONNECTION NCCL_MULTI_SEGMENT_REGISTER",
    ),
    (
        Accord::Local,
        "OXCCL_TIMEOUT OXCCL_WARN_AFTER OXCCL_SILENCE_TIMEOUT NCCL_COMM_BLOCKING NCCL_CONF_FILE
         OXCCL_HIPRTC_LIBRARY OXCCL_CLANG OXCCL_KERNEL_PATH
         OXCCL_SIMD OXCCL_CACHE_DIR OXCCL_CUDA_LIBRARY OXCCL_NVRTC_LIBRARY NCCL_TOPO_FILE NCCL_TOPO_DUMP_FILE
         NCCL_DEBUG NCCL_DEBUG_LEVELS NCCL_DEBUG_SUBSYS NCCL_DEBUG_FILE
         NCCL_DEBUG_TIMESTAMP_LEVELS NCCL_DEBUG_TIMESTAMP_FORMAT OXCCL_DUMP OXCCL_DUMP_DIR
         NCCL_SOCKET_IFNAME NCCL_SOCKET_FAMILY OXCCL_HIP_LIBRARY
         NCCL_IB_HCA NCCL_IB_MERGE_NICS NCCL_IB_GID_INDEX NCCL_IB_ROCE_VERSION_NUM NCCL_IB_ADDR_FAMILY
         NCCL_IB_ADDR_RANGE NCCL_IB_TIMEOUT NCCL_IB_RETRY_CNT NCCL_IB_TC NCCL_IB_SL NCCL_IB_PKEY
         NCCL_IB_SPLIT_DATA_ON_QPS NCCL_IB_PCI_RELAXED_ORDERING
         NCCL_NET_GDR_LEVEL NCCL_DMABUF_ENABLE NCCL_GDR_FLUSH_DISABLE
         RCCL_IB_QP_SCHED_ENABLE RCCL_IB_QP_SCHED_SPLIT_DATA_MIN RCCL_IB_QP_SCHED_WRR_ENABLE
         RCCL_IB_QP_SCHED_WEIGHT RCCL_IB_QP_SCHED_UPDATE_INTERVAL RCCL_IB_QP_SCHED_RESET_INTERVAL",
    ),
];

fn names_with(accord: Accord) -> impl Iterator<Item = &'static str> {
    ACCORDS.iter().filter(move |row| row.0 == accord).flat_map(|row| row.1.split_whitespace())
}

/// What all ranks must have alike, as one has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// Each with whether it was set.
    values: Vec<(String, bool)>,
    /// The tuning tables' checksum, and where they came from.
    tables: (u64, String),
}

impl Terms {
    pub(super) fn of(listing: &[Setting], tuning: &Tuning) -> Self {
        let term = |name| {
            let setting = listing.iter().find(|setting| setting.name() == name).expect("every setting has been read");
            (abridged(setting.value()), *setting.source() != Source::Default)
        };
        let tables = (checksum(&tuning.contents()), tuning.origin().chars().take(2 * QUOTED_CHARS).collect());
        Self { values: names_with(Accord::Alike).map(term).collect(), tables }
    }

    /// Fails unless all `ranks` have the terms of the first. The error reads the same wherever it is made.
    pub fn compare<'a>(ranks: impl IntoIterator<Item = (usize, &'a Self)>) -> Result<()> {
        let mut ranks = ranks.into_iter();
        let Some((first, ours)) = ranks.next() else { return Ok(()) };
        for (rank, theirs) in ranks.filter(|(_, theirs)| *theirs != ours) {
            let mut terms = names_with(Accord::Alike).zip(ours.values.iter().zip(&theirs.values));
            if let Some((name, (ours, theirs))) = terms.find(|(_, (a, b))| !a.0.eq_ignore_ascii_case(&b.0)) {
                let [ours, theirs] = [ours, theirs].map(|(value, is_set)| match (is_set, value.is_empty()) {
                    (true, _) => format!("has {name}={value}"),
                    (false, true) => "does not set it".to_owned(),
                    (false, false) => format!("has the default, {value}"),
                });
                return Err(error!(
                    InvalidUsage,
                    "ranks disagree on {name}, which all must set alike: rank {first} {ours}, but rank {rank} {theirs}"
                ));
            }
            if ours.tables.0 != theirs.tables.0 {
                let [ours, theirs] =
                    [ours, theirs].map(|it| format!("{} (checksum {:016x})", it.tables.1, it.tables.0));
                return Err(error!(
                    InvalidUsage,
                    "ranks hold different tuning tables: rank {first} has {ours}, but rank {rank} has {theirs}; \
                     give all the same file, or set OXCCL_TUNING_FILE=none"
                ));
            }
        }
        Ok(())
    }
}

/// A long value is told apart by its checksum.
fn abridged(value: &str) -> String {
    let Some((end, _)) = value.char_indices().nth(QUOTED_CHARS) else { return value.to_owned() };
    format!("{}... (with the checksum {:016x})", &value[..end], checksum(value))
}

/// FNV-1a, whatever the letter case.
fn checksum(text: &str) -> u64 {
    let add = |hash: u64, byte: u8| (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;
    use crate::settings::names;

    fn compare(name: &str, values: [&str; 2]) -> Result<()> {
        let terms = values.map(|value| Settings::parse(|asked| (asked == name).then(|| value.into())).unwrap().terms);
        Terms::compare([(0, &terms[0]), (1, &terms[0]), (5, &terms[1])])
    }

    #[test]
    fn every_setting_has_one_accord() {
        let listed = Vec::from_iter(ACCORDS.iter().flat_map(|row| row.1.split_whitespace()));
        for name in names() {
            let rows = listed.iter().filter(|listed| *listed == name).count();
            assert_eq!(rows, 1, "ACCORDS must say once what happens if ranks differ in {name}");
        }
        assert_eq!(listed.len(), names().len(), "ACCORDS lists a variable that is no setting");
    }

    #[test]
    fn the_manual_lists_those_that_are_not_local() {
        let manual = include_str!("../../../../docs/settings.md");
        let section = manual.split("\n## ").find(|section| section.starts_with("When ranks differ")).unwrap();
        for name in names() {
            let is_local = names_with(Accord::Local).any(|local| local == *name);
            assert_ne!(section.contains(&format!("`{name}`")), is_local, "{name}");
        }
    }

    #[test]
    fn a_difference_names_both_ranks_and_values() {
        assert_eq!(
            compare("NCCL_ALGO", ["Ring", ""]).unwrap_err().message(),
            "ranks disagree on NCCL_ALGO, which all must set alike: rank 0 has NCCL_ALGO=Ring, but rank 5 does not \
             set it"
        );
        let error = compare("OXCCL_ORDER", ["", "any"]).unwrap_err();
        assert!(error.message().ends_with("rank 0 has the default, fixed, but rank 5 has OXCCL_ORDER=any"), "{error}");
    }

    #[test]
    fn spelling_and_other_settings_do_not_matter() {
        assert_eq!(compare("NCCL_ALGO", ["Ring", " ring "]), Ok(()));
        assert_eq!(compare("OXCCL_ORDER", ["", "Fixed"]), Ok(()));
        assert_eq!(compare("NCCL_MAX_CTAS", ["2", "3"]), Ok(()));
    }

    #[test]
    fn long_values_are_compared_whole() {
        let [one, other] = ["0 1", "1 0"].map(|last| "0 1|".repeat(100) + last);
        assert_eq!(compare("NCCL_RINGS", [&one, &one]), Ok(()));
        assert!(compare("NCCL_RINGS", [&one, &other]).unwrap_err().message().len() < 400);
    }
}
