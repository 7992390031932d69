//! Where a section of a table holds, and where a communicator is.

use std::fmt;
use std::str::FromStr;

use super::keys::quote;
use crate::MAX_LOCAL_RANKS;

/// What a section's keys steer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The CPU ranks of one host.
    Cpu,
    /// The GPU ranks of one host.
    Gpu,
    /// What all hosts must do alike.
    Cluster,
}

/// Whether ranks share cores, or GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Each has its own.
    Distinct,
    /// There are more ranks than cores, or threads run side by side on a GPU.
    Shared,
    /// Processes take turns on a GPU.
    Sliced,
}

const KINDS: [(&str, Kind); 3] = [("cpu", Kind::Cpu), ("gpu", Kind::Gpu), ("cluster", Kind::Cluster)];
const SHARINGS: [(&str, Sharing); 3] =
    [("distinct", Sharing::Distinct), ("shared", Sharing::Shared), ("sliced", Sharing::Sliced)];
const MAKERS: [&str; 4] = ["amd", "intel", "arm", "other"];

/// The words of a section's heading, such as `cpu distinct amd-25 ranks=2`. What it leaves out may be anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// The first word.
    pub kind: Kind,
    /// `distinct`, `shared` or `sliced`.
    pub sharing: Option<Sharing>,
    /// A GPU's target, or the start of what [`processor_model`] gives.
    pub model: Option<String>,
    /// The ranks on the host.
    pub ranks: Option<usize>,
}

impl Scope {
    /// That of every communicator.
    pub const CLUSTER: Self = Self { kind: Kind::Cluster, sharing: None, model: None, ranks: None };

    /// That of `ranks` on one host.
    pub fn new(kind: Kind, sharing: Sharing, model: &str, ranks: usize) -> Self {
        Self { kind, sharing: Some(sharing), model: Some(model.into()), ranks: Some(ranks) }
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        let is_model = |family: &String| {
            let rest = other.model.as_ref().and_then(|model| model.strip_prefix(family));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        self.kind == other.kind
            && self.sharing.is_none_or(|it| other.sharing == Some(it))
            && self.ranks.is_none_or(|it| other.ranks == Some(it))
            && self.model.as_ref().is_none_or(is_model)
    }

    /// Returns whether `word` means something new in this kind of scope.
    fn narrow(&mut self, word: &str) -> bool {
        let is_number = |text: &str| text.parse::<u32>().is_ok_and(|number| number.to_string() == text);
        let is_model = match self.kind {
            Kind::Cluster => return false,
            Kind::Cpu => {
                let mut parts = word.split('-');
                parts.next().is_some_and(|maker| MAKERS.contains(&maker))
                    && parts.clone().count() <= 2
                    && parts.all(is_number)
            }
            Kind::Gpu => (word.strip_prefix("sm_").or(word.strip_prefix("gfx")))
                .is_some_and(|it| (2..=5).contains(&it.len()) && it.bytes().all(|digit| digit.is_ascii_hexdigit())),
        };
        let ranks = word.strip_prefix("ranks=").and_then(|count| count.parse().ok());
        match (find(&SHARINGS, word), ranks) {
            (Some(Sharing::Sliced), _) if self.kind == Kind::Cpu => false,
            (Some(sharing), _) => self.sharing.replace(sharing).is_none(),
            (_, Some(ranks @ 1..=MAX_LOCAL_RANKS)) => self.ranks.replace(ranks).is_none(),
            _ => is_model && self.model.replace(word.into()).is_none(),
        }
    }
}

impl FromStr for Scope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = Vec::from_iter(text.split('=').map(str::trim)).join("=").to_ascii_lowercase();
        let mut words = text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty());
        let first = words.next().unwrap_or_default();
        let kind = find(&KINDS, first).ok_or_else(|| format!("expected cpu, gpu or cluster, not {}", quote(first)))?;
        let mut scope = Self { kind, ..Self::CLUSTER };
        let Some(word) = words.find(|word| !scope.narrow(word)) else { return Ok(scope) };
        let takes = match kind {
            Kind::Cpu => {
                "at most one each of distinct or shared, a model such as amd or intel-6-143, and ranks=1 to 64"
            }
            Kind::Gpu => "at most one each of distinct, shared or sliced, a target such as sm_90, and ranks=1 to 64",
            Kind::Cluster => "no other word, since all hosts must agree on it",
        };
        Err(format!("{} cannot follow {first}, which takes {takes}", quote(word)))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        SHARINGS.iter().filter(|it| Some(it.1) == self.sharing).try_for_each(|it| write!(f, " {}", it.0))?;
        self.model.iter().try_for_each(|model| write!(f, " {model}"))?;
        self.ranks.iter().try_for_each(|ranks| write!(f, " ranks={ranks}"))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(KINDS[*self as usize].0)
    }
}

fn find<T: Copy>(words: &[(&str, T)], word: &str) -> Option<T> {
    words.iter().find(|it| it.0 == word).map(|it| it.1)
}

/// This processor's maker, family and model as `lscpu` numbers them, such as `amd-25-1`.
#[cfg(target_arch = "x86_64")]
pub fn processor_model() -> String {
    #[allow(unused_unsafe, reason = "it is safe only in later Rust")]
    // SAFETY: every x86-64 processor has these two leaves.
    let [maker, signature] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
    let maker = match &maker.ebx.to_le_bytes() {
        b"Auth" => "amd",
        b"Genu" => "intel",
        _ => "other",
    };
    let bits = |shift: u32, count: u32| signature.eax >> shift & ((1 << count) - 1);
    format!("{maker}-{}-{}", bits(8, 4) + bits(20, 8), bits(16, 4) << 4 | bits(4, 4))
}

/// `arm`, and the first core's implementer and part in decimal, such as `arm-65-3407`.
#[cfg(not(target_arch = "x86_64"))]
pub fn processor_model() -> String {
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1");
    let id = text.ok().and_then(|text| u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok());
    id.map_or("other".into(), |id| format!("arm-{}-{}", id >> 24 & 0xff, id >> 4 & 0xfff))
}
