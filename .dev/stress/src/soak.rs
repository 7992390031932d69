//! One long job, in which what the ranks hold must stay flat.

use anyhow::Result;
use clap::Args;

use crate::census::Census;
use crate::director::Record;
use crate::event::now;
use crate::trial::{Flaw, Platform, Trial};
use crate::{lab, runner};

#[derive(Args)]
pub struct Soak {
    /// Chooses the calls
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The least that each rank makes
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1000..))]
    calls: u64,
    /// Where it runs
    #[arg(long, default_value = "host")]
    platform: Platform,
    /// How many processes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..=16))]
    ranks: u8,
    /// Each rank keeps forking, with and without exec
    #[arg(long)]
    forks: bool,
    /// The ranks give up being root
    #[arg(long)]
    unprivileged: bool,
    /// Have a rank do this wrong, which must fail the soak
    #[arg(long)]
    flaw: Option<Flaw>,
}

/// Each with the growth that is put down to a buffer or a cache filling up.
type Measure = (&'static str, fn(&Census) -> u64, u64);
const MEASURES: [Measure; 5] = [
    ("heap in use, KiB", |census| census.heap_kib, 256),
    ("resident memory, KiB", |census| census.resident_kib, 16 << 10),
    ("descriptors", |census| census.descriptors, 0),
    ("threads", |census| census.threads, 0),
    ("mappings", |census| census.mappings, 8),
];

impl Soak {
    pub fn run(self) -> Result<()> {
        let Self { seed, calls, platform, ranks, forks, unprivileged, flaw } = self;
        lab::obstacle().inspect(|obstacle| println!("Skipped: a small /dev/shm, since {obstacle}"));
        let trial = Trial::new(seed, platform, platform.deal(ranks.into()), calls);
        let (start, verdict) = (now(), runner::run(Trial { forks, unprivileged, flaw, hang: 300, ..trial })?);
        println!(
            "{calls} steps on each of {ranks} ranks in {:.0} s. The medians of each quarter, for all ranks:\n",
            now() - start
        );
        println!("| | First | Second | Third | Last |\n|---|--:|--:|--:|--:|");
        for (name, measure, _) in MEASURES {
            let medians = |index| {
                let of_ranks = verdict.record.ranks.iter().map(|story| quarter(&story.censuses, index, measure));
                of_ranks.map(|values| values.get(values.len() / 2).copied().unwrap_or(0)).sum::<u64>().to_string()
            };
            println!("| {name} | {} |", [0, 1, 2, 3].map(medians).join(" | "));
        }
        runner::conclude(&[verdict])
    }
}

/// What has grown. Windows and communicators come and go, so the least of the last quarter is held against the most of
/// the first half.
pub fn growth(record: &Record) -> Vec<String> {
    let mut breaches = Vec::new();
    for (rank, story) in record.ranks.iter().enumerate() {
        for (name, measure, allowance) in MEASURES {
            let [first, second, last] = [0, 1, 3].map(|index| quarter(&story.censuses, index, measure));
            if let (Some(before), Some(after)) = (first.last().max(second.last()), last.first())
                && *after > before + allowance
            {
                breaches.push(format!("rank {rank}: growth: {name} from {before} to {after}"));
            }
        }
    }
    breaches
}

/// In ascending order.
fn quarter(censuses: &[Census], index: usize, measure: fn(&Census) -> u64) -> Vec<u64> {
    let mut values: Vec<_> =
        censuses[censuses.len() * index / 4..censuses.len() * (index + 1) / 4].iter().map(measure).collect();
    values.sort_unstable();
    values
}
