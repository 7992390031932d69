//! The variables that put our library in NCCL's place.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::installation::{self, LIBRARY};

/// `LD_PRELOAD` wins over the RPATH by which PyTorch finds NVIDIA's library, and answers for the SONAME.
/// `LD_LIBRARY_PATH` is for programs that open one of the other names.
pub fn variables() -> Result<[(&'static str, OsString); 2]> {
    let folder = installation::folder_of_names()?;
    let has_any = |marks: &[u8]| folder.as_os_str().as_bytes().iter().any(|byte| marks.contains(byte));
    ensure!(
        !has_any(b":;"),
        "the loader cannot take a library from {}, whose path has a colon or a semicolon: install oxccl elsewhere",
        folder.display()
    );
    // Only `LD_PRELOAD` is split at spaces, and a bare name in it is looked for on the path.
    let library = if has_any(b" ") { LIBRARY.into() } else { folder.join(LIBRARY) };
    let [preloaded, searched] = ["LD_PRELOAD", "LD_LIBRARY_PATH"].map(|name| env::var_os(name).unwrap_or_default());
    Ok([("LD_PRELOAD", preload(&library, &preloaded)), ("LD_LIBRARY_PATH", search_path(&folder, &searched))])
}

/// Sanitizers and profilers of NCCL's calls must stay ahead of `library`, and any other NCCL must not.
fn preload(library: &Path, before: &OsStr) -> OsString {
    let ours = library.as_os_str().as_bytes();
    let entries = before.as_bytes().split(|byte| b": ".contains(byte));
    let mut entries = Vec::from_iter(entries.filter(|&entry| !entry.is_empty() && entry != ours));
    let is_rival = |entry: &&[u8]| {
        let name = entry.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        name.starts_with(b"libnccl.so") || name.starts_with(b"librccl.so")
    };
    entries.insert(entries.iter().position(is_rival).unwrap_or(entries.len()), ours);
    OsString::from_vec(entries.join(&b':'))
}

fn search_path(folder: &Path, before: &OsStr) -> OsString {
    // An empty entry would stand for the working directory.
    if before.is_empty() { folder.into() } else { [folder.as_os_str(), before].join(OsStr::new(":")) }
}
