//! Where the library and the headers that belong to this program are.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, anyhow};

use crate::print;

pub const LIBRARY: &str = "libnccl.so";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Part {
    /// libnccl.so
    Library,
    /// The folder of nccl.h and oxccl.h
    Include,
    /// The folder of lib and include, for CMake and pkg-config
    Prefix,
}

pub fn print_path(part: Part) -> Result<ExitCode> {
    let library = fs::canonicalize(folder_of_names()?.join(LIBRARY))?;
    let prefix = library.ancestors().nth(2).filter(|prefix| prefix.join("lib/pkgconfig/oxccl.pc").exists());
    let missing = || format!("{} is in no prefix: `package/install PREFIX` makes one", library.display());
    let path = match part {
        Part::Library => library.clone(),
        Part::Include => prefix.or(source()).with_context(missing)?.join("include"),
        Part::Prefix => prefix.with_context(missing)?.into(),
    };
    print(format_args!("{}\n", path.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// A folder in which the library has all its names.
pub fn folder_of_names() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find this program")?;
    let here = program.parent().context("this program is in no folder")?;
    let above = here.parent().unwrap_or(here);
    // Cargo's target folder, a prefix, and the Python package.
    let folders = [here.into(), above.join("lib/oxccl"), above.join("lib")];
    folders.into_iter().find(|folder| is_ours(&folder.join(LIBRARY))).ok_or_else(|| {
        let remedy = match source() {
            _ if here.join(".fingerprint").exists() => "`cargo build`, with this program's profile, makes it".into(),
            Some(source) => format!("to build it there, run: {} {}", quote(&source.join(INSTALLER)), quote(above)),
            None => format!("in oxccl's source, run: {INSTALLER} {}", quote(above)),
        };
        anyhow!("oxccl's {LIBRARY} is neither in {} nor in {}; {remedy}", here.display(), above.join("lib").display())
    })
}

const INSTALLER: &str = "package/install";

/// What this program was built from, if that is still there. `cargo install --git` keeps it.
fn source() -> Option<&'static Path> {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).filter(|source| source.join(INSTALLER).exists())
}

/// NVIDIA's library has the same name. Linkers put the exported names near the start of the file.
fn is_ours(library: &Path) -> bool {
    const EXPORT: &[u8] = b"oxcclBarrier";
    let mut start = Vec::new();
    library.is_file()
        && File::open(library).and_then(|file| file.take(1 << 18).read_to_end(&mut start)).is_ok()
        && start.windows(EXPORT.len()).any(|bytes| bytes == EXPORT)
}

/// As a word for the shell.
fn quote(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-+".contains(letter));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
