//! `oxccl tune`: measures the thresholds for this machine, and writes them to a table.

mod store;
mod trial;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use oxccl::Device;
use oxccl::gpu::Gpu;
use oxccl_core::tuning::{self, Assignments, Key, Kind, Scope, Sharing, processor_model, spell};
use oxccl_core::{MAX_LOCAL_RANKS, Settings, usable_cores};

use self::trial::Bench;
use crate::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many ranks jobs have on this host
    #[arg(short = 'n', long, value_parser = several_ranks())]
    ranks: usize,
    /// Where they run [default: OXCCL_DEVICE, or auto]
    #[arg(long, value_parser = ["auto", "cpu", "cuda", "hip"], ignore_case = true)]
    device: Option<String>,
    /// GPU ranks are processes, and not threads
    #[arg(long)]
    processes: bool,
    /// The keys to measure [default: all of the device's]
    #[arg(long, value_name = "KEY,...", value_delimiter = ',', value_parser = Key::named)]
    keys: Vec<Key>,
    /// How often each candidate runs
    #[arg(long, default_value_t = 5, value_parser = RangedU64ValueParser::<usize>::from(1..=1000))]
    rounds: usize,
    /// Timed iterations of each size in a run [default: as for bench]
    #[arg(long, value_name = "COUNT", value_parser = RangedU64ValueParser::<usize>::from(1..=1_000_000))]
    iters: Option<usize>,
    /// The table to write [default: OXCCL_TUNING_FILE, or ~/.oxccl-tuning.conf]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn several_ranks() -> RangedU64ValueParser<usize> {
    (2..=MAX_LOCAL_RANKS as u64).into()
}

/// Must be called before the process has a second thread.
pub fn run(args: &Args) -> Result<ExitCode> {
    let loaded = Settings::despite_errors().tuning.path().map(PathBuf::from);
    let out = args.out.clone().or(loaded.clone()).context("jobs load no table here, so give --out")?;
    store::check(&out)?;
    // SAFETY: no other thread exists to read the environment.
    unsafe {
        args.device.iter().for_each(|device| env::set_var("OXCCL_DEVICE", device));
        if loaded.as_ref() == Some(&out) && !out.exists() {
            env::set_var(tuning::FILE, tuning::NO_FILE);
        }
    }
    let scope = scope_here(args.ranks, args.processes)?;
    let has_effect = |&key: &Key| {
        key.kind() == scope.kind && (key != Key::StaggerNanoseconds || scope.sharing == Some(Sharing::Shared))
    };
    let all = Vec::from_iter(Key::ALL.iter().copied().filter(has_effect));
    for key in &args.keys {
        ensure!(all.contains(key), "--keys: {} has no effect on [{scope}]", key.name());
    }

    print(format_args!("Measuring [{scope}], {}\n", crate::units::counted(args.rounds, "round")))?;
    let bench = Bench { scope: &scope, args };
    let (mut values, mut measured) = (Settings::from_env()?.tuning.values(&scope), Assignments::default());
    for key in all.into_iter().filter(|key| args.keys.is_empty() || args.keys.contains(key)) {
        let (before, verdict) = (values[key], bench.try_candidates(key, values)?);
        let others = String::from_iter(verdict.speedups.iter().map(|(it, by)| format!("  {} {by:.2}x", spell(*it))));
        print(format_args!("{:<20}{:>5} -> {:<5}{others}\n", key.name(), spell(before), spell(verdict.best)))?;
        measured.0.insert(key, verdict.best);
        values.apply(&measured);
    }
    store::write(&out, &scope, &measured)?;
    let how = if loaded.as_ref() == Some(&out) { "which jobs load".into() } else { format!("for {}", tuning::FILE) };
    print(format_args!("Wrote {}, {how}. All hosts of a job need the same table.\n", out.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// That of the ranks which `oxccl bench` would start.
pub fn scope_here(ranks: usize, are_processes: bool) -> Result<Scope> {
    let Device::Gpu(first) = Device::for_local_rank(0)? else {
        let sharing = if usable_cores().len() < ranks { Sharing::Shared } else { Sharing::Distinct };
        return Ok(Scope::new(Kind::Cpu, sharing, &processor_model(), ranks));
    };
    let sharing = match Gpu::count()? < ranks {
        true if are_processes => Sharing::Sliced,
        true => Sharing::Shared,
        false => Sharing::Distinct,
    };
    Ok(Scope::new(Kind::Gpu, sharing, &first.target()?, ranks))
}
