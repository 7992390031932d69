//! The thresholds: their names, their limits and their values. `docs/tuning.md` describes them to users.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, RangeInclusive};

use super::Kind;

const K: usize = 1 << 10;
const M: usize = 1 << 20;
const G: usize = 1 << 30;

macro_rules! keys {
    ($($(#[$doc:meta])* $key:ident = $name:literal, $kind:ident, $limits:expr;)*) => {
        /// One threshold. Within its limits, any value gives the same results.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Key {
            $($(#[$doc])* $key,)*
        }

        impl Key {
            /// In the order in which they are written.
            pub const ALL: &[Self] = &[$(Self::$key,)*];

            /// As tables spell it.
            pub fn name(self) -> &'static str {
                [$($name,)*][self as usize]
            }

            /// The sections that it belongs in.
            pub fn kind(self) -> Kind {
                [$(Kind::$kind,)*][self as usize]
            }

            /// The values that it may have.
            pub fn limits(self) -> RangeInclusive<usize> {
                [$($limits,)*][self as usize].clone()
            }
        }
    };
}

keys! {
    /// Whether a loop of vectors copies, and not the string instruction.
    VectorCopies = "vector_copies", Cpu, 0..=1;
    /// What a rank reads from all its peers together, up to which a reduction takes the one-shot.
    OneShotBytes = "one_shot_bytes", Cpu, 0..=2 * M;
    /// What a rank shares in one step.
    StepBytes = "step_bytes", Cpu, 16 * K..=2 * M;
    /// A limit on that, if data flows one way.
    OneWayBytes = "one_way_bytes", Cpu, 4 * K..=2 * M;
    /// The larger buffer's bytes, up to which a call ignores windows.
    StagedBytes = "staged_bytes", Cpu, 0..=4 * G;
    /// The larger buffer's bytes, from which an output is written past the caches.
    StreamBytes = "stream_bytes", Cpu, 0..=4 * G;
    /// If taking a page back from a peer's cache takes longer, what is shared is written past the caches.
    FarNanoseconds = "far_nanoseconds", Cpu, 0..=M;
    /// How often a rank pauses between its post and its first look for its peers'.
    PollPauses = "poll_pauses", Cpu, 0..=64;

    /// The most blocks in a rank's kernel.
    Blocks = "blocks", Gpu, 1..=256;
    /// What a rank sends to all its peers together, up to which packets are used.
    PacketTraffic = "packet_traffic", Gpu, 4 * K..=4 * G;
    /// The same for the all-reduce with RMSNorm, if it is more.
    NormPacketTraffic = "norm_packet_traffic", Gpu, 0..=4 * G;
    /// The fewest threads in a block of packets, if there are as many packets.
    PacketThreads = "packet_threads", Gpu, 64..=K;
    /// What all the ranks of one context stage in a round.
    RoundBytes = "round_bytes", Gpu, 64 * K..=4 * G;
    /// The least that a block stages for one peer in a round.
    PieceBytes = "piece_bytes", Gpu, 128..=M;
    /// The size up to which the calls of a group share a launch.
    FusedBytes = "fused_bytes", Gpu, 0..=64 * K;
    /// A pair's messages get more blocks only while each moves this much at once.
    LaneBytes = "lane_bytes", Gpu, 8 * K..=4 * M;
    /// How far apart the threads of one context launch their kernels.
    StaggerNanoseconds = "stagger_nanoseconds", Gpu, 0..=100 * K;

    /// The bytes of a phase within a host, from which the GPUs of several hosts use their rails.
    RailBytes = "rail_bytes", Cluster, 0..=4 * G;
}

impl Key {
    /// The key called `name`, in any letter case.
    pub fn named(name: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().find(|key| key.name().eq_ignore_ascii_case(&name.trim().replace('-', "_")));
        let names = || Vec::from_iter(Self::ALL.iter().map(|key| key.name())).join(", ");
        found.copied().ok_or_else(|| format!("no key is called {}; there are {}", quote(name), names()))
    }

    fn parse(self, text: &str) -> Result<usize, String> {
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit = match unit.trim_start().to_ascii_uppercase().as_str() {
            "" | "B" => Some(1),
            "K" | "KB" | "KIB" => Some(K),
            "M" | "MB" | "MIB" => Some(M),
            "G" | "GB" | "GIB" => Some(G),
            _ => None,
        };
        let value = number.parse::<usize>().ok().zip(unit).and_then(|(number, unit)| number.checked_mul(unit));
        value.filter(|value| self.limits().contains(value)).ok_or_else(|| {
            let (least, most) = (spell(*self.limits().start()), spell(*self.limits().end()));
            format!("{} is {}, but must be a whole number from {least} to {most}", self.name(), quote(text))
        })
    }
}

/// `value` with the largest suffix that keeps it whole.
pub fn spell(value: usize) -> String {
    let unit = [(G, "G"), (M, "M"), (K, "K")].into_iter().find(|&(unit, _)| value > 0 && value.is_multiple_of(unit));
    unit.map_or(value.to_string(), |(unit, suffix)| format!("{}{suffix}", value / unit))
}

/// The start of what a user wrote, for a message.
pub(super) fn quote(text: &str) -> String {
    format!("{:?}", String::from_iter(text.trim().chars().take(40)))
}

/// Values for some keys.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignments(pub BTreeMap<Key, usize>);

impl Assignments {
    /// Reads `key = value`.
    pub(super) fn add(&mut self, text: &str) -> Result<Key, String> {
        let (name, value) = text.split_once('=').ok_or_else(|| format!("expected key = value, not {}", quote(text)))?;
        let key = Key::named(name)?;
        match self.0.insert(key, key.parse(value.trim().trim_matches(['"', '\'']))?) {
            Some(_) => Err(format!("{} is set twice", key.name())),
            None => Ok(key),
        }
    }
}

/// As `OXCCL_TUNING` takes them.
impl fmt::Display for Assignments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|(key, &it)| format!("{}={}", key.name(), spell(it)))).join(","))
    }
}

/// A value for every key of one kind.
#[derive(Clone, Copy, PartialEq)]
pub struct Values {
    kind: Kind,
    values: [Option<usize>; Key::ALL.len()],
}

impl Values {
    pub(super) fn of(kind: Kind) -> Self {
        Self { kind, values: [None; _] }
    }

    /// Takes those of `assignments` that are of its kind.
    pub fn apply(&mut self, assignments: &Assignments) {
        for (&key, &value) in assignments.0.iter().filter(|(key, _)| key.kind() == self.kind) {
            self.values[key as usize] = Some(value);
        }
    }

    /// All of them.
    pub fn assignments(&self) -> Assignments {
        Assignments(Key::ALL.iter().filter_map(|&key| Some((key, self.values[key as usize]?))).collect())
    }
}

impl Index<Key> for Values {
    type Output = usize;

    #[inline]
    fn index(&self, key: Key) -> &usize {
        self.values[key as usize].as_ref().expect("the built-in table has every key of a scope's kind")
    }
}

impl fmt::Debug for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.assignments())
    }
}
