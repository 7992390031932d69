//! Compiling every program for every target, several at once.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use oxccl_packs::{Compiler, Image, Pack, Supply, TARGET_VARIABLES, Target, default_folder, parse_targets};

use super::native_targets;
use crate::units::{bytes, counted};
use crate::{complain, print};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Such as "gfx942;gfx110X-all", "8.0 9.0+PTX", native or all
    /// [default: $GPU_TARGETS, $PYTORCH_ROCM_ARCH or $TORCH_CUDA_ARCH_LIST]
    #[arg(short, long, value_name = "LIST", num_args = 1..)]
    targets: Vec<String>,
    /// The folder for the packs [default: one that the library searches]
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How many compilers run at once [default: one for each core]
    #[arg(short, long)]
    jobs: Option<NonZero<usize>>,
    /// Build the packs for mixtures of experts, in place of those for the collectives
    #[arg(long)]
    moe: bool,
    /// Only print the targets that the list means
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    fn targets(&self) -> Result<Vec<Target>> {
        let in_variable = |name: &'static str| Some((name, env::var_os(name)?.to_string_lossy().into_owned()));
        let given = (!self.targets.is_empty()).then(|| ("--targets", self.targets.join(" ")));
        let variables = TARGET_VARIABLES.into_iter().filter_map(in_variable);
        // Images of containers often set some of them to nothing.
        let list = given.or_else(|| variables.min_by_key(|(_, list)| list.trim().is_empty()));
        let (origin, list) = list.with_context(|| {
            format!(
                "no targets: pass --targets, such as gfx942, sm_90 or native, or set {}",
                TARGET_VARIABLES.join(" or ")
            )
        })?;
        parse_targets(&list, native_targets).context(origin)
    }
}

/// One program's image, and how long it took.
type Outcome = (oxccl::Result<Image>, Duration);

pub fn run(args: &Args, supply: Supply) -> Result<ExitCode> {
    let targets = args.targets()?;
    let supply = if args.moe { Supply { sources: &oxccl_moe::kernels::SOURCES, ..supply } } else { supply };
    if args.dry_run {
        print(String::from_iter(targets.iter().map(|target| format!("{target}\n"))))?;
        return Ok(ExitCode::SUCCESS);
    }
    // All of a vendor's targets have the same.
    let of_vendor = |is_amd| targets.iter().find(|it| it.is_amd() == is_amd).map(|it| supply.compilers(it)).transpose();
    let compilers = [of_vendor(false)?, of_vendor(true)?].map(Option::unwrap_or_default);
    let folder = args.out.clone().or_else(|| default_folder(supply.settings)).context("without HOME, pass --out")?;
    crate::doctor::try_to_write(&folder).with_context(|| format!("--out: cannot write to {}", folder.display()))?;

    let workers = args.jobs.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let mut failures = 0;
    compile_all(supply, &targets, &compilers, workers, |target, outcomes| {
        match write_pack(supply, target, outcomes, &folder) {
            Ok(line) => return print(line),
            Err(cause) => complain(format_args!("{cause:#}")),
        }
        failures += 1;
        Ok(())
    })?;
    ensure!(failures == 0, "{failures} of {} failed", counted(targets.len(), "target"));
    Ok(ExitCode::SUCCESS)
}

/// Gives `finish` each target's outcomes, in the programs' order, as soon as it has them all.
fn compile_all(
    supply: Supply,
    targets: &[Target],
    compilers: &[Vec<Compiler>; 2],
    workers: usize,
    mut finish: impl FnMut(&Target, Vec<Outcome>) -> Result<()>,
) -> Result<()> {
    let (programs, next) = (&supply.sources.programs, &AtomicUsize::new(0));
    let jobs = targets.len() * programs.len();
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} programs {elapsed}")?;
    let progress = ProgressBar::new(jobs as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    complain(format_args!("compiling {} for {}", counted(programs.len(), "program"), counted(targets.len(), "target")));
    progress.enable_steady_tick(Duration::from_millis(500));
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for sender in vec![sender; workers.min(jobs)] {
            oxccl_core::spawn_scoped(scope, "oxccl-compile", move || {
                for job in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&job| job < jobs)
                {
                    let (target, start) = (&targets[job / programs.len()], Instant::now());
                    let compilers = &compilers[usize::from(target.is_amd())];
                    let image = supply.compile(compilers, programs[job % programs.len()], target);
                    if sender.send((job, (image, start.elapsed()))).is_err() {
                        return;
                    }
                }
            })?;
        }
        let mut outcomes = vec![vec![None; programs.len()]; targets.len()];
        for (job, outcome) in results {
            let nth = job / programs.len();
            outcomes[nth][job % programs.len()] = Some(outcome);
            progress.inc(1);
            if outcomes[nth].iter().all(Option::is_some) {
                progress.suspend(|| finish(&targets[nth], outcomes[nth].drain(..).flatten().collect()))?;
            }
        }
        Ok(())
    })
}

/// Returns the line that tells of it.
fn write_pack(supply: Supply, target: &Target, outcomes: Vec<Outcome>, folder: &Path) -> Result<String> {
    let took: Duration = outcomes.iter().map(|(_, took)| took).sum();
    let images: Vec<Image> = outcomes.into_iter().map(|(image, _)| image).collect::<Result<_, _>>()?;
    let (pack, path) = (Pack::new(target, supply.sources, &images)?, folder.join(supply.sources.pack_name(target)));
    pack.save(&path).map_err(|cause| anyhow!("cannot write {}: {cause}", path.display()))?;
    let (size, compiler) = (bytes(pack.bytes().len() as u64), &pack.entries()[0].compiler);
    Ok(format!("{}: {size}, {:.1} s of {compiler}\n", path.display(), took.as_secs_f64()))
}
