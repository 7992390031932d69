//! Putting what was measured into a table that jobs may be reading.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use oxccl_core::limits;
use oxccl_core::tuning::{Assignments, Scope, Table};
use tempfile::NamedTempFile;

/// Another host's write takes milliseconds.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// Fails now if [`write`] would after all the measuring.
pub fn check(path: &Path) -> Result<()> {
    let check = || resolve(path).and_then(|path| existing(&path).and_then(|_| draft(&path)));
    check().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// Makes `values` the last section, and keeps the others.
pub fn write(path: &Path, scope: &Scope, values: &Assignments) -> Result<()> {
    let write = || -> Result<()> {
        let path = resolve(path)?;
        let _lock = lock(folder_of(&path))?;
        let (text, table) = existing(&path)?;
        let text = table.rewrite(&text, scope, concat!("measured by oxccl ", env!("CARGO_PKG_VERSION")), values);
        ensure!(text.len() <= Table::MAX_BYTES, "it would have more than {} bytes", Table::MAX_BYTES);
        limits::check_file_size(text.len(), "write it")?;
        let mut file = draft(&path)?;
        file.write_all(text.as_bytes())?;
        if let Ok(old) = fs::metadata(&path) {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.as_file().sync_all()?;
        Ok(file.persist(&path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A link stays one, and the file that it names is replaced.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = fs::canonicalize(path).or_else(|_| path::absolute(path))?;
    ensure!(path.is_file() || fs::symlink_metadata(&path).is_err(), "it is not a plain file");
    Ok(path)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().expect("the path is that of a file, from the root")
}

fn existing(path: &Path) -> Result<(String, Table)> {
    if !fs::metadata(path).is_ok_and(|file| file.len() > 0) {
        return Ok(Default::default());
    }
    Table::read(path).map_err(|why| anyhow!("it is not a valid table, so mend or remove it: {why}"))
}

fn draft(path: &Path) -> Result<NamedTempFile> {
    Ok(tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(path))?)
}

/// Some file systems have no locks, and then it goes on without.
fn lock(folder: &Path) -> Result<File> {
    let (file, start) = (File::open(folder)?, Instant::now());
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        ensure!(start.elapsed() < LOCK_PATIENCE, "another process keeps its folder locked");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(file)
}
