//! What every rank of a test does, and what must be seen from outside.

use crate::platform::Platform;
use crate::rank::Rank;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub body: fn(&Rank),
    /// It runs once with each of these numbers of ranks.
    pub sizes: &'static [usize],
    /// The same on the cluster engine's platforms.
    pub cluster_sizes: &'static [usize],
    pub applies: fn(&Platform) -> bool,
    pub env: &'static [(&'static str, &'static str)],
    /// Texts that the ranks together must print exactly this often.
    pub prints: &'static [(&'static str, usize)],
    /// Texts that they must print at least once, for the number of ranks.
    pub mentions: fn(usize) -> &'static [&'static str],
    /// The rank that ends by SIGKILL.
    pub victim: Option<usize>,
    pub gibibytes: usize,
}

/// A scenario for all platforms, named after its function.
macro_rules! scenario {
    ($body:ident, $sizes:expr $(, $field:ident: $value:expr)*) => {{
        let (name, prints, victim) = (stringify!($body), &[], None);
        let (body, sizes, env, mentions, gibibytes) = ($body, &$sizes, &[], |_| &[][..], 0);
        let (cluster_sizes, applies) = (sizes, |_: &_| true);
        let plain = Scenario { name, body, sizes, cluster_sizes, applies, env, prints, mentions, victim, gibibytes };
        Scenario { $($field: $value,)* ..plain }
    }};
}
pub(crate) use scenario;

impl Scenario {
    pub fn sizes_on(&self, platform: &Platform) -> Vec<usize> {
        let sizes = if platform.is_cluster { self.cluster_sizes } else { self.sizes };
        let runs = (self.applies)(platform) && platform.runs(self.name);
        sizes.iter().copied().filter(|size| runs && platform.ranks.contains(size)).collect()
    }

    pub fn memory_shortage(&self) -> Option<String> {
        let info = std::fs::read_to_string("/proc/meminfo").unwrap();
        let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        let available = line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 20;
        (available < self.gibibytes).then(|| format!("it needs {} GiB, and {available} are free", self.gibibytes))
    }
}
