//! `oxccl kernels`: building packs, and looking into them.

mod build;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use oxccl_core::{Settings, error};
use oxccl_gpu::{Gpu, kernel_supply};
use oxccl_packs::{Pack, Sources, Supply, Target};

use crate::status::table::Table;
use crate::units::{bytes, counted};
use crate::{complain, print};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Compile the kernels into one file for each target; no GPU is needed
    Build(build::Args),
    /// Show each pack, and whether this oxccl would load it
    List(Places),
    /// Unpack each pack, and fail if any is damaged or stale
    Verify(Places),
}

#[derive(Debug, clap::Args)]
pub struct Places {
    /// Packs, or folders of them [default: the folders that the library searches]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(command: &Command) -> Result<ExitCode> {
    let settings = Settings::from_env()?;
    let supply = kernel_supply(&settings);
    match command {
        Command::Build(args) => build::run(args, supply),
        Command::List(places) => list(&places.files(&settings)?, supply),
        Command::Verify(places) => verify(&places.files(&settings)?, supply),
    }
}

/// That of each GPU that this process sees.
pub fn native_targets() -> oxccl::Result<Vec<Target>> {
    let none = |cause| error!(InvalidArgument, "the target native needs a GPU, and {cause}; name the targets");
    match Gpu::count() {
        Ok(0) => Err(none("this process sees none".to_owned())),
        Ok(count) => (0..count).map(|ordinal| Target::of_gpu(&Gpu::new(ordinal)?.target()?)).collect(),
        Err(cause) => Err(none(format!("there is none: {cause}"))),
    }
}

impl Places {
    /// If there are none, it says where it has looked.
    fn files(&self, settings: &Settings) -> Result<Vec<PathBuf>> {
        let places = if self.paths.is_empty() { oxccl_packs::folders(settings) } else { self.paths.clone() };
        let mut files = Vec::new();
        for place in places.iter().filter(|place| !self.paths.is_empty() || place.is_dir()) {
            let unreadable = || format!("cannot read {}", place.display());
            if !place.metadata().with_context(unreadable)?.is_dir() {
                files.push(place.clone());
                continue;
            }
            let paths = fs::read_dir(place).with_context(unreadable)?.flatten().map(|entry| entry.path());
            let mut packs = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "pack")));
            packs.sort();
            files.extend(packs);
        }
        if files.is_empty() {
            let places = Vec::from_iter(places.iter().map(|place| place.display().to_string())).join(" or ");
            complain(format_args!("there is no kernel pack in {places}; `oxccl kernels build` makes them"));
        }
        Ok(files)
    }
}

fn list(files: &[PathBuf], supply: Supply) -> Result<ExitCode> {
    let row = |path: &PathBuf| {
        let file = path.display().to_string();
        let pack = match Pack::open(path) {
            Ok(pack) => pack,
            Err(cause) => return ["?", "unusable", "", "", "", "", &format!("{file}: {cause}")].map(String::from),
        };
        let sources = sources_of(&pack, supply);
        let state = match (pack.check_sources(sources), check_name(&pack, sources, path)) {
            (Err(_), _) => "stale",
            (_, Err(_)) => "misnamed",
            _ if supply.check_driver(&pack).is_err() => "unusable",
            _ => "ok",
        };
        let programs = Vec::from_iter(pack.entries().iter().map(|entry| &*entry.program)).join(",");
        let compiler = pack.entries().first().map_or("", |entry| entry.compiler.split(" (").next().unwrap_or(""));
        let size = bytes(pack.bytes().len() as u64);
        [pack.target().name(), state, &size, pack.release(), compiler, &programs, &file].map(String::from)
    };
    if !files.is_empty() {
        let titles = ["target", "state", ">size", "oxccl", "compiler", "programs", "file"];
        print(Table { titles, rows: files.iter().map(row).collect() })?;
    }
    Ok(ExitCode::SUCCESS)
}

fn verify(files: &[PathBuf], supply: Supply) -> Result<ExitCode> {
    let check = |path: &Path| -> Result<Pack> {
        let pack = Pack::open(path)?;
        pack.entries().iter().try_for_each(|entry| pack.image(&entry.program).map(drop))?;
        let sources = sources_of(&pack, supply);
        pack.check_sources(sources)?;
        supply.check_driver(&pack)?;
        check_name(&pack, sources, path)?;
        Ok(pack)
    };
    let mut faulty = 0;
    for path in files {
        let verdict = check(path).inspect_err(|_| faulty += 1).map_or_else(
            |cause| cause.to_string(),
            |pack| format!("ok, {} for {}", counted(pack.entries().len(), "program"), pack.target()),
        );
        print(format_args!("{}: {verdict}\n", path.display()))?;
    }
    ensure!(faulty == 0, "{} cannot be loaded; `oxccl kernels build` makes new ones", counted(faulty, "pack"));
    Ok(if files.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Those that a current pack of the same programs has.
fn sources_of<'a>(pack: &Pack, supply: Supply<'a>) -> &'a Sources {
    let moe = &*oxccl_moe::kernels::SOURCES;
    if pack.entries().iter().any(|entry| moe.has_program(&entry.program)) { moe } else { supply.sources }
}

fn check_name(pack: &Pack, sources: &Sources, path: &Path) -> Result<()> {
    let name = sources.pack_name(pack.target());
    ensure!(path.ends_with(&name), "it is for {}, and is found only under the name {name}", pack.target());
    Ok(())
}
